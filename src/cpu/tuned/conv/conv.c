#include "conv.h"

void run_conv(fgi_device *device, conv_job *job, int64_t workspace, void (*task)(const void *job, fgi_task task)) {
    const fgi_conv_args *a = job->args;
    const grid *plan = &job->plan;
    const int64_t weights = a->out_channels * tap_count(&a->window) * (a->window.channels / a->groups);
    const int64_t other_ranges = job->backward && a->d_weight ? plan->ranges - 1 : 0;
    job->workspace = new_parts(device, plan->split.threads, workspace);
    job->other_d_weights = new_parts(device, other_ranges, other_ranges ? weights : 0);
    const int64_t images = a->gate.values ? fgi_pixels_in(&a->window) / a->gate.pixels : 0;
    const bool summed = job->backward ? a->norm.d_mean : a->moments.mean;
    if (!job->workspace.data || !job->other_d_weights.data ||
        !new_tally(device, &job->sums, summed, plan->ranges, plan->groups * plan->channels) ||
        !new_image_tally(device, &job->gate_sums, job->backward && a->gate.d_values, images, plan->ranges,
                         a->window.channels))
        return;
    fgi_run_tasks(plan->split, task, job);
    add_parts(device, a->d_weight, weights, job->other_d_weights, other_ranges);
    finish_gate_gradient(&a->gate, &job->gate_sums, plan->units, plan->split.steps);
    if (job->backward)
        finish_norm_gradients(&job->sums, &a->norm);
    else
        finish_moments(device, &job->sums, &a->moments);
}

void finish_pixels(const conv_job *job, const cell *at, patch sums, slopes kept, int64_t first, int64_t count) {
    if (job->backward && job->x.scale) {
        through_norm(&job->sums, at, &job->x, kept, sums, job->args->dx, (run){first, count, 1});
        return;
    }
    if (ROUNDS)
        store_rows(result_at(job, at, first), job->plan.groups * job->plan.channels, sums, count, at->channels.count,
                   adds_to_dx(job));
    if (!job->backward)
        measure(&job->sums, at, job->args->z, first, count);
}

static void convolve(fgi_device *device, const fgi_conv_args *a, bool backward) {
    conv_job job = {.args = a, .backward = backward};
    const fgi_moments_args output = {STORED_TYPE, fgi_pixels_out(&a->window), a->out_channels, a->z, a->moments, a->dz,
                                     NULL};
    if (!normed_source(device, &job.x, a->x, a->window.channels, &a->norm) ||
        (backward && !total_gradient_source(device, &job.dz, &output)))
        return;
    if (a->groups == a->window.channels && a->groups == a->out_channels && !a->gate.values)
        depthwise_conv(device, &job);
#ifdef FGI_BF16
    else if (suits_implicit(&job, fgi_bf16_unit_of(device)))
        implicit_conv(device, &job, fgi_bf16_unit_of(device));
#endif
    else if (suits_winograd(a))
        winograd_conv(device, &job);
    else
        dense_conv(device, &job);
}

/* ---- A channel multiplier: the plain depthwise kernel, on a copy of x that repeats each channel ---- */

typedef struct {
    const stored *from;
    stored *to;
    int64_t times;
    bool adjoint; /* adds the repeats up */
} repeat_job;

INLINE void repeat(const repeat_job *job, fgi_task task, int64_t times) {
    const stored *restrict from = job->from;
    stored *restrict to = job->to;
    if (job->adjoint)
        for (int64_t i = task.begin; i < task.end; i++) {
            real sum = 0;
            for (int64_t k = 0; k < times; k++)
                sum += real_of(from[i * times + k]);
            to[i] = stored_of(sum);
        }
    else
        for (int64_t i = task.begin; i < task.end; i++)
            for (int64_t k = 0; k < times; k++)
                to[i * times + k] = from[i];
}

/* A short loop is vectorised only if its length is a constant. */
static void repeat_task(const void *data, fgi_task task) {
    const repeat_job *job = data;
    switch (job->times) {
    case 2: repeat(job, task, 2); break;
    case 3: repeat(job, task, 3); break;
    case 4: repeat(job, task, 4); break;
    default: repeat(job, task, job->times); break;
    }
}

static void convolve_repeated(fgi_device *device, const fgi_conv_args *a, bool backward) {
    const int64_t pixels = fgi_pixels_in(&a->window), count = pixels * a->groups, times = a->out_channels / a->groups;
    const bool reads_x = !backward || a->d_weight, writes_dx = backward && a->dx;
    stored *normed = new_array(device, a->norm.mean ? count : 0);
    stored *x = new_array(device, reads_x ? count * times : 0);
    stored *dx = new_array(device, writes_dx ? count * times : 0);
    if (!normed || !x || !dx)
        return;
    fgi_affine_act_args norm = {STORED_TYPE,     pixels,      a->groups,    a->x,
                                .norm = a->norm, .y = normed, .dy = normed, .dx = a->dx};
    if (reads_x && a->norm.mean)
        TUNED(affine_act_forward)(device, &norm);
    if (reads_x)
        fgi_parallel(device, count, 4 * times, repeat_task,
                     &(repeat_job){a->norm.mean ? normed : a->x, x, times, false});
    fgi_conv_args plain = *a;
    plain.groups = plain.window.channels = a->out_channels;
    plain.norm = (fgi_norm){0};
    plain.x = reads_x ? x : NULL;
    plain.dx = writes_dx ? dx : NULL;
    convolve(device, &plain, backward);
    if (!writes_dx || fg_error(device->context) != FG_OK)
        return;
    fgi_parallel(device, count, 4 * times, repeat_task, &(repeat_job){dx, a->norm.mean ? normed : a->dx, times, true});
    norm.y = NULL;
    if (a->norm.mean && a->norm.adds) /* to the norm's vectors; dx is convolve_then_add's scratch memory */
        clear((stored *)a->dx, count);
    if (a->norm.mean)
        TUNED(affine_act_backward)(device, &norm);
}

/* ---- Narrow groups: a few at a time make one group, whose weight is zero off its diagonal blocks ---- */

/* How many groups fill a cache line together; 1 if they are wide enough, or do not divide well. */
static int64_t groups_to_merge(const fgi_conv_args *a) {
    const int64_t inputs = a->window.channels / a->groups;
    for (int64_t count = 1; count * inputs <= 4 * (int64_t)LINE; count++)
        if (a->groups % count == 0 && (count * inputs >= LINE || count == a->groups))
            return count;
    return 1;
}

static void convolve_merged(fgi_device *device, const fgi_conv_args *a, bool backward, int64_t count) {
    const int64_t inputs = a->window.channels / a->groups, outputs = a->out_channels / a->groups;
    const int64_t taps = tap_count(&a->window), rows = a->out_channels * taps;
    const size_t row_bytes = (size_t)inputs * sizeof(real);
    const parts weights = new_parts(device, 2, rows * count * inputs);
    if (!weights.data)
        return;
    real *weight = part(weights, 0), *d_weight = backward && a->d_weight ? part(weights, 1) : NULL;
    clear(weight, weights.size);
    for (int64_t row = 0; a->weight && row < rows; row++)
        memcpy(weight + (row * count + row / taps / outputs % count) * inputs, (const real *)a->weight + row * inputs,
               row_bytes);
    fgi_conv_args merged = *a;
    merged.groups /= count;
    merged.weight = weight;
    merged.d_weight = d_weight;
    convolve(device, &merged, backward);
    for (int64_t row = 0; d_weight && row < rows; row++)
        memcpy((real *)a->d_weight + row * inputs, d_weight + (row * count + row / taps / outputs % count) * inputs,
               row_bytes);
}

static bool has_multiplier(const fgi_conv_args *a) {
    return a->groups == a->window.channels && a->groups > 1 && a->out_channels > a->groups;
}

static void convolve_any(fgi_device *device, const fgi_conv_args *a, bool backward) {
    if (has_multiplier(a))
        convolve_repeated(device, a, backward);
    else if (a->groups != a->window.channels && groups_to_merge(a) > 1)
        convolve_merged(device, a, backward, groups_to_merge(a));
    else
        convolve(device, a, backward);
}

/* A norm's backward and the sum of repeats both overwrite dx. So theirs is made in scratch memory, and then added. */
static void convolve_then_add(fgi_device *device, const fgi_conv_args *a) {
    const int64_t count = fgi_pixels_in(&a->window) * a->window.channels;
    fgi_conv_args apart = *a;
    apart.dx = new_array(device, count);
    if (!apart.dx)
        return;
    convolve_any(device, &apart, true);
    const fgi_binary_args sum = {.op = FGI_ADD,
                                 .walk = {1, count, {count}, {{1}, {1}, {1}}},
                                 .dtype = STORED_TYPE,
                                 .y = a->dx,
                                 .a = a->dx,
                                 .b = apart.dx};
    if (fg_error(device->context) == FG_OK)
        TUNED(binary)(device, &sum);
}

void TUNED(conv_forward)(fgi_device *device, const fgi_conv_args *a) {
    convolve_any(device, a, false);
}

void TUNED(conv_backward)(fgi_device *device, const fgi_conv_args *a) {
    if (a->dx && a->norm.adds && (a->norm.mean || has_multiplier(a)))
        convolve_then_add(device, a);
    else
        convolve_any(device, a, true);
}
