/* The convolutions: conv.c sets a job up and picks one of the kernels. */
#ifndef FGI_CPU_CONV_H
#define FGI_CPU_CONV_H

#include "cpu/tuned/gate.h"

typedef struct {
    const fgi_conv_args *args;
    bool backward;
    source x, dz;    /* x with its norm applied, and z's total gradient */
    source gathered; /* dense.c: where its windows come from */
    grid plan;       /* slices of z's channels in forward, and of x's in backward */
    tally sums;      /* z's moments in forward, and the norm's two sums in backward */
    tally gate_sums;
    parts other_d_weights;
    parts workspace; /* by thread */
} conv_job;

#define run_conv TUNED(run_conv)
#define finish_pixels TUNED(finish_pixels)
#define dense_conv TUNED(dense_conv)
#define depthwise_conv TUNED(depthwise_conv)
#define suits_winograd TUNED(suits_winograd)
#define winograd_conv TUNED(winograd_conv)
#define suits_implicit TUNED(suits_implicit)
#define implicit_conv TUNED(implicit_conv)

/* Runs the tasks of job->plan, each with a workspace of this many elements, and adds up their sums.
 * The tasks get the same pointer, so a kernel may put more after the job in a struct of its own.
 * A task must write every lane of its workspace that it computes with, even those whose results it drops. Stale bytes
 * are often subnormal numbers, and an Intel core takes over a hundred cycles to multiply those. */
void run_conv(fgi_device *device, conv_job *job, int64_t workspace, void (*task)(const void *job, fgi_task task));

/* Where the tasks of a range write their part of the weight's gradient. */
static inline real *d_weight_of(const conv_job *job, int64_t range) {
    return range ? part(job->other_d_weights, range - 1) : job->args->d_weight;
}

/* Whether backward needs x under its norm and activation. */
static inline bool needs_values(const conv_job *job) {
    return job->backward && (job->args->d_weight || job->args->gate.d_values);
}

/* Whether it needs both the values and the slopes of a smooth activation. */
static inline bool needs_values_and_slopes(const conv_job *job) {
    return needs_values(job) && job->x.smooth && job->args->dx;
}

/* Whether the kernel adds to dx. A norm's backward works in place, so with one conv.c does the adding. */
static inline bool adds_to_dx(const conv_job *job) {
    return job->backward && job->args->dx && job->args->norm.adds && !job->args->norm.mean;
}

/* The same for sums that lie in dx itself. Those in a workspace are added to it as they are stored. */
static inline bool sums_start_at_dx(const conv_job *job) {
    return !ROUNDS && adds_to_dx(job);
}

/* A cell's channels of a pixel of z, or in backward of dx */
static inline stored *result_at(const conv_job *job, const cell *at, int64_t pixel) {
    stored *result = job->backward ? job->args->dx : job->args->z;
    return result + pixel * job->plan.groups * job->plan.channels + at->channels.first;
}

/* Where a cell adds up the pixels of its result from first on */
static inline patch sums_from(const conv_job *job, const cell *at, int64_t first, real *spare) {
    return sums_for(result_at(job, at, first), job->plan.groups * job->plan.channels,
                    (patch){spare, pitch_for(job->plan.width)});
}

/* The size of such a `spare` */
static inline int64_t spare_size(const conv_job *job, int64_t pixels) {
    return ROUNDS ? pixels * pitch_for(job->plan.width) : 0;
}

/* Takes a cell's finished sums for some adjacent pixels: forward stores and measures them, and backward sends them
 * through the norm to dx. */
void finish_pixels(const conv_job *job, const cell *at, patch sums, slopes kept, int64_t first, int64_t count);

/* Zeros in a workspace, in whole vectors */
static inline void clear_rows(real *to, int64_t rows, int64_t pitch, int64_t count) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < count; c += LANES)
            store(to + row * pitch + c, splat(0));
}

/* Hands out the next count elements of a workspace; with no workspace, it only adds them up. */
typedef struct {
    real *data;
    int64_t used;
} carver;

static inline real *carve(carver *from, int64_t count) {
    real *start = from->data ? from->data + from->used : NULL;
    from->used += round_up(count, LINE);
    return start;
}

void dense_conv(fgi_device *device, const conv_job *job);
void depthwise_conv(fgi_device *device, const conv_job *job); /* one output for each channel */
bool suits_winograd(const fgi_conv_args *a);
void winograd_conv(fgi_device *device, const conv_job *job);
bool suits_implicit(const conv_job *job, const fgi_bf16_unit *unit); /* these two only in a bf16 set */
void implicit_conv(fgi_device *device, const conv_job *job, const fgi_bf16_unit *unit);

#endif
