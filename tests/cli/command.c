#include "command.h"
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

pid_t start_program(const char *words) {
    char line[2048];
    snprintf(line, sizeof line, "cd '%s' && exec >stdout 2>stderr '" BUILD_ROOT "'/%s", temp_folder(), words);
    remove(temp_path("stderr"));
    remove(temp_path("stdout"));
    pid_t process;
    cr_assert(posix_spawnp(&process, "sh", NULL, NULL, (char *[]){"sh", "-c", line, NULL}, environ) == 0);
    return process;
}

static void read_output(const char *name, char *to, size_t size) {
    char *text = contents_of(temp_path(name), NULL);
    snprintf(to, size, "%s", text ? text : "");
    free(text);
}

const outcome *finish_program(pid_t process) {
    static outcome result;
    int status;
    cr_assert(waitpid(process, &status, 0) == process);
    result.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    read_output("stdout", result.out, sizeof result.out);
    read_output("stderr", result.err, sizeof result.err);
    return &result;
}

const char *outcome_differs(const outcome *result, int status, const char *const texts[]) {
    static char difference[4096];
    while (*texts && (strstr(result->out, *texts) || strstr(result->err, *texts)))
        texts++;
    snprintf(difference, sizeof difference, "wanted status %d and '%s'; got %d and\n%.1500s%.1500s", status,
             *texts ? *texts : "", result->status, result->out, result->err);
    return *texts || result->status != status ? difference : NULL;
}

double json_field(const char *line, const char *key) {
    char quoted[64];
    const int length = snprintf(quoted, sizeof quoted, "\"%s\": ", key);
    const char *found = strstr(line, quoted);
    return found ? strtod(found + length, NULL) : NAN;
}
