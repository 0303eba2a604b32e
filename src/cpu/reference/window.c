/* Involution, im2col and pooling. */
#include "kernels/pool_passes.h"
#include "reference.h"

void fgi_reference_involution_forward(fgi_device *device, const fgi_involution_args *a) {
    (void)device;
    const int64_t channels = a->window.channels, taps = tap_count(&a->window);
    for (int64_t pixel = 0; pixel < fgi_pixels_out(&a->window); pixel++)
        for (int64_t c = 0; c < channels; c++) {
            const int64_t kernel = (pixel * a->groups + c / (channels / a->groups)) * taps;
            double sum = a->bias ? get(fgi_wide_type(a->dtype), a->bias, c) : 0;
            for (int64_t tap = 0; tap < taps; tap++) {
                const int64_t source = tap_pixel(&a->window, pixel, tap);
                if (source >= 0)
                    sum += get(a->dtype, a->kernels, kernel + tap) * get(a->dtype, a->x, source * channels + c);
            }
            put(a->dtype, a->y, pixel * channels + c, sum);
        }
}

void fgi_reference_involution_backward(fgi_device *device, const fgi_involution_args *a) {
    const int64_t channels = a->window.channels, taps = tap_count(&a->window), pixels = fgi_pixels_out(&a->window);
    double *dx = zeros(device, fgi_pixels_in(&a->window) * channels);
    double *d_kernels = zeros(device, pixels * a->groups * taps);
    if (!dx || !d_kernels)
        return;
    for (int64_t pixel = 0; pixel < pixels; pixel++)
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t source = tap_pixel(&a->window, pixel, tap);
            for (int64_t c = 0; source >= 0 && c < channels; c++) {
                const int64_t i = source * channels + c,
                              k = (pixel * a->groups + c / (channels / a->groups)) * taps + tap;
                const double dy = get(a->dtype, a->dy, pixel * channels + c);
                dx[i] += a->dx ? dy * get(a->dtype, a->kernels, k) : 0;
                d_kernels[k] += a->d_kernels ? dy * get(a->dtype, a->x, i) : 0;
            }
        }
    put_all(a->dtype, a->dx, dx, fgi_pixels_in(&a->window) * channels);
    put_all(a->dtype, a->d_kernels, d_kernels, pixels * a->groups * taps);
}

void fgi_reference_im2col(fgi_device *device, const fgi_im2col_args *a) {
    (void)device;
    const int64_t channels = a->window.channels, taps = tap_count(&a->window);
    for (int64_t i = 0; i < fgi_pixels_out(&a->window) * taps; i++) {
        const int64_t source = tap_pixel(&a->window, i / taps, i % taps);
        for (int64_t c = 0; c < channels; c++)
            put(a->dtype, a->to, i * channels + c, source < 0 ? 0 : get(a->dtype, a->from, source * channels + c));
    }
}

void fgi_reference_col2im(fgi_device *device, const fgi_im2col_args *a) {
    const int64_t channels = a->window.channels, taps = tap_count(&a->window);
    double *image = zeros(device, fgi_pixels_in(&a->window) * channels);
    if (!image)
        return;
    for (int64_t i = 0; i < fgi_pixels_out(&a->window) * taps; i++) {
        const int64_t source = tap_pixel(&a->window, i / taps, i % taps);
        for (int64_t c = 0; source >= 0 && c < channels; c++)
            image[source * channels + c] += get(a->dtype, a->from, i * channels + c);
    }
    put_all(a->dtype, a->to, image, fgi_pixels_in(&a->window) * channels);
}

/* The inputs that an output pixel averages, and the divisor. */
typedef struct {
    int64_t first, width, count;
    double divisor;
} pool_area;

static pool_area area_of(const fgi_pool_args *a, int64_t pixel) {
    const fgi_window *window = &a->window;
    const int64_t row = pixel / window->w.out;
    const fgi_span h = averaged_span(a->op, &window->h, row % window->h.out);
    const fgi_span w = averaged_span(a->op, &window->w, pixel % window->w.out);
    return (pool_area){(row / window->h.out * window->h.in + h.first) * window->w.in + w.first, w.count,
                       h.count * w.count, (double)(h.divisor * w.divisor)};
}

static int64_t area_pixel(const fgi_pool_args *a, pool_area area, int64_t k) {
    return area.first + k / area.width * a->window.w.in + k % area.width;
}

static double pool_max(const fgi_pool_args *a, int64_t pixel, int64_t c) {
    double best = -INFINITY;
    int64_t choice = -1;
    for (int64_t tap = 0; tap < tap_count(&a->window); tap++) {
        const int64_t source = tap_pixel(&a->window, pixel, tap);
        const double value = source < 0 ? 0 : get(a->dtype, a->from, source * a->window.channels + c);
        if (source >= 0 && (choice < 0 || value > best || isnan(value))) {
            best = value;
            choice = tap;
        }
    }
    if (a->choice)
        put(a->choice_type, a->choice, pixel * a->window.channels + c, choice < 0 ? 0 : (double)choice);
    return best;
}

static int64_t chosen_pixel(const fgi_pool_args *a, int64_t i) {
    return tap_pixel(&a->window, i / a->window.channels, (int64_t)get(a->choice_type, a->choice, i));
}

/* ---- On a CPU, the halves of a norm around a pool are passes of their own, by whichever set the device runs. ---- */

static void *new_pixels(fgi_device *device, const fgi_pool_args *a, int64_t pixels) {
    return fgi_scratch(device, (size_t)(pixels * a->window.channels) * fg_dtype_size(a->dtype));
}

static fgi_pool_args without_halves(fgi_pool_args a) {
    a.norm = (fgi_norm){.adds = a.norm.adds && !a.norm.mean};
    a.moments = (fgi_moments){0};
    return a;
}

static void pool_in_passes(fgi_device *device, const fgi_pool_args *a) {
    fgi_pool_args plain = without_halves(*a);
    fgi_affine_act_args norm = fgi_pool_norm_pass(a, a->from);
    const fgi_moments_args moments = fgi_pool_moments_pass(a, a->to);
    if (a->norm.mean && (plain.from = norm.y = new_pixels(device, a, norm.rows)))
        fgi_cpu_affine_act_forward(device, &norm);
    if (fg_error(device->context) == FG_OK)
        fgi_cpu_pool(device, &plain);
    if (a->moments.mean && fg_error(device->context) == FG_OK)
        fgi_cpu_moments_forward(device, &moments);
}

static void unpool_in_passes(fgi_device *device, const fgi_pool_args *a) {
    fgi_pool_args plain = without_halves(*a);
    fgi_affine_act_args norm = fgi_pool_norm_pass(a, a->x);
    fgi_moments_args moments = fgi_pool_moments_pass(a, a->y);
    moments.dz = a->from;
    if (a->moments.d_mean && (plain.from = moments.dx = new_pixels(device, a, moments.rows)))
        fgi_cpu_moments_backward(device, &moments);
    norm.dy = plain.to = a->norm.mean && a->norm.adds ? new_pixels(device, a, norm.rows) : a->to;
    norm.dx = a->to;
    if (fg_error(device->context) == FG_OK)
        fgi_cpu_unpool(device, &plain);
    if (a->norm.mean && fg_error(device->context) == FG_OK)
        fgi_cpu_affine_act_backward(device, &norm);
}

void fgi_reference_pool(fgi_device *device, const fgi_pool_args *a) {
    if (a->norm.mean || a->moments.mean) {
        pool_in_passes(device, a);
        return;
    }
    const int64_t channels = a->window.channels;
    for (int64_t i = 0; i < fgi_pixels_out(&a->window) * channels; i++) {
        double value = 0;
        if (a->op == FGI_POOL_MAX) {
            value = pool_max(a, i / channels, i % channels);
        } else if (a->op == FGI_POOL_CHOSEN) {
            const int64_t source = chosen_pixel(a, i);
            value = source < 0 ? 0 : get(a->dtype, a->from, source * channels + i % channels);
        } else {
            const pool_area area = area_of(a, i / channels);
            for (int64_t k = 0; k < area.count; k++)
                value += get(a->dtype, a->from, area_pixel(a, area, k) * channels + i % channels);
            value /= area.divisor;
        }
        put(a->dtype, a->to, i, value);
    }
}

void fgi_reference_unpool(fgi_device *device, const fgi_pool_args *a) {
    if (a->norm.mean || a->moments.d_mean) {
        unpool_in_passes(device, a);
        return;
    }
    const int64_t channels = a->window.channels;
    double *image = zeros(device, fgi_pixels_in(&a->window) * channels);
    if (!image)
        return;
    for (int64_t i = 0; a->norm.adds && i < fgi_pixels_in(&a->window) * channels; i++)
        image[i] = get(a->dtype, a->to, i);
    for (int64_t i = 0; i < fgi_pixels_out(&a->window) * channels; i++) {
        if (a->op == FGI_POOL_CHOSEN) {
            const int64_t source = chosen_pixel(a, i);
            if (source >= 0)
                image[source * channels + i % channels] += get(a->dtype, a->from, i);
        } else {
            const pool_area area = area_of(a, i / channels);
            for (int64_t k = 0; k < area.count; k++)
                image[area_pixel(a, area, k) * channels + i % channels] += get(a->dtype, a->from, i) / area.divisor;
        }
    }
    put_all(a->dtype, a->to, image, fgi_pixels_in(&a->window) * channels);
}
