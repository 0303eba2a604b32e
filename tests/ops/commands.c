/* fusegrad bench and fusegrad gradcheck, as a user runs them. No test holds a time to a limit. */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

static char output[1 << 16];

/* Returns the exit status, and leaves stdout and stderr in output. */
static int run(const char *words) {
    char command[1024];
    snprintf(command, sizeof command, "'%s/fusegrad' %s --device cpu --threads 1 2>&1", BUILD_ROOT, words);
    FILE *pipe = popen(command, "r");
    cr_assert(pipe);
    output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
    const int status = pclose(pipe);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

/* The sum of a JSON field over all lines */
static double total(const char *key) {
    char pattern[64];
    const int length = snprintf(pattern, sizeof pattern, "\"%s\": ", key);
    cr_expect(strstr(output, pattern), "no %s in %s", key, output);
    double sum = 0;
    for (const char *at = output; (at = strstr(at, pattern)); at++)
        sum += strtod(at + length, NULL);
    return sum;
}

Test(bench, times_a_step_and_says_where_it_goes) {
    cr_assert_eq(run("bench --model mobilenet-small --batch 2 --image-size 12 --profile --json"), 0, "%s", output);
    cr_expect_gt(total("ms_per_step"), 0);
    cr_expect_gt(total("first_step_s"), 0);
    cr_expect_eq(total("image_size"), 12);
    cr_expect_geq(total("peak_mib"), 9); /* 0.82 million weights, with their gradients and momenta */
    cr_expect_float_eq(total("share"), 1, 1e-6);
    cr_expect(strstr(output, "\"op\": \"cross_entropy\", \"pass\": \"backward\", \"calls\": 1,"), "%s", output);
}

Test(bench, inference_has_no_backward_pass) {
    cr_assert_eq(run("bench --model mobilenet-small --batch 1 --image-size 8 --inference --profile"), 0, "%s", output);
    cr_expect(strstr(output, "forward") && !strstr(output, "backward"), "%s", output);
}

Test(bench, times_ops_by_name_or_as_a_case) {
    cr_assert_eq(run("bench --ops depthwise-3x3-14 'conv2d_fused x=2,3,5,5 norm measure' --json"), 0, "%s", output);
    cr_expect(strstr(output, "{\"op\": \"depthwise-3x3-14\", \"ms\": "), "%s", output);
    cr_expect(strstr(output, "{\"op\": \"conv2d_fused x=2,3,5,5 norm measure\", \"ms\": "), "%s", output);
    cr_expect_gt(total("floor"), 0);
    cr_assert_eq(run("bench --scalars --json"), 0, "%s", output);
    cr_expect_gt(total("us_per_op"), 0);
}

Test(bench, names_what_is_wrong) {
    static const struct {
        const char *words;
        int status;
        const char *says;
    } mistakes[] = {
        {"bench", 2, "--model"},
        {"bench --model mobilenet", 2, "--batch"},
        {"bench --model mobilenet --batch 1 --ops", 2, "one of"},
        {"bench --model lenet --batch 1", 2, "resnet18"},
        {"bench --ops --batch 4", 2, "--model"},
        {"bench --ops depthwise", 2, "depthwise-3x3-112"},
        {"bench --ops 'conv2d x=1,1,a'", 2, "x=1,1,a"},
        {"bench --cliffs ncrelu", 2, "dense-5x5"},
        {"bench --model mobilenet-small --batch 1 --image-size 8", 1, "channel"},
        {"gradcheck convolve", 2, "conv2d"},
        {"gradcheck --precision bf16", 2, "f64"},
    };
    for (size_t i = 0; i < COUNT(mistakes); i++) {
        cr_expect_eq(run(mistakes[i].words), mistakes[i].status, "%s: %s", mistakes[i].words, output);
        cr_expect(strstr(output, mistakes[i].says), "%s: %s", mistakes[i].words, output);
    }
}

Test(gradients, the_command_checks_the_ops_that_are_named) {
    cr_assert_eq(run("gradcheck tanh pool --json"), 0, "%s", output);
    cr_expect(strstr(output, "\"op\": \"tanh\"") && strstr(output, "\"op\": \"max_pool2d\""), "%s", output);
    cr_expect(!strstr(output, "conv2d") && !strstr(output, "false"), "%s", output);
    cr_expect_gt(total("checked"), 100);
    cr_expect(total("worst_error_order_2") > 0 && total("worst_error_order_2") < 1e-5, "%s", output);
}
