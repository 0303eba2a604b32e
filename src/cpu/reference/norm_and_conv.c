#include "kernels/random.h"
#include "reference.h"

void fgi_store_moments(const fgi_device *device, const fgi_moments *moments, fg_dtype wide, int64_t rows, int64_t c,
                       double mean, double variance) {
    put(wide, moments->mean, c, mean);
    put(wide, moments->variance, c, variance);
    if (moments->running_mean && device->words->fault.kind == FGI_NO_FAULT)
        fgi_update_running(moments, wide, c, fgi_load_running(moments, wide, c), mean, variance,
                           (double)rows / (double)(rows - 1));
}

static void put_gradient(const fgi_norm *norm, fg_dtype dtype, void *array, int64_t i, double value) {
    put(dtype, array, i, norm->adds ? get(dtype, array, i) + value : value);
}

void fgi_store_norm_gradients(const fgi_norm *norm, fg_dtype wide, int64_t c, double s1, double s2) {
    if (!norm->d_mean)
        return;
    const double r = 1 / sqrt(get(wide, norm->variance, c) + norm->epsilon), scale = get(wide, norm->weight, c) * r;
    const double applied = norm->factor ? 1 : scale;
    if (norm->factor)
        put(wide, norm->factor, c, scale);
    put_gradient(norm, wide, norm->d_weight, c, s2 * r);
    put_gradient(norm, wide, norm->d_bias, c, s1);
    put_gradient(norm, wide, norm->d_mean, c, -s1 * applied);
    put_gradient(norm, wide, norm->d_variance, c, -s2 * applied * r * r / 2);
}

void fgi_reference_moments_forward(fgi_device *device, const fgi_moments_args *a) {
    for (int64_t c = 0; c < a->channels; c++) {
        double sum = 0, squares = 0;
        for (int64_t row = 0; row < a->rows; row++)
            sum += get(a->dtype, a->z, row * a->channels + c);
        const double mean = sum / (double)a->rows;
        for (int64_t row = 0; row < a->rows; row++)
            squares += pow(get(a->dtype, a->z, row * a->channels + c) - mean, 2);
        fgi_store_moments(device, &a->moments, fgi_wide_type(a->dtype), a->rows, c, mean, squares / (double)a->rows);
    }
}

static double total_gradient(const fgi_moments_args *a, int64_t i) {
    const fg_dtype wide = fgi_wide_type(a->dtype);
    const fgi_moments *m = &a->moments;
    const int64_t c = i % a->channels;
    const double dz = a->dz ? get(a->dtype, a->dz, i) : 0;
    if (!m->d_mean)
        return dz;
    const double centred = get(a->dtype, a->z, i) - get(wide, m->mean, c);
    const double term = (get(wide, m->d_mean, c) + 2 * get(wide, m->d_variance, c) * centred) / (double)a->rows;
    return (dz + term) * (m->factor ? get(wide, m->factor, c) : 1);
}

/* A 16-bit value goes to its farther neighbour as often as keeps the mean right, by a hash of its index. */
static void put_unbiased(fg_dtype dtype, void *array, int64_t i, double value) {
    put(dtype, array, i, value);
    const double nearest = get(dtype, array, i);
    if (dtype == fgi_wide_type(dtype) || nearest == value || !isfinite(nearest))
        return;
    uint16_t *bits = (uint16_t *)array + i;
    const uint16_t other = (uint16_t)(fabs(value) > fabs(nearest) ? *bits + 1 : *bits - 1);
    const double gap = (dtype == FG_BF16 ? float_of_bf16(other) : float_of_f16(other)) - nearest;
    if (fgi_random_value(0, (uint64_t)i, false) < (value - nearest) / gap)
        *bits = other;
}

void fgi_reference_moments_backward(fgi_device *device, const fgi_moments_args *a) {
    (void)device;
    for (int64_t i = 0; i < a->rows * a->channels; i++)
        put_unbiased(a->dtype, a->dx, i, total_gradient(a, i));
}

/* Element i of an array under a norm, which may be missing: value = centred * scale + bias */
typedef struct {
    double centred, scale, value;
} normed;

static normed normed_at(const fgi_affine_act_args *a, const void *array, const fgi_norm *norm, int64_t i) {
    const fg_dtype wide = fgi_wide_type(a->dtype);
    const int64_t c = i % a->channels;
    const double x = array ? get(a->dtype, array, i) : 0;
    if (!norm->mean)
        return (normed){x, 1, x};
    const double centred = x - get(wide, norm->mean, c);
    const double scale = get(wide, norm->weight, c) / sqrt(get(wide, norm->variance, c) + norm->epsilon);
    return (normed){centred, scale, centred * scale + get(wide, norm->bias, c)};
}

static int64_t gate_index(const fgi_affine_act_args *a, int64_t i) {
    return i / a->channels / a->gate.pixels * a->channels + i % a->channels;
}

static double gate_at(const fgi_affine_act_args *a, int64_t i) {
    return a->gate.values ? get(a->dtype, a->gate.values, gate_index(a, i)) : 1;
}

static double before_activation(const fgi_affine_act_args *a, int64_t i) {
    const double u = normed_at(a, a->x, &a->norm, i).value * (a->has_residual ? gate_at(a, i) : 1);
    return a->residual ? u + normed_at(a, a->residual, &a->residual_norm, i).value : u;
}

/* The activation f(x), or with a gradient, g * f'(x) */
static double activation_at(const fgi_affine_act_args *a, double x, const double *gradient) {
    typedef double real;
    const double g = gradient ? *gradient : 0, p = a->norm.activation.p;
#define ACTIVATION_CASE(name, value, derivative, ...)                                                                  \
    case FG_##name: return gradient ? (derivative) : (value);
    switch (a->norm.activation.kind) {
        FGI_ACTIVATION_TABLE(ACTIVATION_CASE)
    default: return gradient ? g : x;
    }
}

static double activated(const fgi_affine_act_args *a, int64_t i) {
    return activation_at(a, before_activation(a, i), NULL) * (a->has_residual ? 1 : gate_at(a, i));
}

static int64_t first_half(const fgi_affine_act_args *a, int64_t i) {
    return a->split ? i + i / a->channels * a->channels : i;
}

void fgi_reference_affine_act_forward(fgi_device *device, const fgi_affine_act_args *a) {
    (void)device;
    for (int64_t i = 0; i < a->rows * a->channels; i++) {
        const double y = activated(a, i);
        put(a->dtype, a->y, first_half(a, i), a->split && y < 0 ? 0 : y);
        if (a->split)
            put(a->dtype, a->y, first_half(a, i) + a->channels, y >= 0 ? 0 : y);
    }
}

/* The gradient of the activation's input */
static double sum_gradient(const fgi_affine_act_args *a, fg_dtype dy_type, int64_t i) {
    const double u = a->y && !a->split ? get(a->dtype, a->y, i) : before_activation(a, i);
    const double dy = get(dy_type, a->dy, first_half(a, i)) * (a->has_residual ? 1 : gate_at(a, i));
    if (!a->split)
        return activation_at(a, u, &dy);
    return (u < 0 ? 0 : dy) + (u >= 0 ? 0 : get(dy_type, a->dy, first_half(a, i) + a->channels));
}

static void gate_backward(const fgi_affine_act_args *a, fg_dtype dy_type) {
    for (int64_t first = 0; first < a->rows; first += a->gate.pixels)
        for (int64_t c = 0; c < a->channels; c++) {
            double sum = 0;
            for (int64_t row = first; row < first + a->gate.pixels; row++) {
                const int64_t i = row * a->channels + c;
                const double u = normed_at(a, a->x, &a->norm, i).value;
                sum += a->has_residual ? u * sum_gradient(a, dy_type, i)
                                       : activation_at(a, u, NULL) * get(dy_type, a->dy, i);
            }
            put(a->dtype, a->gate.d_values, gate_index(a, first * a->channels + c), sum);
        }
}

static void norm_backward(const fgi_affine_act_args *a, fg_dtype dy_type) {
    const fg_dtype wide = fgi_wide_type(a->dtype);
    if (a->gate.d_values)
        gate_backward(a, dy_type);
    for (int64_t c = 0; c < a->channels; c++) {
        double s1 = 0, s2 = 0, residual_s1 = 0, residual_s2 = 0;
        for (int64_t i = c; i < a->rows * a->channels; i += a->channels) {
            const normed x = normed_at(a, a->x, &a->norm, i);
            const normed residual = normed_at(a, a->residual, &a->residual_norm, i);
            const double k = sum_gradient(a, dy_type, i), h = a->has_residual ? k * gate_at(a, i) : k;
            s1 += h, s2 += h * x.centred;
            residual_s1 += k, residual_s2 += k * residual.centred;
            if (a->dx)
                put_gradient(&a->norm, a->dtype, a->dx, i, h * x.scale);
            if (a->d_residual)
                put(a->dtype, a->d_residual, i, a->residual_norm.factor ? k : k * residual.scale);
        }
        fgi_store_norm_gradients(&a->norm, wide, c, s1, s2);
        fgi_store_norm_gradients(&a->residual_norm, wide, c, residual_s1, residual_s2);
    }
}

void fgi_reference_affine_act_backward(fgi_device *device, const fgi_affine_act_args *a) {
    (void)device;
    norm_backward(a, a->dtype);
}

size_t fgi_cpu_affine_act_stash_bytes(fgi_device *device, const fgi_affine_act_args *a) {
    (void)device, (void)a;
    return 0;
}

/* ---- A norm's mean over each image ---- */

static fgi_affine_act_args averaged_half(const fgi_norm_mean_args *a) {
    return (fgi_affine_act_args){a->dtype, a->images * a->pixels, a->channels, a->x, .norm = a->norm, .dx = a->dx};
}

void fgi_reference_norm_mean_forward(fgi_device *device, const fgi_norm_mean_args *a) {
    (void)device;
    const fgi_affine_act_args half = averaged_half(a);
    for (int64_t image = 0; image < a->images; image++)
        for (int64_t c = 0; c < a->channels; c++) {
            double sum = 0;
            for (int64_t row = image * a->pixels; row < (image + 1) * a->pixels; row++)
                sum += activated(&half, row * a->channels + c);
            put(a->dtype, a->y, image * a->channels + c, sum / (double)a->pixels);
        }
}

void fgi_reference_norm_mean_backward(fgi_device *device, const fgi_norm_mean_args *a) {
    fgi_affine_act_args half = averaged_half(a);
    double *dy = zeros(device, half.rows * a->channels);
    if (!dy)
        return;
    for (int64_t row = 0; row < half.rows; row++)
        for (int64_t c = 0; c < a->channels; c++)
            dy[row * a->channels + c] = get(a->dtype, a->dy, row / a->pixels * a->channels + c) / (double)a->pixels;
    half.dy = dy;
    norm_backward(&half, FG_F64);
}

/* ---- The convolution, between the two halves above ---- */

static fgi_affine_act_args input_half(const fgi_conv_args *a) {
    return (fgi_affine_act_args){a->dtype, fgi_pixels_in(&a->window), a->window.channels,
                                 a->x,     .norm = a->norm,           .gate = a->gate};
}

static fgi_moments_args output_half(const fgi_conv_args *a) {
    return (fgi_moments_args){a->dtype, fgi_pixels_out(&a->window), a->out_channels, a->z, a->moments, a->dz, NULL};
}

/* Zeros if backward was given no x. */
static double *normed_input(fgi_device *device, const fgi_conv_args *a) {
    const fgi_affine_act_args half = input_half(a);
    double *x = zeros(device, half.rows * half.channels);
    for (int64_t i = 0; x && a->x && i < half.rows * half.channels; i++)
        x[i] = activated(&half, i);
    return x;
}

void fgi_reference_conv_forward(fgi_device *device, const fgi_conv_args *a) {
    const fg_dtype wide = fgi_wide_type(a->dtype);
    const int64_t taps = tap_count(&a->window), inputs = a->window.channels / a->groups;
    const double *x = normed_input(device, a);
    if (!x)
        return;
    for (int64_t pixel = 0; pixel < fgi_pixels_out(&a->window); pixel++)
        for (int64_t o = 0; o < a->out_channels; o++) {
            const int64_t group = o / (a->out_channels / a->groups);
            double sum = a->bias ? get(wide, a->bias, o) : 0;
            for (int64_t tap = 0; tap < taps; tap++) {
                const int64_t source = tap_pixel(&a->window, pixel, tap);
                for (int64_t c = 0; source >= 0 && c < inputs; c++)
                    sum += x[(source * a->groups + group) * inputs + c] *
                           get(wide, a->weight, (o * taps + tap) * inputs + c);
            }
            put(a->dtype, a->z, pixel * a->out_channels + o, sum);
        }
    const fgi_moments_args half = output_half(a);
    if (a->moments.mean)
        fgi_reference_moments_forward(device, &half);
}

void fgi_reference_conv_backward(fgi_device *device, const fgi_conv_args *a) {
    const fg_dtype wide = fgi_wide_type(a->dtype);
    const int64_t taps = tap_count(&a->window), inputs = a->window.channels / a->groups;
    const fgi_moments_args output = output_half(a);
    fgi_affine_act_args input = input_half(a);
    const double *x = normed_input(device, a);
    double *dx = zeros(device, input.rows * input.channels), *d_weight = zeros(device, a->out_channels * taps * inputs);
    if (!x || !dx || !d_weight)
        return;
    for (int64_t pixel = 0; pixel < output.rows; pixel++)
        for (int64_t o = 0; o < a->out_channels; o++) {
            const int64_t group = o / (a->out_channels / a->groups);
            const double dz = total_gradient(&output, pixel * a->out_channels + o);
            for (int64_t tap = 0; tap < taps; tap++) {
                const int64_t source = tap_pixel(&a->window, pixel, tap);
                for (int64_t c = 0; source >= 0 && c < inputs; c++) {
                    const int64_t i = (source * a->groups + group) * inputs + c, k = (o * taps + tap) * inputs + c;
                    d_weight[k] += dz * x[i];
                    dx[i] += a->dx ? dz * get(wide, a->weight, k) : 0;
                }
            }
        }
    put_all(wide, a->d_weight, d_weight, a->out_channels * taps * inputs);
    input.dy = dx;
    input.dx = a->dx;
    if (a->dx)
        norm_backward(&input, FG_F64);
}
