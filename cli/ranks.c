/* The command as one of several ranks. It loads libfusegrad-dist, and with it MPI, only then. */
#include "cli.h"
#include <dlfcn.h>
#include <fusegrad/dist.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int number_in(const char *variable) {
    const char *text = getenv(variable);
    return text && *text ? (int)strtol(text, NULL, 10) : -1;
}

int cli_launched_rank(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    int rank = -1;
    for (size_t i = 0; i < sizeof variables / sizeof *variables && rank < 0; i++)
        rank = number_in(variables[i]);
    return rank;
}

void cli_let_rank_0_speak_first(void) {
    if (cli_launched_rank() > 0)
        sleep(5);
}

/* The library lies beside the libfusegrad that is running, which holds the text of the version. */
static __typeof__(fg_dist_open) *find_opener(char *reason, size_t size) {
    Dl_info core;
    char path[PATH_MAX];
    const char *slash = dladdr(fg_version(), &core) ? strrchr(core.dli_fname, '/') : NULL;
    snprintf(path, sizeof path, "%.*slibfusegrad-dist.so.%ld", slash ? (int)(slash + 1 - core.dli_fname) : 0,
             slash ? core.dli_fname : "", strtol(FG_VERSION, NULL, 10));
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL); /* MPI's plugins need its names */
    void *address = library ? dlsym(library, "fg_dist_open") : NULL;
    if (!address)
        snprintf(reason, size, "libfusegrad-dist does not load: %s", dlerror());
    __typeof__(fg_dist_open) *opener;
    memcpy(&opener, &address, sizeof address);
    return opener;
}

bool cli_can_be_rank(char *detail, size_t size) {
    return find_opener(detail, size) != NULL;
}

static int cores_of(pid_t process) {
    cpu_set_t cores;
    return sched_getaffinity(process, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 0;
}

/* Open MPI binds each of one or two ranks to one core, however many there are. */
static void mention_idle_cores(int threads_given) {
    const int ranks = number_in("OMPI_COMM_WORLD_LOCAL_SIZE"), own = cores_of(0), all = cores_of(getppid());
    if (ranks > 0 && own > 0 && 2 * ranks * own <= all && (threads_given == 0 || threads_given > own))
        cli_say("mpirun has bound the ranks to %d of this machine's %d CPUs; its --map-by slot:pe=N gives each N cores",
                ranks * own, all);
}

fg_context *cli_open_rank(const fg_context_options *options) {
    const int rank = cli_launched_rank(); /* MPI may change the variables */
    char reason[1024];
    __typeof__(fg_dist_open) *opener =
        fg_has_feature("mpi", reason, sizeof reason) ? find_opener(reason, sizeof reason) : NULL;
    if (!opener) {
        fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .on_error = options->on_error));
        fg_fail(fg, FG_UNSUPPORTED, "started as rank %d, but MPI cannot be used: %s", rank, reason);
        return fg;
    }
    cli_silence(rank > 0);
    fg_context *fg = opener(options);
    if (fg_error(fg) && fg_rank(fg) != rank) /* it is in no job, so nobody speaks for it */
        options->on_error(fg_error(fg), fg_error_message(fg), options->user);
    if (!fg_error(fg) && !fg_is_cuda(fg))
        mention_idle_cores(options->threads);
    return fg;
}
