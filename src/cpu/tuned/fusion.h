/* What rides along with a kernel: a norm or the moments' gradients as it loads, and sums by channel over the block
 * that it has just stored, while that is in cache. */
#ifndef FGI_CPU_FUSION_H
#define FGI_CPU_FUSION_H

#include "tuned.h"

/* An array that is read as activation((x - centre) * scale + shift + addend), with vectors by channel.
 * That is a norm with its residual and activation, and also z's total gradient (kernels/norm.h).
 * Without scale it is x as it is. */
typedef struct {
    const stored *x, *addend;
    int64_t channels;
    const real *centre, *scale, *shift;
    const real *factor;   /* or NULL. With an addend, the sum is multiplied by it in the place of an activation. */
    real low, high;       /* the bounds of a clamp; NaN is none */
    fg_activation smooth; /* a smooth activation in its place, or FG_IDENTITY */
    real p;
    int64_t lead;       /* LEAD, in whole groups of TOGETHER pixels */
    const stored *next; /* an array like x, or NULL: read_smooth asks for its lines, which the caller needs next */
} source;

/* count pixels, step apart */
typedef struct {
    int64_t first, count, step;
} run;

/* f'(u) of a smooth activation, for some pixels of a slice of channels. Backward needs f(u) for d_weight and f'(u) for
 * dx, and the two together cost no more than one. So it keeps the slopes in a workspace as it reads x. */
typedef struct {
    real *data; /* NULL if they are not kept */
    int64_t pitch;
} slopes;
#define NO_SLOPES ((slopes){NULL, 0})

static inline slopes slopes_after(slopes all, int64_t pixels) {
    return (slopes){all.data ? all.data + pixels * all.pitch : NULL, all.pitch};
}

/* Sums by channel in double, with a set for each range of pixels. data is NULL if they are not wanted. */
typedef struct {
    double *data;
    int64_t channels, ranges;
} tally;

/* So many pixels are summed in `real` before their sum joins a tally. */
enum { SUMMED_PIXELS = 32 };
/* read_smooth takes so many pixels at a time, and no pass takes more. */
enum { TOGETHER = 4 };

/* The next piece of `left` items, if they are cut into equal pieces of no more than `most`. */
static inline int64_t even_share(int64_t left, int64_t most) {
    return divide_up(left, divide_up(left, most));
}

/* The arrays of a norm's backward, beside its source: y, dx and d_residual may be NULL, and those two dy. */
typedef struct {
    const stored *y, *dy;
    int64_t dy_pitch; /* 0 if all pixels have the same dy */
    stored *dx, *d_residual;
    bool split; /* dy has NCReLU's two halves */
    bool adds;  /* to dx */
} gradients;

/* A source's vectors for count channels from c on. */
typedef struct {
    vec centre, scale, shift;
} affine;

INLINE affine affine_at(const source *s, int64_t c, int64_t count) {
    return (affine){load_some(s->centre + c, count), load_some(s->scale + c, count), load_some(s->shift + c, count)};
}

INLINE vec apply(affine f, vec x) {
    return madd(x - f.centre, f.scale, f.shift);
}

INLINE vec clamped(const source *s, vec u) {
    return clamp(u, splat(s->low), splat(s->high));
}

#define normed_source TUNED(normed_source)
#define total_gradient_source TUNED(total_gradient_source)
#define read_pixels TUNED(read_pixels)
#define read_smooth TUNED(read_smooth)
#define write_smooth TUNED(write_smooth)
#define write_pixels TUNED(write_pixels)
#define round_pixels TUNED(round_pixels)
#define new_tally TUNED(new_tally)
#define measure TUNED(measure)
#define finish_moments TUNED(finish_moments)
#define through_norm TUNED(through_norm)
#define norm_backward TUNED(norm_backward)
#define finish_norm_gradients TUNED(finish_norm_gradients)

/* Those that return bool are false if there was no memory. */
bool normed_source(fgi_device *device, source *s, const void *x, int64_t channels, const fgi_norm *norm);
bool total_gradient_source(fgi_device *device, source *s, const fgi_moments_args *a);
/* Into a workspace. Each row is written in whole vectors; the lanes past its channels hold no meaning, and need not be
 * zero. Padding is never read through a source, so it stays zero whatever the activation makes of 0. */
void read_pixels(const source *s, run pixels, slice channels, real *to, int64_t pitch);
/* The same for a source with a smooth activation. It writes no lane of `to` past the channels. Either `to` or
 * keep.data may be NULL. */
void read_smooth(const source *s, run pixels, slice channels, real *to, int64_t pitch, slopes keep);
void write_smooth(const source *s, run pixels, slice channels, stored *to, int64_t pitch, slopes keep);
/* Adjacent pixels, with all channels, to their own place in an array like x; with `split`, as NCReLU's two halves.
 * For up to SUMMED_PIXELS pixels, that array may be the source's addend. */
void write_pixels(const source *s, run pixels, stored *array, bool split);
/* To rows of bf16. A source with an addend must be z's total gradient, which is rounded up or down so that the errors
 * cancel over adjacent pixels (kernels/norm.h). */
void round_pixels(const source *s, run pixels, slice channels, stored *to, int64_t pitch);

bool new_tally(fgi_device *device, tally *t, bool wanted, int64_t ranges, int64_t channels);
/* Adds count pixels of z, from first on, to the moments of a cell. */
void measure(const tally *t, const cell *at, const stored *z, int64_t first, int64_t count);
void finish_moments(const fgi_device *device, const tally *t, const fgi_moments *moments);
/* Makes those pixels of dx, the gradient of the source's x, from dy, that of its value. dy comes from sums_for. */
void through_norm(const tally *t, const cell *at, const source *s, slopes kept, patch dy, stored *dx, run pixels);
/* The same from any arrays, which need not be in cache, for up to SUMMED_PIXELS pixels. */
void norm_backward(const tally *t, const cell *at, const source *s, const gradients *g, run pixels);
void finish_norm_gradients(const tally *t, const fgi_norm *norm);

#endif
