/* The random rows of the case table: row i is a function of i alone. No two draws share an expression, so
 * that every compiler makes them in the same order. */
#include "cases.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef struct {
    uint64_t state;
    bool medium;
    char *text;
    const char *layouts; /* to choose from */
    int64_t positions;   /* of the last convolution's window, over all images */
} dice;

static int between(dice *d, int low, int high) {
    return low + (int)(case_random(&d->state) % (uint64_t)(high - low + 1));
}

static bool one_in(dice *d, int n) {
    return between(d, 1, n) == 1;
}

#define ONE_OF(d, ...)                                                                                                 \
    ((const int[]){__VA_ARGS__}[between(d, 0, (int)(sizeof((int[]){__VA_ARGS__}) / sizeof(int)) - 1)])

__attribute__((format(printf, 2, 3))) static void say(dice *d, const char *format, ...) {
    const size_t used = strlen(d->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(d->text + used, CASE_TEXT - used, format, arguments);
    va_end(arguments);
}

static void say_list(dice *d, const char *name, case_list list) {
    say(d, " %s=", name);
    for (int i = 0; i < list.rank; i++)
        say(d, "%s%" PRId64, i ? "," : "", list.dims[i]);
}

static bool maybe(dice *d, int n, const char *words) {
    const bool chosen = one_in(d, n);
    if (chosen)
        say(d, " %s", words);
    return chosen;
}

static int batch(dice *d) {
    return between(d, 1, d->medium ? 4 : 3);
}

static int channels(dice *d) {
    if (d->medium)
        return one_in(d, 5) ? between(d, 9, 70) : ONE_OF(d, 8, 16, 24, 32, 48, 64, 72, 96, 128);
    return one_in(d, 5) ? ONE_OF(d, 8, 16, 17) : between(d, 1, 5);
}

static fg_shape any_shape(dice *d, int least_rank, int least_size) {
    fg_shape shape = {.rank = between(d, least_rank, 4)};
    const int most = (d->medium ? (const int[]){1, 5000, 200, 35, 16} : (const int[]){1, 70, 12, 6, 4})[shape.rank];
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = between(d, least_size, most);
    return shape;
}

static fg_shape say_x(dice *d, int least_rank) {
    const fg_shape x = any_shape(d, least_rank, 1);
    say_list(d, "x", x);
    return x;
}

/* Says it as a negative number half of the time. */
static int say_axis(dice *d, int rank) {
    const int axis = between(d, -rank, rank - 1);
    say(d, " axes=%d", axis);
    return (axis + rank) % rank;
}

/* A shape that broadcasts to this one. */
static fg_shape narrowed(dice *d, fg_shape shape) {
    const int dropped = one_in(d, 3) ? between(d, 0, shape.rank) : 0;
    fg_shape narrow = {.rank = shape.rank - dropped};
    for (int axis = 0; axis < narrow.rank; axis++)
        narrow.dims[axis] = one_in(d, 3) ? 1 : shape.dims[axis + dropped];
    return narrow;
}

/* ---- Windows ---- */

typedef enum { CONVOLVING, MAX_POOLING, AVERAGING } window_kind;

/* Says a window and an image x that it fits, without the batch if that is 0. */
static void say_window(dice *d, window_kind kind, int images, int depth) {
    case_list kernel = {.rank = 2}, stride = kernel, padding = kernel, dilation = kernel;
    const bool usual = between(d, 0, 9) < (d->medium ? 7 : 3);
    const int usual_kernel = d->medium ? ONE_OF(d, 1, 1, 3, 3, 3, 5, 7) : ONE_OF(d, 1, 3, 3),
              usual_stride = ONE_OF(d, 1, 1, 2);
    int size[2];
    d->positions = images;
    for (int axis = 0; axis < 2; axis++) {
        const int k = usual ? usual_kernel : ONE_OF(d, 1, 2, 2, 3, 3, 4, 5);
        const int spacing = usual || kind == AVERAGING ? 1 : ONE_OF(d, 1, 1, 2, 3);
        const int pad = usual ? k / 2 : between(d, 0, kind == CONVOLVING ? k : k / 2);
        const int reach = spacing * (k - 1) + 1;
        /* A pooling window must not fall between the pixels. */
        const int least = reach - 2 * pad > 1 ? reach - 2 * pad : 1, margin = kind == MAX_POOLING ? spacing - 1 : 0;
        kernel.dims[axis] = k, padding.dims[axis] = pad, dilation.dims[axis] = spacing;
        stride.dims[axis] = usual ? usual_stride : ONE_OF(d, 1, 1, 2, 2, 3);
        size[axis] = least + margin + between(d, 0, d->medium ? (k > 3 ? 12 : 20) : 5);
        d->positions *= (size[axis] + 2 * pad - reach) / stride.dims[axis] + 1;
    }
    say_list(d, "x", images ? FG_SHAPE(images, depth, size[0], size[1]) : FG_SHAPE(depth, size[0], size[1]));
    kernel.rank = stride.rank = padding.rank = usual ? 1 : 2;
    say_list(d, "kernel", kernel);
    if (kind == CONVOLVING || !one_in(d, 4))
        say_list(d, "stride", stride);
    say_list(d, "padding", padding);
    if (dilation.dims[0] * dilation.dims[1] > 1)
        say_list(d, "dilation", dilation);
}

static void say_depthwise(dice *d, bool with_groups) {
    const int depth = channels(d);
    say_window(d, CONVOLVING, batch(d), depth);
    say(d, " out=%d", depth * ONE_OF(d, 1, 1, 1, 1, 2, 3));
    if (with_groups)
        say(d, " groups=%d", depth);
    maybe(d, 3, "bias");
}

static void depthwise(dice *d) {
    say_depthwise(d, one_in(d, 4));
}

static void conv(dice *d) {
    const int groups = ONE_OF(d, 1, 1, 1, 2, 3), in = channels(d), out = channels(d);
    const int share = d->medium ? groups : 1;
    say_window(d, CONVOLVING, d->medium ? between(d, 1, 2) : batch(d), in / share * groups);
    say(d, " out=%d groups=%d", out / share * groups, groups);
    maybe(d, 3, "bias");
}

static const case_op *any_activation(dice *d) {
    return case_activation_at((size_t)between(d, 0, (int)case_activation_count() - 1));
}

static void say_norm(dice *d) {
    if (!one_in(d, 5)) {
        const case_op *activation = any_activation(d);
        say(d, " %s", activation->name);
        if (activation->with_number)
            maybe(d, 2, "slope=-0.3");
    }
    maybe(d, 6, "bare");
    maybe(d, 4, "p=0.1");
}

/* Running statistics need two values a channel, so they come with two images or more. The variance of just two values
 * that were rounded twice, as a GPU rounds norm(x) and then z, can be off by more than the tolerance. */
static void fused_conv(dice *d) {
    if (one_in(d, 2))
        conv(d);
    else
        say_depthwise(d, true);
    if (!one_in(d, 3)) {
        say(d, " norm");
        say_norm(d);
    }
    if (!one_in(d, 3) && !(d->positions == 2 && strstr(d->text, " norm"))) {
        say(d, " measure");
        if (!strstr(d->text, " x=1,") && maybe(d, 2, "running"))
            maybe(d, 2, "q=0.3");
    }
}

static void involution(dice *d) {
    const int groups = between(d, 1, d->medium ? 5 : 3);
    const int width = d->medium ? ONE_OF(d, 4, 8, 16, 16, 16, 17, 32) : ONE_OF(d, 1, 2, 3, 4, 16);
    say_window(d, CONVOLVING, batch(d), groups * width);
    say(d, " groups=%d", groups);
    maybe(d, 3, "bias");
}

static void columns(dice *d) {
    const int images = between(d, 0, 2);
    say_window(d, CONVOLVING, images, channels(d));
}

static void say_pool(dice *d, window_kind kind) {
    const int images = batch(d);
    say_window(d, kind, images, channels(d));
    maybe(d, 2, "ceil");
}

static void max_pool(dice *d) {
    say_pool(d, MAX_POOLING);
}
static void avg_pool(dice *d) {
    say_pool(d, AVERAGING);
}

static void adaptive_pool(dice *d) {
    say_list(d, "x", any_shape(d, 4, 1));
    say(d, " size=%d", between(d, 1, 5));
    say(d, ",%d", between(d, 1, 5));
}

/* ---- Norms. With few values a channel, or repeated ones, batch norm's gradient cancels to nothing. ---- */

static void say_rows_and_channels(dice *d) {
    fg_shape x = any_shape(d, 2, 2);
    x.dims[0] += x.rank < 4 ? 8 : 1;
    x.dims[1] = channels(d);
    say_list(d, "x", x);
}

/* What layer norm and group norm share */
static void say_affine(dice *d) {
    if (!maybe(d, 4, "bare"))
        maybe(d, 2, "bias");
    maybe(d, 4, "p=0.1");
    d->layouts = "crtso";
}

static void moments(dice *d) {
    say_rows_and_channels(d);
    if (maybe(d, 2, "running"))
        maybe(d, 2, "q=0.3");
}

static void affine_act(dice *d) {
    say_rows_and_channels(d);
    say_norm(d);
    if (maybe(d, 2, "residual"))
        d->layouts = "crtso";
}

static void chain(dice *d) {
    enum { SUM, PRODUCT, MEAN, GATED_CONVOLUTION, MAXIMUM, ANY_CONVOLUTION };
    const int way = between(d, SUM, ANY_CONVOLUTION);
    d->layouts = "crtso";
    if (way == ANY_CONVOLUTION) {
        if (one_in(d, 2))
            conv(d);
        else
            say_depthwise(d, true);
        say(d, " twice");
    } else if (way == MAXIMUM) {
        max_pool(d);
        say(d, " maximum");
        if (d->positions > 1)
            maybe(d, 2, "measure");
        maybe(d, 2, "twice");
    } else {
        fg_shape x = any_shape(d, 4, 2);
        x.dims[1] = channels(d);
        say_list(d, "x", x);
        const int64_t images = one_in(d, 3) ? 1 : x.dims[0];
        if (way != MEAN && (way != SUM || one_in(d, 2)))
            say_list(d, "y", FG_SHAPE(images, one_in(d, 4) ? 1 : x.dims[1], 1, 1));
        say(d, way == SUM ? " residual" : way == MEAN ? " pool" : "");
        if (way == SUM)
            maybe(d, 2, "shortcut");
        if (way == GATED_CONVOLUTION)
            say(d, " kernel=1 out=%d", channels(d));
        maybe(d, 2, "twice");
    }
    if (way >= MAXIMUM && one_in(d, 2))
        return;
    say(d, " norm");
    if (!one_in(d, 4))
        say(d, " %s", any_activation(d)->name);
}

static void batch_norm(dice *d) {
    say_rows_and_channels(d);
    if (!maybe(d, 3, "eval"))
        maybe(d, 2, "running");
    maybe(d, 4, "bare");
    maybe(d, 4, "p=0.1 q=0.3");
    d->layouts = "crtso";
}

static void layer_norm(dice *d) {
    fg_shape x = any_shape(d, 1, 1);
    const int axis = say_axis(d, x.rank);
    x.dims[axis] = channels(d) + 4 * ONE_OF(d, 1, 2);
    say_list(d, "x", x);
    say_affine(d);
}

/* ---- The rest ---- */

static void unary(dice *d) {
    say_x(d, 0);
}
static void of_channels(dice *d) {
    say_x(d, 2);
}

static void with_number(dice *d) {
    say_x(d, 0);
    say(d, " p=%g", ONE_OF(d, -4, -2, -1, 1, 2, 3, 4, 6) / 2.0);
}

static void activation(dice *d) {
    const case_op *op = any_activation(d);
    say(d, "%s", op->name);
    (op->with_number ? with_number : unary)(d);
}

static void clamp(dice *d) {
    say_x(d, 0);
    say(d, " p=%d", between(d, -3, 0));
    say(d, " q=%d", between(d, 1, 3));
}

static void dropout(dice *d) {
    say_x(d, 0);
    say(d, " p=%g", between(d, 0, 7) / 8.0);
}

static void binary(dice *d) {
    const fg_shape whole = any_shape(d, 0, 1);
    say_list(d, "x", one_in(d, 3) ? narrowed(d, whole) : whole);
    say_list(d, "y", one_in(d, 2) ? narrowed(d, whole) : whole);
}

static void over_axes(dice *d) {
    const int rank = say_x(d, 1).rank, chosen = between(d, 1, (1 << rank) - 1);
    case_list axes = {0};
    for (int axis = 0; axis < rank; axis++)
        if (chosen >> axis & 1)
            axes.dims[axes.rank++] = one_in(d, 4) ? axis - rank : axis;
    say_list(d, "axes", axes);
    maybe(d, 2, "keep");
}

static void along_axis(dice *d) {
    say_axis(d, say_x(d, 1).rank);
    d->layouts = "crtso"; /* softmax's gradient of equal numbers cancels */
}

static void reshape(dice *d) {
    const fg_shape x = say_x(d, 1);
    const int64_t kept = x.dims[between(d, 0, x.rank - 1)];
    say_list(d, "y", one_in(d, 2) ? FG_SHAPE(kept, -1) : FG_SHAPE(-1, 1, kept));
}

static void transpose(dice *d) {
    const int rank = say_x(d, 1).rank;
    say_axis(d, rank);
    say(d, ",%d", between(d, -rank, rank - 1));
}

static void permute(dice *d) {
    case_list order = {.rank = say_x(d, 1).rank};
    for (int axis = 0; axis < order.rank; axis++) {
        const int other = between(d, 0, axis);
        order.dims[axis] = order.dims[other];
        order.dims[other] = axis;
    }
    say_list(d, "axes", order);
}

static void broadcast(dice *d) {
    const fg_shape whole = any_shape(d, 1, 1);
    say_list(d, "x", narrowed(d, whole));
    say_list(d, "y", whole);
}

static void slice(dice *d) {
    const fg_shape x = say_x(d, 1);
    const int length = (int)x.dims[say_axis(d, x.rank)];
    say(d, " size=%d", one_in(d, 3) ? between(d, -length - 2, -1) : between(d, 0, length / 2));
    say(d, ",%d", one_in(d, 3) ? between(d, -2, -1) : between(d, length / 2, length + 2));
    say(d, ",%d", between(d, 1, 3));
}

static void concat(dice *d) {
    fg_shape shape = say_x(d, 1);
    const int axis = say_axis(d, shape.rank);
    shape.dims[axis] = between(d, 1, 5);
    say_list(d, "y", shape);
}

static void pad(dice *d) {
    say_axis(d, say_x(d, 1).rank);
    say(d, " size=%d", between(d, 0, 3));
    say(d, ",%d", between(d, 0, 3));
    maybe(d, 2, "p=-1.5");
}

static int side(dice *d) {
    return between(d, 1, d->medium ? 150 : 9);
}

static void matmul(dice *d) {
    const int m = side(d), k = side(d), n = side(d), outer = between(d, 1, 3), inner = between(d, 1, 2);
    const fg_shape a[] = {FG_SHAPE(k), FG_SHAPE(m, k), FG_SHAPE(m, k), FG_SHAPE(inner, m, k), FG_SHAPE(outer, 1, m, k)};
    const fg_shape b[] = {FG_SHAPE(k), FG_SHAPE(k, n), FG_SHAPE(k, n), FG_SHAPE(inner, k, n), FG_SHAPE(1, inner, k, n)};
    say_list(d, "x", a[between(d, 0, 4)]);
    say_list(d, "y", b[between(d, 0, 4)]);
}

static void linear(dice *d) {
    say_x(d, 1);
    say(d, " out=%d", side(d));
    maybe(d, 2, "bias");
}

static void matrix(dice *d) {
    say(d, " x=%d", side(d));
    say(d, ",%d", one_in(d, 2) ? side(d) : channels(d));
}

static void dgmm(dice *d) {
    matrix(d);
    maybe(d, 2, "left");
}

static void cdgmm(dice *d) {
    matrix(d);
    say(d, ",2");
    maybe(d, 2, "left");
}

static void dirac(dice *d) {
    const int parts = between(d, 1, 2);
    say(d, " x=%d", channels(d));
    say(d, ",%d", parts * (1 + channels(d)));
    say(d, ",%d", ONE_OF(d, 1, 3, 3));
    say(d, ",%d size=%d", ONE_OF(d, 1, 3, 5), parts);
}

static void cross_entropy(dice *d) {
    matrix(d);
    maybe(d, 2, "p=0.2");
}

/* ---- The ops that no classifier uses ---- */

static void transposed_conv(dice *d) {
    const bool is_depthwise = one_in(d, 5);
    const int groups = is_depthwise ? channels(d) : ONE_OF(d, 1, 1, 1, 2, 3), share = d->medium ? groups : 1;
    const int in = is_depthwise ? ONE_OF(d, 1, 1, 2) : channels(d) / share,
              out = is_depthwise ? 1 : channels(d) / share;
    fg_shape x = FG_SHAPE(between(d, 1, 2), (int64_t)in * groups, 0, 0);
    case_list kernel = {.rank = 2}, stride = kernel, padding = kernel, dilation = kernel, extra = kernel;
    for (int axis = 0; axis < 2; axis++) {
        const int size = between(d, 1, d->medium ? 10 : 4), k = between(d, 1, 4), step = ONE_OF(d, 1, 2, 2, 3);
        const int spacing = ONE_OF(d, 1, 1, 1, 2, 3), most_padding = ((size - 1) * step + spacing * (k - 1)) / 2;
        x.dims[2 + axis] = size, kernel.dims[axis] = k, stride.dims[axis] = step, dilation.dims[axis] = spacing;
        padding.dims[axis] = between(d, 0, most_padding < k ? most_padding : k);
        extra.dims[axis] = between(d, 0, (step > spacing ? step : spacing) - 1);
    }
    say_list(d, "x", x);
    say(d, " out=%d groups=%d", out * groups, groups);
    say_list(d, "kernel", kernel);
    say_list(d, "stride", stride);
    say_list(d, "padding", padding);
    say_list(d, "dilation", dilation);
    say_list(d, "output_padding", extra);
    maybe(d, 2, "bias");
}

static void interpolate(dice *d) {
    fg_shape x = FG_SHAPE(batch(d), 0, 0, 0), size = {.rank = 2};
    x.dims[1] = channels(d);
    for (int axis = 0; axis < 2; axis++) {
        x.dims[2 + axis] = between(d, 1, d->medium ? 15 : 6);
        size.dims[axis] = one_in(d, 3) ? 2 * x.dims[2 + axis] : between(d, 1, d->medium ? 30 : 9);
    }
    say_list(d, "x", x);
    say_list(d, "size", size);
    if (maybe(d, 3, "nearest"))
        return;
    maybe(d, 2, "bicubic");
    maybe(d, 2, "corners");
}

static void group_norm(dice *d) {
    fg_shape x = any_shape(d, 2, 2);
    const int groups = between(d, 1, 3);
    x.dims[1] = (int64_t)groups * (channels(d) + (x.rank == 2 ? 6 : x.rank == 3 ? 2 : 1));
    say_list(d, "x", x);
    say(d, " groups=%d", groups);
    say_affine(d);
}

static void where(dice *d) {
    const fg_shape whole = any_shape(d, 0, 1);
    static const char *const names[] = {"x", "y", "size"};
    for (size_t i = 0; i < COUNT(names); i++)
        say_list(d, names[i], one_in(d, 2) ? narrowed(d, whole) : whole);
}

static void gather(dice *d) {
    fg_shape shape = say_x(d, 1);
    const int axis = say_axis(d, shape.rank);
    for (int other = 0; other < shape.rank; other++)
        if (other == axis || one_in(d, 4))
            shape.dims[other] = between(d, 1, (int)shape.dims[other] + (other == axis ? 3 : 0));
    say_list(d, "y", shape);
}

static void index_select(dice *d) {
    say_axis(d, say_x(d, 1).rank);
    say(d, " y=%d", between(d, 1, d->medium ? 40 : 7));
}

static void one_hot(dice *d) {
    say_x(d, 0);
    say(d, " size=%d", between(d, 1, 7));
}

static void new_axis(dice *d) {
    say_axis(d, say_x(d, 0).rank + 1);
}

static void pad_reflect(dice *d) {
    const fg_shape x = say_x(d, 1);
    const int most = (int)x.dims[say_axis(d, x.rank)] - 1;
    say(d, " size=%d", between(d, 0, most));
    say(d, ",%d", between(d, 0, most));
}

/* True unless it is the mean. A medium sum could pass the range of f16. */
static bool say_reduction(dice *d) {
    return maybe(d, 3, "unreduced") || (!d->medium && maybe(d, 2, "summed"));
}

static void any_cross_entropy(dice *d) {
    const fg_shape x = say_x(d, 2);
    const bool may_count_none = say_reduction(d); /* which would make a mean NaN */
    if (!maybe(d, 3, "soft") && may_count_none && one_in(d, 2))
        say(d, " size=%d", between(d, 0, (int)x.dims[1]));
    maybe(d, 2, "p=0.2");
    maybe(d, 2, "weighted");
}

static void error_loss(dice *d) {
    say_x(d, 0);
    say_reduction(d);
}

static void huber_loss(dice *d) {
    error_loss(d);
    maybe(d, 2, "q=0.375");
}

static void binary_entropy(dice *d) {
    const fg_shape x = say_x(d, 0);
    say_list(d, "y", narrowed(d, x));
    say_reduction(d);
    maybe(d, 2, "weighted");
}

static void binary_entropy_of_logits(dice *d) {
    binary_entropy(d);
    maybe(d, 2, "positive");
}

/* ---- Odd layers ---- */

typedef struct {
    int in, out, size[2];
    case_list kernel, stride, padding;
} layer;

static layer odd_layer(dice *d) {
    enum { PADDED_3, ANY_WINDOW, HALVING, STEM, POINTWISE, EXPANDING, SUBSAMPLING };
    const int kind = ONE_OF(d, PADDED_3, PADDED_3, ANY_WINDOW, HALVING, STEM, POINTWISE, POINTWISE, POINTWISE,
                            EXPANDING, SUBSAMPLING);
    layer l = {.kernel = {.rank = 2}, .stride = {.rank = 2}, .padding = {.rank = 2}};
    l.in = kind == STEM ? between(d, 1, 8) : 8 * between(d, 1, kind == POINTWISE ? 40 : 5);
    l.out = 8 * between(d, 1, kind >= POINTWISE ? 50 : 12);
    for (int axis = 0; axis < 2; axis++) {
        const bool is_any = kind == ANY_WINDOW || kind == STEM;
        const int k = is_any ? between(d, 1, 7) : kind < POINTWISE ? 3 : 1;
        const int side = one_in(d, 8) ? between(d, 207, 258) : between(d, 1, one_in(d, 2) ? 9 : 40);
        l.size[axis] = kind == HALVING ? 2 * between(d, 8, 30) : side + k - 1;
        l.kernel.dims[axis] = k;
        l.padding.dims[axis] = is_any ? between(d, 0, k) : k / 2;
        l.stride.dims[axis] = kind == HALVING ? 2 : kind == STEM || kind == SUBSAMPLING ? between(d, 1, 4) : 1;
    }
    return l;
}

/* Some methods want tens of thousands of pixels, so most batches take all that the reference can do in a moment. */
static void odd_convolution(dice *d) {
    const layer l = odd_layer(d);
    const int64_t taps = l.kernel.dims[0] * l.kernel.dims[1];
    const int64_t work = (int64_t)l.size[0] * l.size[1] * (taps * l.in * l.out + 200 * (int64_t)(l.in + l.out));
    const bool is_chain = one_in(d, 2);
    say(d, is_chain ? "chain" : "conv2d_fused");
    say_list(d, "x", FG_SHAPE(1 + (INT64_C(1) << (one_in(d, 4) ? 26 : 31)) / work, l.in, l.size[0], l.size[1]));
    say(d, " out=%d", l.out);
    say_list(d, "kernel", l.kernel);
    say_list(d, "stride", l.stride);
    say_list(d, "padding", l.padding);
    if (maybe(d, 2, "norm"))
        say(d, " %s",
            is_chain && taps > 1 && one_in(d, 3) ? "ncrelu"
            : one_in(d, 2)                       ? "relu"
                                                 : any_activation(d)->name);
    if (!one_in(d, 3))
        say(d, " measure");
    maybe(d, 3, is_chain ? "twice" : "bias");
    if (!maybe(d, l.in < 8 ? 2 : 6, "constant=0,3,4,5,6"))
        maybe(d, 6, "constant=1");
}

/* ---- Which op ---- */

typedef struct {
    const char *op; /* empty if the draw says it */
    void (*draw)(dice *d);
    size_t share;
} drawing;

// clang-format off
static const drawing classifier_draws[] = {
    {"conv2d_fused", fused_conv, 36}, {"conv2d", conv, 22}, {"conv2d_depthwise", depthwise, 22},
    {"involution2d", involution, 22}, {"im2col", columns, 7}, {"col2im", columns, 7},
    {"max_pool2d", max_pool, 7}, {"avg_pool2d", avg_pool, 6}, {"adaptive_avg_pool2d", adaptive_pool, 2},
    {"moments", moments, 2}, {"affine_act", affine_act, 5}, {"batch_norm", batch_norm, 3}, {"layer_norm", layer_norm, 3},
    {"chain", chain, 12}, {"matmul", matmul, 4}, {"linear", linear, 2}, {"dgmm", dgmm, 3}, {"cdgmm", cdgmm, 3}, {"dirac_weight", dirac, 1},
    {"add", binary, 2}, {"sub", binary, 2}, {"mul", binary, 3}, {"div", binary, 2}, {"ncrelu", of_channels, 2},
    {"scale", with_number, 1}, {"add_scalar", with_number, 1}, {"pow", with_number, 1},
    {"neg", unary, 1}, {"abs", unary, 1}, {"exp", unary, 1}, {"log", unary, 1}, {"sqrt", unary, 1},
    {"", activation, 6}, {"sigmoid", unary, 1}, {"tanh", unary, 1},
    {"hard_sigmoid", unary, 1}, {"clamp", clamp, 1}, {"dropout", dropout, 1},
    {"cast", unary, 1}, {"sum", unary, 1}, {"mean", unary, 1}, {"sum_over", over_axes, 2}, {"mean_over", over_axes, 1},
    {"max_over", over_axes, 2}, {"argmax", along_axis, 1}, {"softmax", along_axis, 1}, {"log_softmax", along_axis, 1},
    {"reshape", reshape, 1}, {"transpose", transpose, 1}, {"permute", permute, 1}, {"broadcast_to", broadcast, 1},
    {"slice", slice, 1}, {"concat", concat, 1}, {"pad", pad, 1}, {"cross_entropy", cross_entropy, 2},
    {"mse_loss", unary, 1}, {"binary_cross_entropy", unary, 1}, {"binary_cross_entropy_with_logits", unary, 1},
};
static const drawing general_draws[] = {
    {"conv_transpose2d", transposed_conv, 14}, {"interpolate", interpolate, 10}, {"group_norm", group_norm, 4},
    {"eq", binary, 1}, {"ne", binary, 1}, {"lt", binary, 1}, {"le", binary, 1}, {"gt", binary, 1}, {"ge", binary, 1},
    {"where", where, 3}, {"maximum", binary, 2}, {"minimum", binary, 2},
    {"sin", unary, 1}, {"cos", unary, 1}, {"softplus", unary, 1},
    {"gather", gather, 4}, {"index_select", index_select, 3}, {"one_hot", one_hot, 1}, {"flip", over_axes, 2},
    {"stack", new_axis, 1}, {"squeeze", along_axis, 1}, {"unsqueeze", new_axis, 1}, {"pad_reflect", pad_reflect, 2},
    {"cross_entropy", any_cross_entropy, 10}, {"l1_loss", error_loss, 1}, {"huber_loss", huber_loss, 2},
    {"mse_loss_with", error_loss, 1}, {"binary_cross_entropy_with", binary_entropy, 2},
    {"binary_cross_entropy_with_logits_with", binary_entropy_of_logits, 3},
};
// clang-format on

/* Half of the small cases, and a fifth of the others, have odd layouts; some have inputs without a gradient. */
static void say_how_inputs_come(dice *d) {
    const int choices = (int)strlen(d->layouts) - 1;
    if (one_in(d, d->medium ? 5 : 2)) {
        say(d, " layouts=");
        for (int place = 0; place < (strstr(d->text, " norm") ? CASE_INPUTS : 3); place++)
            say(d, "%c", d->layouts[between(d, 0, choices)]);
        say(d, " incoming=%c", d->layouts[between(d, 0, choices)]);
    }
    static const char *const constants[] = {"0", "1", "0,1", "0,2", "1,2", "3,4,5,6", "0,3,4,5,6", "0,3,4"};
    if (one_in(d, 5))
        say(d, " constant=%s", constants[between(d, 0, COUNT(constants) - 1)]);
}

void case_draw(case_set set, size_t index, char text[CASE_TEXT]) {
    if (set == CASES_ODD) {
        text[0] = '\0';
        odd_convolution(&(dice){.state = index, .text = text});
        return;
    }
    const bool general = set == CASES_GENERAL, medium = general ? index % 8 == 7 : set == CASES_MEDIUM;
    const drawing *draws = general ? general_draws : classifier_draws;
    size_t total = 0, row = 0;
    for (size_t i = 0; i < (general ? COUNT(general_draws) : COUNT(classifier_draws)); i++)
        total += draws[i].share;
    const size_t prime = 1009; /* so that any `total` cases in a row give each op its share, well mixed */
    for (size_t ticket = index * prime % total; ticket >= draws[row].share; row++)
        ticket -= draws[row].share;
    dice d = {.state = 2 * index + medium, .medium = medium, .text = text, .layouts = "crtsob"};
    snprintf(text, CASE_TEXT, "%s", draws[row].op);
    draws[row].draw(&d);
    say_how_inputs_come(&d);
}
