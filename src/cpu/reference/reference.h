/* The reference kernels: each formula of src/kernels as a plain loop, on one thread, in double whatever the type. */
#ifndef FGI_CPU_REFERENCE_H
#define FGI_CPU_REFERENCE_H

#include "cpu/element.h"
#include "cpu/kernels.h"

/* Zeros in scratch memory, or NULL. */
static inline double *zeros(fgi_device *device, int64_t count) {
    double *memory = fgi_scratch(device, (size_t)count * sizeof(double));
    return memory ? memset(memory, 0, (size_t)count * sizeof(double)) : NULL;
}

/* Does nothing if `to` is NULL: a gradient that is not wanted. */
static inline void put_all(fg_dtype dtype, void *to, const double *from, int64_t count) {
    for (int64_t i = 0; to && i < count; i++)
        put(dtype, to, i, from[i]);
}

/* The input pixel that a tap of an output pixel reads, or -1 in the padding. Pixels count through the batch. */
static inline int64_t tap_pixel(const fgi_window *window, int64_t pixel, int64_t tap) {
    const int64_t row = pixel / window->w.out, image = row / window->h.out;
    const int64_t h = tap_input(&window->h, row % window->h.out, tap / window->w.kernel);
    const int64_t w = tap_input(&window->w, pixel % window->w.out, tap % window->w.kernel);
    return h < 0 || w < 0 ? -1 : (image * window->h.in + h) * window->w.in + w;
}

#endif
