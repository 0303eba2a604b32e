/* Changes of type and layout, and the rules of mixed precision. */
#include "kernels/kernel.h"
#include "op.h"
#include <fusegrad/inspect.h>

typedef struct {
    fg_dtype dtype;
    fgi_order order;
} cast_attrs;

static void cast_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const cast_attrs *to = attrs;
    out[0] = fgi_handle(node->context, fgi_convert_input(fgi_peek(in[0]), to->dtype, to->order));
}

static void cast_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    grad_in[0] = fgi_as(grad[0], node->inputs[0].dtype);
}

static fg_tensor convert(fg_tensor x, fg_dtype dtype, fgi_order order) {
    const fg_op op = FGI_OP(fg_dtype_of(x) == dtype ? "copy" : "cast", cast_attrs, cast_forward, cast_backward, NULL);
    return fg_apply(&op, 1, &x, &(cast_attrs){dtype, order});
}

fg_tensor fgi_as(fg_tensor x, fg_dtype dtype) {
    const fgi_tensor *tensor = fgi_peek(x);
    return !tensor || tensor->dtype == dtype ? x : convert(x, dtype, fgi_memory_order(tensor));
}

fg_tensor fg_cast(fg_tensor x, fg_dtype dtype) {
    fgi_tensor *tensor = fgi_argument(x.context, "cast", "x", x);
    if (!tensor)
        return fgi_failed(x.context);
    if (fg_dtype_size(dtype) == 0)
        return fg_fail(x.context, FG_INVALID, "cast: type %d is not an fg_dtype", (int)dtype);
    return convert(x, dtype, fgi_memory_order(tensor));
}

fg_tensor fgi_as_channels_last(fg_tensor x, fg_dtype dtype) {
    const fgi_tensor *tensor = fgi_peek(x);
    if (!tensor)
        return x;
    const fgi_order order = fgi_layout_order(tensor->shape.rank, FG_CHANNELS_LAST);
    if (tensor->dtype == dtype && fgi_is_dense(tensor, order))
        return x;
    const fg_tensor copy = convert(x, dtype, order);
    /* No node links a constant to its copy, so the tape's pictures would lose its name. */
    return tensor->name && !tensor->node && fg_is_tensor(copy) ? fg_set_name(copy, tensor->name) : copy;
}

fg_tensor fgi_as_wide(fg_tensor x) {
    return fgi_as(x, fgi_wide_type(fg_dtype_of(x)));
}

fg_tensor fgi_as_full_precision(fg_tensor x) {
    return fgi_is_mixed(x.context) ? fgi_as_wide(x) : x;
}

fg_dtype fgi_product_type(fg_tensor x) {
    if (!fgi_is_mixed(x.context) || fg_dtype_of(x) == FG_F64)
        return fg_dtype_of(x);
    return fg_precision_of(x.context) == FG_MIXED_BF16 ? FG_BF16 : FG_F16;
}

void fgi_promote(fg_tensor *a, fg_tensor *b) {
    if (fg_dtype_of(*a) == fg_dtype_of(*b))
        return;
    *a = fgi_as_wide(*a);
    *b = fgi_as_wide(*b);
}
