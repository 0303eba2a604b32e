/* The optimizer step: all but the loop over a tensor's elements. */
#include "element.h"
#include "kernels.h"

typedef struct {
    const fgi_update *tensor;
    double *sums; /* by task */
} squares_job;

static void squares_task(const void *data, fgi_task task) {
    const squares_job *job = data;
    const fg_dtype dtype = job->tensor->dtype;
    const void *gradient = job->tensor->gradient;
    double sums[4] = {0};
    int64_t i = task.begin;
    for (; dtype == FG_F32 && i + 4 <= task.end; i += 4)
        for (int lane = 0; lane < 4; lane++)
            sums[lane] += get(FG_F32, gradient, i + lane) * get(FG_F32, gradient, i + lane);
    for (; i < task.end; i++)
        sums[0] += get(dtype, gradient, i) * get(dtype, gradient, i);
    job->sums[task.index] = sums[0] + sums[1] + sums[2] + sums[3];
}

/* False if there was no memory. */
static bool find_gradient_norm(fgi_device *device, const fgi_optimizer_args *a, double *norm) {
    double *sums = fgi_scratch(device, (size_t)fgi_split_work(device, INT64_MAX, 1).tasks * sizeof *sums), total = 0;
    for (const fgi_update *u = a->host_updates; sums && u < a->host_updates + a->count; u++) {
        const fgi_split split = fgi_split_work(device, u->count, 1);
        fgi_run_tasks(split, squares_task, &(squares_job){u, sums});
        for (int64_t task = 0; task < split.tasks; task++)
            total += sums[task];
    }
    *norm = sqrt(total);
    return sums != NULL;
}

void fgi_cpu_optimizer_step(fgi_device *device, const fgi_optimizer_args *args) {
    if (device->words->fault.kind != FGI_NO_FAULT)
        return;
    double norm = 0;
    if ((args->max_norm > 0 || args->loss_scale) && !find_gradient_norm(device, args, &norm))
        return;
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
