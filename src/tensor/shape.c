/* Types, shapes and strides. Element (i, j, ...) of a tensor is at offset + i * strides[0] + j * strides[1] + ... */
#include "tensor.h"
#include <inttypes.h>
#include <stdio.h>

const char *fg_dtype_name(fg_dtype dtype) {
    static const char *const names[] = {"f32", "f64", "bf16", "f16", "i64", "u8"};
    return (unsigned)dtype <= FG_U8 ? names[dtype] : "an unknown type";
}

size_t fg_dtype_size(fg_dtype dtype) {
    static const size_t sizes[] = {4, 8, 2, 2, 8, 1};
    return (unsigned)dtype <= FG_U8 ? sizes[dtype] : 0;
}

bool fgi_is_float(fg_dtype dtype) {
    return (unsigned)dtype <= FG_F16;
}

int64_t fgi_count(const fg_shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= shape->dims[axis];
    return count;
}

size_t fgi_bytes(const fgi_tensor *x) {
    return x ? (size_t)fgi_count(&x->shape) * fg_dtype_size(x->dtype) : 0;
}

bool fgi_same_shape(const fg_shape *a, const fg_shape *b) {
    bool same = a->rank == b->rank;
    for (int axis = 0; same && axis < a->rank; axis++)
        same = a->dims[axis] == b->dims[axis];
    return same;
}

fgi_text fgi_shape_text(fg_shape shape) {
    fgi_text out = {"["};
    char *end = out.text + 1;
    for (int axis = 0; axis < shape.rank && axis < FG_MAX_RANK; axis++)
        end += sprintf(end, "%s%" PRId64, axis ? "," : "", shape.dims[axis]);
    *end = ']';
    return out;
}

bool fgi_check_shape(fg_context *fg, const char *call, const fg_shape *shape) {
    if (shape->rank < 0 || shape->rank > FG_MAX_RANK) {
        fg_fail(fg, FG_INVALID, "%s: a shape has 0 to %d dimensions, not %d", call, FG_MAX_RANK, shape->rank);
        return false;
    }
    int64_t bytes = 16; /* of an element, with room to round up */
    for (int axis = 0; axis < shape->rank; axis++) {
        const int64_t size = shape->dims[axis];
        if (size < 0 || __builtin_mul_overflow(bytes, size ? size : 1, &bytes)) {
            fg_fail(fg, FG_INVALID, "%s: shape %s %s", call, FGI_SHAPE_TEXT(*shape),
                    size < 0 ? "has a negative dimension" : "has too many elements");
            return false;
        }
    }
    return true;
}

fgi_order fgi_layout_order(int rank, fg_layout layout) {
    fgi_order order = {{0, 1, 2, 3, 4, 5, 6, 7}};
    for (int place = 1; layout == FG_CHANNELS_LAST && place < rank; place++)
        order.axes[place] = place + 1 < rank ? place + 1 : 1;
    return order;
}

bool fgi_is_broadcast(const fgi_tensor *x) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (x->strides[axis] == 0 && x->shape.dims[axis] > 1)
            return true;
    return false;
}

fgi_order fgi_memory_order(const fgi_tensor *x) {
    const int rank = x->shape.rank;
    if (rank < 2 || fgi_is_broadcast(x)) /* it has no order of its own, and images are best off channels-last */
        return fgi_layout_order(rank, rank == 4 ? FG_CHANNELS_LAST : FG_ROW_MAJOR);
    fgi_order order = {{0}};
    for (int axis = 0; axis < rank; axis++) {
        int place = axis;
        for (; place > 0 && x->strides[order.axes[place - 1]] < x->strides[axis]; place--)
            order.axes[place] = order.axes[place - 1];
        order.axes[place] = axis;
    }
    return order;
}

bool fgi_is_dense(const fgi_tensor *x, fgi_order order) {
    int64_t stride = 1;
    for (int place = x->shape.rank - 1; place >= 0; place--) {
        const int axis = order.axes[place];
        if (x->shape.dims[axis] != 1 && x->strides[axis] != stride)
            return fgi_count(&x->shape) == 0;
        stride *= x->shape.dims[axis];
    }
    return true;
}

int64_t fgi_broadcast_stride(const fgi_tensor *x, int rank, int axis) {
    const int own_axis = x ? axis - (rank - x->shape.rank) : -1; /* shapes line up at their ends */
    return own_axis < 0 || x->shape.dims[own_axis] == 1 ? 0 : x->strides[own_axis];
}

fgi_walk fgi_walk_of(const fgi_tensor *y, const fgi_tensor *a, const fgi_tensor *b) {
    const fgi_tensor *const operands[3] = {y, a, b};
    const fgi_order order = fgi_memory_order(y);
    fgi_walk walk; /* only the first `rank` entries are read, and clearing all is a large part of a tiny op */
    walk.rank = 0;
    walk.count = fgi_count(&y->shape);
    walk.dims[0] = walk.strides[0][0] = walk.strides[1][0] = walk.strides[2][0] = 1;
    for (int place = 0; place < y->shape.rank; place++) {
        const int axis = order.axes[place];
        const int64_t size = y->shape.dims[axis];
        if (size == 1)
            continue;
        int64_t strides[3];
        bool merges = walk.rank > 0; /* does one step of the axis before span the whole of this one? */
        for (int i = 0; i < 3; i++) {
            strides[i] = fgi_broadcast_stride(operands[i], y->shape.rank, axis);
            merges = merges && walk.strides[i][walk.rank - 1] == strides[i] * size;
        }
        if (!merges)
            walk.dims[walk.rank++] = 1;
        walk.dims[walk.rank - 1] *= size;
        for (int i = 0; i < 3; i++)
            walk.strides[i][walk.rank - 1] = strides[i];
    }
    walk.rank += walk.rank == 0;
    return walk;
}
