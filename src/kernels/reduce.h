/* Reductions over the middle axis of x [outer, length, inner], giving y [outer, inner]. */
#ifndef FGI_KERNELS_REDUCE_H
#define FGI_KERNELS_REDUCE_H

#include "kernel.h"

FGI_BEGIN_DECLS

/* NaN is the greatest value, and the first of equal maxima is the argmax. A sum of 2^31 ones in f32 must
 * come out right, so long sums run in chunks. */
typedef enum { FGI_SUM, FGI_MAX, FGI_ARGMAX } fgi_reduce_op;

typedef struct {
    fgi_reduce_op op;
    fg_dtype dtype;
    fg_dtype y_type; /* dtype or its wide type; FG_I64 for FGI_ARGMAX */
    int64_t outer, length, inner;
    double divisor; /* of a sum */
    const void *x;
    void *y;
} fgi_reduce_args;

FGI_KERNEL(reduce, fgi_reduce_args);

FGI_END_DECLS
#endif
