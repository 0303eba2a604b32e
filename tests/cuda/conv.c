/* Each way that a GPU runs a convolution, against the CPU. */
#include "ops/compare.h"
#include "support.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void expect_agreement(const char *types, const char *sets, const char *filter) {
    const comparison_result result = compare_cases(&(comparison){"cuda", types, sets, filter, .extras = "twice"});
    if (result.absent && !getenv("FG_TEST_NEEDS_GPU"))
        cr_skip_test("no cuda here");
    cr_expect_gt(result.comparisons, 0, "%s", filter ? filter : sets);
    cr_expect_eq(result.failures, 0, "%s", filter ? filter : sets);
}

Test(cuda, conv_without_cudnn) {
    setenv("FG_CUDNN", "0", 1);
    expect_agreement("f32,tf32,bf16", "small,layers,medium:100", "dense");
}

Test(cuda, conv_without_hopper) {
    setenv("FG_CUDA_PORTABLE", "1", 1);
    expect_agreement("bf16,f16", "small,layers,medium:100,large", "dense,pointwise");
}

Test(cuda, conv_without_fused_kernels) {
    setenv("FG_CUDA_PORTABLE", "75", 1);
    expect_agreement("bf16,f16", "small,layers", "pointwise");
}

/* The methods in combinations that nobody chose */
Test(cuda, conv_of_odd_layers) {
    expect_agreement("bf16,f16", "odd:24", NULL);
}

/* Rows, columns and depths that end inside a tile, and blocks that take several tiles */
Test(cuda, conv_of_many_weights) {
    static const char *const cases[] = {
        "conv2d_fused x=7,264,37,37 out=520 kernel=1 norm relu6 measure running",
        "conv2d_fused x=3,648,37,41 out=264 kernel=1 measure",
        "conv2d_fused x=5,520,37,37 out=136 kernel=1 norm relu bias",
        "conv2d_fused x=6,32,37,37 out=392 kernel=1 norm relu bias",
        "conv2d_fused x=10,200,37,37 out=520 kernel=1 measure constant=0",
        "conv2d_fused x=7,392,37,35 out=392 kernel=1 norm relu measure",
        "conv2d_fused x=15,520,37,35 out=104 kernel=1 norm relu bias measure",
        "conv2d_fused x=15,120,37,35 out=520 kernel=1 norm relu measure",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

/* Every size that the smooth class has of the sliding, fused and wide kernels, with tails, and some that it lacks */
static void expect_agreement_after_smooth_activations(void) {
    static const char *const layers[] = {
        "x=3,72,17,19 groups=72 kernel=3 padding=1",
        "x=3,24,17,19 groups=24 kernel=3 stride=2 padding=1",
        "x=3,40,13,16 groups=40 kernel=5 padding=2",
        "x=3,184,15,13 groups=184 kernel=5 stride=2 padding=2",
        "x=2,16,13,16 groups=16 kernel=7 padding=3",
        "x=30,24,37,37 out=16 kernel=1",
        "x=9,56,37,37 out=40 kernel=1 bias",
        "x=30,96,37,37 out=24 kernel=1",
        "x=9,120,37,37 out=48 kernel=1",
        "x=9,144,37,37 out=40 kernel=1",
        "x=9,200,37,37 out=80 kernel=1",
        "x=5,288,37,37 out=56 kernel=1",
        "x=5,136,37,37 out=184 kernel=1",
        "x=7,392,37,35 out=392 kernel=1",
        "x=3,648,37,41 out=520 kernel=1",
        "x=3,58,13,11 out=27 kernel=1",
        "x=3,32,13,11 out=32 kernel=1 layouts=o",
        "x=3,3,23,21 out=16 kernel=3 padding=1",
    };
    static const char *const activations[] = {"silu", "gelu", "hard_swish", "leaky_relu"};
    for (size_t i = 0; i < COUNT(layers); i++) {
        char text[CASE_TEXT];
        snprintf(text, sizeof text, "conv2d_fused %s norm %s measure", layers[i], activations[i % COUNT(activations)]);
        expect_agreement(strstr(text, "groups") ? "f32,bf16,f16" : "bf16,f16", NULL, text);
    }
}

Test(cuda, conv_after_smooth_activations) {
    expect_agreement_after_smooth_activations();
}

Test(cuda, conv_after_smooth_activations_without_hopper) {
    setenv("FG_CUDA_PORTABLE", "1", 1);
    expect_agreement_after_smooth_activations();
}

/* Blocks that share an image or take several, wide tiles that reach into the most images, and each method's adding */
static void expect_agreement_with_gates_and_second_readers(void) {
    static const char *const cases[] = {
        "chain x=3,24,111,113 y=3,24,1,1 out=16 kernel=1 norm relu6 measure",
        "chain x=301,72,7,7 y=301,72,1,1 out=40 kernel=1 norm silu twice",
        "chain x=67,144,15,14 y=67,144,1,1 out=24 kernel=1 norm hard_swish measure",
        "chain x=390,264,2,11 y=390,264,1,1 out=72 kernel=1 norm relu measure",
        "chain x=45,552,14,14 y=45,552,1,1 out=136 kernel=1 norm silu measure",
        "chain x=5,200,43,41 y=5,200,1,1 out=40 kernel=1 norm silu measure",
        "chain x=7,136,37,35 out=520 kernel=1 norm relu measure twice",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

Test(cuda, conv_with_gates_and_second_readers) {
    expect_agreement_with_gates_and_second_readers();
}

Test(cuda, conv_with_gates_and_second_readers_without_hopper) {
    setenv("FG_CUDA_PORTABLE", "1", 1);
    expect_agreement_with_gates_and_second_readers();
}

/* Each number of panels and of warpgroups, with tails, in rings that wrap around */
Test(cuda, conv_transposed) {
    static const char *const cases[] = {
        "conv2d_fused x=61,24,37,37 out=144 kernel=1 measure running",
        "conv2d_fused x=7,72,37,37 out=456 kernel=1 norm relu6 measure bias",
        "conv2d_fused x=7,136,37,35 out=328 kernel=1 norm measure",
        "conv2d_fused x=61,72,37,37 out=24 kernel=1 norm relu6 measure",
        "conv2d_fused x=7,456,37,37 out=104 kernel=1 norm gelu",
        "conv2d_fused x=7,328,37,35 out=136 kernel=1 measure",
        "conv2d_fused x=7,56,37,37 out=392 kernel=1 norm relu measure",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

/* Strips and whole lines in each number of columns, tiles that hang over every edge, both sizes of chunk, weights that
 * stay and that stream, and blocks that take several turns */
Test(cuda, conv_by_halos) {
    static const char *const cases[] = {
        "conv2d_fused x=37,24,31,39 out=32 kernel=3 padding=1 norm relu measure running",
        "conv2d_fused x=19,56,55,54 out=40 kernel=3 padding=1 norm gelu measure bias",
        "conv2d_fused x=33,72,27,28 out=72 kernel=3 padding=1 norm relu6 measure",
        "conv2d_fused x=127,72,14,14 out=136 kernel=3 padding=1 norm silu measure",
        "conv2d_fused x=171,136,7,7 out=136 kernel=3 padding=1 measure bias",
        "conv2d_fused x=701,40,3,3 out=72 kernel=3 padding=2 norm measure",
        "conv2d_fused x=23,16,19,30 out=24 kernel=5,7 padding=1,4 norm hard_swish",
        "conv2d_fused x=3,8,300,2 out=8 kernel=2,1 norm leaky_relu measure",
        "chain x=61,40,31,32 out=24 kernel=3 padding=1 norm ncrelu measure",
        "chain x=255,72,8,8 out=72 kernel=3 padding=1 norm ncrelu measure",
        "chain x=33,8,6,5 out=8 kernel=2 padding=1 norm ncrelu",
        "chain x=45,32,29,17 out=72 kernel=3 norm relu measure twice",
        "chain x=45,72,16,16 out=32 kernel=3 padding=1 twice",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

/* Workers that straddle warps, in blocks of one, two and many of them */
Test(cuda, conv_sliding_over_whole_pixels) {
    static const char *const cases[] = {
        "conv2d_fused x=37,144,41,39 groups=144 kernel=3 padding=1 norm relu6 measure",
        "conv2d_fused x=57,96,41,39 groups=96 kernel=3 stride=2 padding=1 norm silu measure",
        "conv2d_fused x=223,24,41,39 groups=24 kernel=3 padding=1 bias measure",
        "conv2d_fused x=75,72,41,39 groups=72 kernel=5 stride=2 padding=2 norm relu measure",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("f32,bf16", NULL, cases[i]);
}

/* Lines that start anywhere in a pack, each size of slice and of window, and blocks that take several tiles */
static void expect_agreement_of_stems(void) {
    static const char *const cases[] = {
        "conv2d_fused x=531,3,62,58 out=16 kernel=3 stride=2 padding=1 measure running constant=0",
        "conv2d_fused x=5,3,37,42 out=24 kernel=3 stride=2 padding=1 bias measure constant=0",
        "conv2d_fused x=3,2,13,11 out=32 kernel=5,3 padding=3,2 constant=0",
        "conv2d_fused x=2,1,9,14 out=8 kernel=4,5 stride=1,2 padding=0,3 measure constant=0",
        "conv2d_fused x=91,3,75,45 out=64 kernel=7 stride=2 padding=3 measure constant=0",
        "conv2d_fused x=3,3,79,43 out=104 kernel=4 stride=4 bias constant=0",
        "conv2d_fused x=3,8,19,9 out=40 kernel=3 padding=4 measure constant=0",
        "conv2d_fused x=3,7,41,51 out=16 kernel=1,17 stride=2,3 measure constant=0",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

/* Hopper's kernel of d_weight: strips of every width, blocks that start and end inside one, images and channels that
 * end inside a line, and each thing that it fuses */
Test(cuda, conv_dense_weight) {
    static const char *const cases[][2] = {
        {"conv2d_fused x=29,72,23,19 out=16", "norm relu measure"},
        {"conv2d_fused x=39,16,29,14 out=24", "norm relu6 bias"},
        {"conv2d_fused x=61,16,37,9 out=8", "measure constant=0"},
        {"conv2d_fused x=2115,8,1,3 out=16", ""},
        {"conv2d_fused x=150,64,15,7 out=8", "norm silu measure"},
        {"conv2d_fused x=150,8,15,8 out=72", "norm gelu measure"},
        {"conv2d_fused x=1060,264,2,2 out=16", "norm measure"},
        {"conv2d_fused x=121,520,1,2 out=840", "norm relu"},
        {"chain x=31,72,24,17 out=8", "norm ncrelu measure"},
        {"chain x=31,24,24,17 out=16", "norm gelu twice measure"},
        {"chain x=31,16,24,17 y=24 out=24", "norm relu scaled"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        char text[CASE_TEXT];
        snprintf(text, sizeof text, "%s kernel=3 padding=1 %s", cases[i][0], cases[i][1]);
        expect_agreement("bf16,f16", NULL, text);
    }
}

Test(cuda, conv_of_stems) {
    expect_agreement_of_stems();
}

Test(cuda, conv_of_stems_without_hopper) {
    setenv("FG_CUDA_PORTABLE", "1", 1);
    expect_agreement_of_stems();
}

/* Images that end between two strides, and a gradient that is added to another */
Test(cuda, conv_of_subsampled_pixels) {
    static const char *const cases[] = {
        "conv2d_fused x=29,264,37,36 out=520 kernel=1 stride=2 measure running",
        "conv2d_fused x=3,13,10,11 out=7 kernel=1 stride=3,1 bias layouts=o",
        "chain x=5,64,17,18 out=128 kernel=1 stride=2 measure twice",
        "chain x=3,13,10,11 out=7 kernel=1 stride=1,4 twice",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("f32,bf16", NULL, cases[i]);
}

/* Bands that cross images, skip rows or start inside a pack, and windows whose channels fill packs */
Test(cuda, conv_of_gathered_rows) {
    static const char *const cases[] = {
        "conv2d_fused x=40,3,9,7 out=20 kernel=3 stride=2 padding=2 measure constant=0",
        "conv2d_fused x=64,5,14,3 out=12 kernel=2,3 stride=5,1 padding=0,1 measure constant=0",
        "conv2d_fused x=8,3,101,131 out=40 kernel=5,3 dilation=3,1 padding=6,1 measure constant=0",
        "conv2d_fused x=24,24,41,39 out=32 kernel=3,5 stride=1,2 padding=1,2 norm relu measure",
        "conv2d_fused x=5,72,23,21 out=56 kernel=3 dilation=2 padding=2 measure constant=0",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("bf16,f16", NULL, cases[i]);
}

/* Groups that become one, groups that become fewer, and groups that stay */
Test(cuda, conv_of_merged_groups) {
    static const char *const cases[] = {
        "conv2d_fused x=2,64,13,12 groups=16 kernel=3 padding=1 norm relu measure",
        "conv2d_fused x=2,384,9,8 out=192 groups=24 kernel=3 padding=1 bias",
        "conv2d_fused x=2,120,9,8 out=240 groups=3 kernel=1 norm relu measure",
        "conv2d_fused x=2,320,9,8 groups=5 kernel=3 stride=2",
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("f32,tf32,bf16", NULL, cases[i]);
}

/* The columns of a batch, those of one image, and Winograd's transforms outgrow the workspace. */
Test(cuda, conv_in_pieces) {
    static const char *const cases[] = {
        "conv2d x=5,4,200,200 out=2 kernel=5 padding=2",
        "conv2d x=2,4,900,500 out=4 groups=2 kernel=5,7 stride=3,1 padding=4,1 dilation=2,1",
        "conv2d x=19,16,222,225 out=17 kernel=3 padding=0,2",
    };
    setenv("FG_CUDNN", "0", 1);
    for (size_t i = 0; i < COUNT(cases); i++)
        expect_agreement("f64,f32", NULL, cases[i]);
}
