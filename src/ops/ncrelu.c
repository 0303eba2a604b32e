/* NCReLU splits x into two halves by its own signs. Splitting and merging by fixed signs are each other's gradient. */
#include "kernels/ncrelu.h"
#include "direct.h"
#include "kernels/activation.h"

typedef struct {
    fg_tensor signs; /* read only by forward */
    bool merge;
} ncrelu_attrs;

static fg_tensor by_signs(fg_tensor from, fg_tensor signs, bool merge);

static void ncrelu_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const ncrelu_attrs *how = attrs;
    const fgi_tensor *x = fgi_peek(how->signs);
    const bool row_major = fgi_is_dense(x, fgi_layout_order(x->shape.rank, FG_ROW_MAJOR));
    const fg_layout layout = row_major ? FG_ROW_MAJOR : FG_CHANNELS_LAST;
    const int64_t count = fgi_count(&x->shape);
    fg_shape shape = x->shape;
    shape.dims[1] *= how->merge ? 1 : 2;
    fgi_ncrelu_args args = {.dtype = x->dtype, .x = fgi_in(how->signs, layout)};
    args.from = in[0].id == how->signs.id ? args.x : fgi_in(in[0], layout);
    args.to = fgi_out(node->context, &out[0], x->dtype, shape, layout);
    fg_save(node, 0, how->signs);
    if (count == 0)
        return;
    args.inner = row_major ? count / x->shape.dims[0] : x->shape.dims[1];
    args.outer = count / args.inner;
    if (how->merge)
        FGI_LAUNCH(node->context, ncrelu_merge, &args);
    else
        FGI_LAUNCH(node->context, ncrelu_split, &args);
}

static void ncrelu_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    grad_in[0] = by_signs(grad[0], fg_saved(node, 0), !((const ncrelu_attrs *)attrs)->merge);
}

static fg_tensor by_signs(fg_tensor from, fg_tensor signs, bool merge) {
    const fg_op op =
        FGI_FUSED_OP(merge ? "ncrelu_merge" : "ncrelu", ncrelu_attrs, ncrelu_forward, ncrelu_backward, NULL);
    return fg_apply(&op, 1, &from, &(ncrelu_attrs){signs, merge});
}

static fg_tensor run_alone(const fg_tensor in[], const void *attrs) {
    (void)attrs;
    return fgi_argument(in[0].context, "ncrelu", "x", in[0]) ? by_signs(in[0], in[0], false)
                                                             : fgi_failed(in[0].context);
}

fg_tensor fg_ncrelu(fg_tensor x) {
    const fgi_tensor *tensor = fgi_lazy_ranked_argument(x.context, "ncrelu", "x", x, "[N,C,...]");
    if (!tensor)
        return fgi_failed(x.context);
    if (tensor->shape.dims[1] == 1) /* one channel lies row-major too, and so does its result */
        return run_alone(&x, NULL);
    fgi_request request = {.kind = FGI_ACTIVATION_OP,
                           .name = "ncrelu",
                           .run = run_alone,
                           .in = {x},
                           .attrs = &(fgi_activation){.kind = FG_NCRELU},
                           .attrs_size = sizeof(fgi_activation),
                           .dtype = tensor->dtype,
                           .shape = tensor->shape,
                           .layout = FG_CHANNELS_LAST};
    request.shape.dims[1] *= 2;
    return fgi_defer(&request);
}

fg_tensor fgi_ncrelu_grad(fg_tensor g, fg_tensor x) {
    return by_signs(g, x, true);
}

fg_status fg_ncrelu_backward(fg_tensor grad, fg_tensor x, fg_tensor *dx) {
    fgi_direct call = {.name = "ncrelu_backward", .grad = grad, .in = {x}, .wanted = {dx}};
    fg_shape doubled = fg_shape_of(x);
    doubled.dims[1] *= 2;
    if (fgi_ranked_argument(fgi_direct_context(&call), call.name, "x", x, "[N,C,...]") &&
        fgi_direct_begin(&call, doubled) && dx)
        call.gradients[0] = fgi_ncrelu_grad(fgi_as(grad, fg_dtype_of(x)), x);
    return fgi_direct_end(&call);
}
