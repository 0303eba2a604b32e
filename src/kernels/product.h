/* Diagonal and Hadamard products. Each backward reads dy once for both gradients. */
#ifndef FGI_KERNELS_PRODUCT_H
#define FGI_KERNELS_PRODUCT_H

#include "kernel.h"
#include <fusegrad/ops.h>

FGI_BEGIN_DECLS

/* y[i,j] = a[i,j] * d[j] (FG_RIGHT) or d[i] * a[i,j] (FG_LEFT). A complex element is a pair (re, im).
 * da = dy * conj(d), and dd = the sum of dy * conj(a) along the other axis. */
typedef struct {
    fg_dtype dtype;
    int64_t rows, columns;
    fg_side side;
    bool is_complex;
    const void *a, *d; /* backward has a only if dd is wanted, and d only if da is */
    void *y;
    const void *dy;
    void *da, *dd;
} fgi_dgmm_args;

FGI_KERNEL(dgmm_forward, fgi_dgmm_args);
FGI_KERNEL(dgmm_backward, fgi_dgmm_args);

/* da = dy * b and db = dy * a, both wanted */
typedef struct {
    fg_dtype dtype;
    int64_t count;
    const void *a, *b, *dy;
    void *da, *db;
} fgi_hadamard_args;

FGI_KERNEL(hadamard_backward, fgi_hadamard_args);

FGI_END_DECLS
#endif
