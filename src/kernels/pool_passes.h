/* Batch norm's halves around a max pool (pool.h), as passes of their own for what a back end does not fuse. */
#ifndef FGI_KERNELS_POOL_PASSES_H
#define FGI_KERNELS_POOL_PASSES_H

#include "pool.h"
#include <string.h>

/* It still needs its y, or its dy and dx. */
static inline fgi_affine_act_args fgi_pool_norm_pass(const fgi_pool_args *args, const void *x) {
    fgi_affine_act_args pass;
    memset(&pass, 0, sizeof pass);
    pass.dtype = args->dtype;
    pass.rows = fgi_pixels_in(&args->window);
    pass.channels = args->window.channels;
    pass.x = x;
    pass.norm = args->norm;
    return pass;
}

/* In backward it still needs its dz and dx. */
static inline fgi_moments_args fgi_pool_moments_pass(const fgi_pool_args *args, const void *y) {
    const fgi_moments_args pass = {
        args->dtype, fgi_pixels_out(&args->window), args->window.channels, y, args->moments, NULL, NULL};
    return pass;
}

#endif
