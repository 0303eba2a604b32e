/* Convolution on a bf16 unit, as an implicit matrix product: no windows are gathered, and no gradients scattered.
 *
 * The padded images are laid end to end as one list of *positions*, in rows of `width`. An output's position is that of
 * its window's first tap, so every tap reads at a fixed distance, its `shift`, and is one term of a product:
 *     z [q]  = the sum over the taps of  x [q + shift] * weight[tap]^T
 *     dx [q] = the sum over the taps of dz [q - shift] * weight[tap]
 *     d_weight[tap]^T = the sum over q of x [q]^T * dz [q - shift]
 * Positions that are padding hold zeros, and their results are dropped. With a stride of 2, x is four such lists, or
 * *phases*: the even and odd rows by the even and odd columns. Each tap reads one of them.
 *
 * A task goes through its rows in bands. The array that the taps shift over is staged for a band, along with the
 * `halo` of positions that the taps reach beyond it.
 *
 * A first layer has too few channels to fill a tile. But a row of its window is one run of x, which can stand for the
 * channels of a pixel: so it is *unfolded*, as it is read, into a convolution whose window is one tap wide. */
#include "conv.h"
#include "cpu/tuned/pairs.h"

enum { PIECE = FGI_UNIT_DEPTH, PIECE_CHANNELS = 128, PIECE_PITCH = PIECE_CHANNELS + LINE }; /* fits the first cache */
enum { MOST_PHASES = 64, WIDEST = 256, BAND = 256, LONGEST_BAND = 2048 };
enum { MOST_STAGED = 1 << 18, MOST_WEIGHTS = 1 << 18 }; /* elements, for the second-level cache */

typedef struct {
    conv_job conv;
    const fgi_bf16_unit *unit;
    const fgi_axis *unfolded; /* the width of x as it is in memory, or NULL */
    bool pointwise;           /* then each pixel is a row of one position */
    int64_t height, width;    /* of an image, in positions */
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

/* Pixel p of an unfolded x is the row of taps of output p. */
static void read_unfolded(const implicit_job *job, run pixels, slice channels, patch to) {
    const fgi_axis *w = job->unfolded;
    const int64_t depth = job->conv.x.channels, length = w->in * depth;
    int64_t row = pixels.first / w->out, column = pixels.first % w->out;
    for (int64_t p = 0; p < pixels.count; p++, to.data += to.pitch) {
        const stored *x = job->conv.x.x + row * length;
        const int64_t first = (column * w->stride - w->padding) * depth + channels.first;
        if (first >= 0 && first + channels.count <= length)
            for (int64_t c = 0; c < channels.count; c += LANES)
                store(to.data + c, load_some(x + first + c, channels.count - c));
        else
            for (int64_t c = 0; c < channels.count; c++)
                to.data[c] = first + c >= 0 && first + c < length ? real_of(x[first + c]) : 0;
        if (++column == w->out)
            row++, column = 0;
    }
}

/* Reads a stretch of x with its norm. */
static void read_stretch(const implicit_job *job, stretch of, slice channels, patch to) {
    int64_t done = 0;
    run pixels;
    FOR_RUNS(pixels, q, job, of) {
        clear_rows(rows_after(to, done).data, q - of.first - done, to.pitch, channels.count);
        const patch rows = rows_after(to, q - of.first);
        if (job->unfolded)
            read_unfolded(job, pixels, channels, rows);
        else
            read_pixels(&job->conv.x, pixels, channels, rows.data, rows.pitch);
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

/* Lists a term for each tap of a phase, and returns their number. A term is its staged row times by_row, plus its tap
 * times by_tap. */
static int64_t list_terms(const implicit_job *job, int64_t phase, fgi_term by_row, fgi_term by_tap, fgi_term *terms) {
    int64_t count = 0;
    for (int64_t tap = 0; tap < job->taps; tap++) {
        const int64_t row = staged_row(job, tap);
        if (tap_phase(&job->conv.args->window, tap) == phase)
            terms[count++] = (fgi_term){row * by_row.a + tap * by_tap.a, row * by_row.b + tap * by_tap.b,
                                        row * by_row.c + tap * by_tap.c};
    }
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
    stored *staged;            /* a left operand [positions, depth] */
    stored *paired_dz;         /* backward: the same as a right operand */
    stored *transposed_x;      /* and a left operand [slice, positions] */
    patch sums, pixels;        /* the result by position, and by pixel */
    patch x, slopes, d_weight; /* backward; d_weight is [taps, slice, depth] */
    fgi_term *terms;
    int64_t staged_size, dz_panel, transposed_pitch, size;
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
    const bool has_d_weight = conv->backward && conv->args->d_weight;
    carver space = {workspace, 0};
    implicit_space s = {.staged_size = staged * left_pitch(job->depth),
                        .dz_panel = ((positions / 2 + job->halo) | 1) * FGI_UNIT_DEPTH,
                        .transposed_pitch = left_pitch(positions)};
    s.piece = carve(&space, (int64_t)PIECE * PIECE_PITCH);
    s.staged = carve_stored(&space, s.staged_size);
    s.paired_dz = carve_stored(&space, has_d_weight ? divide_up(job->depth, FGI_UNIT_SIDE) * s.dz_panel : 0);
    s.transposed_x = carve_stored(&space, has_d_weight ? width * s.transposed_pitch : 0);
    s.sums = carve_patch(&space, positions, pitch);
    s.pixels = carve_patch(&space, pixels, pitch);
    s.x = carve_patch(&space, needs_values(conv) ? positions : 0, pitch);
    s.slopes = carve_patch(&space, needs_values_and_slopes(conv) ? positions : 0, pitch);
    s.d_weight = carve_patch(&space, has_d_weight ? job->taps * width : 0, pitch_for(whole_tiles(job->depth)));
    s.terms = (fgi_term *)carve(&space, job->taps * (int64_t)(sizeof(fgi_term) / sizeof(real)));
    s.size = space.used;
    return s;
}

/* Stages a stretch of x, or in backward of dz, with all of a group's channels. */
static void stage_stretch(const implicit_job *job, const cell *at, stretch of, const implicit_space *s) {
    const int64_t pitch = left_pitch(job->depth);
    int64_t done = 0;
    run pixels;
    FOR_RUNS(pixels, q, job, of) {
        clear(s->staged + done * pitch, (q - of.first - done) * pitch);
        round_pixels(job->conv.backward ? &job->conv.dz : &job->conv.x, pixels,
                     (slice){at->group * job->depth, job->depth}, s->staged + (q - of.first) * pitch, pitch);
        done = q - of.first + pixels.count;
    }
    clear(s->staged + done * pitch, (of.count - done) * pitch);
}

/* The same for an x that is unfolded or has a gate, which goes through f32 a piece at a time. */
static void stage_in_pieces(const implicit_job *job, const cell *at, stretch of, const implicit_space *s) {
    const fgi_gate *gate = &job->conv.args->gate;
    const int64_t pitch = left_pitch(job->depth);
    const patch piece = {s->piece, PIECE_PITCH};
    for (int64_t q = 0; q < of.count; q += PIECE)
        for (int64_t c = 0; c < job->depth; c += PIECE_CHANNELS) {
            const slice channels = {at->group * job->depth + c, lesser(PIECE_CHANNELS, job->depth - c)};
            const stretch some = {of.plane, of.first + q, lesser(PIECE, of.count - q)};
            read_stretch(job, some, channels, piece);
            if (gate->values)
                apply_gate(gate, job->depth, channels, some.first, some.count, piece, piece);
            store_rows(s->staged + q * pitch + c, pitch, piece, some.count, channels.count, false);
        }
}

/* The product of the staged band and a cell's weights, over the taps of a phase */
static fgi_pair_product result_product(const implicit_job *job, const cell *at, const implicit_space *s, int64_t count,
                                       int64_t phase) {
    const int64_t panel = at->channels.first % job->conv.plan.channels / FGI_UNIT_SIDE;
    const int64_t pitch = left_pitch(job->depth);
    return (fgi_pair_product){
        .m = whole_tiles(count),
        .n = whole_tiles(at->channels.count),
        .k = job->depth,
        .a = s->staged,
        .a_pitch = pitch,
        .b = job->weight + at->group * job->group_weights + panel * job->weight_panel,
        .b_panel = job->weight_panel,
        .terms = s->terms,
        .term_count = list_terms(job, phase, (fgi_term){.a = pitch}, (fgi_term){.b = panel_size(job->depth)}, s->terms),
        .c = s->sums.data,
        .c_pitch = s->sums.pitch,
    };
}

/* ---- Forward ---- */

static void forward_band(const implicit_job *job, const cell *at, const implicit_space *s, int64_t row, int64_t end) {
    const fgi_conv_args *a = job->conv.args;
    const stretch band = {output_plane(&a->window), row * job->width, (end - row) * job->width};
    for (int64_t q = 0; a->bias && q < whole_tiles(band.count); q++)
        for (int64_t c = 0, left = at->channels.count; c < whole_tiles(at->channels.count); c += LANES, left -= LANES)
            store(rows_after(s->sums, q).data + c,
                  left > 0 ? load_some((const real *)a->bias + at->channels.first + c, left) : splat(0));
    for (int64_t phase = 0; phase < phase_count(&a->window); phase++) {
        fgi_pair_product z = result_product(job, at, s, band.count, phase);
        if (!z.term_count)
            continue;
        const stretch x = {input_plane(&a->window, phase), band.first, band.count + job->halo};
        (job->unfolded || a->gate.values ? stage_in_pieces : stage_stretch)(job, at, x, s);
        z.adds = a->bias || phase > 0; /* the first tap is in phase 0 */
        job->unit->multiply(&z);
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
    const int64_t width = whole_tiles(at->channels.count);
    const patch x = a->gate.values ? s->sums : s->x; /* the sums are not begun yet */
    if (a->gate.values)
        apply_gate(&a->gate, a->window.channels, at->channels, band.first, band.count, s->x, x);
    pair_halves_left(s->transposed_x, s->transposed_pitch, x, band.count, at->channels.count);
    const fgi_term by_row = {.b = FGI_UNIT_DEPTH}, by_tap = {.c = width * s->d_weight.pitch};
    job->unit->multiply(&(fgi_pair_product){
        .m = width,
        .n = whole_tiles(job->depth),
        .k = whole_depth(band.count),
        .a = s->transposed_x,
        .a_pitch = s->transposed_pitch,
        .b = s->paired_dz,
        .b_panel = s->dz_panel,
        .terms = s->terms,
        .term_count = list_terms(job, phase, by_row, by_tap, s->terms),
        .c = s->d_weight.data,
        .c_pitch = s->d_weight.pitch,
        .adds = band.first > at->begin * job->width,
        .apart = true,
    });
}

static void backward_band(const implicit_job *job, const cell *at, const implicit_space *s, int64_t row, int64_t end) {
    const conv_job *conv = &job->conv;
    const fgi_conv_args *a = conv->args;
    stretch band = {input_plane(&a->window, 0), row * job->width, (end - row) * job->width};
    const int64_t first = first_pixel(job, band.plane, row), count = first_pixel(job, band.plane, end) - first;
    const slopes kept = {job->pointwise && needs_values_and_slopes(conv) ? s->slopes.data : NULL, s->slopes.pitch};
    /* d_weight multiplies up to a whole depth of positions by zeros of x, so those must hold numbers too. */
    const int64_t half = whole_depth(band.count) / 2;
    stage_stretch(job, at, (stretch){output_plane(&a->window), band.first - job->halo, 2 * half + job->halo}, s);
    if (a->d_weight)
        pair_halves_right(s->paired_dz, s->dz_panel, s->staged, left_pitch(job->depth), half, half + job->halo,
                          job->depth);
    for (int64_t phase = 0; phase < phase_count(&a->window); phase++) {
        const bool has_taps = list_terms(job, phase, (fgi_term){0}, (fgi_term){0}, s->terms) > 0;
        band.plane = input_plane(&a->window, phase);
        if (kept.data)
            read_smooth(&conv->x, (run){first, count, 1}, at->channels, s->x.data, s->x.pitch, kept);
        else if (has_taps && needs_values(conv))
            read_stretch(job, band, at->channels, s->x);
        if (has_taps && a->d_weight)
            add_to_d_weight(job, at, s, band, phase);
        const fgi_pair_product dx = result_product(job, at, s, band.count, phase);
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
    clear(s.staged, s.staged_size); /* for the padding of its channels */
    for (int64_t row = at.begin, end; row < at.end; row = end) {
        end = lesser(row + job->band_rows, at.end);
        (conv->backward ? backward_band : forward_band)(job, &at, &s, row, end);
    }
    if (!conv->backward || !conv->args->d_weight)
        return;
    const int64_t inputs = conv->plan.channels;
    real *to = d_weight_of(conv, at.range) + at.group * job->depth * job->taps * inputs + at.channels.first % inputs;
    for (int64_t tap = 0; tap < job->taps; tap++)
        copy_matrix((patch){to + tap * inputs, job->taps * inputs},
                    (strided){rows_after(s.d_weight, tap * whole_tiles(at.channels.count)).data, 1, s.d_weight.pitch},
                    job->depth, at.channels.count);
}

/* ---- Planning ---- */

/* The arguments with x unfolded, if that is possible and pays; otherwise as they are. Forward needs a row of taps
 * that fills half a tile, or dense.c is faster. */
static fgi_conv_args unfold(const conv_job *job) {
    fgi_conv_args a = *job->args;
    const fgi_axis w = a.window.w;
    if (a.groups > 1 || a.window.channels >= FGI_UNIT_SIDE || w.kernel == 1 || w.dilation > 1 || a.norm.mean ||
        (job->backward ? a.dx != NULL : a.window.channels * w.kernel <= FGI_UNIT_SIDE))
        return a;
    a.window.channels *= w.kernel;
    a.window.w = (fgi_axis){.in = w.out, .out = w.out, .kernel = 1, .stride = 1, .dilation = 1};
    return a;
}

typedef struct {
    const source *from;
    stored *to;
} rounding_job;

static void rounding_task(const void *data, fgi_task task) {
    const rounding_job *job = data;
    const int64_t channels = job->from->channels;
    round_pixels(job->from, (run){task.begin, task.end - task.begin, 1}, (slice){0, channels},
                 job->to + task.begin * channels, channels);
}

/* Every slice stages all the channels. So with several, the source is worked out once, into an array that replaces it.
 * False if there was no memory. */
static bool round_beforehand(fgi_device *device, source *from, int64_t pixels) {
    stored *rounded = new_array(device, pixels * from->channels);
    if (rounded)
        fgi_parallel(device, pixels, 2 * from->channels, rounding_task, &(rounding_job){from, rounded});
    return rounded && normed_source(device, from, rounded, from->channels, &(fgi_norm){0});
}

/* The unit also multiplies the padding, of the positions and of the channels, and must still save a quarter of the
 * time. Winograd's method, which only f32 is precise enough for, saves about two thirds. */
bool suits_implicit(const conv_job *job, const fgi_bf16_unit *unit) {
    const fgi_conv_args unfolded = unfold(job), *a = &unfolded;
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    if (!unit || phase_count(&a->window) > MOST_PHASES)
        return false;
    const int64_t inputs = a->window.channels / a->groups, outputs = a->out_channels / a->groups;
    const int64_t summed = job->backward ? outputs : inputs, kept = job->backward ? inputs : outputs;
    const double padded = (double)(positions_along(h) * positions_along(w)) / (double)(h->out * w->out) *
                          (double)(round_up(summed, unit->depth) * whole_tiles(kept)) / (double)(inputs * outputs);
    return padded / unit->speedup <= (suits_winograd(job->args) ? 1.0 / 3 : 0.75);
}

void implicit_conv(fgi_device *device, const conv_job *given, const fgi_bf16_unit *unit) {
    const fgi_conv_args unfolded = unfold(given), *a = &unfolded;
    const fgi_window *window = &a->window;
    const bool backward = given->backward;
    const int64_t inputs = window->channels / a->groups, outputs = a->out_channels / a->groups;
    implicit_job job = {*given, unit, .pointwise = fgi_is_pointwise(window), .taps = tap_count(window)};
    job.conv.args = a;
    job.unfolded = window->channels > given->x.channels ? &given->args->window.w : NULL;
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
    source *staged = backward ? &job.conv.dz : &job.conv.x;
    const int64_t pixels = backward ? fgi_pixels_out(window) : fgi_pixels_in(window);
    const bool rounds_first = staged->scale && job.conv.plan.slices > 2 && (backward || !a->gate.values);
    if (!job.weight || (rounds_first && !round_beforehand(device, staged, pixels)))
        return;
    if (wants_result)
        fgi_parallel(device, panel_count, 2 * job.weight_panel, pack_weight_task, &job);
    run_conv(device, &job.conv, lay_out(&job, NULL).size, implicit_task);
}
