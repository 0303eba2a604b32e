/* DiracNet's weight. Weights are few beside activations, so these loops serve every kernel set. */
#include "kernels/dirac.h"
#include "element.h"
#include "threads.h"

static int64_t filter_size(const fgi_dirac_job *a) {
    return a->kernel_h * a->kernel_w * a->in_channels;
}

static double filter_dot(const fgi_dirac_job *a, const void *other, int64_t o) {
    double sum = 0;
    for (int64_t i = o * filter_size(a), end = i + filter_size(a); i < end; i++)
        sum += get(a->dtype, a->weight, i) * get(a->dtype, other, i);
    return sum;
}

/* Where filter o of the identity has its 1 in this part, or -1. */
static int64_t identity_tap(const fgi_dirac_job *a, int64_t o, int64_t part) {
    const int64_t run = a->in_channels / a->parts, centre = a->kernel_h / 2 * a->kernel_w + a->kernel_w / 2;
    return o < run ? o * filter_size(a) + centre * a->in_channels + part * run + o : -1;
}

static double clamped(double norm) {
    return norm < FGI_DIRAC_MIN_NORM ? FGI_DIRAC_MIN_NORM : norm;
}

static void forward_task(const void *job, fgi_task task) {
    const fgi_dirac_job *a = job;
    for (int64_t o = task.begin; o < task.end; o++) {
        const double scale = get(a->dtype, a->beta, o) / clamped(sqrt(filter_dot(a, a->weight, o)));
        for (int64_t i = o * filter_size(a), end = i + filter_size(a); i < end; i++)
            put(a->dtype, a->y, i, scale * get(a->dtype, a->weight, i));
        for (int64_t part = 0, i; part < a->parts && (i = identity_tap(a, o, part)) >= 0; part++)
            put(a->dtype, a->y, i, get(a->dtype, a->alpha, o) + scale * get(a->dtype, a->weight, i));
    }
}

static void backward_task(const void *job, fgi_task task) {
    const fgi_dirac_job *a = job;
    for (int64_t o = task.begin; o < task.end; o++) {
        const double norm = sqrt(filter_dot(a, a->weight, o)), n = clamped(norm);
        const double d_beta = filter_dot(a, a->dy, o) / n, scale = get(a->dtype, a->beta, o) / n;
        const double along = norm < n ? 0 : d_beta / n;
        for (int64_t i = o * filter_size(a), end = i + filter_size(a); i < end; i++)
            put(a->dtype, a->d_weight, i, scale * (get(a->dtype, a->dy, i) - along * get(a->dtype, a->weight, i)));
        double d_alpha = 0;
        for (int64_t part = 0, i; part < a->parts && (i = identity_tap(a, o, part)) >= 0; part++)
            d_alpha += get(a->dtype, a->dy, i);
        put(a->dtype, a->d_alpha, o, d_alpha);
        put(a->dtype, a->d_beta, o, d_beta);
    }
}

void fgi_cpu_dirac_forward(fgi_device *device, const fgi_dirac_args *args) {
    for (const fgi_dirac_job *a = args->host_jobs; a < args->host_jobs + args->count; a++) {
        const fgi_copy_args rounding = fgi_conversion(a->rounded_type, a->rounded, a->dtype, a->y ? a->y : a->weight,
                                                      a->out_channels * filter_size(a));
        if (a->y)
            fgi_parallel(device, a->out_channels, 8 * filter_size(a), forward_task, a);
        if (a->rounded)
            device->backend->copy(device, &rounding);
    }
}

void fgi_cpu_dirac_backward(fgi_device *device, const fgi_dirac_args *args) {
    for (const fgi_dirac_job *a = args->host_jobs; a < args->host_jobs + args->count; a++)
        fgi_parallel(device, a->out_channels, 8 * filter_size(a), backward_task, a);
}
