/* Any convolution, as matrix products over a block of output pixels at a time. With the block's windows gathered
 * into columns [pixels, taps * channels], which for a 1x1 convolution are just its normed pixels:
 *     z = columns * weight^T        d_columns = dz * weight        d_weight += dz^T * columns */
#include "conv.h"
#include "cpu/tuned/gemm.h"

enum { BLOCK_PIXELS = 16 * TILE_ROWS, BLOCK_OUTPUTS = 256, WIDEST = 512, LONE_BLOCK = (224 << 10) / sizeof(real) };

/* Rows of a block of columns, and the channels of x that they hold for each tap. */
typedef struct {
    real *data;
    int64_t pitch;
    slice channels;
} columns;

static patch patch_of(const columns *block) {
    return (patch){block->data, block->pitch};
}

/* The sums for dx, from pixel `first` on */
typedef struct {
    patch sums;
    int64_t first;
} open_pixels;

static void add_to_pixels(const open_pixels *dx, run pixels, const real *from, const columns *block) {
    const int64_t count = block->channels.count, pitch = block->pitch;
    const patch sums = dx->sums;
    for (int64_t p = 0, first = pixels.first - dx->first; p < pixels.count; p++) {
        real *to = sums.data + (first + p * pixels.step) * sums.pitch;
        for (int64_t c = 0; c < count; c += LANES)
            store_some(to + c, load_some(to + c, count - c) + load(from + p * pitch + c), count - c);
    }
}

/* The first output from begin to end whose tap reads this input or a later one. */
static int64_t first_reaching(const fgi_axis *axis, int64_t tap, int64_t input, int64_t begin, int64_t end) {
    const int64_t distance = greater(input + axis->padding - tap * axis->dilation, 0);
    return lesser(greater(divide_up(distance, axis->stride), begin), end);
}

/* Outputs begin up to end of a row, and one row of their taps. input is the first pixel of the row of x that those
 * read. */
typedef struct {
    int64_t begin, end, input;
    real *columns;
} tap_row;

/* Fills the columns from x; or, given dx, adds them to the pixels that they came from. Taps are written in order,
 * since each may spill into the next. */
static void move_taps(const conv_job *job, tap_row row, const columns *block, const open_pixels *dx) {
    const fgi_axis *w = &job->args->window.w;
    const int64_t width = block->channels.count, pitch = block->pitch;
    for (int64_t kw = 0; kw < w->kernel; kw++) {
        const int64_t inside = first_reaching(w, kw, 0, row.begin, row.end);
        const int64_t beyond = first_reaching(w, kw, w->in, inside, row.end);
        const run pixels = {row.input + tap_input(w, inside, kw), beyond - inside, w->stride};
        real *at = row.columns + kw * width;
        if (dx) {
            add_to_pixels(dx, pixels, at + (inside - row.begin) * pitch, block);
        } else {
            clear_rows(at, inside - row.begin, pitch, width);
            read_pixels(&job->gathered, pixels, block->channels, at + (inside - row.begin) * pitch, pitch);
            clear_rows(at + (beyond - row.begin) * pitch, row.end - beyond, pitch, width);
        }
    }
}

/* A first layer has few channels and no norm, and a row of taps is one run of x: copies those whole, and then clears
 * what they took from beyond the image's sides. False if that cannot be done. */
static bool copy_tap_runs(const conv_job *job, tap_row row, const columns *block) {
    const fgi_axis *w = &job->args->window.w;
    const int64_t channels = job->x.channels, pitch = block->pitch, length = w->kernel * channels;
    const run starts = {row.input + row.begin * w->stride - w->padding, row.end - row.begin, w->stride};
    if (job->gathered.scale || w->dilation > 1 || block->channels.count < channels || starts.first < 0 ||
        starts.first + (starts.count - 1) * w->stride + w->kernel > fgi_pixels_in(&job->args->window))
        return false;
    const stored *x = job->gathered.x + starts.first * channels;
    for (int64_t c = 0; c < length; c += LANES)
        for (int64_t p = 0; p < starts.count; p++)
            store(row.columns + p * pitch + c, load_some(x + p * starts.step * channels + c, length - c));
    for (int64_t p = row.begin, over; p < row.end && (over = w->padding - p * w->stride) > 0; p++)
        clear(row.columns + (p - row.begin) * pitch, lesser(over, w->kernel) * channels);
    for (int64_t p = row.end - 1, kept;
         p >= row.begin && (kept = greater(w->in + w->padding - p * w->stride, 0)) < w->kernel; p--)
        clear(row.columns + (p - row.begin) * pitch + kept * channels, length - kept * channels);
    return true;
}

static void move_columns(const conv_job *job, int64_t first, int64_t count, const columns *block,
                         const open_pixels *dx) {
    const fgi_axis *h = &job->args->window.h, *w = &job->args->window.w;
    const int64_t row_width = w->kernel * block->channels.count;
    for (int64_t done = 0, length; done < count; done += length) {
        const int64_t row = (first + done) / w->out, begin = (first + done) % w->out;
        const int64_t image = row / h->out, output_y = row % h->out;
        length = lesser(w->out - begin, count - done);
        for (int64_t kh = 0; kh < h->kernel; kh++) {
            const int64_t y = tap_input(h, output_y, kh);
            const tap_row taps = {begin, begin + length, (image * h->in + y) * w->in,
                                  block->data + done * block->pitch + kh * row_width};
            if (y < 0 && !dx)
                clear_rows(taps.columns, length, block->pitch, row_width);
            else if (y >= 0 && (dx || block->channels.count >= LINE || !copy_tap_runs(job, taps, block)))
                move_taps(job, taps, block, dx);
        }
    }
}

static void gather(const conv_job *job, int64_t first, int64_t count, const columns *block) {
    if (fgi_is_pointwise(&job->args->window))
        read_pixels(&job->gathered, (run){first, count, 1}, block->channels, block->data, block->pitch);
    else
        move_columns(job, first, count, block, NULL);
}

/* With room for the last tap, or the last row of taps, to spill. */
static int64_t columns_pitch(const fgi_window *window, int64_t channels) {
    const int64_t row = window->w.kernel * channels;
    return pitch_for((window->h.kernel - 1) * row +
                     greater(row - channels + round_up(channels, LANES), round_up(row, LANES)));
}

/* The next block of a range: all of them are about as long, and whole tiles. */
static int64_t block_length(int64_t left, int64_t most) {
    return lesser(round_up(divide_up(left, divide_up(left, most)), TILE_ROWS), left);
}

/* Pixels first up to end, but no more than a block, of an array of this many channels. */
static region block_of(const stored *array, int64_t channels, slice of, int64_t first, int64_t end) {
    const stored *data = array && first < end ? array + first * channels + of.first : NULL;
    return REGION(data, data ? block_length(end - first, BLOCK_PIXELS) : 0, of.count, channels);
}

/* The pixels of x, counted through the batch, that only the outputs before this one read. */
static int64_t inputs_finished(const fgi_window *window, int64_t output) {
    const fgi_axis *h = &window->h;
    const int64_t row = output / window->w.out, top = row % h->out * h->stride - h->padding;
    return fgi_is_pointwise(window) ? output : (row / h->out * h->in + lesser(greater(top, 0), h->in)) * window->w.in;
}

/* Those, and the rest of the rows that those outputs reach. */
static int64_t inputs_reached(const fgi_window *window, int64_t output) {
    const fgi_axis *h = &window->h;
    if (fgi_is_pointwise(window) || output == 0)
        return output;
    const int64_t row = (output - 1) / window->w.out;
    const int64_t bottom = row % h->out * h->stride - h->padding + (int64_t)(h->kernel - 1) * h->dilation + 1;
    return greater((row / h->out * h->in + lesser(greater(bottom, 0), h->in)) * window->w.in,
                   inputs_finished(window, output));
}

/* What the block of outputs from first on is the first to reach, of an array like x. */
static region inputs_of_block(const fgi_window *window, const stored *array, slice of, int64_t first, int64_t end) {
    if (!array || first >= end)
        return (region){0};
    const int64_t begin = inputs_reached(window, first);
    const int64_t count = inputs_reached(window, first + block_length(end - first, BLOCK_PIXELS)) - begin;
    return REGION(array + begin * window->channels + of.first, count, of.count, window->channels);
}

/* The same of x itself, unless the stride skips much of it. */
static region x_of_block(const conv_job *job, slice of, int64_t first, int64_t end) {
    const fgi_window *window = &job->args->window;
    const bool skips = window->h.stride > window->h.kernel || window->w.stride > window->w.kernel;
    return inputs_of_block(window, skips ? NULL : job->gathered.x, of, first, end);
}

/* The block of the result to fetch during a product: the next, or this one if it is stored only afterwards. */
static int64_t next_written(int64_t first, int64_t count) {
    return ROUNDS ? first : first + count;
}

/* ---- Forward ---- */

/* A task with few pixels takes them as one block, and packs the weight a panel at a time, just before its one use. */
typedef struct {
    int64_t depth, pixels, pitch, packed_width, size;
    real *weight, *columns, *sums;
} forward_space;

static forward_space lay_out_forward(const conv_job *job, real *workspace) {
    const fgi_conv_args *a = job->args;
    const int64_t inputs = a->window.channels / a->groups;
    carver space = {workspace, 0};
    forward_space s = {.depth = tap_count(&a->window) * inputs, .pitch = columns_pitch(&a->window, inputs)};
    const int64_t block = s.depth > 640 ? BLOCK_PIXELS / 2 : BLOCK_PIXELS;
    const int64_t most = round_up(cell_of(&job->plan, 0).end + 1, TILE_ROWS); /* no range is longer */
    const bool lone = most <= block || most * s.pitch <= LONE_BLOCK;
    s.pixels = lone ? most : block;
    s.packed_width = lone ? PANEL : job->plan.width;
    s.weight = carve(&space, packed_size(s.depth, s.packed_width));
    s.columns = carve(&space, s.pixels * s.pitch);
    s.sums = carve(&space, spare_size(job, s.pixels));
    s.size = space.used;
    return s;
}

static void forward_task(const void *data, fgi_task task) {
    const conv_job *job = data;
    const fgi_conv_args *a = job->args;
    const cell at = cell_of(&job->plan, task.index);
    const forward_space s = lay_out_forward(job, part(job->workspace, task.thread));
    const int64_t inputs = a->window.channels / a->groups;
    const columns block = {s.columns, s.pitch, {at.group * inputs, inputs}};
    const int64_t end = at.channels.first + at.channels.count;
    product z = {.k = s.depth, .a = {block.data, block.pitch, 1}};
    for (int64_t first = at.begin; first < at.end; first += z.m) {
        z.m = block_length(at.end - first, s.pixels);
        z.next[0] = x_of_block(job, block.channels, first + z.m, at.end);
        z.next[1] = block_of(a->z, a->out_channels, at.channels, next_written(first, z.m), at.end);
        const patch sums = sums_from(job, &at, first, s.sums);
        z.c_pitch = sums.pitch;
        gather(job, first, z.m, &block);
        if (a->gate.values)
            apply_gate(&a->gate, inputs, block.channels, first, z.m, patch_of(&block), patch_of(&block));
        for (int64_t c = at.channels.first; c < end; c += z.n) {
            const real *weight = (const real *)a->weight + c * s.depth;
            z.n = lesser(s.packed_width, end - c);
            if (first == at.begin)
                z.b = pack(s.weight, (strided){weight, 1, s.depth}, z.k, z.n);
            if (z.n < at.channels.count)
                z.next[0] = REGION(weight + z.n * z.k, lesser(z.n, end - c - z.n), z.k, z.k);
            z.c = sums.data + c - at.channels.first;
            z.start = a->bias ? (const real *)a->bias + c : NULL;
            gemm(&z);
        }
        finish_pixels(job, &at, sums, NO_SLOPES, first, z.m);
    }
}

/* ---- Backward: a task has all taps of its slice of channels, so its weight is [outputs, taps * slice] ---- */

typedef struct {
    int64_t outputs, pitch, dz_pitch, size;
    real *weight, *d_weight, *columns, *ungated, *dz, *sums;
} backward_space;

/* No more pixels of dx than these are reached by a block and not finished before it. */
static int64_t most_open_pixels(const fgi_window *window) {
    const int64_t span = (int64_t)(window->h.kernel - 1) * window->h.dilation + 1;
    const int64_t rows = (BLOCK_PIXELS / window->w.out + 3) * (window->h.stride + span);
    return fgi_is_pointwise(window) ? BLOCK_PIXELS : lesser(rows * window->w.in, fgi_pixels_in(window));
}

static backward_space lay_out_backward(const conv_job *job, real *workspace) {
    const fgi_conv_args *a = job->args;
    carver space = {workspace, 0};
    backward_space s = {.outputs = a->out_channels / a->groups, .pitch = columns_pitch(&a->window, job->plan.width)};
    s.dz_pitch = pitch_for(lesser(s.outputs, BLOCK_OUTPUTS));
    s.weight = carve(&space, a->dx ? packed_size(s.outputs, tap_count(&a->window) * job->plan.width) : 0);
    s.d_weight = carve(&space, s.outputs * s.pitch);
    s.columns = carve(&space, 2 * s.pitch * BLOCK_PIXELS);
    s.ungated = a->gate.values ? carve(&space, s.pitch * BLOCK_PIXELS) : s.columns;
    s.dz = carve(&space, BLOCK_PIXELS * s.dz_pitch);
    s.sums = carve(&space, a->dx ? spare_size(job, most_open_pixels(&a->window)) : 0);
    s.size = space.used;
    return s;
}

/* Copies a cell's part of an array laid out as the weight to the workspace's d_weight, or back. */
static void move_weight(const conv_job *job, const cell *at, const backward_space *s, const real *from, real *to) {
    const int64_t taps = tap_count(&job->args->window), inputs = job->plan.channels, width = at->channels.count;
    for (int64_t o = 0; o < s->outputs; o++)
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t i = ((at->group * s->outputs + o) * taps + tap) * inputs + at->channels.first % inputs;
            real *own = s->d_weight + o * s->pitch + tap * width;
            memcpy(to ? to + i : own, to ? own : from + i, (size_t)width * sizeof(real));
        }
}

static panels pack_weight(const conv_job *job, const cell *at, const backward_space *s) {
    const int64_t taps = tap_count(&job->args->window), inputs = job->plan.channels;
    strided from = {s->d_weight, s->pitch, 1};
    if (taps > 1)
        move_weight(job, at, s, job->args->weight, NULL);
    else
        from = (strided){
            (const real *)job->args->weight + at->group * s->outputs * inputs + at->channels.first % inputs, inputs, 1};
    return pack(s->weight, from, s->outputs, taps * at->channels.count);
}

/* Both products of one block, from one reading of dz. d_columns has all but a, k and start. */
static void multiply_block(const conv_job *job, const cell *at, const backward_space *s, int64_t first, int64_t end,
                           product d_columns, bool is_first) {
    const real *weight = d_columns.b.data;
    product d_weight = {.n = d_columns.n, .k = d_columns.m, .a = {s->dz, 1, s->dz_pitch}};
    d_weight.b = as_panels(s->columns, s->pitch);
    d_weight.c_pitch = d_weight.start_pitch = s->pitch;
    d_columns.a = (strided){s->dz, s->dz_pitch, 1};
    d_columns.start_pitch = d_columns.c_pitch;
    for (int64_t o = 0; o < s->outputs; o += BLOCK_OUTPUTS) {
        const slice outputs = {at->group * s->outputs + o, lesser(BLOCK_OUTPUTS, s->outputs - o)};
        read_pixels(&job->dz, (run){first, d_columns.m, 1}, outputs, s->dz, s->dz_pitch);
        if (job->args->d_weight) {
            d_weight.m = outputs.count;
            d_weight.c = s->d_weight + o * s->pitch;
            d_weight.start = is_first ? NULL : d_weight.c;
            const int64_t next = o + BLOCK_OUTPUTS < s->outputs ? o + BLOCK_OUTPUTS : 0;
            const slice coming = {at->group * s->outputs + next, lesser(BLOCK_OUTPUTS, s->outputs - next)};
            const int64_t from = next ? first : first + d_columns.m;
            d_weight.next[0] = block_of(job->dz.x, job->dz.channels, coming, from, end);
            d_weight.next[1] = block_of(job->dz.addend, job->dz.channels, coming, from, end);
            gemm(&d_weight);
        }
        if (job->args->dx) {
            d_columns.k = outputs.count;
            d_columns.b.data = weight + o * d_columns.b.row;
            d_columns.start = o || (sums_start_at_dx(job) && fgi_is_pointwise(&job->args->window)) ? d_columns.c : NULL;
            if (o + BLOCK_OUTPUTS >= s->outputs) {
                d_columns.next[0] = x_of_block(job, at->channels, first + d_columns.m, end);
                d_columns.next[1] = inputs_of_block(&job->args->window, job->args->dx, at->channels,
                                                    next_written(first, d_columns.m), end);
            }
            gemm(&d_columns);
        }
    }
}

/* Windows overlap, so where d_columns are added to dx a task takes whole images. */
static int64_t pixels_per_unit(const fgi_conv_args *a) {
    return a->dx && !fgi_is_pointwise(&a->window) ? a->window.h.out * a->window.w.out : 1;
}

/* Adds a block to dx. A row is cleared when the first block reaches it, and goes through the norm after the last. */
static void scatter(const conv_job *job, const cell *at, int64_t first, int64_t count, const columns *block,
                    real *spare) {
    const fgi_window *window = &job->args->window;
    const int64_t begin = inputs_finished(window, first), channels = at->channels.count;
    const int64_t finished = inputs_finished(window, first + count) - begin;
    const int64_t reached = inputs_reached(window, first + count) - begin;
    const patch sums = sums_from(job, at, begin, spare);
    for (int64_t p = inputs_reached(window, first) - begin; !sums_start_at_dx(job) && p < reached; p++)
        for (int64_t c = 0; c < channels; c += LANES)
            store_some(sums.data + p * sums.pitch + c, splat(0), channels - c);
    move_columns(job, first, count, block, &(open_pixels){sums, begin});
    finish_pixels(job, at, sums, NO_SLOPES, begin, finished);
    if (ROUNDS && finished) /* the next block's sums begin with the rows that are still open */
        memmove(spare, rows_after(sums, finished).data, (size_t)((reached - finished) * sums.pitch) * sizeof(real));
}

static void backward_task(const void *data, fgi_task task) {
    const conv_job *job = data;
    const fgi_conv_args *a = job->args;
    const cell at = cell_of(&job->plan, task.index);
    const backward_space s = lay_out_backward(job, part(job->workspace, task.thread));
    const bool in_place = a->dx && fgi_is_pointwise(&a->window);
    const columns block = {s.columns, s.pitch, at.channels}, ungated = {s.ungated, s.pitch, at.channels};
    const columns d_block = {s.columns + BLOCK_PIXELS * s.pitch, s.pitch, at.channels};
    /* A product that goes straight to dx leaves d_block free. */
    const slopes kept = {in_place && needs_values_and_slopes(job) ? d_block.data : NULL, s.pitch};
    product d_columns = {.n = tap_count(&a->window) * at.channels.count};
    if (at.channels.count % LANES) /* see run_conv */
        clear(s.columns, s.dz - s.columns);
    if (a->dx)
        d_columns.b = pack_weight(job, &at, &s);
    const int64_t begin = at.begin * pixels_per_unit(a), end = at.end * pixels_per_unit(a);
    for (int64_t first = begin; first < end; first += d_columns.m) {
        d_columns.m = block_length(end - first, BLOCK_PIXELS);
        const patch dx = in_place ? sums_from(job, &at, first, s.sums) : patch_of(&d_block);
        d_columns.c = dx.data, d_columns.c_pitch = dx.pitch;
        if (kept.data)
            read_smooth(&job->x, (run){first, d_columns.m, 1}, at.channels, ungated.data, ungated.pitch, kept);
        else if (needs_values(job))
            gather(job, first, d_columns.m, &ungated);
        if (a->gate.values && a->d_weight)
            apply_gate(&a->gate, a->window.channels, at.channels, first, d_columns.m, patch_of(&ungated),
                       patch_of(&block));
        multiply_block(job, &at, &s, first, end, d_columns, first == begin);
        if (a->gate.values && a->dx)
            through_gate(&a->gate, &job->gate_sums, &at, first, d_columns.m, patch_of(&ungated), dx, dx);
        if (in_place)
            finish_pixels(job, &at, dx, kept, first, d_columns.m);
        else if (a->dx)
            scatter(job, &at, first, d_columns.m, &d_block, s.sums);
    }
    if (a->d_weight)
        move_weight(job, &at, &s, NULL, d_weight_of(job, at.range));
}

/* A pixel is gathered once for each window that has it. That is too often for a smooth activation, which is then
 * applied beforehand, to a copy of x. False if there was no memory. */
static bool choose_gathered(fgi_device *device, conv_job *job) {
    const fgi_conv_args *a = job->args;
    const int64_t pixels = fgi_pixels_in(&a->window), channels = a->window.channels;
    job->gathered = job->x;
    if (!job->x.smooth || (job->backward && !a->d_weight) ||
        fgi_pixels_out(&a->window) * tap_count(&a->window) < 2 * pixels)
        return true;
    stored *copy = new_array(device, pixels * channels);
    const fgi_affine_act_args norm = {STORED_TYPE, pixels, channels, a->x, .norm = a->norm, .y = copy};
    if (copy)
        TUNED(affine_act_forward)(device, &norm);
    return fg_error(device->context) == FG_OK && normed_source(device, &job->gathered, copy, channels, &(fgi_norm){0});
}

void dense_conv(fgi_device *device, const conv_job *given) {
    conv_job job = *given;
    if (!choose_gathered(device, &job))
        return;
    const fgi_conv_args *a = job.args;
    const int64_t pixels = fgi_pixels_out(&a->window), taps = tap_count(&a->window);
    const int64_t inputs = a->window.channels / a->groups, outputs = a->out_channels / a->groups;
    if (job.backward) {
        const int64_t unit = pixels_per_unit(a), grain = taps > 1 ? LINE : PANEL;
        /* Each range has a part of d_weight, in f32. Beside arrays of bf16 those would set the peak of memory, so there
         * a range counts for more than its time. */
        const double range_cost = ROUNDS ? 96 : 24;
        job.plan = plan_grid(device, (grid_request){pixels / unit, a->groups, inputs, WIDEST / taps, grain,
                                                    range_cost / (double)unit, 4 / (double)taps,
                                                    (double)(unit * taps * (outputs + 8)) / 8});
        run_conv(device, &job, lay_out_backward(&job, NULL).size, backward_task);
    } else {
        job.plan = plan_grid(device, (grid_request){pixels, a->groups, outputs, WIDEST, PANEL, 12, 32,
                                                    (double)(taps * inputs + 16) / 16});
        run_conv(device, &job, lay_out_forward(&job, NULL).size, forward_task);
    }
}
