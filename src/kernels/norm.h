/* Batch norm's two halves, on arrays [rows, channels]. The convolutions carry the same two structs.
 * Every per-channel vector is wide. */
#ifndef FGI_KERNELS_NORM_H
#define FGI_KERNELS_NORM_H

#include "activation.h"
#include <float.h>

FGI_BEGIN_DECLS

/* The writer's half: the moments of z over its rows.
 *
 * Forward writes mean and the biased variance of z as it is stored (rounded to dtype). A large mean must not
 * cancel the variance: 10000..10003 in f32 has variance 1.25. If running_mean is set and the device has no
 * fault, each channel whose two moments are finite also does
 *     running_mean     += momentum * (mean - running_mean)
 *     running_variance += momentum * (variance * rows / (rows - 1) - running_variance)
 * and *batches, if set, goes up by one.
 *
 * Backward adds the moments' gradients (both set, or both NULL) to dz as it loads it. z's total gradient is
 *     (dz + (d_mean + 2 * d_variance * (z - mean)) / rows) * factor
 * In a 16-bit type the second term is often under half an ulp of dz, which is on the type's grid already. Rounding
 * the sum to the nearest would drop it in every row, so a kernel that rounds it must take it off the grid first. */
typedef struct {
    void *mean, *variance; /* NULL: z is not measured */
    void *running_mean, *running_variance;
    int64_t *batches;
    double momentum;
    const void *d_mean, *d_variance;
    const void *factor; /* NULL for 1. It comes only with d_mean and dz, from a reader that left it out (see below). */
} fgi_moments;

/* One channel's running statistics. Loading them is a step of its own, so that a GPU can start it early. */
typedef struct {
    double mean, variance;
} fgi_running;

FGI_INLINE fgi_running fgi_load_running(const fgi_moments *m, fg_dtype wide, int64_t c) {
    const fgi_running old = {fgi_get_wide(wide, m->running_mean, c), fgi_get_wide(wide, m->running_variance, c)};
    return old;
}

/* The update above, for channel c; channel 0 also counts the batch. unbias is rows / (rows - 1). */
FGI_INLINE void fgi_update_running(const fgi_moments *m, fg_dtype wide, int64_t c, fgi_running old, double mean,
                                   double variance, double unbias) {
    const double largest = wide == FG_F64 ? DBL_MAX : FLT_MAX;
    if (fabs(mean) <= largest && variance * unbias <= largest) {
        fgi_put_wide(wide, m->running_mean, c, old.mean + m->momentum * (mean - old.mean));
        fgi_put_wide(wide, m->running_variance, c, old.variance + m->momentum * (variance * unbias - old.variance));
    }
    if (c != 0 || !m->batches)
        return;
#ifdef __CUDA_ARCH__
    atomicAdd((unsigned long long *)m->batches, 1); /* unlike ++, this does not wait for a load */
#else
    ++*m->batches;
#endif
}

/* The reader's half: with r = 1 / sqrt(variance + epsilon), the value of x is taken to be
 *     activation(u),  u = (x - mean) * (weight * r) + bias
 * Subtract first in f32 and f64, for the sake of large means. NaN goes through the activation.
 *
 * Backward: h is the gradient of u: that of the activation's result, times its slope at u.
 * With s1 = sum(h) and s2 = sum(h * (x - mean)) over the rows,
 *     dx = h * weight * r          d_weight = s2 * r    d_bias = s1
 *     d_mean = -s1 * weight * r    d_variance = -s2 * weight * r^3 / 2
 * The four vector gradients are all set or all NULL; if they are set, so is dx.
 *
 * When x has a second reader, that one's gradients may be there already. With `adds`, dx and the vector gradients are
 * added to in place. There need not be a norm for that.
 *
 * dx, d_mean and d_variance share the factor weight * r. With `factor`, which only affine_act_backward takes, they all
 * go without it, and it is written there for the writer's half to apply. dx is then just h. */
typedef struct {
    const void *mean, *variance, *weight, *bias; /* all set, or all NULL: x is taken as it is */
    double epsilon;
    fgi_activation activation;
    void *d_mean, *d_variance, *d_weight, *d_bias;
    bool adds;
    void *factor;
} fgi_norm;

/* A factor for each image and channel, such as squeeze-and-excite's gate, a layer scale or drop-path's mask. Row i
 * belongs to image i / pixels; a factor that all images share has all rows as its one image. It comes only with a norm.
 * Its gradient is the sum, over an image's rows, of what it multiplies times the gradient of the product. If that is
 * wanted, so is dx. */
typedef struct {
    const void *values; /* dtype [rows / pixels, channels], or NULL for none */
    int64_t pixels;
    void *d_values; /* the same, and overwritten even under `adds` */
} fgi_gate;

typedef struct {
    fg_dtype dtype;
    int64_t rows, channels;
    const void *z;
    fgi_moments moments;
    const void *dz; /* backward: dx is z's total gradient; a NULL dz counts as zeros */
    void *dx;
} fgi_moments_args;

FGI_KERNEL(moments_forward, fgi_moments_args);
FGI_KERNEL(moments_backward, fgi_moments_args);

/*     y = activation(u * gate + residual_norm(residual))    if has_residual
 *     y = activation(u) * gate                              if not
 * in which the gate and the residual's norm may be missing. That norm has no activation.
 *
 * With a residual, backward gets y for a clamp with bounds, whose slope that tells, and the residual for a smooth
 * activation or if it has a norm. With k the gradient of the sum, h = k * gate, and k is also the `h` of the residual's
 * norm; without that norm, d_residual = k. dx or d_residual may be dy itself. `adds` comes with no residual or `split`.
 *
 * norm.factor comes with a clamp and no gate, and then the residual's norm has a factor too. dx is NULL, and
 * d_residual, if it is set, gets k for both terms. Otherwise backward always writes dx.
 *
 * With `split` there is no residual, gate or activation. y and dy are then [rows, 2, channels], NCReLU's two halves
 * of u (kernels/ncrelu.h), and h is their merge by the signs of u. */
typedef struct {
    fg_dtype dtype;
    int64_t rows, channels;
    const void *x, *residual;
    bool split;
    fgi_norm norm;
    void *y;
    const void *dy;
    void *dx, *d_residual;
    bool has_residual;
    fgi_gate gate;
    fgi_norm residual_norm;
    void *stash; /* as in conv.h: affine_act_stash_bytes of it, or NULL */
} fgi_affine_act_args;

FGI_KERNEL(affine_act_forward, fgi_affine_act_args);
FGI_KERNEL(affine_act_backward, fgi_affine_act_args);
size_t fgi_cpu_affine_act_stash_bytes(fgi_device *device, const fgi_affine_act_args *args);
size_t fgi_cuda_affine_act_stash_bytes(fgi_device *device, const fgi_affine_act_args *args);

/* y = the mean of activation(u) over each image's pixels. There is always a norm, and backward always writes dx. */
typedef struct {
    fg_dtype dtype;
    int64_t images, pixels, channels;
    const void *x; /* [images, pixels, channels] */
    fgi_norm norm;
    void *y; /* [images, channels] */
    const void *dy;
    void *dx;
} fgi_norm_mean_args;

FGI_KERNEL(norm_mean_forward, fgi_norm_mean_args);
FGI_KERNEL(norm_mean_backward, fgi_norm_mean_args);

FGI_END_DECLS
#endif
