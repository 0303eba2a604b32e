/* From the options that all commands share to a context. */
#include "cli.h"
#include <string.h>
#include <unistd.h>

static void print_error(fg_status status, const char *message, void *user) {
    (void)status, (void)user;
    if (isatty(STDERR_FILENO))
        fputs("\x1b[K", stderr); /* erases a progress bar */
    static int errors;
    if (++errors > 1) /* a silent rank gets a second only if rank 0 could not be told of the first */
        cli_silence(false);
    cli_say("fusegrad: %s", message);
}

static bool names_a_device(const char *text) {
    if (strncmp(text, "cuda:", 5) == 0)
        return text[5] && !text[5 + strspn(text + 5, "0123456789")];
    return strcmp(text, "auto") == 0 || strcmp(text, "cpu") == 0 || strcmp(text, "cuda") == 0;
}

fg_context *cli_open(const cli_call *call, const cli_common *common) {
    if (common->device && !names_a_device(common->device))
        cli_wrong_usage(call, "--device takes auto, cpu, cuda or cuda:N, not '%s'", common->device);
    const fg_context_options *options =
        FG_CONTEXT(.device = common->device, .threads = common->threads, .seed = common->seed,
                   .precision = common->precision, .on_error = print_error);
    return common->collective && cli_launched_rank() >= 0 ? cli_open_rank(options) : fg_open(options);
}

int cli_close(fg_context *fg) {
    return fg_close(fg) == FG_OK ? CLI_OK : CLI_FAILED;
}

const char *cli_precision_name(fg_precision precision) {
    static const char *const names[] = {"f32", "f64", "tf32", "bf16", "f16"};
    return names[precision];
}

const fg_model_info *cli_model_named(const cli_call *call, const char *name) {
    const fg_model_info *model = fg_model_named(name);
    if (model)
        return model;
    char names[512] = "";
    for (size_t i = 0; fg_model_at(i); i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "", fg_model_at(i)->name);
    cli_wrong_usage(call, "there is no model '%s'; there are %s", name, names);
}
