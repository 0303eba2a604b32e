/* Hopper's methods for convolutions with few input channels, against the CPU. */
#include "ops/compare.h"
#include "support.h"
#include <stdlib.h>

static void expect_agreement(const char *types, const char *const cases[], size_t count) {
    for (size_t i = 0; i < count; i++) {
        const comparison_result result = compare_cases(&(comparison){"cuda", types, NULL, cases[i], .extras = "twice"});
        if (result.absent && !getenv("FG_TEST_NEEDS_GPU"))
            cr_skip_test("no cuda here");
        cr_expect(result.comparisons > 0 && result.failures == 0, "%s", cases[i]);
    }
}

/* Each number of input channels and of slices, tiles that hang over both edges, and rings that wrap around */
Test(cuda, conv_strided) {
    static const char *const cases[] = {
        "conv2d_fused x=181,32,38,42 out=32 kernel=3 stride=2 padding=1 norm relu measure running",
        "conv2d_fused x=67,24,34,52 out=88 kernel=3 stride=2 padding=1 norm relu6 measure bias",
        "conv2d_fused x=3,32,32,16 out=96 kernel=3 stride=2 padding=1 measure",
        "conv2d_fused x=5,16,18,30 out=40 kernel=3 stride=2 padding=1 norm",
        "conv2d_fused x=1,8,16,22 out=8 kernel=3 stride=2 padding=1 bias",
        "chain x=7,16,26,20 out=64 kernel=3 stride=2 padding=1 norm relu measure twice",
    };
    expect_agreement("bf16,f16", cases, COUNT(cases));
}

/* Both widths, one and two warpgroups of d_weight, tails, adding to dx, a factor, and a bias, which rules the method
 * out */
Test(cuda, conv_gram) {
    static const char *const cases[] = {
        "conv2d_fused x=131,16,37,37 out=56 kernel=1 norm relu6 measure",
        "conv2d_fused x=27,56,37,37 out=328 kernel=1 norm relu measure",
        "conv2d_fused x=27,24,37,37 out=72 kernel=1 measure bias",
        "chain x=27,40,37,37 out=120 kernel=1 measure twice",
        "chain x=27,8,37,37 out=200 kernel=1 norm measure twice",
        "chain x=27,56,37,37 y=232 out=232 kernel=1 norm relu scaled",
    };
    expect_agreement("bf16", cases, COUNT(cases));
}

static double relative_error(const case_array *got, const case_array *expected) {
    double error = 0, size = 0;
    for (size_t i = 0; i < expected->count; i++) {
        error += pow(got->values[i] - expected->values[i], 2);
        size += pow(expected->values[i], 2);
    }
    return size > 0 ? sqrt(error / size) : error;
}

/* In the table's large cases the moments' share of dx is within the tolerance. Here it is the whole gradient, and x
 * lies 8 deviations from zero, so that the terms of that share mostly cancel. */
Test(cuda, conv_gram_through_the_moments_alone) {
    static const char *const cases[] = {"conv2d_fused x=27,24,37,37 out=144 kernel=1 measure",
                                        "conv2d_fused x=27,64,37,37 out=264 kernel=1 measure"};
    fg_context *gpu = open_device("cuda"), *cpu = open_device("cpu");
    for (size_t i = 0; i < COUNT(cases); i++) {
        op_case c;
        case_data data = {.bits = 8};
        case_results got, expected;
        cr_assert(case_parse(cases[i], &c));
        cr_assert_eq(case_evaluate(gpu, &c, FG_BF16, CASE_AS_WRITTEN, &data, &got), FG_OK); /* fills the data */
        case_free_results(&got);
        for (size_t k = 0; k < data.in[CASE_X].count; k++)
            data.in[CASE_X].values[k] = 8 + round(16 * data.in[CASE_X].values[k]) / 16;
        for (size_t k = 0; k < data.incoming[0].count; k++)
            data.incoming[0].values[k] = 0;
        for (size_t k = 0; k < data.incoming[1].count; k++) /* or the mean's gradient would hide the variance's */
            data.incoming[1].values[k] /= 16;
        cr_assert_eq(case_evaluate(gpu, &c, FG_BF16, CASE_AS_WRITTEN, &data, &got), FG_OK);
        cr_assert_eq(case_evaluate(cpu, &c, FG_F64, CASE_DENSE, &data, &expected), FG_OK);
        for (int place = CASE_X; place <= CASE_Y; place++) {
            const double error = relative_error(&got.gradients[place], &expected.gradients[place]);
            cr_expect_lt(error, 2e-2, "%s: d(%s) is off by %g", cases[i], case_input_name(place), error);
        }
        case_free_results(&got);
        case_free_results(&expected);
        case_free_data(&data);
    }
    close_context(gpu);
    close_context(cpu);
}
