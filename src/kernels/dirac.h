/* DiracNet's weight, for arrays [O, kh, kw, I] and vectors [O]. With n = max(|weight[o]|, 1e-12):
 *     y[o] = alpha[o] * identity[o] + beta[o] * weight[o] / n
 * identity[o, h, w, i] is 1 where h = kh / 2, w = kw / 2 and i % (I / parts) = o, and else 0.
 *     d_alpha[o] = dy[o] . identity[o]        d_beta[o] = dy[o] . weight[o] / n
 *     d_weight[o] = beta[o] / n * (dy[o] - d_beta[o] * weight[o] / n), less the last term if n was clamped
 * One launch takes the jobs of many layers. */
#ifndef FGI_KERNELS_DIRAC_H
#define FGI_KERNELS_DIRAC_H

#include "kernel.h"

FGI_BEGIN_DECLS

#define FGI_DIRAC_MIN_NORM 1e-12

typedef struct {
    fg_dtype dtype; /* FG_F32 or FG_F64 */
    int64_t out_channels, kernel_h, kernel_w, in_channels, parts;
    const void *weight, *alpha, *beta; /* a forward without alpha, beta and y only rounds the weight */
    void *y;
    fg_dtype rounded_type; /* a 16-bit type, for an f32 weight */
    void *rounded;         /* y in that type, or NULL */
    const void *dy;
    void *d_weight, *d_alpha, *d_beta; /* all wanted */
} fgi_dirac_job;

enum { FGI_DIRAC_MOST_JOBS = 64 };

typedef struct {
    int count;
    const fgi_dirac_job *host_jobs;
} fgi_dirac_args;

FGI_KERNEL(dirac_forward, fgi_dirac_args);
FGI_KERNEL(dirac_backward, fgi_dirac_args);

FGI_END_DECLS
#endif
