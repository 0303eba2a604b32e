/* Convolution on a bf16 unit, as an implicit matrix product: no windows are gathered, and no gradients scattered.
 *
 * The padded images are laid end to end as one list of *positions*, in rows of `width`. An output's position is that of
 * its window's first tap, so every tap reads at a fixed distance, its `shift`, and is one term of a product:
 *     z [q]  = the sum over the taps of  x [q + shift] * weight[tap]^T
 *     dx [q] = the sum over the taps of dz [q - shift] * weight[tap]
 *     d_weight[tap] = the sum over q of dz [q - shift]^T * x [q]
 * Positions that are padding hold zeros, and their results are dropped. With a stride of 2, x is four such lists, or
 * *phases*: the even and odd rows by the even and odd columns. Each tap reads one of them.
 *
 * A task goes through its rows in bands. The array that the taps shift over is staged for a band, along with the
 * `halo` of positions that the taps reach beyond it. */
#include "conv.h"
#include "cpu/tuned/pairs.h"

enum { PIECE = FGI_UNIT_DEPTH, PIECE_CHANNELS = 128, PIECE_PITCH = PIECE_CHANNELS + LINE }; /* fits the first cache */
enum { MOST_PHASES = 64, WIDEST = 256, BAND = 256, LONGEST_BAND = 2048 };
enum { MOST_STAGED = 1 << 18, MOST_WEIGHTS = 1 << 18 }; /* elements, for the second-level cache */

typedef struct {
    conv_job conv;
    const fgi_bf16_unit *unit;
    bool pointwise;        /* then each pixel is a row of one position */
    int64_t height, width; /* of an image, in positions */
    int64_t rows, halo, band_rows;
    int64_t taps, depth; /* depth: the channels that the result sums over */
    stored *weight;      /* a right operand [taps * whole_depth(depth), the result's channels] for each group */
    int64_t weight_panel, group_weights;
} implicit_job;

/* ---- Positions and pixels ---- */

/* How many positions an axis needs. The padding after a row is also that before the next, if it is long enough. */
static int64_t positions_along(const fgi_axis *axis) {
    const int64_t last_shift = (int64_t)(axis->kernel - 1) * axis->dilation / axis->stride;
    const int64_t with_inputs = divide_up(axis->padding + axis->in, axis->stride);
    return greater(greater(axis->out, with_inputs), axis->out + last_shift - axis->padding / axis->stride);
}

/* Position j of an axis holds pixel first + j * step, if that is in [0, size). */
typedef struct {
    int64_t size, first, step;
} placement;

typedef struct {
    placement h, w;
} plane;

static plane output_plane(const fgi_window *window) {
    return (plane){{window->h.out, 0, 1}, {window->w.out, 0, 1}};
}

static int64_t phase_count(const fgi_window *window) {
    return (int64_t)window->h.stride * window->w.stride;
}

static plane input_plane(const fgi_window *window, int64_t phase) {
    const fgi_axis *h = &window->h, *w = &window->w;
    return (plane){{h->in, phase / w->stride - h->padding, h->stride},
                   {w->in, phase % w->stride - w->padding, w->stride}};
}

/* The first pixel that this row or a later one holds. For x, that is in phase 0. */
static int64_t first_pixel(const implicit_job *job, plane p, int64_t row) {
    const int64_t y = lesser(greater(p.h.first + row % job->height * p.h.step, 0), p.h.size);
    return job->pointwise ? row : (row / job->height * p.h.size + y) * p.w.size;
}

/* The next pixels that adjacent positions hold, from *position up to end; it moves to the first of them. Positions
 * before and after the list are padding. The count is 0 if there are none. */
static run next_run(const implicit_job *job, plane p, int64_t *position, int64_t end) {
    end = lesser(end, job->rows * job->width);
    if (job->pointwise)
        return (run){*position, greater(end - *position, 0), 1};
    const int64_t inside = divide_up(greater(-p.w.first, 0), p.w.step);
    const int64_t beyond = divide_up(greater(p.w.size - p.w.first, 0), p.w.step);
    for (int64_t row = greater(*position, 0) / job->width, start = row * job->width; start < end;
         row++, start += job->width) {
        const int64_t y = p.h.first + row % job->height * p.h.step;
        const int64_t left = greater(*position - start, inside), right = lesser(end - start, beyond);
        if (y < 0 || y >= p.h.size || left >= right)
            continue;
        *position = start + left;
        return (run){(row / job->height * p.h.size + y) * p.w.size + p.w.first + left * p.w.step, right - left,
                     p.w.step};
    }
    return (run){0};
}

/* Some positions of a plane */
typedef struct {
    plane plane;
    int64_t first, count;
} stretch;

#define FOR_RUNS(pixels, q, job, of)                                                                                   \
    for (int64_t q = (of).first; ((pixels) = next_run(job, (of).plane, &q, (of).first + (of).count)).count;            \
         q += (pixels).count) // NOLINT(*-macro-parentheses)

/* Reads a stretch of x with its norm, or of z's total gradient. */
static void read_stretch(const implicit_job *job, const source *from, stretch of, slice channels, patch to) {
    int64_t done = 0;
    run pixels;
    FOR_RUNS(pixels, q, job, of) {
        clear_rows(rows_after(to, done).data, q - of.first - done, to.pitch, channels.count);
        const patch rows = rows_after(to, q - of.first);
        read_pixels(from, pixels, channels, rows.data, rows.pitch);
        if (from->addend)
            dither_rows(rows, pixels.first, pixels.count, channels.count);
        done = q - of.first + pixels.count;
    }
    clear_rows(rows_after(to, done).data, of.count - done, to.pitch, channels.count);
}

/* Copies the sums of a stretch to their pixels in `to`, which begins with pixel `first`. */
static void drop_padding(const implicit_job *job, stretch of, patch sums, int64_t channels, patch to, int64_t first) {
    run pixels;
    FOR_RUNS(pixels, q, job, of)
    for (int64_t p = 0; p < pixels.count; p++) {
        const real *from = rows_after(sums, q - of.first + p).data;
        real *row = rows_after(to, pixels.first + p * pixels.step - first).data;
        for (int64_t c = 0; c < channels; c += LANES)
            store(row + c, load(from + c));
    }
}

/* ---- Taps ---- */

static int64_t tap_phase(const fgi_window *window, int64_t tap) {
    const fgi_axis *h = &window->h, *w = &window->w;
    return tap / w->kernel * h->dilation % h->stride * w->stride + tap % w->kernel * w->dilation % w->stride;
}

static int64_t tap_shift(const implicit_job *job, int64_t tap) {
    const fgi_axis *h = &job->conv.args->window.h, *w = &job->conv.args->window.w;
    return tap / w->kernel * h->dilation / h->stride * job->width + tap % w->kernel * w->dilation / w->stride;
}

/* The row of the staged band at which a tap starts to read */
static int64_t staged_row(const implicit_job *job, int64_t tap) {
    return job->conv.backward ? job->halo - tap_shift(job, tap) : tap_shift(job, tap);
}

/* Lists a term for each tap of a phase, and returns their number. */
static int64_t list_terms(const implicit_job *job, int64_t phase, fgi_term *terms) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < job->taps; tap++)
        if (tap_phase(&job->conv.args->window, tap) == phase)
            terms[count++] = (fgi_term){staged_row(job, tap) * left_pitch(job->depth), tap * panel_size(job->depth)};
    return count;
}

/* An item is one panel of one group. weight[o, tap, c] is read as [c, o] in forward, and as [o, c] in backward. */
static void pack_weight_task(const void *data, fgi_task task) {
    const implicit_job *job = data;
    const fgi_conv_args *a = job->conv.args;
    const int64_t inputs = a->window.channels / a->groups, filter = job->taps * inputs;
    const int64_t channels = job->conv.plan.channels, group_panels = divide_up(channels, FGI_UNIT_SIDE);
    for (int64_t panel = task.begin; panel < task.end; panel++) {
        const int64_t column = panel % group_panels * FGI_UNIT_SIDE;
        strided from = job->conv.backward ? (strided){a->weight, filter, 1} : (strided){a->weight, 1, filter};
        from.data += panel / group_panels * (a->out_channels / a->groups) * filter + column * from.column;
        for (int64_t tap = 0; tap < job->taps; tap++, from.data += inputs)
            pack_right(job->weight + panel * job->weight_panel + tap * panel_size(job->depth), 0, from, job->depth,
                       lesser(channels - column, FGI_UNIT_SIDE));
    }
}

/* ---- A task's workspace ---- */

typedef struct {
    real *piece;
    stored *staged, *transposed; /* left operands: [positions, depth], and in backward [depth, positions] too */
    stored *paired_x;            /* backward: a right operand [positions, slice] */
    patch sums, pixels;          /* the result by position, and by pixel */
    patch x, slopes, d_weight;   /* backward; d_weight is [depth, taps, slice] */
    fgi_term *terms;
    int64_t transposed_pitch, size;
} implicit_space;

static stored *carve_stored(carver *space, int64_t count) {
    return (stored *)carve(space, divide_up(count, 2));
}

static patch carve_patch(carver *space, int64_t rows, int64_t pitch) {
    return (patch){carve(space, rows * pitch), pitch};
}

static implicit_space lay_out(const implicit_job *job, real *workspace) {
    const conv_job *conv = &job->conv;
    const int64_t positions = whole_depth(job->band_rows * job->width), staged = whole_depth(positions + job->halo);
    const int64_t width = whole_tiles(conv->plan.width), pitch = pitch_for(width);
    const int64_t pixels = job->pointwise ? 0 : positions * (conv->backward ? phase_count(&conv->args->window) : 1);
    const int64_t outputs = conv->backward && conv->args->d_weight ? whole_tiles(job->depth) : 0;
    carver space = {workspace, 0};
    implicit_space s = {.transposed_pitch = left_pitch(staged)};
    s.piece = carve(&space, (int64_t)PIECE * PIECE_PITCH);
    s.staged = carve_stored(&space, staged * left_pitch(job->depth));
    s.transposed = carve_stored(&space, outputs * s.transposed_pitch);
    s.paired_x = carve_stored(&space, outputs ? positions * width : 0);
    s.sums = carve_patch(&space, positions, pitch);
    s.pixels = carve_patch(&space, pixels, pitch);
    s.x = carve_patch(&space, needs_values(conv) ? positions : 0, pitch);
    s.slopes = carve_patch(&space, needs_values_and_slopes(conv) ? positions : 0, pitch);
    s.d_weight = carve_patch(&space, outputs, pitch_for(job->taps * width));
    s.terms = (fgi_term *)carve(&space, job->taps * (int64_t)(sizeof(fgi_term) / sizeof(real)));
    s.size = space.used;
    return s;
}

/* Stages a stretch of x, or in backward of dz, with all of a group's channels. */
static void stage_stretch(const implicit_job *job, const cell *at, stretch of, const implicit_space *s) {
    const conv_job *conv = &job->conv;
    const fgi_conv_args *a = conv->args;
    const int64_t pitch = left_pitch(job->depth);
    const patch piece = {s->piece, PIECE_PITCH};
    for (int64_t q = 0; q < of.count; q += PIECE)
        for (int64_t c = 0; c < job->depth; c += PIECE_CHANNELS) {
            const slice channels = {at->group * job->depth + c, lesser(PIECE_CHANNELS, job->depth - c)};
            const stretch some = {of.plane, of.first + q, lesser(PIECE, of.count - q)};
            read_stretch(job, conv->backward ? &conv->dz : &conv->x, some, channels, piece);
            if (!conv->backward && a->gate.values)
                apply_gate(&a->gate, job->depth, channels, some.first, some.count, piece, piece);
            if (!conv->backward || a->dx)
                pack_left(s->staged + q * pitch + c, pitch, (strided){piece.data, piece.pitch, 1}, some.count,
                          channels.count);
            if (conv->backward && a->d_weight)
                pack_left(s->transposed + c * s->transposed_pitch + q, s->transposed_pitch,
                          (strided){piece.data, 1, piece.pitch}, channels.count, some.count);
        }
}

/* The product of the staged band and a cell's weights, with no terms yet */
static fgi_pair_product result_product(const implicit_job *job, const cell *at, const implicit_space *s,
                                       int64_t count) {
    const int64_t panel = at->channels.first % job->conv.plan.channels / FGI_UNIT_SIDE;
    return (fgi_pair_product){whole_tiles(count),
                              whole_tiles(at->channels.count),
                              job->depth,
                              s->staged,
                              job->weight + at->group * job->group_weights + panel * job->weight_panel,
                              left_pitch(job->depth),
                              job->weight_panel,
                              s->terms,
                              .c = s->sums.data,
                              .c_pitch = s->sums.pitch};
}

/* ---- Forward ---- */

static void forward_band(const implicit_job *job, const cell *at, const implicit_space *s, int64_t row, int64_t end) {
    const fgi_conv_args *a = job->conv.args;
    const stretch band = {output_plane(&a->window), row * job->width, (end - row) * job->width};
    fgi_pair_product z = result_product(job, at, s, band.count);
    z.adds = a->bias != NULL;
    for (int64_t q = 0; a->bias && q < z.m; q++)
        for (int64_t c = 0, left = at->channels.count; c < z.n; c += LANES, left -= LANES)
            store(rows_after(s->sums, q).data + c,
                  left > 0 ? load_some((const real *)a->bias + at->channels.first + c, left) : splat(0));
    for (int64_t phase = 0; phase < phase_count(&a->window); phase++) {
        z.term_count = list_terms(job, phase, s->terms);
        if (!z.term_count)
            continue;
        stage_stretch(job, at, (stretch){input_plane(&a->window, phase), band.first, band.count + job->halo}, s);
        job->unit->multiply(&z);
        z.adds = true;
    }
    const int64_t first = first_pixel(job, band.plane, row);
    if (!job->pointwise)
        drop_padding(job, band, s->sums, at->channels.count, s->pixels, first);
    finish_pixels(&job->conv, at, job->pointwise ? s->sums : s->pixels, NO_SLOPES, first,
                  first_pixel(job, band.plane, end) - first);
}

/* ---- Backward ---- */

/* Adds the share of one phase of a band of x, which s->x holds, to the gradients of that phase's taps. */
static void add_to_d_weight(const implicit_job *job, const cell *at, const implicit_space *s, stretch band,
                            int64_t phase) {
    const fgi_conv_args *a = job->conv.args;
    const int64_t channels = at->channels.count;
    const patch x = a->gate.values ? s->sums : s->x; /* the sums are not begun yet */
    if (a->gate.values)
        apply_gate(&a->gate, a->window.channels, at->channels, band.first, band.count, s->x, x);
    pack_right(s->paired_x, panel_size(band.count), (strided){x.data, x.pitch, 1}, band.count, channels);
    for (int64_t tap = 0; tap < job->taps; tap++)
        if (tap_phase(&a->window, tap) == phase)
            job->unit->multiply(&(fgi_pair_product){whole_tiles(job->depth), whole_tiles(channels), band.count,
                                                    s->transposed, s->paired_x, s->transposed_pitch,
                                                    panel_size(band.count), &(fgi_term){staged_row(job, tap), 0}, 1,
                                                    s->d_weight.data + tap * whole_tiles(channels), s->d_weight.pitch,
                                                    band.first > at->begin * job->width});
}

static void backward_band(const implicit_job *job, const cell *at, const implicit_space *s, int64_t row, int64_t end) {
    const conv_job *conv = &job->conv;
    const fgi_conv_args *a = conv->args;
    stretch band = {input_plane(&a->window, 0), row * job->width, (end - row) * job->width};
    const int64_t first = first_pixel(job, band.plane, row), count = first_pixel(job, band.plane, end) - first;
    const slopes kept = {job->pointwise && needs_values_and_slopes(conv) ? s->slopes.data : NULL, s->slopes.pitch};
    /* d_weight multiplies up to a whole depth of positions by zeros of x, so those must hold numbers too. */
    stage_stretch(job, at,
                  (stretch){output_plane(&a->window), band.first - job->halo, whole_depth(band.count) + job->halo}, s);
    fgi_pair_product dx = result_product(job, at, s, band.count);
    for (int64_t phase = 0; phase < phase_count(&a->window); phase++) {
        band.plane = input_plane(&a->window, phase);
        dx.term_count = list_terms(job, phase, s->terms);
        if (kept.data)
            read_smooth(&conv->x, (run){first, count, 1}, at->channels, s->x.data, s->x.pitch, kept);
        else if (dx.term_count && needs_values(conv))
            read_stretch(job, &conv->x, band, at->channels, s->x);
        if (dx.term_count && a->d_weight)
            add_to_d_weight(job, at, s, band, phase);
        if (a->dx)
            job->unit->multiply(&dx); /* with no terms, it writes zeros */
        if (a->dx && !job->pointwise)
            drop_padding(job, band, s->sums, at->channels.count, s->pixels, first);
    }
    if (a->dx && a->gate.values)
        through_gate(&a->gate, &conv->gate_sums, at, first, count, s->x, s->sums, s->sums);
    if (a->dx)
        finish_pixels(conv, at, job->pointwise ? s->sums : s->pixels, kept, first, count);
}

static void implicit_task(const void *data, fgi_task task) {
    const implicit_job *job = data;
    const conv_job *conv = &job->conv;
    const cell at = cell_of(&conv->plan, task.index);
    const implicit_space s = lay_out(job, part(conv->workspace, task.thread));
    for (int64_t row = at.begin, end; row < at.end; row = end) {
        end = lesser(row + job->band_rows, at.end);
        (conv->backward ? backward_band : forward_band)(job, &at, &s, row, end);
    }
    if (!conv->backward || !conv->args->d_weight)
        return;
    const int64_t inputs = conv->plan.channels;
    real *to = d_weight_of(conv, at.range) + at.group * job->depth * job->taps * inputs + at.channels.first % inputs;
    for (int64_t o = 0; o < job->depth; o++)
        for (int64_t tap = 0; tap < job->taps; tap++, to += inputs)
            memcpy(to, rows_after(s.d_weight, o).data + tap * whole_tiles(at.channels.count),
                   (size_t)at.channels.count * sizeof(real));
}

/* ---- Planning ---- */

/* The unit also multiplies the padding, of the positions and of the channels, and must still save a quarter of the
 * time. Winograd's method, which only f32 is precise enough for, saves about two thirds. */
bool suits_implicit(const conv_job *job, const fgi_bf16_unit *unit) {
    const fgi_conv_args *a = job->args;
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    if (!unit || phase_count(&a->window) > MOST_PHASES)
        return false;
    const int64_t inputs = a->window.channels / a->groups, outputs = a->out_channels / a->groups;
    const int64_t summed = job->backward ? outputs : inputs, kept = job->backward ? inputs : outputs;
    const double padded = (double)(positions_along(h) * positions_along(w)) / (double)(h->out * w->out) *
                          (double)(round_up(summed, unit->depth) * whole_tiles(kept)) / (double)(inputs * outputs);
    return padded / unit->speedup <= (suits_winograd(a) ? 1.0 / 3 : 0.75);
}

void implicit_conv(fgi_device *device, const conv_job *given, const fgi_bf16_unit *unit) {
    const fgi_conv_args *a = given->args;
    const fgi_window *window = &a->window;
    const bool backward = given->backward;
    const int64_t inputs = window->channels / a->groups, outputs = a->out_channels / a->groups;
    implicit_job job = {*given, unit, fgi_is_pointwise(window), .taps = tap_count(window)};
    job.height = job.pointwise ? 1 : positions_along(&window->h);
    job.width = job.pointwise ? 1 : positions_along(&window->w);
    job.rows = job.pointwise ? fgi_pixels_in(window) : window->batch * job.height;
    job.halo = tap_shift(&job, job.taps - 1);
    job.depth = backward ? outputs : inputs;

    /* Each band stages its halo again, so it should be several times as long. Even if that is too much for the cache,
     * it is about as long as the halo, or a wide dilation would stage each position dozens of times. */
    const int64_t fitting = lesser(LONGEST_BAND, whole_depth(MOST_STAGED / job.depth + 1));
    const int64_t band = greater(lesser(greater(4 * job.halo, BAND), fitting), job.halo);
    job.band_rows = lesser(greater(band / job.width, 1), job.rows);

    /* In the time that one value is staged, the unit does about `rate` multiply-adds. Backward also copies and adds up
     * a d_weight for each range. */
    const double rate = 16.0 * unit->speedup, width = (double)job.width, taps = (double)job.taps;
    const int64_t channels = backward ? inputs : outputs;
    const int64_t widest = lesser(MOST_WEIGHTS / (job.taps * job.depth), WIDEST);
    job.conv.plan = plan_grid(device, (grid_request){job.rows, a->groups, channels, widest, 2 * (int64_t)FGI_UNIT_SIDE,
                                                     (backward ? rate : PIECE) / width, rate / taps,
                                                     width * (taps * (double)job.depth / rate + 4)});

    const int64_t panel_count = a->groups * divide_up(channels, FGI_UNIT_SIDE);
    job.weight_panel = job.taps * panel_size(job.depth);
    job.group_weights = panel_count / a->groups * job.weight_panel;
    const bool wants_result = !backward || a->dx;
    job.weight = new_array(device, panel_count * job.weight_panel);
    if (!job.weight)
        return;
    if (wants_result)
        fgi_parallel(device, panel_count, 2 * job.weight_panel, pack_weight_task, &job);
    run_conv(device, &job.conv, lay_out(&job, NULL).size, implicit_task);
}
