/* The GPU's plan of a convolution, for cards that need not be here. It is the library's own plan.c, which needs no
 * CUDA, compiled once more. */
#include "cuda/conv/plan.h"
#include "cases.h"
#include "cuda/conv/stem.h"
#include "support.h"
#include <stdio.h>
#include <string.h>

/* A block's shared memory is that of the CUDA Programming Guide and the tuning guides. */
enum { T4, A100, RTX_3090, RTX_4090, H100, H100_WITHOUT_90A, RTX_5090, CARDS };
static const fgi_card cards[CARDS] = {
    [T4] = {75, 40, 64 << 10, .has_cudnn = true},
    [A100] = {80, 108, 163 << 10, .has_cudnn = true},
    [RTX_3090] = {86, 82, 99 << 10, .has_cudnn = true},
    [RTX_4090] = {89, 128, 99 << 10, .has_cudnn = true},
    [H100] = {90, 132, 227 << 10, .hopper = true, .has_cudnn = true},
    [H100_WITHOUT_90A] = {90, 132, 227 << 10, .has_cudnn = true},
    [RTX_5090] = {120, 170, 99 << 10, .has_cudnn = true},
};

static _Alignas(16) char memory[32]; /* a plan reads none of it */

/* ---- Arguments, as ops/conv.c makes them ---- */

static int along(case_list list, int axis, int otherwise) {
    return list.rank == 0 ? otherwise : (int)list.dims[axis < list.rank ? axis : 0];
}

static fgi_axis axis_of(const op_case *c, int axis) {
    fgi_axis a = {c->x.dims[2 + axis],        0,
                  along(c->kernel, axis, 1),  along(c->stride, axis, 1),
                  along(c->padding, axis, 0), along(c->dilation, axis, 1)};
    a.out = (a.in + 2 * (int64_t)a.padding - fgi_extent(&a)) / a.stride + 1;
    return a;
}

enum { GATE = 1, ADDS = 2 }; /* what a convolution's case cannot say */

static fgi_conv_args forward_of(const op_case *c, fg_dtype dtype, int extras) {
    const int64_t out = c->in[CASE_Y].shape.dims[0], groups = c->x.dims[1] / c->in[CASE_Y].shape.dims[1];
    return (fgi_conv_args){
        .dtype = dtype,
        .window = {c->x.dims[0], c->x.dims[1], axis_of(c, 0), axis_of(c, 1)},
        .out_channels = out,
        .groups = groups,
        .x = memory + (c->layouts[CASE_X] == 'o' ? fg_dtype_size(dtype) : 0),
        .norm = {.mean = c->norm ? memory : NULL, .activation = {c->activation, 0}, .adds = extras & ADDS},
        .weight = memory,
        .bias = c->bias ? memory : NULL,
        .z = memory,
        .moments = {.mean = c->measure ? memory : NULL},
        .gate = {extras & GATE ? memory : NULL, c->x.dims[2] * c->x.dims[3], NULL}};
}

enum { DX = 1, D_WEIGHT = 2, MOMENTS = 4, ALL = DX | D_WEIGHT | MOMENTS }; /* which gradients there are */

static fgi_conv_args backward_of(fgi_conv_args args, const fgi_conv_plan *forward, int gradients) {
    const bool moments = args.moments.mean && gradients & MOMENTS;
    args.stash = forward->stash.weight_bytes + forward->stash.input_bytes > 0 ? memory : NULL;
    args.has_bias = args.bias != NULL;
    args.bias = NULL;
    args.z = moments ? memory : NULL;
    args.moments = (fgi_moments){.mean = args.z, .d_mean = args.z};
    args.dz = memory;
    args.dx = gradients & DX ? memory : NULL;
    args.gate.d_values = args.gate.values ? args.dx : NULL;
    args.d_weight = gradients & D_WEIGHT ? memory : NULL;
    return args;
}

/* ---- What every plan must hold to. Each returns the rule that is broken, or NULL. ---- */

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return #condition;                                                                                         \
    } while (0)

static bool is_library(fgi_conv_method method) {
    return method == FGI_CONV_WINOGRAD || method == FGI_CONV_CUDNN || method == FGI_CONV_IM2COL;
}

static bool is_plain(fgi_conv_method method) {
    return is_library(method) || method == FGI_CONV_ANY_WINDOW;
}

static bool needs_hopper(fgi_conv_method method) {
    return method == FGI_CONV_WIDE || method == FGI_CONV_WIDE_WEIGHT || method == FGI_CONV_TRANSPOSED ||
           method == FGI_CONV_GRAM || method == FGI_CONV_STRIDED || method == FGI_CONV_HALO ||
           method == FGI_CONV_DENSE_WEIGHT;
}

static const char *kernel_fault(const fgi_conv_args *args, const fgi_card *card, const fgi_conv_plan *plan,
                                const fgi_conv_kernel *kernel) {
    const fgi_conv_method method = kernel->method;
    const bool backward = args->dz != NULL, fuses_norm = args->norm.mean && !plan->norm_pass;
    const bool smooth = fuses_norm && fgi_needs_smooth_class(args), fuses_gate = fuses_norm && args->gate.values;
    const bool aligned = (uintptr_t)args->x % 16 == 0 || plan->norm_pass || plan->in_channels > args->window.channels;
    if (method == FGI_CONV_NONE)
        return NULL;
    REQUIRE(kernel->shared_bytes <= card->max_shared_bytes);
    REQUIRE(is_plain(method) == (kernel->shared_bytes == 0));
    REQUIRE(fgi_is_depthwise(args) == (method == FGI_CONV_SLIDING || method == FGI_CONV_ANY_WINDOW));
    if (is_plain(method)) { /* a wide or halo kernel beside it may have seen to these */
        REQUIRE(!fuses_norm || plan->dx.method == FGI_CONV_WIDE || plan->dx.method == FGI_CONV_HALO);
        REQUIRE(!args->moments.mean || plan->moments_pass || plan->d_weight.method == FGI_CONV_WIDE_WEIGHT ||
                plan->d_weight.method == FGI_CONV_DENSE_WEIGHT);
    }
    REQUIRE(!fuses_gate || method == FGI_CONV_FUSED || method == (backward ? FGI_CONV_TRANSPOSED : FGI_CONV_WIDE));
    if (kernel->adds) { /* the kernel writes the arguments' own dx */
        REQUIRE(kernel == &plan->dx && args->norm.adds && !plan->norm_pass &&
                plan->in_channels == args->window.channels);
        REQUIRE(!fgi_is_depthwise(args) && method != FGI_CONV_WINOGRAD && method != FGI_CONV_TRANSPOSED);
        REQUIRE(method != FGI_CONV_IM2COL || fgi_is_pointwise(&args->window));
        REQUIRE(method != FGI_CONV_FUSED || plan->in_channels % 8 == 0);
    }
    if (method == FGI_CONV_SLIDING) {
        const fgi_sliding_shape shape = fgi_sliding_shape_at(kernel->shape);
        REQUIRE(args->dtype != FG_F64 && shape.kernel == args->window.h.kernel &&
                shape.stride == args->window.w.stride);
        REQUIRE(smooth == (shape.fusion == FGI_FUSES_SMOOTH));
        REQUIRE(shape.fusion != FGI_FUSES_NOTHING || !(fuses_norm || args->moments.mean));
        REQUIRE(aligned || !shape.in_packs);
        const int lanes = (int)plan->in_channels / fgi_sliding_layout_of(shape, backward, 2).channels;
        REQUIRE(!kernel->whole_pixels || (shape.in_packs && lanes <= FGI_SLIDING_THREADS));
    }
    if (method == FGI_CONV_FUSED) {
        const int64_t depth = plan->in_channels * args->window.h.kernel * args->window.w.kernel;
        REQUIRE(card->arch >= 80 && fg_dtype_size(args->dtype) == 2 && plan->groups == 1);
        const bool sees_norm = fuses_norm && plan->dx.method != FGI_CONV_HALO;
        REQUIRE(fgi_fused_is_compiled(backward, card->hopper, smooth && sees_norm, kernel->width, kernel->slice));
        REQUIRE(kernel->width >= (backward ? plan->out_channels : depth));
        REQUIRE(fgi_is_pointwise(&args->window) || (!sees_norm && kernel != &plan->dx));
        REQUIRE(!smooth || (aligned && plan->in_channels % 8 == 0 && plan->out_channels % 8 == 0));
    }
    if (method == FGI_CONV_STEM) {
        REQUIRE(card->arch >= 80 && fg_dtype_size(args->dtype) == 2 && !args->norm.mean && !args->dx && aligned);
        REQUIRE(fgi_conv_depth(args) <= 8 * (int64_t)FGI_STEM_MAX_WINDOW_PACKS && args->out_channels % 8 == 0);
    }
    if (method == FGI_CONV_TRANSPOSED) {
        REQUIRE(kernel->width >= (backward ? plan->out_channels : plan->in_channels));
        REQUIRE(kernel->width <= 64 * FGI_TRANSPOSED_MAX_PANELS && !plan->norm_pass);
        REQUIRE(kernel->slice <= 64 * fgi_transposed_max_groups(backward, kernel->width / 64));
        REQUIRE(backward ? args->dx && args->d_weight : !smooth);
    }
    if (method == FGI_CONV_DENSE_WEIGHT) {
        const fgi_axis h = args->window.h, w = args->window.w;
        REQUIRE(h.kernel == 3 && w.kernel == 3 && h.stride * w.stride * h.dilation * w.dilation == 1);
        REQUIRE(h.out == h.in && w.out == w.in && plan->groups == 1 && kernel == &plan->d_weight);
    }
    if (method == FGI_CONV_GRAM || method == FGI_CONV_STRIDED) {
        REQUIRE(!smooth && !plan->norm_pass && !plan->moments_pass && (!backward || (args->dx && args->d_weight)));
        REQUIRE(kernel->width >= (method == FGI_CONV_GRAM ? plan->in_channels : plan->out_channels));
        REQUIRE(method != FGI_CONV_GRAM || (args->dtype == FG_BF16 && args->moments.d_mean && !args->has_bias));
    }
    if (method == FGI_CONV_HALO) {
        const fgi_axis h = args->window.h, w = args->window.w;
        REQUIRE(h.stride * w.stride * h.dilation * w.dilation == 1 && h.padding < h.kernel && w.padding < w.kernel);
        REQUIRE(plan->groups == 1 && kernel != &plan->d_weight && (!backward || kernel->adds == args->norm.adds));
    }
    if (needs_hopper(method)) {
        REQUIRE(card->hopper && fg_dtype_size(args->dtype) == 2);
        REQUIRE(fgi_is_pointwise(&args->window) ==
                (method != FGI_CONV_STRIDED && method != FGI_CONV_HALO && method != FGI_CONV_DENSE_WEIGHT));
        REQUIRE(((uintptr_t)args->x % 16 == 0 || (method == FGI_CONV_HALO && plan->norm_pass)) &&
                args->window.channels % 8 == 0 && args->out_channels % 8 == 0);
        REQUIRE(method != FGI_CONV_WIDE || !backward || kernel->adds == args->norm.adds);
        /* The worst tile starts at an image's last row. */
        REQUIRE(!fuses_gate || backward || 1 + fgi_pieces(FGI_WIDE_ROWS - 1, args->gate.pixels) <= FGI_WIDE_MAX_IMAGES);
    }
    REQUIRE(method != FGI_CONV_CUDNN || (card->has_cudnn && aligned));
    REQUIRE(method != FGI_CONV_WINOGRAD || (args->dtype == FG_F32 && !card->allows_tf32));
    if (kernel != &plan->d_weight) {
        REQUIRE(plan->rounds_weight == (fg_dtype_size(args->dtype) == 2 &&
                                        (is_library(method) || method == FGI_CONV_WIDE || method == FGI_CONV_HALO)));
        REQUIRE(plan->bias_pass == (args->bias && is_library(method)));
    }
    return NULL;
}

static size_t methods_seen[CARDS][FGI_CONV_IM2COL + 1];

static const char *plan_fault(const fgi_conv_args *args, const fgi_card *card, const fgi_conv_plan *plan) {
    REQUIRE(!plan->z.method == (args->dz != NULL));
    REQUIRE(!plan->dx.method == !args->dx && !plan->d_weight.method == !args->d_weight);
    REQUIRE(args->norm.mean || !plan->norm_pass);
    REQUIRE(args->moments.mean || !plan->moments_pass);
    const char *fault = kernel_fault(args, card, plan, &plan->z);
    fault = fault ? fault : kernel_fault(args, card, plan, &plan->dx);
    return fault ? fault : kernel_fault(args, card, plan, &plan->d_weight);
}

static bool same_stash(const fgi_conv_plan *a, const fgi_conv_plan *b) {
    return a->stash.weight_bytes == b->stash.weight_bytes && a->stash.input_bytes == b->stash.input_bytes;
}

/* Forward, and every backward that may follow it */
static const char *step_fault(const fgi_conv_args *args, const fgi_card *card, size_t seen[]) {
    const fgi_conv_plan forward = fgi_plan_conv_forward(args, card);
    const char *fault = plan_fault(args, card, &forward);
    seen[forward.z.method]++;
    /* Forward writes all that it keeps. It is asked for the size before cuDNN is, so that must not matter. */
    REQUIRE(!forward.stash.weight_bytes || forward.rounds_weight);
    REQUIRE(!forward.stash.input_bytes || forward.norm_pass);
    fgi_card other = *card;
    other.has_cudnn = !card->has_cudnn;
    const fgi_conv_plan with_other = fgi_plan_conv_forward(args, &other);
    REQUIRE(same_stash(&forward, &with_other));
    for (int gradients = DX; gradients <= ALL && !fault; gradients++) {
        if (gradients == MOMENTS || (gradients & MOMENTS && !args->moments.mean))
            continue;
        const fgi_conv_args back = backward_of(*args, &forward, gradients);
        const fgi_conv_plan backward = fgi_plan_conv_backward(&back, card);
        REQUIRE(same_stash(&forward, &backward) && forward.groups == backward.groups);
        fault = plan_fault(&back, card, &backward);
        seen[backward.d_weight.method]++;
    }
    return fault;
}

/* On every card, in every type */
static void check_everywhere(const op_case *c, int extras) {
    const fg_dtype types[] = {FG_F32, FG_F32, FG_F64, FG_BF16, FG_F16};
    for (size_t i = 0; i < CARDS * COUNT(types); i++) {
        const size_t which = i / COUNT(types), type = i % COUNT(types);
        fgi_card card = cards[which];
        card.allows_tf32 = type == 1;
        card.has_cudnn = types[type] != FG_F16; /* a plan treats f16 as it does bf16 */
        fgi_conv_args args = forward_of(c, types[type], extras);
        if (!args.norm.mean || !fgi_is_pointwise(&args.window) || args.groups > 1)
            args.gate = (fgi_gate){0};
        const char *const fault = step_fault(&args, &card, methods_seen[which]);
        if (fault)
            cr_assert_fail("%s (norm %d, activation %d, bias %d, measure %d, extras %d), in %s on card %zu: %s",
                           c->text, c->norm, c->activation, c->bias, c->measure, extras, fg_dtype_name(types[type]),
                           which, fault);
    }
}

static bool same_shape(fg_shape a, fg_shape b) {
    return a.rank == b.rank && memcmp(a.dims, b.dims, (size_t)a.rank * sizeof *a.dims) == 0;
}

/* With no norm and with either class, and each of those with and without a bias, moments, and an aligned x. The gate
 * and `adds` take turns. */
static void check_every_fusion(const char *text) {
    static op_case last; /* the table has runs of rows that differ only in those */
    static int turn;
    op_case c;
    cr_assert(case_parse(text, &c), "%s", text);
    if (strncmp(c.op->name, "conv2d", 6) != 0 ||
        (same_shape(c.x, last.x) && same_shape(c.in[CASE_Y].shape, last.in[CASE_Y].shape)))
        return;
    last = c;
    for (int i = 0; i < 3 * 2 * 2 * 2; i++) {
        c.bias = i & 1, c.measure = i & 2, c.layouts[CASE_X] = i & 4 ? 'o' : 'c';
        c.norm = i >= 8, c.activation = i >= 16 ? FG_SILU : FG_RELU6;
        check_everywhere(&c, turn++ % 5 % 4);
    }
}

Test(plan, fits_every_card_on_the_case_table) {
    char text[CASE_TEXT];
    for (case_set set = CASES_SMALL; set <= CASES_LARGE; set++)
        for (size_t i = 0; i < (set == CASES_RANDOM || set == CASES_MEDIUM ? 100 : SIZE_MAX) && case_at(set, i, text);
             i++)
            check_every_fusion(text);
    cr_expect_gt(methods_seen[H100][FGI_CONV_FUSED], 0);
}

Test(plan, fits_every_card_on_the_layers_of_networks) {
    /* The widths of the MobileNets, EfficientNet, ResNet and ConvNeXt, and an odd one */
    const int widths[] = {3, 16, 32, 64, 72, 128, 144, 256, 512, 672, 1001, 1152, 3072};
    const char *const windows[] = {
        "kernel=3 padding=1", "kernel=3 stride=2 padding=1", "kernel=5 padding=2", "kernel=5 stride=2 padding=2",
        "kernel=7 padding=3", "kernel=7 stride=2 padding=3", "kernel=4 stride=4"};
    char text[CASE_TEXT];
    for (size_t i = 0; i < COUNT(widths) * COUNT(widths); i++) {
        const int in = widths[i / COUNT(widths)], out = widths[i % COUNT(widths)], side = 7 << i % 5;
        const char *const window = windows[i % COUNT(windows)];
        snprintf(text, sizeof text, "conv2d_fused x=%d,%d,%d,%d out=%d kernel=1", i % 3 ? 256 : 1, in, side, side, out);
        check_every_fusion(text);
        snprintf(text, sizeof text, "conv2d_fused x=64,%d,%d,%d out=%d groups=%d %s", in, side, side, i % 2 ? out : in,
                 i % 2 ? 1 : in, window);
        check_every_fusion(text);
    }
    check_every_fusion("conv2d_fused x=64,3,224,224 out=16 kernel=3 stride=2 padding=1");
    check_every_fusion("conv2d_fused x=64,32,56,56 out=96 kernel=3 stride=2 padding=1");
    check_every_fusion("conv2d_fused x=64,64,56,56 out=384 kernel=1");
    /* So the rules were tried on every method that each card has. */
    for (int card = 0; card < CARDS; card++)
        for (fgi_conv_method method = FGI_CONV_SLIDING; method <= FGI_CONV_IM2COL; method++) {
            const bool has_it = needs_hopper(method)
                                    ? card == H100
                                    : (method != FGI_CONV_FUSED && method != FGI_CONV_STEM) || card != T4;
            cr_expect_eq(methods_seen[card][method] > 0, has_it, "card %d, method %d", card, method);
        }
}

/* ---- Some choices ---- */

static void describe(const fgi_conv_plan *plan, bool adds, char *text, size_t size) {
    static const char *const names[] = {"",      "sliding ",     "fused ",        "gram ",       "strided ",
                                        "wide ", "wide-weight ", "dense-weight ", "transposed ", "halo ",
                                        "stem ", "any-window ",  "winograd ",     "cudnn ",      "im2col "};
    snprintf(text, size, "%s%s%s%s%s%s%s", names[plan->z.method], names[plan->dx.method], names[plan->d_weight.method],
             plan->norm_pass ? "+norm " : "", plan->bias_pass ? "+bias " : "", plan->moments_pass ? "+moments " : "",
             adds && !plan->dx.adds ? "+add " : "");
    text[strlen(text) - 1] = '\0';
}

Test(plan, makes_the_expected_choices) {
    static const struct {
        int card;
        fg_dtype dtype;
        const char *layer, *forward, *backward; /* the methods of z, or of dx and d_weight; then the passes */
        int extras;
    } rows[] = {
        {T4, FG_F16, "x=256,128,56,56 groups=128 kernel=3 padding=1 norm relu6 measure", "sliding", "sliding sliding",
         0},
        {T4, FG_F32, "x=256,240,28,28 groups=240 kernel=5 stride=2 padding=2 norm silu measure", "sliding",
         "sliding sliding", 0},
        {H100, FG_BF16, "x=256,72,56,56 groups=72 kernel=3 padding=1 norm hard_swish measure", "sliding",
         "sliding sliding", 0},
        {H100, FG_BF16, "x=64,96,56,56 groups=96 kernel=7 padding=3 norm gelu measure", "sliding +norm",
         "sliding sliding +norm", 0},
        {H100, FG_BF16, "x=64,16,56,56 out=32 groups=16 kernel=3 padding=1 norm relu measure", "sliding +norm",
         "sliding sliding +norm", 0},
        {H100, FG_F64, "x=8,32,28,28 groups=32 kernel=3 padding=1 norm relu measure bias", "any-window +norm +moments",
         "any-window any-window +norm +moments", 0},
        {H100, FG_BF16, "x=256,128,56,56 out=128 kernel=1 norm relu6 measure", "fused", "fused fused", 0},
        {H100, FG_BF16, "x=256,144,56,56 out=24 kernel=1 norm silu measure", "fused", "transposed transposed", 0},
        {RTX_4090, FG_F16, "x=256,32,112,112 out=16 kernel=1 norm silu measure", "fused", "fused fused", 0},
        {RTX_5090, FG_BF16, "x=256,64,56,56 out=128 kernel=1 norm relu6 measure", "fused", "fused fused", 0},
        {H100, FG_BF16, "x=256,58,28,28 out=58 kernel=1 norm relu measure", "fused", "fused fused", 0},
        {H100, FG_BF16, "x=256,58,28,28 out=58 kernel=1 norm silu measure", "fused +norm", "fused fused +norm", 0},
        {T4, FG_F16, "x=256,128,56,56 out=128 kernel=1 norm relu6 measure bias", "im2col +norm +bias +moments",
         "im2col im2col +norm +moments", 0},
        {H100, FG_BF16, "x=256,512,14,14 out=512 kernel=1 norm relu6 measure", "wide", "wide wide-weight", 0},
        {H100, FG_BF16, "x=256,512,14,14 out=512 kernel=1 norm gelu measure", "wide", "wide wide-weight", 0},
        {H100, FG_BF16, "x=256,1024,7,7 out=1024 kernel=1 norm relu6 measure", "wide", "wide im2col +moments", 0},
        {H100, FG_BF16, "x=256,512,14,14 out=512 kernel=1 norm relu6 measure layouts=o", "im2col +norm +moments",
         "im2col im2col +norm +moments", 0},
        {A100, FG_BF16, "x=256,512,14,14 out=512 kernel=1 norm relu6 measure", "im2col +norm +moments",
         "im2col im2col +norm +moments", 0},
        {H100, FG_BF16, "x=256,3,224,224 out=32 kernel=3 stride=2 padding=1 measure", "stem", "im2col fused +moments",
         0},
        {A100, FG_BF16, "x=128,128,28,28 out=128 kernel=3 padding=1 norm relu measure", "cudnn +norm +moments",
         "cudnn cudnn +norm +moments", 0},
        {H100, FG_BF16, "x=128,128,28,28 out=128 kernel=3 padding=1 norm relu measure", "halo", "halo dense-weight",
         ADDS},
        {H100, FG_BF16, "x=2000,256,7,7 out=256 kernel=3 padding=1 norm gelu measure", "halo +norm",
         "halo dense-weight", 0},
        {H100, FG_BF16, "x=256,512,7,7 out=512 kernel=3 padding=1 norm relu measure", "halo",
         "halo dense-weight +moments", 0},
        {H100, FG_BF16, "x=4,256,64,64 out=256 kernel=3 padding=1 measure", "halo", "halo cudnn +moments", 0},
        {A100, FG_BF16, "x=128,32,32,32 out=32 kernel=3 padding=1", "cudnn", "cudnn fused", 0},
        {RTX_3090, FG_F32, "x=128,128,28,28 out=128 kernel=3 padding=1", "winograd", "winograd winograd", 0},
        {H100, FG_BF16, "x=256,72,28,28 out=40 kernel=1 norm relu measure", "fused", "transposed transposed", GATE},
        {A100, FG_BF16, "x=256,184,14,14 out=40 kernel=1 norm silu measure", "fused", "fused fused", GATE},
        {H100, FG_BF16, "x=256,480,14,14 out=112 kernel=1 norm hard_swish measure", "wide", "transposed transposed",
         GATE},
        {H100, FG_BF16, "x=256,1152,7,7 out=320 kernel=1 norm silu measure", "wide", "im2col im2col +norm +moments",
         GATE},
        {H100, FG_BF16, "x=256,96,3,3 out=24 kernel=1 norm silu measure", "fused +norm", "fused fused +norm", GATE},
        {H100, FG_BF16, "x=256,24,56,56 out=144 kernel=1 measure", "transposed", "gram gram", ADDS},
        {H100, FG_BF16, "x=256,24,56,56 out=144 kernel=1 measure bias", "transposed", "fused fused", ADDS},
        {H100, FG_F16, "x=256,32,56,56 out=96 kernel=3 stride=2 padding=1 norm relu measure", "strided",
         "strided strided", 0},
        {H100, FG_BF16, "x=128,2048,7,7 out=512 kernel=1 measure", "wide", "im2col im2col +moments", ADDS},
        {H100, FG_BF16, "x=128,96,56,56 groups=96 kernel=7 padding=3", "sliding", "sliding sliding +add", ADDS},
        {H100, FG_BF16, "x=256,96,14,14 out=576 kernel=1 measure", "transposed", "im2col wide-weight", ADDS},
        {H100, FG_BF16, "x=256,960,7,7 out=160 kernel=1 norm relu6 measure", "wide", "transposed transposed +moments",
         0},
        {H100, FG_BF16, "x=128,256,56,56 out=512 kernel=1 stride=2", "im2col", "im2col im2col +add", ADDS},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        char text[CASE_TEXT];
        op_case c;
        snprintf(text, sizeof text, "conv2d_fused %s", rows[i].layer);
        cr_assert(case_parse(text, &c), "%s", text);
        const fgi_conv_args args = forward_of(&c, rows[i].dtype, rows[i].extras);
        const fgi_conv_plan forward = fgi_plan_conv_forward(&args, &cards[rows[i].card]);
        describe(&forward, false, text, sizeof text);
        cr_expect_str_eq(text, rows[i].forward, "%s: forward is %s", c.text, text);
        const fgi_conv_args back = backward_of(args, &forward, ALL);
        const fgi_conv_plan backward = fgi_plan_conv_backward(&back, &cards[rows[i].card]);
        describe(&backward, back.norm.adds, text, sizeof text);
        cr_expect_str_eq(text, rows[i].backward, "%s: backward is %s", c.text, text);
    }
}
