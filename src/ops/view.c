/* Ops that rearrange a tensor's axes. They give new strides over the same storage, and copy only when they must. */
#include "op.h"

/* ---- Reshape ---- */

/* If only axes of size 1 come and go, the others keep their strides. */
static bool keep_strides(const fgi_tensor *x, const fg_shape *shape, int64_t strides[]) {
    for (int axis = 0, old = 0; axis < shape->rank; axis++) {
        strides[axis] = 1;
        if (shape->dims[axis] == 1)
            continue;
        while (old < x->shape.rank && x->shape.dims[old] == 1)
            old++;
        if (old == x->shape.rank || x->shape.dims[old] != shape->dims[axis])
            return false;
        strides[axis] = x->strides[old++];
    }
    return true;
}

static void reshape_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fg_shape *shape = attrs;
    fgi_tensor *x = fgi_peek(in[0]);
    int64_t strides[FG_MAX_RANK];
    if (!keep_strides(x, shape, strides)) {
        x = fgi_peek(fgi_handle(node->context, fgi_dense(x, fgi_layout_order(x->shape.rank, FG_ROW_MAJOR))));
        for (int64_t axis = shape->rank - 1, stride = 1; axis >= 0; axis--) {
            strides[axis] = stride;
            stride *= shape->dims[axis] ? shape->dims[axis] : 1;
        }
    }
    fgi_tensor *y = fgi_view(x);
    if (!y)
        return;
    y->shape = *shape;
    y->reshaped = true;
    for (int axis = 0; axis < shape->rank; axis++)
        y->strides[axis] = strides[axis];
    out[0] = fgi_handle(node->context, y);
}

static void reshape_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    grad_in[0] = fg_reshape(grad[0], fg_input_shape(node, 0));
}

fg_tensor fg_reshape(fg_tensor x, fg_shape shape) {
    static const fg_op op = FGI_OP("reshape", fg_shape, reshape_forward, reshape_backward, NULL);
    fg_context *fg = x.context;
    fg_shape full = shape;
    int open_axis = -1;
    for (int axis = 0; axis < shape.rank && axis < FG_MAX_RANK && open_axis < 0; axis++)
        if (shape.dims[axis] == -1)
            full.dims[open_axis = axis] = 1;
    if (!fgi_argument(fg, op.name, "x", x) || !fgi_check_shape(fg, op.name, &full))
        return fgi_failed(fg);
    const int64_t known = fgi_count(&full);
    if (open_axis >= 0 && known > 0)
        full.dims[open_axis] = fg_numel(x) / known;
    if (fgi_count(&full) != fg_numel(x) || (open_axis >= 0 && known == 0))
        return fg_fail(fg, FG_INVALID, "reshape: the %" PRId64 " elements of x %s do not make %s", fg_numel(x),
                       FGI_TEXT_OF(x), FGI_SHAPE_TEXT(shape));
    return fg_apply(&op, 1, &x, &full);
}

fg_tensor fg_squeeze(fg_tensor x, int axis) {
    const fgi_tensor *tensor = fgi_argument(x.context, "squeeze", "x", x);
    if (!tensor || !fgi_check_axis_or_scalar(x.context, "squeeze", &tensor->shape, axis, &axis))
        return fgi_failed(x.context);
    fg_shape shape = FG_SCALAR;
    for (int old = 0; old < tensor->shape.rank; old++)
        if (old != axis || tensor->shape.dims[old] != 1)
            shape.dims[shape.rank++] = tensor->shape.dims[old];
    return fg_reshape(x, shape);
}

bool fgi_insert_axis(fg_context *fg, const char *op, fg_shape *shape, int given, int64_t size) {
    if (shape->rank == FG_MAX_RANK)
        fg_fail(fg, FG_INVALID, "%s: %s has %d axes, and there can be no more", op, FGI_SHAPE_TEXT(*shape),
                FG_MAX_RANK);
    else if (given < -shape->rank - 1 || given > shape->rank)
        fg_fail(fg, FG_INVALID, "%s: a new axis of %s is from %d to %d, and not %d", op, FGI_SHAPE_TEXT(*shape),
                -shape->rank - 1, shape->rank, given);
    if (fg_error(fg) != FG_OK)
        return false;
    const int axis = given < 0 ? given + shape->rank + 1 : given;
    for (int place = shape->rank++; place > axis; place--)
        shape->dims[place] = shape->dims[place - 1];
    shape->dims[axis] = size;
    return true;
}

fg_tensor fg_unsqueeze(fg_tensor x, int axis) {
    fg_shape shape = fg_shape_of(x);
    return fgi_argument(x.context, "unsqueeze", "x", x) && fgi_insert_axis(x.context, "unsqueeze", &shape, axis, 1)
               ? fg_reshape(x, shape)
               : fgi_failed(x.context);
}

/* ---- Permute: axis i of y is axis order[i] of x ---- */

static void permute_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fg_axes *order = attrs;
    const fgi_tensor *x = fgi_peek(in[0]);
    fgi_tensor *y = fgi_view(x);
    for (int axis = 0; y && axis < order->rank; axis++) {
        y->shape.dims[axis] = x->shape.dims[order->dims[axis]];
        y->strides[axis] = x->strides[order->dims[axis]];
    }
    out[0] = fgi_handle(node->context, y);
}

static void permute_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)node;
    const fg_axes *order = attrs;
    fg_axes inverse = *order;
    for (int axis = 0; axis < order->rank; axis++)
        inverse.dims[order->dims[axis]] = axis;
    grad_in[0] = fg_permute(grad[0], inverse);
}

static int describe_permute(const void *attrs, fg_attribute out[]) {
    out[0] = fgi_list_attribute("order", attrs);
    return 1;
}

fg_tensor fg_permute(fg_tensor x, fg_axes order) {
    static const fg_op op = FGI_OP("permute", fg_axes, permute_forward, permute_backward, describe_permute);
    const fgi_tensor *tensor = fgi_argument(x.context, op.name, "x", x);
    if (!tensor)
        return fgi_failed(x.context);
    fg_axes positive = order;
    unsigned seen = 0;
    for (int i = 0, axis; i < order.rank && order.rank == tensor->shape.rank; i++) {
        if (!fgi_check_axis(x.context, op.name, &tensor->shape, order.dims[i], &axis))
            return fgi_failed(x.context);
        positive.dims[i] = axis;
        seen |= 1u << axis;
    }
    if (order.rank != tensor->shape.rank || seen + 1 != 1u << order.rank)
        return fg_fail(x.context, FG_INVALID, "permute: %s does not name each axis of x %s once", FGI_SHAPE_TEXT(order),
                       FGI_TEXT_OF(x));
    return fg_apply(&op, 1, &x, &positive);
}

fg_tensor fg_transpose(fg_tensor x, int axis_a, int axis_b) {
    static const fg_op op = FGI_OP("transpose", fg_axes, permute_forward, permute_backward, describe_permute);
    const fgi_tensor *tensor = fgi_argument(x.context, op.name, "x", x);
    if (!tensor || !fgi_check_axis_or_scalar(x.context, op.name, &tensor->shape, axis_a, &axis_a) ||
        !fgi_check_axis_or_scalar(x.context, op.name, &tensor->shape, axis_b, &axis_b))
        return fgi_failed(x.context);
    fg_axes order = {tensor->shape.rank, {0, 1, 2, 3, 4, 5, 6, 7}};
    order.dims[axis_a] = axis_b;
    order.dims[axis_b] = axis_a;
    return fg_apply(&op, 1, &x, &order);
}

/* ---- Flip. Only the copy kernels take negative strides, so that view is copied at once. ---- */

static void flip_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fg_axes *axes = attrs;
    const fgi_tensor *x = fgi_peek(in[0]);
    fgi_tensor *backwards = fgi_view(x);
    for (int i = 0; backwards && fgi_count(&x->shape) > 0 && i < axes->rank; i++) {
        const int64_t axis = axes->dims[i];
        backwards->offset += (x->shape.dims[axis] - 1) * x->strides[axis];
        backwards->strides[axis] = -x->strides[axis];
    }
    out[0] = fgi_handle(node->context, fgi_clone(backwards, x->dtype, fgi_memory_order(x)));
    fgi_release(backwards);
}

static void flip_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)node;
    grad_in[0] = fg_flip(grad[0], *(const fg_axes *)attrs);
}

static int describe_flip(const void *attrs, fg_attribute out[]) {
    out[0] = fgi_list_attribute("axes", attrs);
    return 1;
}

fg_tensor fg_flip(fg_tensor x, fg_axes axes) {
    static const fg_op op = FGI_OP("flip", fg_axes, flip_forward, flip_backward, describe_flip);
    const fgi_tensor *tensor = fgi_argument(x.context, op.name, "x", x);
    if (!tensor)
        return fgi_failed(x.context);
    if (axes.rank < 0 || axes.rank > FG_MAX_RANK)
        return fg_fail(x.context, FG_INVALID, "flip: needs 0 to %d axes, not %d", FG_MAX_RANK, axes.rank);
    fg_axes positive = FG_SCALAR;
    unsigned seen = 0;
    for (int i = 0, axis; i < axes.rank; i++) {
        if (!fgi_check_axis_or_scalar(x.context, op.name, &tensor->shape, axes.dims[i], &axis))
            return fgi_failed(x.context);
        if (seen >> axis & 1)
            return fg_fail(x.context, FG_INVALID, "flip: axes %s name axis %d twice", FGI_SHAPE_TEXT(axes), axis);
        seen |= 1u << axis;
        if (tensor->shape.rank > 0)
            positive.dims[positive.rank++] = axis;
    }
    return fg_apply(&op, 1, &x, &positive);
}

/* ---- Broadcast: a stride of 0 repeats an element ---- */

static void broadcast_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    const fg_shape *shape = attrs;
    const fgi_tensor *x = fgi_peek(in[0]);
    fgi_tensor *y = fgi_view(x);
    if (!y)
        return;
    y->shape = *shape;
    for (int axis = 0; axis < shape->rank; axis++)
        y->strides[axis] = fgi_broadcast_stride(x, shape->rank, axis);
    out[0] = fgi_handle(node->context, y);
}

static void broadcast_backward(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)attrs;
    grad_in[0] = fgi_sum_to(grad[0], fg_input_shape(node, 0));
}

fg_tensor fg_broadcast_to(fg_tensor x, fg_shape shape) {
    static const fg_op op = FGI_OP("broadcast_to", fg_shape, broadcast_forward, broadcast_backward, NULL);
    const fgi_tensor *tensor = fgi_argument(x.context, op.name, "x", x);
    fg_shape both;
    if (!tensor || !fgi_check_shape(x.context, op.name, &shape))
        return fgi_failed(x.context);
    if (!fgi_broadcast_shapes(&tensor->shape, &shape, &both) || !fgi_same_shape(&both, &shape))
        return fg_fail(x.context, FG_INVALID, "broadcast_to: x %s does not broadcast to %s", FGI_TEXT_OF(x),
                       FGI_SHAPE_TEXT(shape));
    return fg_apply(&op, 1, &x, &shape);
}
