/* Transposed convolution is a convolution with its roles exchanged (bilinear.h): x is that one's result, and y its
 * image. So it runs on the same tuned kernels, its forward being their dx and its dx their forward. */
#include "conv.h"
#include "ops/op.h"

enum { X, WEIGHT, BIAS, INPUTS };

static int64_t least_size(const fgi_axis *axis) {
    return (axis->out - 1) * axis->stride - 2 * (int64_t)axis->padding + (int64_t)axis->dilation * (axis->kernel - 1) +
           1;
}

static int describe(const void *attrs, fg_attribute out[]) {
    const fgi_window *window = &((const fgi_bilinear *)attrs)->window;
    const int count = fgi_describe_bilinear(attrs, out);
    out[count] = fgi_list_attribute(
        "output_padding", &FG_SHAPE(window->h.in - least_size(&window->h), window->w.in - least_size(&window->w)));
    return count + 1;
}

/* In place, which spares a second tensor of y's size. */
static void add_bias(fgi_tensor *y, fg_tensor bias) {
    const fgi_tensor *column = fgi_peek(fgi_per_channel(fgi_as(bias, y->dtype), 4));
    fgi_device *device = column ? fgi_device_for(y) : NULL;
    if (!device)
        return;
    device->backend->binary(device, &(fgi_binary_args){fgi_walk_of(y, y, column), FGI_ADD, y->dtype, fgi_write(y),
                                                       fgi_read(y), fgi_read(column)});
    fgi_kernel_end(y->context);
}

static void transposed_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fgi_bilinear *form = attrs;
    void *factors[FGI_FACTORS];
    factors[FGI_RESULT] = (void *)fgi_in(in[X], FG_CHANNELS_LAST);
    factors[FGI_WEIGHTS] = (void *)fgi_in(in[WEIGHT], FG_CHANNELS_LAST);
    factors[FGI_IMAGE] =
        fgi_out(node->context, &out[0], form->dtypes[FGI_IMAGE], form->shapes[FGI_IMAGE], FG_CHANNELS_LAST);
    if (fg_numel(out[0]) <= 0)
        return;
    form->launch(node->context, form, factors, FGI_IMAGE);
    if (fgi_given(in[BIAS]))
        add_bias(fgi_peek(out[0]), in[BIAS]);
    fg_save(node, X, fg_needs_grad(node, WEIGHT) ? in[X] : FG_NONE);
    fg_save(node, WEIGHT, fg_needs_grad(node, X) ? in[WEIGHT] : FG_NONE);
}

static void transposed_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const fgi_bilinear *form = attrs;
    if (form->window.batch == 0) {
        fgi_zero_gradients(node, grad_in);
        return;
    }
    const fg_tensor dy = fgi_as_channels_last(grad[0], form->dtypes[FGI_IMAGE]);
    if (fg_needs_grad(node, BIAS))
        grad_in[BIAS] = fgi_bias_gradient(dy);
    if (fg_needs_grad(node, WEIGHT))
        grad_in[WEIGHT] = fgi_partial(form, FGI_WEIGHTS, dy, FG_NONE, fg_saved(node, X));
    if (fg_needs_grad(node, X))
        grad_in[X] = fgi_partial(form, FGI_RESULT, dy, fg_saved(node, WEIGHT), FG_NONE);
}

/* ---- Checks and shapes ---- */

static const char name[] = "conv_transpose2d";

static bool check_channels(fg_context *fg, fg_shape x, fg_shape weight, int64_t groups) {
    if (weight.dims[0] != x.dims[1])
        fg_fail(fg, FG_INVALID, "%s: weight %s expects %" PRId64 " input channels, x %s has %" PRId64, name,
                FGI_SHAPE_TEXT(weight), weight.dims[0], FGI_SHAPE_TEXT(x), x.dims[1]);
    else if (weight.dims[0] == 0 || weight.dims[1] == 0)
        fg_fail(fg, FG_INVALID, "%s: weight %s has no channels", name, FGI_SHAPE_TEXT(weight));
    else if (x.dims[1] % groups != 0)
        fg_fail(fg, FG_INVALID, "%s: %" PRId64 " groups do not divide the %" PRId64 " channels of x %s", name, groups,
                x.dims[1], FGI_SHAPE_TEXT(x));
    return fg->status == FG_OK;
}

/* Sets the size of y along an axis whose `out` is that of x. */
static void place(fg_context *fg, fg_shape x, fgi_axis *axis, int output_padding) {
    if (axis->out < 1 || axis->out > INT32_MAX) {
        fg_fail(fg, FG_INVALID, "%s: x %s has an impossible height or width", name, FGI_SHAPE_TEXT(x));
        return;
    }
    axis->in = least_size(axis) + output_padding;
    if (axis->in < 1)
        fg_fail(fg, FG_INVALID, "%s: padding %d leaves nothing of the result for x %s", name, axis->padding,
                FGI_SHAPE_TEXT(x));
}

/* With a dilation, output_padding may reach the stride. A convolution of y would then have more rows than x has, and
 * the kernels count on that, so x gets rows of zeros. */
static fg_tensor lengthen(fg_tensor x, int which, fgi_axis *axis, int output_padding) {
    const int more = output_padding / axis->stride;
    axis->out += more;
    return more ? fg_pad(x, which, 0, more, 0) : x;
}

/* ---- If the windows tile y, each pixel of x makes a window of its own. That is a 1x1 convolution to kh * kw * O
 * channels, which fuses with the norm before it and adds the bias, and then one copy puts the pixels in place. ---- */

static bool tiles_exactly(const fgi_axis *axis) {
    return axis->kernel == axis->stride && axis->dilation == 1 && axis->padding == 0 &&
           axis->in == axis->out * axis->stride;
}

/* Between the two forms of y: deep, [N, kh * kw * O, H, W], and spread out, [N, O, H * kh, W * kw] */
typedef struct {
    fgi_window window;
    bool to_depth;
} shuffle_attrs;

static fg_tensor shuffle(fg_tensor x, const shuffle_attrs *attrs);

/* Either form as a view [N, H, kh, W, kw, O] */
static fgi_tensor *as_tiles(fg_tensor y, const fgi_window *window, bool is_deep) {
    fgi_tensor *view = fgi_peek(fgi_handle(y.context, fgi_view(fgi_peek(y))));
    if (!view)
        return NULL;
    const int64_t kh = window->h.kernel, kw = window->w.kernel, out = window->channels;
    const int64_t image = view->strides[0], channel = view->strides[1], row = view->strides[2],
                  pixel = view->strides[3];
    const int64_t deep[] = {image, row, kw * out * channel, pixel, out * channel, channel};
    const int64_t spread[] = {image, kh * row, row, kw * pixel, pixel, channel};
    view->shape = FG_SHAPE(window->batch, window->h.out, kh, window->w.out, kw, out);
    memcpy(view->strides, is_deep ? deep : spread, sizeof deep);
    return view;
}

static void shuffle_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const shuffle_attrs *how = attrs;
    const fgi_window *window = &how->window;
    const int64_t depth = window->channels * window->h.kernel * window->w.kernel;
    const fg_shape shape = how->to_depth ? fgi_window_output(window, depth) : fgi_window_input(window);
    fgi_out(node->context, &out[0], fg_dtype_of(in[0]), shape, FG_CHANNELS_LAST);
    fgi_copy(as_tiles(out[0], window, how->to_depth), as_tiles(in[0], window, !how->to_depth));
}

static void shuffle_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    const shuffle_attrs *how = attrs;
    (void)node;
    grad_in[0] = shuffle(grad[0], &(shuffle_attrs){how->window, !how->to_depth});
}

static fg_tensor shuffle(fg_tensor x, const shuffle_attrs *attrs) {
    const fg_op op = FGI_OP(attrs->to_depth ? "space_to_depth" : "depth_to_space", shuffle_attrs, shuffle_forward,
                            shuffle_backward, NULL);
    return fg_apply(&op, 1, &x, attrs);
}

static fg_tensor by_pointwise(fg_tensor x, fg_tensor weight, fg_tensor bias, const fgi_window *window) {
    const int64_t out = window->channels, taps = (int64_t)window->h.kernel * window->w.kernel;
    const fg_tensor rows = fg_reshape(fg_permute(weight, FG_AXES(2, 3, 1, 0)), FG_SHAPE(taps * out, -1, 1, 1));
    const fg_tensor biases =
        fgi_given(bias) ? fg_reshape(fg_broadcast_to(bias, FG_SHAPE(taps, out)), FG_SHAPE(-1)) : FG_NONE;
    return shuffle(fg_conv2d(x, rows, biases, NULL), &(shuffle_attrs){*window, false});
}

fg_tensor fg_conv_transpose2d(fg_tensor x, fg_tensor weight, fg_tensor bias, const fg_window_options *given) {
    static const fg_op op = FGI_OP(name, fgi_bilinear, transposed_forward, transposed_backward, describe);
    fg_context *fg = FGI_CONTEXT_OF(x, weight, bias);
    const fg_shape images = fg_shape_of(x), filters = fg_shape_of(weight);
    fg_window_options w;
    if (!fgi_lazy_ranked_argument(fg, name, "x", x, "[N,C,H,W]") ||
        !fgi_ranked_argument(fg, name, "weight", weight, "[C,O/groups,kh,kw]") ||
        !fgi_read_window(fg, name, given, FGI_HAS_GROUPS | FGI_HAS_DILATION | FGI_TRANSPOSES, &w) ||
        !fgi_take_kernel(fg, name, "weight", filters, &w))
        return fgi_failed(fg);
    const int64_t groups = w.groups ? w.groups : 1;
    if (!check_channels(fg, images, filters, groups))
        return fgi_failed(fg);
    fgi_window window = {images.dims[0],
                         filters.dims[1] * groups,
                         {0, images.dims[2], w.kernel_h, w.stride_h, w.padding_h, w.dilation_h},
                         {0, images.dims[3], w.kernel_w, w.stride_w, w.padding_w, w.dilation_w}};
    place(fg, images, &window.h, w.output_padding_h);
    place(fg, images, &window.w, w.output_padding_w);
    const fg_shape result = fgi_window_input(&window);
    if ((fgi_given(bias) && !fgi_check_vector(fg, name, "bias", bias, window.channels)) ||
        !fgi_check_types(name, "x", x, "weight", weight) || !fgi_check_types(name, "x", x, "bias", bias) ||
        !fgi_check_shape(fg, name, &result))
        return fgi_failed(fg);

    const fg_scope scope = fg_scope_begin(fg);
    if (fg->caller == FGI_MODULE && fg->fusion && groups == 1 && tiles_exactly(&window.h) && tiles_exactly(&window.w))
        return fg_scope_return(scope, by_pointwise(x, weight, bias, &window));
    fgi_argument(fg, name, "x", x);
    const fg_tensor whole = lengthen(lengthen(x, 2, &window.h, w.output_padding_h), 3, &window.w, w.output_padding_w);
    const fgi_bilinear form = fgi_conv_form(x, filters, window, groups);
    const fg_tensor in[INPUTS] = {fgi_as_channels_last(whole, form.dtypes[FGI_RESULT]),
                                  fgi_as_channels_last(weight, form.dtypes[FGI_WEIGHTS]), fgi_as_wide(bias)};
    return fg_scope_return(scope, fg_apply(&op, INPUTS, in, &form));
}
