/* Batch norm's two halves: as pieces for the convolutions, and as kernels of their own. */
#include "fusion.h"

/* Sums run in registers over this many pixels, and then go on in double. */
enum { MEASURED_PIXELS = 64, SUMMED_PIXELS = 32 };

bool normed_source(fgi_device *device, source *s, const void *x, int64_t channels, const fgi_norm *norm) {
    *s = (source){x, NULL, channels, norm->mean, NULL, norm->bias, NAN, NAN, round_up(LEAD, channels)};
    if (!norm->mean)
        return true;
    real *scale = new_parts(device, 1, channels).data;
    const real *weight = norm->weight, *variance = norm->variance;
    for (int64_t c = 0; scale && c < channels; c++)
        scale[c] = (real)(weight[c] / sqrt(variance[c] + norm->epsilon));
    s->scale = scale;
    s->low = norm->activation == FG_IDENTITY ? NAN : 0;
    s->high = norm->activation == FG_RELU6 ? 6 : NAN;
    return scale != NULL;
}

bool folded_source(fgi_device *device, source *s, const fgi_moments_args *a) {
    *s = (source){.x = a->dz, .channels = a->channels, .lead = round_up(LEAD, a->channels)};
    if (!a->moments.d_mean)
        return true;
    const parts vectors = new_parts(device, 2, a->channels);
    if (!vectors.data)
        return false;
    real *scale = part(vectors, 0), *shift = part(vectors, 1);
    for (int64_t c = 0; c < a->channels; c++) {
        scale[c] = 2 * ((const real *)a->moments.d_variance)[c] / (real)a->rows;
        shift[c] = ((const real *)a->moments.d_mean)[c] / (real)a->rows;
    }
    *s = (source){a->z, a->dz, a->channels, a->moments.mean, scale, shift, NAN, NAN, round_up(LEAD, a->channels)};
    return true;
}

INLINE void read_vector(const source *s, int64_t i, int64_t c, int64_t count, real *to, int64_t stored) {
    vec value = load_some(s->x + i, count);
    prefetch(s->x + i, s->lead);
    if (s->addend) {
        prefetch(s->addend + i, s->lead);
        value = clamp(affine(s, value, c, count) + load_some(s->addend + i, count), splat(s->low), splat(s->high));
    } else {
        value = normed(s, value, c, count);
    }
    store_some(to, value, stored);
}

/* s comes by value, so that the stores cannot change it and its tests leave the loops. */
INLINE void read_rows(source s, run pixels, slice channels, real *to, int64_t pitch, bool exact) {
    const int64_t rest = channels.count % LANES, whole = channels.count - rest;
    const int64_t first = pixels.first * s.channels + channels.first, step = pixels.step * s.channels;
    for (int64_t p = 0; whole && p < pixels.count; p++)
        for (int64_t c = 0; c < whole; c += LANES)
            read_vector(&s, first + p * step + c, channels.first + c, LANES, to + p * pitch + c, LANES);
    for (int64_t p = 0; rest && p < pixels.count; p++)
        read_vector(&s, first + p * step + whole, channels.first + whole, rest, to + p * pitch + whole,
                    exact ? rest : LANES);
}

void read_pixels(const source *s, run pixels, slice channels, real *to, int64_t pitch) {
    read_rows(*s, pixels, channels, to, pitch, false);
}

/* ---- Sums by channel ---- */

enum { COUNT, MEAN, SQUARES, TALLY_ROWS, S1 = 0, S2 = 1 };

static double *tally_row(const tally *t, int64_t range, int row) {
    return t->data + (range * TALLY_ROWS + row) * round_up(t->channels, 8);
}

bool new_tally(fgi_device *device, tally *t, bool wanted, int64_t ranges, int64_t channels) {
    const size_t bytes = (size_t)(ranges * TALLY_ROWS * round_up(channels, 8)) * sizeof(double);
    *t = (tally){wanted ? fgi_scratch(device, bytes) : NULL, channels, ranges};
    if (t->data)
        memset(t->data, 0, bytes);
    return t->data || !wanted;
}

/* Joins two sets' counts, means and sums of squared deviations (Chan, Golub and LeVeque, 1979). */
INLINE void join_moments(double *restrict count, double *restrict mean, double *restrict squares, double other_count,
                         double other_mean, double other_squares) {
    const double gap = other_mean - *mean, share = other_count / (*count + other_count);
    *squares += other_squares + gap * *count * gap * share;
    *mean += gap * share;
    *count += other_count;
}

/* Sums are taken about the first pixel, so that a large mean does not cancel the variance. */
INLINE void measure_vector(const tally *t, int64_t range, const real *z, int64_t pixels, int64_t c, int64_t count) {
    const vec origin = load_some(z + c, count);
    vec sum = splat(0), squares = splat(0);
    for (int64_t p = 0; p < pixels; p++) {
        const vec value = load_some(z + p * t->channels + c, count) - origin;
        sum += value;
        squares += value * value;
    }
    real lanes[3][LANES];
    store(lanes[0], origin), store(lanes[1], sum), store(lanes[2], squares);
    double *restrict counts = tally_row(t, range, COUNT) + c, *restrict means = tally_row(t, range, MEAN) + c,
                     *restrict all_squares = tally_row(t, range, SQUARES) + c;
    const double n = (double)pixels, inverse = 1 / n;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        const double offset = lanes[1][i] * inverse;
        join_moments(counts + i, means + i, all_squares + i, n, lanes[0][i] + offset,
                     lanes[2][i] - offset * lanes[1][i]);
    }
}

void measure(const tally *t, const cell *at, const real *z, int64_t first, int64_t count) {
    const int64_t end = at->channels.first + at->channels.count;
    for (int64_t p = first, pixels; t->data && p < first + count; p += pixels) {
        pixels = divide_up(first + count - p, divide_up(first + count - p, MEASURED_PIXELS));
        int64_t c = at->channels.first;
        for (; c + LANES <= end; c += LANES)
            measure_vector(t, at->range, z + p * t->channels, pixels, c, LANES);
        if (c < end)
            measure_vector(t, at->range, z + p * t->channels, pixels, c, end - c);
    }
}

void finish_moments(const fgi_device *device, const tally *t, const fgi_moments *moments) {
    if (!t->data)
        return;
    double *count = tally_row(t, 0, COUNT), *mean = tally_row(t, 0, MEAN), *squares = tally_row(t, 0, SQUARES);
    for (int64_t range = 1; range < t->ranges; range++) {
        const double *other[] = {tally_row(t, range, COUNT), tally_row(t, range, MEAN), tally_row(t, range, SQUARES)};
#pragma omp simd
        for (int64_t c = 0; c < t->channels; c++)
            join_moments(count + c, mean + c, squares + c, other[COUNT][c], other[MEAN][c], other[SQUARES][c]);
    }
    for (int64_t c = 0; c < t->channels; c++)
        fgi_store_moments(device, moments, REAL_TYPE, (int64_t)count[c], c, mean[c],
                          squares[c] < 0 ? 0 : squares[c] / count[c]);
}

/* The arrays of a norm's backward, beside its source: y and d_residual may be NULL, and dx may be dy. */
typedef struct {
    const real *y, *dy;
    real *dx, *d_residual;
} gradients;

INLINE void norm_backward_vector(const tally *t, int64_t range, source s, gradients g, run pixels, int64_t c,
                                 int64_t count) {
    const vec centre = load_some(s.centre + c, count), scale = load_some(s.scale + c, count);
    const vec shift = load_some(s.shift + c, count), low = splat(s.low), high = splat(s.high);
    vec s1 = splat(0), s2 = splat(0);
    for (int64_t p = 0, i = pixels.first * s.channels + c; p < pixels.count; p++, i += s.channels) {
        const vec centred = load_some(s.x + i, count) - centre;
        const vec u = g.y ? load_some(g.y + i, count) : madd(centred, scale, shift);
        const vec h = zero_where((u <= low) | (u >= high), load_some(g.dy + i, count));
        s1 += h;
        s2 = madd(h, centred, s2);
        store_some(g.dx + i, h * scale, count);
        if (g.d_residual)
            store_some(g.d_residual + i, h, count);
    }
    if (!t->data)
        return;
    real lanes[2][LANES];
    store(lanes[S1], s1), store(lanes[S2], s2);
    double *sums[] = {tally_row(t, range, S1) + c, tally_row(t, range, S2) + c};
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        sums[S1][i] += lanes[S1][i];
        sums[S2][i] += lanes[S2][i];
    }
}

INLINE void norm_backward(const tally *t, const cell *at, const source *s, gradients g, run pixels, int64_t at_once) {
    const int64_t end = at->channels.first + at->channels.count;
    for (int64_t p = 0; p < pixels.count; p += at_once) {
        const run some = {pixels.first + p, lesser(at_once, pixels.count - p), 1};
        int64_t c = at->channels.first;
        for (; c + LANES <= end; c += LANES)
            norm_backward_vector(t, at->range, *s, g, some, c, LANES);
        if (c < end)
            norm_backward_vector(t, at->range, *s, g, some, c, end - c);
    }
}

void through_norm(const tally *t, const cell *at, const source *s, real *dx, int64_t first, int64_t count) {
    if (s->scale)
        norm_backward(t, at, s, (gradients){NULL, dx, dx, NULL}, (run){first, count, 1}, SUMMED_PIXELS);
}

void finish_norm_gradients(const tally *t, const fgi_norm *norm) {
    if (!t->data)
        return;
    for (int64_t range = 1; range < t->ranges; range++)
        for (int row = S1; row <= S2; row++) {
            double *total = tally_row(t, 0, row);
            const double *other = tally_row(t, range, row);
            for (int64_t c = 0; c < t->channels; c++)
                total[c] += other[c];
        }
    for (int64_t c = 0; c < t->channels; c++)
        fgi_store_norm_gradients(norm, REAL_TYPE, c, tally_row(t, 0, S1)[c], tally_row(t, 0, S2)[c]);
}

/* ---- The halves on their own ---- */

typedef struct {
    source from;
    real *to;
    gradients g;
    tally sums;
} half_job;

static cell whole_rows(const half_job *j, fgi_task task) {
    return (cell){.range = task.index, .channels = {0, j->from.channels}};
}

static void read_task(const void *job, fgi_task task) {
    const half_job *j = job;
    const int64_t channels = j->from.channels;
    read_rows(j->from, (run){task.begin, task.end - task.begin, 1}, (slice){0, channels}, j->to + task.begin * channels,
              channels, true);
}

static void measure_task(const void *job, fgi_task task) {
    const half_job *j = job;
    const cell at = whole_rows(j, task);
    measure(&j->sums, &at, j->from.x, task.begin, task.end - task.begin);
}

static void norm_backward_task(const void *job, fgi_task task) {
    const half_job *j = job;
    const cell at = whole_rows(j, task);
    norm_backward(&j->sums, &at, &j->from, j->g, (run){task.begin, task.end - task.begin, 1}, 4);
}

void TUNED(moments_forward)(fgi_device *device, const fgi_moments_args *a) {
    const fgi_split split = fgi_split_work(device, a->rows, a->channels);
    half_job job = {.from = {.x = a->z, .channels = a->channels}};
    if (!new_tally(device, &job.sums, true, split.tasks, a->channels))
        return;
    fgi_run_tasks(split, measure_task, &job);
    finish_moments(device, &job.sums, &a->moments);
}

void TUNED(moments_backward)(fgi_device *device, const fgi_moments_args *a) {
    half_job job = {.to = a->dx};
    if (!a->dz && !a->moments.d_mean)
        clear(a->dx, a->rows * a->channels);
    else if (folded_source(device, &job.from, a))
        fgi_parallel(device, a->rows, 3 * a->channels, read_task, &job);
}

void TUNED(affine_act_forward)(fgi_device *device, const fgi_affine_act_args *a) {
    half_job job = {.to = a->y};
    if (!a->norm.mean) {
        fgi_reference_affine_act_forward(device, a);
    } else if (normed_source(device, &job.from, a->x, a->channels, &a->norm)) {
        job.from.addend = a->residual;
        fgi_parallel(device, a->rows, 2 * a->channels, read_task, &job);
    }
}

void TUNED(affine_act_backward)(fgi_device *device, const fgi_affine_act_args *a) {
    const fgi_split split = fgi_split_work(device, a->rows, 3 * a->channels);
    half_job job = {.g = {a->y, a->dy, a->dx, a->d_residual}};
    if (!a->norm.mean) {
        fgi_reference_affine_act_backward(device, a);
    } else if (normed_source(device, &job.from, a->x, a->channels, &a->norm) &&
               new_tally(device, &job.sums, a->norm.d_mean, split.tasks, a->channels)) {
        fgi_run_tasks(split, norm_backward_task, &job);
        finish_norm_gradients(&job.sums, &a->norm);
    }
}
