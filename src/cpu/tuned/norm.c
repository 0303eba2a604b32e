/* Batch norm's halves as kernels of their own. A gate, a shortcut's norm and a mean are further passes of fusion.h and
 * gate.h over a chunk of pixels, while that is in the first-level cache. */
#include "gate.h"
#include "strips.h"

enum { CHUNK_SIZE = (8 << 10) / sizeof(real) };
enum { VALUES, GRADIENTS, CHUNKS }; /* the chunks of a thread's workspace */

typedef struct {
    source from, shortcut; /* the residual under its own norm, if it has one */
    stored *to;
    gradients g;
    tally sums, shortcut_sums, gate_sums;
    fgi_gate gate;
    /* With a residual, u * gate is a norm whose scale and shift, [images, channels], differ from image to image.
     * `sums` are then by image too. */
    const real *image_scales, *image_shifts;
    int64_t image_pixels;
    parts workspace;
} norm_job;

static cell whole_rows(const norm_job *j, int64_t set) {
    return (cell){.range = set, .channels = {0, j->from.channels}};
}

static int64_t chunk_pixels(int64_t channels) {
    return lesser(round_up(CHUNK_SIZE / channels + 1, TOGETHER), SUMMED_PIXELS);
}

/* The pixels from first on that go together. They never span two images. */
static run chunk_at(const norm_job *j, int64_t first, int64_t end) {
    const int64_t left = lesser(end - first, j->image_pixels - first % j->image_pixels);
    return (run){first, lesser(left, chunk_pixels(j->from.channels)), 1};
}

static bool new_chunks(fgi_device *device, norm_job *j, fgi_split split, int64_t channels) {
    j->workspace = new_parts(device, (int64_t)CHUNKS * split.threads, chunk_pixels(channels) * pitch_for(channels));
    return j->workspace.data != NULL;
}

static patch own_chunk(const norm_job *j, fgi_task task, int which) {
    return (patch){part(j->workspace, CHUNKS * task.thread + which), pitch_for(j->from.channels)};
}

/* A chunk of an array as `real`: where it lies, or else converted into `spare` */
static patch chunk_of(const norm_job *j, const stored *array, run chunk, patch spare) {
    const int64_t channels = j->from.channels;
    if (ROUNDS)
        read_pixels(&(source){.x = array, .channels = channels}, chunk, (slice){0, channels}, spare.data, spare.pitch);
    return sums_for((stored *)array + chunk.first * channels, channels, spare);
}

/* ---- The moments ---- */

static void measure_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    const cell at = whole_rows(j, task.index);
    measure(&j->sums, &at, j->from.x, task.begin, task.end - task.begin);
}

static void write_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    write_pixels(&j->from, (run){task.begin, task.end - task.begin, 1}, j->to, j->g.split);
}

void TUNED(moments_forward)(fgi_device *device, const fgi_moments_args *a) {
    const fgi_split split = fgi_split_work(device, a->rows, a->channels);
    norm_job job = {.from = {.x = a->z, .channels = a->channels}};
    if (!new_tally(device, &job.sums, true, split.tasks, a->channels))
        return;
    fgi_run_tasks(split, measure_task, &job);
    finish_moments(device, &job.sums, &a->moments);
}

static void total_gradient_task(const void *job, fgi_task task) {
#ifdef FGI_BF16
    const norm_job *j = job;
    const int64_t channels = j->from.channels;
    round_pixels(&j->from, (run){task.begin, task.end - task.begin, 1}, (slice){0, channels},
                 j->to + task.begin * channels, channels);
#else
    write_task(job, task);
#endif
}

void TUNED(moments_backward)(fgi_device *device, const fgi_moments_args *a) {
    const fgi_split split = fgi_split_work(device, a->rows, 3 * a->channels);
    norm_job job = {.to = a->dx};
    if (!a->dz && !a->moments.d_mean)
        clear(job.to, a->rows * a->channels);
    else if (total_gradient_source(device, &job.from, a))
        fgi_run_tasks(split, total_gradient_task, &job);
}

/* ---- The norm, with its gate, residual and activation ---- */

static bool fold_gate(fgi_device *device, norm_job *j, const stored *gate, int64_t images) {
    const int64_t channels = j->from.channels;
    const parts vectors = new_parts(device, 2, images * channels);
    if (!vectors.data)
        return false;
    real *scales = part(vectors, 0), *shifts = part(vectors, 1);
    for (int64_t first = 0; first < images * channels; first += channels)
        for (int64_t c = 0; c < channels; c++) {
            scales[first + c] = j->from.scale[c] * real_of(gate[first + c]);
            shifts[first + c] = j->from.shift[c] * real_of(gate[first + c]);
        }
    j->image_scales = scales, j->image_shifts = shifts;
    return true;
}

static bool prepare(fgi_device *device, norm_job *j, const fgi_affine_act_args *a) {
    if (!normed_source(device, &j->from, a->x, a->channels, &a->norm) ||
        !normed_source(device, &j->shortcut, a->residual, a->channels, &a->residual_norm))
        return false;
    j->from.addend = a->residual;
    j->image_pixels = a->gate.values ? a->gate.pixels : a->rows;
    if (a->gate.values && a->has_residual)
        return fold_gate(device, j, a->gate.values, a->rows / a->gate.pixels);
    j->gate = a->gate;
    return true;
}

/* The source of a chunk. A shortcut with a norm is first written to the chunk's part of `spare`, if that is given. */
static source chunk_source(const norm_job *j, run chunk, stored *spare) {
    source s = j->from;
    if (j->image_scales) {
        const int64_t first = chunk.first / j->image_pixels * s.channels;
        s.scale = j->image_scales + first, s.shift = j->image_shifts + first;
    }
    if (j->shortcut.scale && spare) {
        write_pixels(&j->shortcut, chunk, spare, false);
        s.addend = spare;
    }
    return s;
}

static void chunked_write_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    const slice all = {0, j->from.channels};
    const patch values = own_chunk(j, task, VALUES);
    for (run chunk = {.first = task.begin}; chunk.first < task.end; chunk.first += chunk.count) {
        chunk = chunk_at(j, chunk.first, task.end);
        const source from = chunk_source(j, chunk, j->to);
        if (!j->gate.values) {
            write_pixels(&from, chunk, j->to, false);
            continue;
        }
        stored *y = j->to + chunk.first * all.count;
        read_pixels(&from, chunk, all, values.data, values.pitch);
        apply_gate(&j->gate, all.count, all, chunk.first, chunk.count, values, sums_for(y, all.count, values));
        if (ROUNDS)
            store_rows(y, all.count, values, chunk.count, all.count, false);
    }
}

static void backward_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    const cell own = whole_rows(j, task.index);
    const patch values = own_chunk(j, task, VALUES), spare = own_chunk(j, task, GRADIENTS);
    for (run chunk = {.first = task.begin}; chunk.first < task.end; chunk.first += chunk.count) {
        chunk = chunk_at(j, chunk.first, task.end);
        const source from = chunk_source(j, chunk, j->from.smooth ? j->g.dx : NULL);
        const cell at = whole_rows(j, task.index + (j->image_scales ? chunk.first / j->image_pixels : 0));
        if (j->gate.values) {
            const patch d_values = sums_for(j->g.dx + chunk.first * from.channels, from.channels, spare);
            if (j->gate.d_values)
                read_pixels(&from, chunk, own.channels, values.data, values.pitch);
            through_gate(&j->gate, &j->gate_sums, &own, chunk.first, chunk.count, values,
                         chunk_of(j, j->g.dy, chunk, spare), d_values);
            through_norm(&j->sums, &at, &from, NO_SLOPES, d_values, j->g.dx, chunk);
        } else {
            norm_backward(&j->sums, &at, &from, &j->g, chunk);
        }
        if (j->shortcut.scale && !j->g.dx) { /* both norms leave their factors out, so k stays as it is */
            const gradients k = {.dy = j->g.d_residual ? j->g.d_residual : j->g.dy, .dy_pitch = from.channels};
            norm_backward(&j->shortcut_sums, &own, &j->shortcut, &k, chunk);
        } else if (j->g.d_residual && j->shortcut.scale) {
            through_norm(&j->shortcut_sums, &own, &j->shortcut, NO_SLOPES, chunk_of(j, j->g.d_residual, chunk, spare),
                         j->g.d_residual, chunk);
        }
    }
}

/* An image's sums are k1 = sum(k) and k2 = sum(k * (x - mean)), where k is the gradient of u * gate. So
 *     d_gate = k2 * scale + k1 * shift        s1 = the sum over the images of gate * k1, and s2 likewise */
static void finish_folded_gate(const norm_job *j, const fgi_affine_act_args *a, int64_t steps) {
    if (!j->sums.data)
        return;
    join_images(&j->sums, a->rows, a->gate.pixels, steps);
    tally by_image = j->sums;
    by_image.ranges = a->rows / a->gate.pixels;
    for (int64_t image = 0; image < by_image.ranges; image++) {
        double *k1 = tally_row(&by_image, image, S1), *k2 = tally_row(&by_image, image, S2);
        for (int64_t c = 0, i = image * a->channels; c < a->channels; c++, i++) {
            if (a->gate.d_values)
                ((stored *)a->gate.d_values)[i] =
                    stored_of((real)(k2[c] * j->from.scale[c] + k1[c] * j->from.shift[c]));
            k1[c] *= real_of(((const stored *)a->gate.values)[i]);
            k2[c] *= real_of(((const stored *)a->gate.values)[i]);
        }
    }
    finish_norm_gradients(&by_image, &a->norm);
}

void TUNED(affine_act_forward)(fgi_device *device, const fgi_affine_act_args *a) {
    norm_job job = {.to = a->y, .g.split = a->split};
    const fgi_split split = fgi_split_work(device, a->rows, 2 * a->channels);
    const bool one_pass = !a->gate.values && !a->residual_norm.mean;
    if (!a->norm.mean)
        fgi_reference_affine_act_forward(device, a);
    else if (prepare(device, &job, a) && (one_pass || new_chunks(device, &job, split, a->channels)))
        fgi_run_tasks(split, one_pass ? write_task : chunked_write_task, &job);
}

void TUNED(affine_act_backward)(fgi_device *device, const fgi_affine_act_args *a) {
    if (!a->norm.mean) {
        fgi_reference_affine_act_backward(device, a);
        return;
    }
    const fgi_split split = fgi_split_work(device, a->rows, 3 * a->channels);
    norm_job job = {.g = {.y = a->split ? NULL : a->y,
                          .dy = a->dy,
                          .dy_pitch = a->split ? 2 * a->channels : a->channels,
                          .dx = a->dx,
                          .d_residual = a->d_residual,
                          .split = a->split,
                          .adds = a->norm.adds}};
    if (!prepare(device, &job, a) || !new_chunks(device, &job, split, a->channels))
        return;
    const int64_t images = a->rows / job.image_pixels;
    const bool folded = job.image_scales, summed = a->norm.d_mean || (folded && a->gate.d_values);
    if (!new_image_tally(device, &job.sums, summed, folded ? images : 1, split.tasks, a->channels) ||
        !new_image_tally(device, &job.gate_sums, job.gate.d_values, images, split.tasks, a->channels) ||
        !new_tally(device, &job.shortcut_sums, a->residual_norm.d_mean, split.tasks, a->channels))
        return;
    fgi_run_tasks(split, backward_task, &job);
    if (folded)
        finish_folded_gate(&job, a, split.steps);
    else
        finish_norm_gradients(&job.sums, &a->norm);
    finish_gate_gradient(&job.gate, &job.gate_sums, a->rows, split.steps);
    finish_norm_gradients(&job.shortcut_sums, &a->residual_norm);
}

/* ---- The norm's mean over each image ---- */

INLINE void sum_strip(double *sums, patch values, int64_t pixels, strip in) {
    vec sum[STRIP] = {0};
    for (int64_t p = 0; p < pixels; p++)
        UNROLLED (v, in.vectors)
            sum[v] += load_some(values.data + p * values.pitch + in.c + v * LANES, in.count);
    add_strip(sums, sum, in);
}

static void mean_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    const slice channels = {0, j->from.channels};
    const patch values = own_chunk(j, task, VALUES);
    for (run chunk = {.first = task.begin}; chunk.first < task.end; chunk.first += chunk.count) {
        chunk = chunk_at(j, chunk.first, task.end);
        double *sums = tally_row(&j->sums, chunk.first / j->image_pixels + task.index, S1);
        read_pixels(&j->from, chunk, channels, values.data, values.pitch);
        FOR_STRIPS(channels, sum_strip, sums, values, chunk.count)
    }
}

static void mean_backward_task(const void *job, fgi_task task) {
    const norm_job *j = job;
    const cell at = whole_rows(j, task.index);
    gradients g = j->g;
    for (run chunk = {.first = task.begin}; chunk.first < task.end; chunk.first += chunk.count) {
        chunk = chunk_at(j, chunk.first, task.end);
        g.dy = j->g.dy + chunk.first / j->image_pixels * j->from.channels;
        norm_backward(&j->sums, &at, &j->from, &g, chunk);
    }
}

void TUNED(norm_mean_forward)(fgi_device *device, const fgi_norm_mean_args *a) {
    const fgi_split split = fgi_split_work(device, a->images * a->pixels, 2 * a->channels);
    norm_job job = {.image_pixels = a->pixels};
    if (!new_chunks(device, &job, split, a->channels) ||
        !normed_source(device, &job.from, a->x, a->channels, &a->norm) ||
        !new_image_tally(device, &job.sums, true, a->images, split.tasks, a->channels))
        return;
    fgi_run_tasks(split, mean_task, &job);
    join_images(&job.sums, split.items, a->pixels, split.steps);
    for (int64_t image = 0; image < a->images; image++) {
        const double *sums = tally_row(&job.sums, image, S1);
        for (int64_t c = 0; c < a->channels; c++)
            ((stored *)a->y)[image * a->channels + c] = stored_of((real)(sums[c] / (double)a->pixels));
    }
}

void TUNED(norm_mean_backward)(fgi_device *device, const fgi_norm_mean_args *a) {
    const fgi_split split = fgi_split_work(device, a->images * a->pixels, 3 * a->channels);
    stored *share = new_array(device, a->images * a->channels); /* of dy, for each pixel */
    norm_job job = {.g = {.dy = share, .dx = a->dx, .adds = a->norm.adds}, .image_pixels = a->pixels};
    if (!share || !normed_source(device, &job.from, a->x, a->channels, &a->norm) ||
        !new_tally(device, &job.sums, a->norm.d_mean, split.tasks, a->channels))
        return;
    for (int64_t i = 0; i < a->images * a->channels; i++)
        share[i] = stored_of(real_of(((const stored *)a->dy)[i]) / (real)a->pixels);
    fgi_run_tasks(split, mean_backward_task, &job);
    finish_norm_gradients(&job.sums, &a->norm);
}
