/* Running the built programs as a user does, in the test's own folder. */
#ifndef TESTS_CLI_COMMAND_H
#define TESTS_CLI_COMMAND_H

#include "io/files.h"
#include <sys/types.h>

typedef struct {
    int status; /* 128 + the signal, if one ended it */
    char out[16384], err[16384];
} outcome;

/* `words` are a line of the shell's, after the program's path in the build folder. The outcome lasts until the next. */
pid_t start_program(const char *words);
const outcome *finish_program(pid_t process);
#define fusegrad(words) finish_program(start_program("fusegrad " words))

/* Wants this exit status, and all these texts somewhere in its output. */
#define expect_outcome(result, status, ...)                                                                            \
    EXPECT_(outcome_differs(result, status, (const char *[]){__VA_ARGS__, NULL}), #result)
const char *outcome_differs(const outcome *result, int status, const char *const texts[]);
double json_field(const char *line, const char *key); /* the first number of that name; NaN if there is none */

#endif
