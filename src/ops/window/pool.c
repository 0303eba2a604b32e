/* Pooling. An average is linear, and so is a maximum once its choices are fixed: pool and unpool are each other's
 * gradient. A max pool's node can carry a half of batch norm on each side:
 *     y = max_pool(norm(x)),  and the moments of y */
#include "kernels/pool.h"
#include "ops/op.h"
#include "pool.h"
#include "window.h"

enum { SAVED_CHOICE = FGI_FREE_SLOTS };

typedef struct {
    fgi_pool_op op;
    fgi_window window;
    bool adjoint, has_norm, measures;
    fgi_norm_attrs norm;
    fg_tensor choice;           /* of FGI_POOL_CHOSEN; read only by forward, */
    fg_running_options running; /* as this is */
} pool_attrs;

static fg_tensor apply(const char *name, fg_tensor x, const pool_attrs *attrs);

static fgi_pool_args pool_args(const pool_attrs *pool, fg_dtype dtype, const fg_tensor in[]) {
    const int64_t taps = (int64_t)pool->window.h.kernel * pool->window.w.kernel;
    return (fgi_pool_args){.op = pool->op,
                           .dtype = dtype,
                           .window = pool->window,
                           .choice_type = taps <= 256 ? FG_U8 : FG_I64,
                           .norm = pool->has_norm ? fgi_norm_of(in, &pool->norm) : (fgi_norm){0}};
}

static void pool_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const pool_attrs *pool = attrs;
    const fgi_window *window = &pool->window;
    const fg_shape pooled = fgi_window_output(window, window->channels);
    fgi_pool_args args = pool_args(pool, fg_dtype_of(in[FGI_X]), in);
    args.from = fgi_in(in[FGI_X], FG_CHANNELS_LAST);
    args.to = fgi_out(node->context, &out[FGI_Z], args.dtype, pool->adjoint ? fgi_window_input(window) : pooled,
                      FG_CHANNELS_LAST);
    if (pool->measures)
        args.moments = fgi_moments_out(node, out, &pool->running);
    fg_tensor choice = pool->choice;
    if (pool->op == FGI_POOL_MAX && fgi_norm_needs_grad(node, FGI_X))
        fgi_out(node->context, &choice, args.choice_type, pooled, FG_CHANNELS_LAST);
    args.choice = (void *)fgi_in(choice, FG_CHANNELS_LAST);
    fg_save(node, SAVED_CHOICE, choice);
    if (pool->has_norm)
        fg_save(node, FGI_SAVED_Z, out[FGI_Z]);
    fgi_save_norm(node, FGI_X, pool->has_norm ? in : (const fg_tensor[FGI_NORM_INPUTS]){FG_NONE});
    if (window->batch > 0 && pool->adjoint)
        FGI_LAUNCH(node->context, unpool, &args);
    else if (window->batch > 0)
        FGI_LAUNCH(node->context, pool, &args);
}

/* The adjoint as an op, and the norm through ops */
static void compose_backward(const fg_node *node, const pool_attrs *pool, const fg_tensor in[], fg_tensor g,
                             fg_tensor grad_in[]) {
    const pool_attrs back = {.op = pool->op == FGI_POOL_MAX ? FGI_POOL_CHOSEN : pool->op,
                             .window = pool->window,
                             .adjoint = !pool->adjoint,
                             .choice = fg_saved(node, SAVED_CHOICE)};
    grad_in[FGI_X] = apply(back.adjoint ? "unpool" : "pool", g, &back);
    if (pool->has_norm)
        fgi_compose_reader_gradients(in, &pool->norm, grad_in[FGI_X], grad_in);
}

/* The kernel reads y to go through a norm. But the separate ops would not, so the program is free to overwrite it. */
static bool may_have_lost_y(const fg_node *node) {
    const fgi_saved *y = &node->saved[FGI_SAVED_Z];
    return y->version != y->tensor->storage->version || y->tensor->storage->exposed;
}

static void pool_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const pool_attrs *pool = attrs;
    fg_tensor in[FGI_NORM_INPUTS];
    fgi_saved_norm(node, FGI_X, in);
    const bool through_moments = pool->measures && fgi_moments_have_grad(grad);
    if (pool->op != FGI_POOL_MAX || fgi_recording(node) || pool->window.batch == 0 || !fgi_given(grad[FGI_Z]) ||
        (pool->has_norm && may_have_lost_y(node))) {
        compose_backward(node, pool, in, through_moments ? fgi_compose_total_gradient(node, grad) : grad[FGI_Z],
                         grad_in);
        return;
    }
    fgi_pool_args args = pool_args(pool, fg_dtype_of(grad[FGI_Z]), in);
    args.op = FGI_POOL_CHOSEN;
    args.from = fgi_in(grad[FGI_Z], FG_CHANNELS_LAST);
    args.choice = (void *)fgi_in(fg_saved(node, SAVED_CHOICE), FG_CHANNELS_LAST);
    args.x = fgi_in(in[FGI_X], FG_CHANNELS_LAST);
    if (through_moments || pool->has_norm)
        args.y = fgi_in(fg_saved(node, FGI_SAVED_Z), FG_CHANNELS_LAST);
    if (through_moments)
        args.moments = fgi_moments_gradients(node, grad);
    args.to = fgi_norm_gradients(node, FGI_X, grad_in, &args.norm, true);
    FGI_LAUNCH(node->context, unpool, &args);
}

static int describe_pool(const void *attrs, fg_attribute out[]) {
    const pool_attrs *pool = attrs;
    const int count = pool->op == FGI_POOL_ADAPTIVE ? 0 : fgi_describe_window(&pool->window, out);
    return count + (pool->has_norm ? fgi_describe_norm(&pool->norm, out + count) : 0);
}

static fg_tensor apply(const char *name, fg_tensor x, const pool_attrs *attrs) {
    const fg_op op = FGI_OP(name, pool_attrs, pool_forward, pool_backward, describe_pool);
    return fg_apply(&op, 1, &x, attrs);
}

fg_measured fgi_fused_max_pool(const fgi_window *window, const fg_tensor input[FGI_NORM_INPUTS],
                               const fgi_norm_attrs *norm, const fg_running_options *running) {
    pool_attrs attrs = {.op = FGI_POOL_MAX, .window = *window, .has_norm = norm != NULL, .measures = running != NULL};
    if (norm)
        attrs.norm = *norm;
    if (running)
        attrs.running = *running;
    fg_op op = FGI_FUSED_OP("max_pool2d", pool_attrs, pool_forward, pool_backward, describe_pool);
    op.outputs = running ? FGI_MEASURED_OUTPUTS : 1;
    fg_tensor out[FGI_MEASURED_OUTPUTS] = {FG_NONE};
    fg_apply_many(&op, FGI_NORM_INPUTS, input, out, &attrs);
    return (fg_measured){out[FGI_Z], out[FGI_MEAN], out[FGI_VARIANCE]};
}

static fg_tensor max_pool_alone(const fg_tensor in[], const void *window) {
    return apply("max_pool2d", in[0], &(pool_attrs){.op = FGI_POOL_MAX, .window = *(const fgi_window *)window});
}

static fg_tensor defer_max_pool(const char *name, fg_tensor x, const fgi_window *window) {
    return fgi_defer(&(fgi_request){.kind = FGI_MAX_POOL_OP,
                                    .name = name,
                                    .run = max_pool_alone,
                                    .in = {x},
                                    .attrs = window,
                                    .attrs_size = sizeof *window,
                                    .dtype = fg_dtype_of(x),
                                    .shape = fgi_window_output(window, window->channels),
                                    .layout = FG_CHANNELS_LAST});
}

static bool takes_whole(const fgi_axis *axis) {
    return axis->kernel == axis->in && axis->padding == 0 && axis->out == 1;
}

static fg_tensor windowed(const char *name, fgi_pool_op op, fg_tensor x, const fg_window_options *given) {
    const unsigned traits = FGI_POOLS | FGI_NEEDS_KERNEL | (op == FGI_POOL_MAX ? FGI_HAS_DILATION : 0);
    fg_window_options window;
    pool_attrs attrs = {.op = op};
    if (!fgi_lazy_ranked_argument(x.context, name, "x", x, "[N,C,H,W]") ||
        !fgi_read_window(x.context, name, given, traits, &window) ||
        !fgi_place_window(x.context, name, &window, fg_shape_of(x), &attrs.window))
        return fgi_failed(x.context);
    if (op == FGI_POOL_MAX)
        return defer_max_pool(name, x, &attrs.window);
    if (fgi_is_deferred(x) && takes_whole(&attrs.window.h) && takes_whole(&attrs.window.w))
        return fg_mean_over(x, FG_AXES(2, 3), true); /* which can read through a norm */
    return fgi_float_argument(x.context, name, "x", x) ? apply(name, x, &attrs) : fgi_failed(x.context);
}

fg_tensor fg_max_pool2d(fg_tensor x, const fg_window_options *window) {
    return windowed("max_pool2d", FGI_POOL_MAX, x, window);
}

fg_tensor fg_avg_pool2d(fg_tensor x, const fg_window_options *window) {
    return windowed("avg_pool2d", FGI_POOL_AVERAGE, x, window);
}

fg_tensor fg_adaptive_avg_pool2d(fg_tensor x, int64_t height, int64_t width) {
    const char *name = "adaptive_avg_pool2d";
    if (!fgi_lazy_ranked_argument(x.context, name, "x", x, "[N,C,H,W]"))
        return fgi_failed(x.context);
    const fg_shape in = fg_shape_of(x);
    if (height < 1 || width < 1 || in.dims[1] * in.dims[2] * in.dims[3] == 0)
        return fg_fail(x.context, FG_INVALID, "%s: cannot pool x %s to %" PRId64 "x%" PRId64, name, FGI_TEXT_OF(x),
                       height, width);
    if (height == 1 && width == 1)
        return fg_mean_over(x, FG_AXES(2, 3), true);
    const fgi_window window = {
        in.dims[0], in.dims[1], {.in = in.dims[2], .out = height}, {.in = in.dims[3], .out = width}};
    return apply(name, x, &(pool_attrs){.op = FGI_POOL_ADAPTIVE, .window = window});
}
