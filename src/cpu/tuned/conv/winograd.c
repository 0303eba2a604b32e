/* Convolution by Winograd's F(4x4, 3x3) and F(2x2, 5x5) (Lavin and Gray, 2016): a tile of outputs takes 36 products,
 * not 144 or 100. With a dilation d, a block of the image holds d x d interleaved tiles.
 * At each of the 36 points, over a band of tiles,
 *     result = collect(spread(staged 6x6 tiles) * evaluate(weight))
 * In backward the staged array is dz and the taps are reversed, and the adjoint gives the other gradient:
 *     d_weight = collect(spread(staged tiles)^T * evaluate(tiles of x))
 *
 * Usually a task takes a slice of channels through all of that, a band at a time, in its own workspace. A deep layer on
 * many threads has too few tiles for this: the tasks would spend their time transforming the same weights and tiles.
 * There the planes are *shared*, and each step runs over the whole layer before the next begins. */
#include "conv.h"
#include "cpu/tuned/gemm.h"
#include "stage.h"
#include "transforms.h"

enum { STAGED_CHANNELS = 64, BAND_TILES = 56, WIDEST = 128 };
enum { SHARED_BAND_TILES = 16, BLOCK_TILES = 16 * TILE_ROWS, CACHED_WEIGHTS = (1 << 20) / sizeof(real) };

typedef struct {
    conv_job conv;
    stage stage;                  /* whose outputs are blocks */
    int64_t kernel, tile;         /* sides */
    int64_t down, across;         /* the dilation, and so the tiles in a block along each axis */
    int64_t depth, height, width; /* the staged array's channels, and the result's pixels */
    bool wants_result;
    real *d_weight; /* or NULL */
    bool shares;
    real *shared;
} winograd_job;

/* A matrix for each point. */
typedef struct {
    real *data;
    int64_t pitch;
    steps steps;
} planes;

typedef struct {
    real *staged, *tile, *filters, *sums;
    planes weight, d_weight, spread, result;
    int64_t size, shared_size;
} winograd_space;

/* Planes lie an odd number of cache lines apart, so that a tile's 36 values fall in different sets. */
static planes carve_planes(carver *space, int64_t size, int64_t pitch) {
    const int64_t plane = (divide_up(size, LINE) | 1) * LINE;
    return (planes){carve(space, POINTS * plane), pitch, {SIDE * plane, plane}};
}

static int64_t tile_count(const winograd_job *job) {
    return job->conv.args->window.batch * job->stage.h.out * job->stage.w.out * job->down * job->across;
}

/* Shared planes hold all the tiles, and each slice has its own but for `spread`. */
static winograd_space lay_out(const winograd_job *job, real *workspace, int64_t slice_index) {
    const int64_t band_tiles = job->stage.band_outputs * job->down * job->across;
    const int64_t tiles = job->shares ? tile_count(job) : band_tiles;
    const int64_t width = job->conv.plan.width, pitch = pitch_for(width);
    carver own = {workspace, 0}, shared = {job->shared, 0}, *space = job->shares ? &shared : &own;
    winograd_space s;
    s.staged = carve(&own, job->stage.size);
    s.tile = carve(&own, job->tile * job->tile * pitch);
    s.filters = carve(&own, job->kernel * job->kernel * STAGED_CHANNELS * PANEL);
    s.sums = carve(&own, spare_size(&job->conv, band_tiles * job->tile * job->tile));
    s.spread = carve_planes(space, tiles * pitch_for(job->depth), pitch_for(job->depth));
    int64_t earlier_slices = job->shares ? slice_index : 0;
    do {
        s.weight = carve_planes(space, packed_size(job->depth, width), 0);
        s.d_weight = carve_planes(space, job->d_weight ? job->depth * pitch : 0, pitch);
        s.result = carve_planes(space, tiles * pitch, pitch);
    } while (earlier_slices--);
    s.size = own.used, s.shared_size = shared.used;
    return s;
}

static winograd_space space_of(const winograd_job *job, fgi_task task, int64_t slice_index) {
    return lay_out(job, part(job->conv.workspace, task.thread), slice_index);
}

/* Where a band's first tile lies in the first of some planes */
static real *rows_of(const winograd_job *job, const planes *in, band tiles) {
    return in->data + (job->shares ? tiles.first : 0) * in->pitch;
}

/* The next band of a range of pieces, counted in tiles */
static band tiles_at(const winograd_job *job, int64_t piece, int64_t end) {
    const band blocks = band_at(&job->stage, piece, end);
    return (band){blocks.first * job->down * job->across, blocks.count * job->down * job->across, blocks.pieces};
}

/* ---- The steps ---- */

/* Backward reads filter k from its last tap to its first. */
static steps reversed_taps(const winograd_job *job) {
    return (steps){-job->kernel * job->conv.plan.channels, -job->conv.plan.channels};
}

static int64_t last_tap(const winograd_job *job, int64_t k) {
    return ((k + 1) * job->kernel * job->kernel - 1) * job->conv.plan.channels;
}

/* For up to STAGED_CHANNELS of the depth, from `top` on */
static void evaluate_weight(const winograd_job *job, slice channels, int64_t top, const winograd_space *s) {
    const int64_t taps = job->kernel * job->kernel, length = taps * job->depth;
    const int64_t rows = lesser(STAGED_CHANNELS, job->depth - top);
    const real *weight = job->conv.args->weight;
    const panels layout = packed(NULL, job->depth, channels.count);
    for (int64_t c = 0; c < channels.count; c += PANEL) {
        const int64_t first = channels.first + c, count = lesser(PANEL, channels.count - c);
        const panels filter = packed(NULL, rows, count); /* forward: one tap's weights, transposed */
        for (int64_t tap = 0; !job->conv.backward && tap < taps; tap++)
            pack(s->filters + tap * filter.panel,
                 (strided){weight + first * length + tap * job->depth + top, 1, length}, rows, count);
        real *to = s->weight.data + c / PANEL * layout.panel + top * layout.row;
        for (int64_t k = 0; k < rows; k++, to += layout.row)
            if (job->conv.backward)
                evaluate[job->kernel](weight + last_tap(job, top + k) + first, reversed_taps(job), to, s->weight.steps,
                                      count);
            else
                evaluate[job->kernel](s->filters + k * filter.row, (steps){job->kernel * filter.panel, filter.panel},
                                      to, s->weight.steps, count);
    }
}

static void spread_band(const winograd_job *job, int64_t piece, band tiles, const winograd_space *s) {
    const stage *plan = &job->stage;
    const source *from = job->conv.backward ? &job->conv.dz : &job->conv.x;
    const steps places = {job->down * plan->row_pitch, job->across * plan->pitch};
    for (int64_t first = 0; first < job->depth; first += STAGED_CHANNELS) {
        const slice channels = {first, lesser(STAGED_CHANNELS, job->depth - first)};
        stage_band(plan, from, channels, piece, piece + tiles.pieces, s->staged);
        real *to = rows_of(job, &s->spread, tiles) + first;
        for (int64_t i = 0, blocks = tiles.count / (job->down * job->across); i < blocks; i++)
            for (int64_t y = 0; y < job->down; y++)
                for (int64_t x = 0; x < job->across; x++, to += s->spread.pitch)
                    spread(s->staged + plan->origins[i] + y * plan->row_pitch + x * plan->pitch, places, to,
                           s->spread.steps, channels.count);
    }
}

/* A tile's first pixel, and how much of the tile is inside the image. */
typedef struct {
    int64_t pixel, rows, columns;
} tile_place;

static tile_place place_of(const winograd_job *job, int64_t tile) {
    const int64_t block = tile / (job->down * job->across), row = block / job->stage.w.out;
    const int64_t x = block % job->stage.w.out * job->stage.w.step + tile % job->across;
    const int64_t y = row % job->stage.h.out * job->stage.h.step + tile / job->across % job->down;
    return (tile_place){(row / job->stage.h.out * job->height + y) * job->width + x,
                        lesser(job->tile, divide_up(job->height - y, job->down)),
                        lesser(job->tile, divide_up(job->width - x, job->across))};
}

static void evaluate_x(const winograd_job *job, slice channels, band tiles, const winograd_space *s) {
    const planes to = {rows_of(job, &s->result, tiles), s->result.pitch, s->result.steps};
    const steps square = {job->tile * to.pitch, to.pitch};
    for (int64_t i = 0; i < tiles.count; i++) {
        const tile_place at = place_of(job, tiles.first + i);
        if (at.rows < job->tile || at.columns < job->tile)
            clear(s->tile, job->tile * square.down);
        for (int64_t y = 0; y < at.rows; y++)
            read_pixels(&job->conv.x, (run){at.pixel + y * job->down * job->width, at.columns, job->across}, channels,
                        s->tile + y * square.down, to.pitch);
        evaluate[job->tile](s->tile, square, to.data + i * to.pitch, to.steps, channels.count);
    }
}

static void collect_result(const winograd_job *job, const cell *at, band tiles, const winograd_space *s) {
    const conv_job *conv = &job->conv;
    const planes from = {rows_of(job, &s->result, tiles), s->result.pitch, s->result.steps};
    const int64_t first = place_of(job, tiles.first).pixel, end = place_of(job, tiles.first + tiles.count).pixel;
    const patch sums = sums_from(conv, at, first, s->sums);
    const int64_t count = at->channels.count;
    const steps square = {job->tile * from.pitch, from.pitch},
                image = {job->down * job->width * sums.pitch, job->across * sums.pitch};
    const real *bias = conv->backward || !conv->args->bias ? NULL : (const real *)conv->args->bias + at->channels.first;
    const bool adds = sums_start_at_dx(conv);
    for (int64_t i = 0; i < tiles.count; i++) {
        const tile_place place = place_of(job, tiles.first + i);
        const bool direct =
            !bias && !adds && count % LANES == 0 && place.rows == job->tile && place.columns == job->tile;
        real *corner = rows_after(sums, place.pixel - first).data;
        collect[job->tile](from.data + i * from.pitch, from.steps, direct ? corner : s->tile, direct ? image : square,
                           count);
        for (int64_t y = 0; !direct && y < place.rows; y++)
            for (int64_t x = 0; x < place.columns; x++) {
                real *to = corner + y * image.down + x * image.across;
                const real *addend = adds ? to : bias;
                for (int64_t c = 0; c < count; c += LANES) {
                    const vec value = load(s->tile + y * square.down + x * square.across + c);
                    store_some(to + c, addend ? value + load_some(addend + c, count - c) : value, count - c);
                }
            }
    }
    finish_pixels(conv, at, sums, NO_SLOPES, first, end - first);
}

/* Filters begin up to end */
static void collect_d_weight(const winograd_job *job, slice channels, int64_t begin, int64_t end, real *d_weight,
                             const winograd_space *s) {
    for (int64_t k = begin; k < end; k++)
        collect[job->kernel](s->d_weight.data + k * s->d_weight.pitch, s->d_weight.steps,
                             d_weight + last_tap(job, k) + channels.first, reversed_taps(job), channels.count);
}

/* Both products at one point. The result replaces the transformed x. `coming` tiles follow these, and are fetched. */
static void multiply_at(const winograd_job *job, int64_t point, band tiles, int64_t channels, bool is_first,
                        int64_t coming, const winograd_space *s) {
    const real *spread_tiles = rows_of(job, &s->spread, tiles) + point * s->spread.steps.across;
    real *result = rows_of(job, &s->result, tiles) + point * s->result.steps.across;
    const int64_t n = round_up(channels, LANES), pitch = s->result.pitch, spread_pitch = s->spread.pitch;
    product p = {.c_pitch = pitch, .start_pitch = pitch};
    if (coming) {
        p.next[0] = REGION(spread_tiles + tiles.count * spread_pitch, coming, job->depth, spread_pitch);
        p.next[1] = REGION(result + tiles.count * pitch, coming, n, pitch);
    }
    if (job->d_weight) {
        p.m = job->depth, p.n = n, p.k = tiles.count;
        p.a = (strided){spread_tiles, 1, spread_pitch};
        p.b = as_panels(result, pitch);
        p.c = s->d_weight.data + point * s->d_weight.steps.across;
        p.start = is_first ? NULL : p.c;
        gemm(&p);
        p.next[0].data = p.next[1].data = NULL;
    }
    if (job->wants_result) {
        p.m = tiles.count, p.n = n, p.k = job->depth;
        p.a = (strided){spread_tiles, spread_pitch, 1};
        p.b = packed(s->weight.data + point * s->weight.steps.across, job->depth, n);
        p.c = result;
        p.start = NULL;
        gemm(&p);
    }
}

/* ---- All the steps in one task ---- */

static void winograd_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const cell at = cell_of(&job->conv.plan, task.index);
    const winograd_space s = space_of(job, task, 0);
    clear(s.staged, s.filters - s.staged);
    for (int64_t top = 0; job->wants_result && top < job->depth; top += STAGED_CHANNELS)
        evaluate_weight(job, at.channels, top, &s);
    for (int64_t piece = at.begin; piece < at.end;) {
        const band tiles = tiles_at(job, piece, at.end);
        spread_band(job, piece, tiles, &s);
        if (job->d_weight)
            evaluate_x(job, at.channels, tiles, &s);
        for (int64_t point = 0; point < POINTS; point++)
            multiply_at(job, point, tiles, at.channels.count, piece == at.begin, 0, &s);
        if (job->wants_result)
            collect_result(job, &at, tiles, &s);
        piece += tiles.pieces;
    }
    if (job->d_weight)
        collect_d_weight(job, at.channels, 0, job->depth, d_weight_of(&job->conv, at.range), &s);
}

/* ---- One step at a time, in shared planes. The first cells of the plan name its slices. ---- */

/* An item is some of the depth of one slice. */
static void weight_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const grid *plan = &job->conv.plan;
    for (int64_t item = task.begin; item < task.end; item++) {
        const winograd_space s = space_of(job, task, item % plan->slices);
        evaluate_weight(job, cell_of(plan, item % plan->slices).channels, item / plan->slices * STAGED_CHANNELS, &s);
    }
}

/* An item is a piece. */
static void spread_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const winograd_space s = space_of(job, task, 0);
    clear(s.staged, s.filters - s.staged);
    for (int64_t piece = task.begin; piece < task.end;) {
        const band tiles = tiles_at(job, piece, task.end);
        spread_band(job, piece, tiles, &s);
        for (int64_t index = 0; job->d_weight && index < job->conv.plan.slices; index++) {
            const winograd_space of_slice = space_of(job, task, index);
            evaluate_x(job, cell_of(&job->conv.plan, index).channels, tiles, &of_slice);
        }
        piece += tiles.pieces;
    }
}

/* An item is one slice at one point. */
static void point_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const grid *plan = &job->conv.plan;
    const int64_t end = tile_count(job);
    for (int64_t item = task.begin; item < task.end; item++) {
        const winograd_space s = space_of(job, task, item % plan->slices);
        for (band tiles = {0}; tiles.first < end; tiles.first += tiles.count) {
            tiles.count = lesser(round_up(even_share(end - tiles.first, BLOCK_TILES), TILE_ROWS), end - tiles.first);
            multiply_at(job, item / plan->slices, tiles, cell_of(plan, item % plan->slices).channels.count,
                        tiles.first == 0, lesser(tiles.count, end - tiles.first - tiles.count), &s);
        }
    }
}

/* A cell collects its tiles, and its range's share of the filters. */
static void collect_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const grid *plan = &job->conv.plan;
    const cell at = cell_of(plan, task.index);
    const winograd_space s = space_of(job, task, task.index % plan->slices);
    for (int64_t piece = at.begin; job->wants_result && piece < at.end;) {
        const band tiles = tiles_at(job, piece, at.end);
        collect_result(job, &at, tiles, &s);
        piece += tiles.pieces;
    }
    if (job->d_weight)
        collect_d_weight(job, at.channels, job->depth * at.begin / plan->units, job->depth * at.end / plan->units,
                         job->d_weight, &s);
}

static void run_in_steps(fgi_device *device, winograd_job job, winograd_space sizes) {
    const grid *plan = &job.conv.plan;
    fgi_conv_args rest = *job.conv.args;
    rest.d_weight = NULL; /* it has no parts to add up */
    job.conv.args = &rest;
    job.shared = new_parts(device, 1, sizes.shared_size).data;
    job.conv.workspace = new_parts(device, device->threads, sizes.size);
    if (!job.shared || !job.conv.workspace.data)
        return;
    if (job.wants_result)
        fgi_parallel(device, plan->slices * divide_up(job.depth, STAGED_CHANNELS), LEAST_TASK_COST, weight_task, &job);
    fgi_parallel(device, plan->units, POINTS * tile_count(&job) / plan->units * job.depth, spread_task, &job);
    const int64_t items = POINTS * plan->slices;
    fgi_run_tasks((fgi_split){items, items, device->threads, 1, plan->split.crowding}, point_task, &job);
    run_conv(device, &job.conv, sizes.size, collect_task);
}

/* ---- Planning ---- */

static stage_axis blocked_axis(const fgi_axis *axis, bool backward) {
    const stage_axis plain = staged_axis(axis, backward);
    const int64_t block = (int64_t)(SIDE + 1 - axis->kernel) * axis->dilation;
    return (stage_axis){plain.in, divide_up(plain.out, block), 1, plain.offset, block, (int64_t)SIDE * axis->dilation};
}

/* The transforms pay off over enough channels and tiles, if the tiles that hang over the edges leave a good saving. */
bool suits_winograd(const fgi_conv_args *a) {
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    if (a->groups > 1 || h->kernel != w->kernel || (h->kernel != 3 && h->kernel != 5) || h->stride > 1 || w->stride > 1)
        return false;
    const int64_t tiles =
        a->window.batch * blocked_axis(h, false).out * h->dilation * blocked_axis(w, false).out * w->dilation;
    return a->window.channels >= 16 && a->out_channels >= 16 && tiles >= 16 &&
           fgi_pixels_out(&a->window) * tap_count(&a->window) >= 2 * tiles * POINTS;
}

/* False if there was no memory. With shared planes the plan is that of the last step, whose tasks repeat no work. */
static bool plan_tasks(fgi_device *device, winograd_job *job) {
    const fgi_conv_args *a = job->conv.args;
    const bool backward = job->conv.backward;
    job->stage = plan_stage(device, blocked_axis(&a->window.h, backward), blocked_axis(&a->window.w, backward),
                            lesser(job->depth, STAGED_CHANNELS),
                            (job->shares ? SHARED_BAND_TILES : BAND_TILES) / (job->down * job->across));
    const double piece_tiles = (double)(job->stage.piece_rows * job->stage.w.out * job->down * job->across);
    job->conv.plan = plan_grid(device, (grid_request){a->window.batch * job->stage.image_pieces, 1,
                                                      backward ? a->window.channels : a->out_channels, WIDEST, PANEL,
                                                      job->shares ? 0 : 12 / piece_tiles, job->shares ? 64 : 12,
                                                      piece_tiles * 2 * (double)job->depth});
    return job->stage.origins != NULL;
}

void winograd_conv(fgi_device *device, const conv_job *given) {
    const fgi_conv_args *a = given->args;
    const bool backward = given->backward;
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    winograd_job job = {*given, .kernel = h->kernel, .tile = SIDE + 1 - h->kernel, .down = h->dilation,
                        .across = w->dilation};
    job.depth = backward ? a->out_channels : a->window.channels;
    job.height = backward ? h->in : h->out;
    job.width = backward ? w->in : w->out;
    job.wants_result = !backward || a->dx;
    job.d_weight = backward ? a->d_weight : NULL;
    winograd_job in_steps = job;
    in_steps.shares = true;
    if (!plan_tasks(device, &job) || !plan_tasks(device, &in_steps))
        return;
    /* Planes that outgrow the second-level cache go through memory either way, so the way with fewer of them wins.
     * Shared ones may be larger on many threads, since they also make smaller tasks, which end together. */
    const int64_t own_size = lay_out(&job, NULL, 0).size, threads = job.conv.plan.split.threads;
    const winograd_space sizes = lay_out(&in_steps, NULL, in_steps.conv.plan.slices - 1);
    if (POINTS * job.depth * job.conv.plan.width > CACHED_WEIGHTS &&
        sizes.shared_size < lesser(1 + threads / 4, 3) * threads * own_size)
        run_in_steps(device, in_steps, sizes);
    else
        run_conv(device, &job.conv, own_size, winograd_task);
}
