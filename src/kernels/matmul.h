/* Batched matrix products: c [batch, m, n] = a [batch, m, k] * b [batch, k, n]. */
#ifndef FGI_KERNELS_MATMUL_H
#define FGI_KERNELS_MATMUL_H

#include "kernel.h"

FGI_BEGIN_DECLS

/* Element (i, j) of a matrix is at i * leading + j, or at j * leading + i if it is transposed.
 * leading is at least the length of the run that it steps over; a batch_stride of 0 repeats one matrix. */
typedef struct {
    const void *data;
    bool transposed;
    int64_t leading, batch_stride;
} fgi_matrix;

typedef struct {
    fg_dtype dtype;
    int64_t batch, m, n, k;
    fgi_matrix a, b;
    void *c;
} fgi_matmul_args;

FGI_KERNEL(matmul, fgi_matmul_args);

FGI_END_DECLS
#endif
