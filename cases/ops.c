/* For each op of the case table: what its inputs are, and how to call it. */
#include "cases.h"

#include <math.h>

/* ---- Inputs. The parser has described x, and y if the case gives its shape. ---- */

static int64_t positions(const op_case *c, int axis, int64_t size) {
    const int64_t reach = case_along(c->dilation, axis, 1) * (case_along(c->kernel, axis, 1) - 1) + 1;
    const int64_t stride = case_along(c->stride, axis, 1);
    return (size + 2 * case_along(c->padding, axis, 0) - reach) / (stride > 0 ? stride : 1) + 1;
}

static case_input input(case_values values, fg_shape shape, double scale) {
    return (case_input){.values = values, .shape = shape, .scale = scale};
}

static void add_bias(op_case *c, int64_t channels) {
    if (c->bias)
        c->in[CASE_BIAS] = input(CASE_CENTRED, FG_SHAPE(channels), 1);
}

static void norm_inputs(op_case *c) {
    const fg_shape channels = FG_SHAPE(c->x.dims[1]);
    c->in[CASE_MEAN] = input(CASE_OFF_CENTRE, channels, 0.5);
    c->in[CASE_VARIANCE] = input(CASE_POSITIVE, channels, 1);
    if (!c->bare) {
        c->in[CASE_NORM_WEIGHT] = input(CASE_NONZERO, channels, 1.5); /* large enough to reach ReLU6's top */
        c->in[CASE_NORM_BIAS] = input(CASE_OFF_CENTRE, channels, 1);
    }
    for (int place = CASE_MEAN; place < CASE_INPUTS; place++)
        c->in[place].wide = true;
}

static void affine_act_inputs(op_case *c) {
    c->norm = true;
    norm_inputs(c);
    if (c->residual)
        c->in[CASE_Y] = input(CASE_CENTRED, c->x, 1);
}

static void batch_norm_inputs(op_case *c) {
    norm_inputs(c);
    c->in[CASE_MEAN].constant = c->in[CASE_VARIANCE].constant = true;
    if (!c->eval)
        c->in[CASE_MEAN].values = c->in[CASE_VARIANCE].values = CASE_ABSENT;
}

static void layer_norm_inputs(op_case *c) {
    const int64_t axis = c->axes.dims[0] + (c->axes.dims[0] < 0 ? c->x.rank : 0);
    if (c->bare || axis < 0 || axis >= c->x.rank)
        return;
    c->in[CASE_Y] = input(CASE_NONZERO, FG_SHAPE(c->x.dims[axis]), 1);
    add_bias(c, c->x.dims[axis]);
    c->in[CASE_Y].wide = c->in[CASE_BIAS].wide = true;
}

static void group_norm_inputs(op_case *c) {
    if (c->bare)
        return;
    c->in[CASE_Y] = input(CASE_NONZERO, FG_SHAPE(c->x.dims[1]), 1);
    add_bias(c, c->x.dims[1]);
    c->in[CASE_Y].wide = c->in[CASE_BIAS].wide = true;
}

static void grouped_inputs(op_case *c, int64_t groups) {
    const int64_t in = c->x.dims[1] * (c->activation == FG_NCRELU ? 2 : 1);
    const int64_t out = case_along(c->out, 0, c->x.dims[1]), depth = in / (groups > 0 ? groups : 1);
    const int64_t kh = case_along(c->kernel, 0, 1), kw = case_along(c->kernel, 1, 1);
    c->in[CASE_Y] = input(CASE_CENTRED, FG_SHAPE(out, depth, kh, kw), 1 / sqrt((double)(depth * kh * kw)));
    add_bias(c, out);
    if (c->norm)
        norm_inputs(c);
}

static void conv_inputs(op_case *c) {
    grouped_inputs(c, case_along(c->groups, 0, 1));
}
static void depthwise_inputs(op_case *c) {
    grouped_inputs(c, c->x.dims[1]);
}

static void transposed_inputs(op_case *c) {
    const int64_t groups = case_along(c->groups, 0, 1) > 0 ? case_along(c->groups, 0, 1) : 1, in = c->x.dims[1];
    const int64_t out = case_along(c->out, 0, in), kh = case_along(c->kernel, 0, 1), kw = case_along(c->kernel, 1, 1);
    c->in[CASE_Y] =
        input(CASE_CENTRED, FG_SHAPE(in, out / groups, kh, kw), sqrt((double)groups / (double)(in * kh * kw)));
    add_bias(c, out);
}

static void expansion_inputs(op_case *c) {
    const int64_t in = c->x.dims[1], out = case_along(c->out, 0, in);
    const int64_t taps = case_along(c->kernel, 0, 1) * case_along(c->kernel, 1, 1);
    c->in[CASE_Y] = input(CASE_CENTRED, FG_SHAPE(out, in, 1, 1), 2 / sqrt((double)in));
    c->in[CASE_BIAS] = input(CASE_NONZERO, FG_SHAPE(out, 2 + taps), 1.5);
    if (c->norm)
        norm_inputs(c);
}

static void chain_inputs(op_case *c) {
    if (c->expanded) {
        expansion_inputs(c);
        return;
    }
    if (!c->maximum)
        (c->kernel.rank ? conv_inputs : affine_act_inputs)(c);
    else if (c->norm)
        norm_inputs(c);
    c->in[CASE_BIAS] = input(c->y.rank ? CASE_NONZERO : CASE_ABSENT, c->y, 1);
    c->in[CASE_BIAS].wide = c->scaled;
}

static void involution_inputs(op_case *c) {
    const int64_t taps = case_along(c->kernel, 0, 1) * case_along(c->kernel, 1, 1), *x = c->x.dims;
    const fg_shape kernels =
        FG_SHAPE(x[0], case_along(c->groups, 0, 1) * taps, positions(c, 0, x[2]), positions(c, 1, x[3]));
    c->in[CASE_Y] = input(CASE_CENTRED, kernels, 1 / sqrt((double)taps));
    add_bias(c, x[1]);
}

/* The case's x is the shape of the image that comes out. */
static void col2im_inputs(op_case *c) {
    fg_shape *columns = &c->in[CASE_X].shape;
    const int h = c->x.rank == 4 ? 2 : 1;
    columns->rank = h + 4;
    for (int axis = 0; axis < 2; axis++) {
        columns->dims[h + axis] = case_along(c->kernel, axis, 1);
        columns->dims[h + 2 + axis] = positions(c, axis, c->x.dims[h + axis]);
    }
}

static void dirac_inputs(op_case *c) {
    c->in[CASE_Y] = c->in[CASE_BIAS] = input(CASE_NONZERO, FG_SHAPE(c->x.dims[0]), 1);
}

static void linear_inputs(op_case *c) {
    const int64_t in = c->x.dims[c->x.rank > 0 ? c->x.rank - 1 : 0], out = case_along(c->out, 0, in);
    c->in[CASE_Y] = input(CASE_CENTRED, FG_SHAPE(out, in), 1 / sqrt((double)in));
    add_bias(c, out);
}

static void dgmm_inputs(op_case *c) {
    const int64_t length = c->x.dims[c->left ? 0 : 1];
    c->in[CASE_Y] = input(CASE_CENTRED, c->x.rank == 3 ? FG_SHAPE(length, 2) : FG_SHAPE(length), 1);
}

static void operand_inputs(op_case *c) {
    c->in[CASE_Y] = input(CASE_CENTRED, c->y, 1);
}
static void divisor_inputs(op_case *c) {
    c->in[CASE_Y] = input(CASE_NONZERO, c->y, 1);
}
static void compared_inputs(op_case *c) {
    c->in[CASE_Y] = input(CASE_WHOLE, c->y, 1);
}
static void twin_inputs(op_case *c) {
    c->in[CASE_Y] = input(CASE_CENTRED, c->x, 1);
}

/* size is the shape of the mask. */
static void where_inputs(op_case *c) {
    operand_inputs(c);
    c->in[CASE_BIAS] = input(CASE_MASK, c->size, 1);
}

static void index_inputs(op_case *c) {
    const int64_t axis = c->axes.dims[0] + (c->axes.dims[0] < 0 ? c->x.rank : 0);
    c->in[CASE_Y] = input(CASE_INDICES, c->y, axis >= 0 && axis < c->x.rank ? (double)c->x.dims[axis] : 1);
}

static void one_hot_inputs(op_case *c) {
    c->in[CASE_X].scale = (double)c->size.dims[0];
}

static case_input loss_weights(bool given, fg_shape shape) {
    return (case_input){given ? CASE_POSITIVE : CASE_ABSENT, shape, .scale = 1, .wide = true, .constant = true};
}

/* y is the shape of either kind of weights. */
static void target_inputs(op_case *c) {
    c->in[CASE_Y] = input(CASE_PROBABILITY, c->x, 1);
    c->in[CASE_BIAS] = loss_weights(c->weighted, c->y);
    c->in[CASE_MEAN] = loss_weights(c->positive, c->y);
}

static void label_inputs(op_case *c) {
    fg_shape rows = {c->x.rank > 1 ? c->x.rank - 1 : 1, {c->x.dims[0]}};
    for (int axis = 1; axis < rows.rank; axis++)
        rows.dims[axis] = c->x.dims[axis + 1];
    c->in[CASE_X].scale = 2;
    c->in[CASE_Y] = c->soft ? input(CASE_PROBABILITY, c->x, 1)
                            : input(c->size.rank ? CASE_INDICES : CASE_LABELS, rows, (double)c->x.dims[1]);
    c->in[CASE_BIAS] = loss_weights(c->weighted, FG_SHAPE(c->x.dims[1]));
}

/* ---- Calls ---- */

static void set_axes(case_list list, int *both, int *h, int *w) {
    if (list.rank == 1)
        *both = (int)list.dims[0];
    if (list.rank == 2)
        *h = (int)list.dims[0], *w = (int)list.dims[1];
}

fg_window_options case_window(const op_case *c) {
    fg_window_options w = FG_INIT(fg_window_options, .groups = (int)case_along(c->groups, 0, 0), .ceil_mode = c->ceil);
    set_axes(c->kernel, &w.kernel, &w.kernel_h, &w.kernel_w);
    set_axes(c->stride, &w.stride, &w.stride_h, &w.stride_w);
    set_axes(c->padding, &w.padding, &w.padding_h, &w.padding_w);
    set_axes(c->dilation, &w.dilation, &w.dilation_h, &w.dilation_w);
    set_axes(c->output_padding, &w.output_padding, &w.output_padding_h, &w.output_padding_w);
    return w;
}

static fg_norm_options norm_of(const op_case *c, const fg_tensor in[]) {
    return *FG_NORM(.mean = in[CASE_MEAN], .variance = in[CASE_VARIANCE], .weight = in[CASE_NORM_WEIGHT],
                    .bias = in[CASE_NORM_BIAS], .epsilon = c->p, .activation = c->activation,
                    .negative_slope = c->slope);
}

/* p is the label smoothing, and q Huber's delta. */
static void call_loss(const op_case *c, const fg_tensor in[], fg_tensor out[]) {
    const int64_t ignored = c->size.rank > 0 && c->size.dims[0] == 0 ? FG_ZERO : c->size.dims[0];
    const fg_reduction reduction = c->unreduced ? FG_UNREDUCED : c->summed ? FG_SUM : FG_MEAN;
    out[0] = c->op->loss(in[CASE_X], in[CASE_Y],
                         FG_LOSS(.label_smoothing = c->p, .weight = in[CASE_BIAS], .ignore_index = ignored,
                                 .reduction = reduction, .positive_weight = in[CASE_MEAN], .delta = c->q));
}

/* Fresh running statistics, which are outputs 3 to 5 of the case. */
static fg_running_options running_of(const op_case *c, fg_tensor x, int64_t channels, fg_tensor out[]) {
    const fg_dtype wide = fg_dtype_of(x) == FG_F64 ? FG_F64 : FG_F32;
    if (c->running) {
        out[3] = fg_full(x.context, wide, FG_SHAPE(channels), 0.125);
        out[4] = fg_full(x.context, wide, FG_SHAPE(channels), 0.25);
        out[5] = fg_full(x.context, FG_I64, FG_SCALAR, 7);
    }
    return *FG_RUNNING(.mean = out[3], .variance = out[4], .batches = out[5], .momentum = c->q);
}

static void put_measured(fg_measured measured, fg_tensor out[]) {
    out[0] = measured.z, out[1] = measured.mean, out[2] = measured.variance;
}

static void call_moments(const op_case *c, const fg_tensor in[], fg_tensor out[]) {
    const fg_running_options running = running_of(c, in[CASE_X], c->x.dims[1], out);
    put_measured(fg_moments(in[CASE_X], c->running ? &running : NULL), out);
}

static void call_conv2d_fused(const op_case *c, const fg_tensor in[], fg_tensor out[]) {
    const fg_window_options window = case_window(c);
    const fg_norm_options norm = norm_of(c, in);
    const fg_running_options statistics = running_of(c, in[CASE_X], c->in[CASE_Y].shape.dims[0], out);
    const fg_running_options *running = c->running ? &statistics : NULL;
    if (c->unfused) {
        const fg_tensor x = c->norm ? fg_affine_act(in[CASE_X], &norm, FG_NONE) : in[CASE_X];
        out[0] = fg_conv2d(x, in[CASE_Y], in[CASE_BIAS], &window);
        if (c->measure)
            put_measured(fg_moments(out[0], running), out);
        return;
    }
    const fg_fusion_options *fusion =
        FG_FUSION(.input_norm = c->norm ? &norm : NULL, .measure = c->measure, .running = running);
    put_measured(fg_conv2d_fused(in[CASE_X], in[CASE_Y], in[CASE_BIAS], &window, fusion), out);
}

static void call_batch_norm(const op_case *c, const fg_tensor in[], fg_tensor out[]) {
    const fg_running_options running = running_of(c, in[CASE_X], c->x.dims[1], out);
    out[0] = fg_batch_norm(in[CASE_X], c->eval ? in[CASE_MEAN] : running.mean,
                           c->eval ? in[CASE_VARIANCE] : running.variance, in[CASE_NORM_WEIGHT], in[CASE_NORM_BIAS],
                           !c->eval, FG_BATCH_NORM(.epsilon = c->p, .momentum = c->q));
    out[5] = FG_NONE;
}

static fg_tensor seeded_dropout(fg_tensor x, double probability) {
    fg_set_random_state(x.context, (fg_random_state){.seed = 5, .position = 11});
    return fg_dropout(x, probability);
}

/* Through the wide type and back, which loses nothing. */
static fg_tensor cast_and_back(fg_tensor x) {
    return fg_cast(fg_cast(x, FG_F64), fg_dtype_of(x));
}

#define CALL(name, expression)                                                                                         \
    static void call_##name(const op_case *c, const fg_tensor in[], fg_tensor out[]) {                                 \
        const fg_tensor x = in[CASE_X], y = in[CASE_Y], bias = in[CASE_BIAS];                                          \
        const fg_window_options window = case_window(c);                                                               \
        const fg_norm_options norm = norm_of(c, in);                                                                   \
        const int64_t *size = c->size.dims;                                                                            \
        const int axis = (int)c->axes.dims[0];                                                                         \
        (void)y, (void)bias, (void)window, (void)norm, (void)size, (void)axis;                                         \
        out[0] = (expression);                                                                                         \
    }

// clang-format off
CALL(unary, c->op->unary(x))
CALL(binary, c->op->binary(x, y))
CALL(with_number, c->op->with_number(x, c->p))
CALL(clamp, fg_clamp(x, c->p, c->q))
CALL(sum_over, fg_sum_over(x, c->axes, c->keep))
CALL(mean_over, fg_mean_over(x, c->axes, c->keep))
CALL(max_over, fg_max_over(x, c->axes, c->keep))
CALL(argmax, fg_argmax(x, axis, c->keep))
CALL(softmax, fg_softmax(x, axis))
CALL(log_softmax, fg_log_softmax(x, axis))
CALL(reshape, fg_reshape(x, c->y))
CALL(transpose, fg_transpose(x, axis, (int)c->axes.dims[1]))
CALL(permute, fg_permute(x, c->axes))
CALL(broadcast_to, fg_broadcast_to(x, c->y))
CALL(slice, fg_slice(x, axis, size[0], size[1], size[2]))
CALL(concat, fg_concat(3, (fg_tensor[]){x, y, x}, axis))
CALL(pad, fg_pad(x, axis, size[0], size[1], c->p))
CALL(pad_reflect, fg_pad_reflect(x, axis, size[0], size[1]))
CALL(stack, fg_stack(3, (fg_tensor[]){x, y, x}, axis))
CALL(squeeze, fg_squeeze(x, axis))
CALL(unsqueeze, fg_unsqueeze(x, axis))
CALL(flip, fg_flip(x, c->axes))
CALL(gather, fg_gather(x, axis, y))
CALL(index_select, fg_index_select(x, axis, y))
CALL(one_hot, fg_one_hot(x, size[0]))
CALL(where, fg_where(bias, x, y))
CALL(linear, fg_linear(x, y, bias))
CALL(dgmm, fg_dgmm(x, y, c->left ? FG_LEFT : FG_RIGHT))
CALL(cdgmm, fg_cdgmm(x, y, c->left ? FG_LEFT : FG_RIGHT))
CALL(conv2d, fg_conv2d(x, y, bias, &window))
CALL(conv2d_depthwise, fg_conv2d_depthwise(x, y, bias, &window))
CALL(conv_transpose2d, fg_conv_transpose2d(x, y, bias, &window))
CALL(interpolate, fg_interpolate(x, size[0], size[1], c->nearest ? FG_NEAREST : c->bicubic ? FG_BICUBIC : FG_BILINEAR, c->corners))
CALL(involution2d, fg_involution2d(x, y, bias, &window))
CALL(im2col, fg_im2col(x, &window))
CALL(col2im, fg_col2im(x, c->x.dims[c->x.rank == 4 ? 2 : 1], c->x.dims[c->x.rank == 4 ? 3 : 2], &window))
CALL(max_pool2d, fg_max_pool2d(x, &window))
CALL(avg_pool2d, fg_avg_pool2d(x, &window))
CALL(adaptive_avg_pool2d, fg_adaptive_avg_pool2d(x, size[0], size[1]))
CALL(dirac_weight, fg_dirac_weight(x, y, bias, (int)size[0]))
CALL(affine_act, fg_affine_act(x, &norm, y))
CALL(layer_norm, fg_layer_norm(x, axis, y, bias, c->p > 0 ? c->p : 1e-5))
CALL(group_norm, fg_group_norm(x, (int)case_along(c->groups, 0, 1), y, bias, c->p > 0 ? c->p : 1e-5))

#define OP(op, family_, x, inputs) {#op, family_, inputs, call_##op, .values = (x)}
#define UNARY(op, family_, x) {#op, family_, NULL, call_unary, x, .unary = fg_##op}
#define BINARY(op, family_, x, inputs) {#op, family_, inputs, call_binary, x, .binary = fg_##op}
#define LOSS(op, x, inputs) {#op, "loss", inputs, call_loss, x, .loss = fg_##op}
#define WITH_NUMBER(op, x) {#op, "elementwise", NULL, call_with_number, x, .with_number = fg_##op}
/* table.c and random.c make all the cases of an activation from its row here. */
#define ACTIVATION(op, kind) {#op, "elementwise", NULL, call_unary, CASE_OFF_KINKS, fg_##op, .activation = (kind)}

static const case_op ops[] = {
    BINARY(add, "elementwise", CASE_CENTRED, operand_inputs),
    BINARY(sub, "elementwise", CASE_CENTRED, operand_inputs),
    BINARY(mul, "elementwise", CASE_CENTRED, operand_inputs),
    BINARY(div, "elementwise", CASE_CENTRED, divisor_inputs),
    WITH_NUMBER(scale, CASE_CENTRED),
    WITH_NUMBER(add_scalar, CASE_CENTRED),
    WITH_NUMBER(pow, CASE_POSITIVE),
    UNARY(neg, "elementwise", CASE_CENTRED),
    UNARY(abs, "elementwise", CASE_OFF_KINKS),
    UNARY(exp, "elementwise", CASE_CENTRED),
    UNARY(log, "elementwise", CASE_POSITIVE),
    UNARY(sqrt, "elementwise", CASE_POSITIVE),
    UNARY(sin, "elementwise", CASE_OFF_KINKS),
    UNARY(cos, "elementwise", CASE_OFF_KINKS),
    UNARY(softplus, "elementwise", CASE_OFF_KINKS),
    UNARY(sigmoid, "elementwise", CASE_OFF_KINKS),
    UNARY(tanh, "elementwise", CASE_CENTRED),
    UNARY(hard_sigmoid, "elementwise", CASE_OFF_KINKS),
    OP(clamp, "elementwise", CASE_OFF_KINKS, NULL),
    {"dropout", "elementwise", NULL, call_with_number, CASE_NONZERO, .with_number = seeded_dropout},
    {"cast", "elementwise", NULL, call_unary, CASE_CENTRED, .unary = cast_and_back},

    ACTIVATION(relu, FG_RELU),
    ACTIVATION(relu6, FG_RELU6),
    ACTIVATION(ncrelu, FG_NCRELU),
    {"leaky_relu", "elementwise", NULL, call_with_number, CASE_OFF_KINKS, .with_number = fg_leaky_relu,
     .activation = FG_LEAKY_RELU},
    ACTIVATION(silu, FG_SILU),
    ACTIVATION(hard_swish, FG_HARD_SWISH),
    ACTIVATION(gelu, FG_GELU),

    BINARY(eq, "mask", CASE_WHOLE, compared_inputs),
    BINARY(ne, "mask", CASE_WHOLE, compared_inputs),
    BINARY(lt, "mask", CASE_WHOLE, compared_inputs),
    BINARY(le, "mask", CASE_WHOLE, compared_inputs),
    BINARY(gt, "mask", CASE_WHOLE, compared_inputs),
    BINARY(ge, "mask", CASE_WHOLE, compared_inputs),
    OP(where, "mask", CASE_CENTRED, where_inputs),
    BINARY(maximum, "mask", CASE_CENTRED, operand_inputs),
    BINARY(minimum, "mask", CASE_CENTRED, operand_inputs),

    OP(gather, "index", CASE_CENTRED, index_inputs),
    OP(index_select, "index", CASE_CENTRED, index_inputs),
    OP(one_hot, "index", CASE_INDICES, one_hot_inputs),

    UNARY(sum, "reduce", CASE_OFF_CENTRE),
    UNARY(mean, "reduce", CASE_OFF_CENTRE),
    OP(sum_over, "reduce", CASE_OFF_CENTRE, NULL),
    OP(mean_over, "reduce", CASE_OFF_CENTRE, NULL),
    OP(max_over, "reduce", CASE_CENTRED, NULL),
    OP(argmax, "reduce", CASE_CENTRED, NULL),
    OP(softmax, "reduce", CASE_CENTRED, NULL),
    OP(log_softmax, "reduce", CASE_CENTRED, NULL),

    OP(reshape, "shape", CASE_CENTRED, NULL),
    OP(transpose, "shape", CASE_CENTRED, NULL),
    OP(permute, "shape", CASE_CENTRED, NULL),
    OP(broadcast_to, "shape", CASE_CENTRED, NULL),
    OP(slice, "shape", CASE_CENTRED, NULL),
    OP(concat, "shape", CASE_CENTRED, operand_inputs),
    OP(pad, "shape", CASE_CENTRED, NULL),
    OP(pad_reflect, "shape", CASE_CENTRED, NULL),
    OP(stack, "shape", CASE_CENTRED, twin_inputs),
    OP(squeeze, "shape", CASE_CENTRED, NULL),
    OP(unsqueeze, "shape", CASE_CENTRED, NULL),
    OP(flip, "shape", CASE_CENTRED, NULL),

    BINARY(matmul, "product", CASE_CENTRED, operand_inputs),
    OP(linear, "product", CASE_CENTRED, linear_inputs),
    OP(dgmm, "product", CASE_CENTRED, dgmm_inputs),
    OP(cdgmm, "product", CASE_CENTRED, dgmm_inputs),
    OP(dirac_weight, "product", CASE_CENTRED, dirac_inputs),

    LOSS(cross_entropy, CASE_CENTRED, label_inputs),
    LOSS(l1_loss, CASE_CENTRED, target_inputs),
    LOSS(huber_loss, CASE_CENTRED, target_inputs),
    LOSS(mse_loss_with, CASE_CENTRED, target_inputs),
    LOSS(binary_cross_entropy_with, CASE_PROBABILITY, target_inputs),
    LOSS(binary_cross_entropy_with_logits_with, CASE_CENTRED, target_inputs),
    BINARY(mse_loss, "loss", CASE_CENTRED, target_inputs),
    BINARY(binary_cross_entropy, "loss", CASE_PROBABILITY, target_inputs),
    BINARY(binary_cross_entropy_with_logits, "loss", CASE_CENTRED, target_inputs),

    OP(conv2d, "conv", CASE_CENTRED, conv_inputs),
    OP(conv2d_fused, "conv", CASE_OFF_CENTRE, conv_inputs),
    OP(conv2d_depthwise, "conv", CASE_CENTRED, depthwise_inputs),
    OP(conv_transpose2d, "resize", CASE_CENTRED, transposed_inputs),
    OP(interpolate, "resize", CASE_CENTRED, NULL),
    OP(involution2d, "involution", CASE_CENTRED, involution_inputs),
    OP(im2col, "columns", CASE_CENTRED, NULL),
    OP(col2im, "columns", CASE_CENTRED, col2im_inputs),
    OP(max_pool2d, "pool", CASE_CENTRED, NULL),
    OP(avg_pool2d, "pool", CASE_CENTRED, NULL),
    OP(adaptive_avg_pool2d, "pool", CASE_CENTRED, NULL),

    OP(moments, "norm", CASE_OFF_CENTRE, NULL),
    OP(affine_act, "norm", CASE_OFF_CENTRE, affine_act_inputs),
    OP(batch_norm, "norm", CASE_OFF_CENTRE, batch_norm_inputs),
    OP(layer_norm, "norm", CASE_OFF_CENTRE, layer_norm_inputs),
    OP(group_norm, "norm", CASE_OFF_CENTRE, group_norm_inputs),
    {"chain", "norm", chain_inputs, case_call_chain, .values = CASE_OFF_CENTRE},
};
// clang-format on

const case_op *case_op_at(size_t index) {
    return index < sizeof ops / sizeof *ops ? &ops[index] : NULL;
}

static bool fuses(const case_op *op) {
    return op->activation != FG_IDENTITY && op->activation != FG_NCRELU;
}

size_t case_activation_count(void) {
    size_t count = 0;
    for (size_t i = 0; case_op_at(i); i++)
        count += fuses(&ops[i]);
    return count;
}

const case_op *case_activation_at(size_t index) {
    for (size_t i = 0;; i = case_op_at(i + 1) ? i + 1 : 0)
        if (fuses(&ops[i]) && index-- == 0)
            return &ops[i];
}
