/* The optimizer step: all but the loop over a tensor's elements. */
#include "element.h"
#include "kernels.h"

static double gradient_norm(const fgi_optimizer_args *a) {
    double sum = 0;
    for (const fgi_update *u = a->host_updates; u < a->host_updates + a->count; u++)
        for (int64_t i = 0; i < u->count; i++)
            sum += get(u->dtype, u->gradient, i) * get(u->dtype, u->gradient, i);
    return sqrt(sum);
}

void fgi_cpu_optimizer_step(fgi_device *device, const fgi_optimizer_args *args) {
    if (device->words->fault.kind != FGI_NO_FAULT)
        return;
    const double norm = args->max_norm > 0 || args->loss_scale ? gradient_norm(args) : 0;
    if (args->loss_scale) {
        fgi_update_loss_scale(args->loss_scale, !isfinite(norm));
        if (!isfinite(norm))
            return;
    }
    const double rate = fgi_scheduled_rate(*args->learning_rate, &args->schedule, *args->step);
    const double clip = args->max_norm > 0 ? args->max_norm / (norm + 1e-6) : 1;
    for (const fgi_update *u = args->host_updates; u < args->host_updates + args->count; u++) {
        fgi_update_args update = {.dtype = u->dtype, .options = args, .tensor = u, .rate = rate * u->rate_scale};
        update.clip = clip > 1 ? 1 : clip;
        if (u->steps) {
            const double t = (double)++*u->steps;
            update.first_correction = 1 - pow(args->beta1, t);
            update.second_correction = 1 - pow(args->beta2, t);
        }
        fgi_cpu_update(device, &update);
    }
    ++*args->step;
}
