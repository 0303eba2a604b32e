/* Convolution by Winograd's F(4x4, 3x3) and F(2x2, 5x5) (Lavin and Gray, 2016): a tile of outputs takes 36 products,
 * not 144 or 100. With a dilation d, a block of the image holds d x d interleaved tiles.
 * At each of the 36 points, over a band of tiles,
 *     result = collect(spread(staged 6x6 tiles) * evaluate(weight))
 * In backward the staged array is dz and the taps are reversed, and the adjoint gives the other gradient:
 *     d_weight = collect(spread(staged tiles)^T * evaluate(tiles of x)) */
#include "conv.h"
#include "cpu/tuned/gemm.h"
#include "stage.h"
#include "transforms.h"

enum { STAGED_CHANNELS = 64, BAND_TILES = 56, WIDEST = 128 };

typedef struct {
    conv_job conv;
    stage stage;                  /* whose outputs are blocks */
    int64_t kernel, tile;         /* sides */
    int64_t down, across;         /* the dilation, and so the tiles in a block along each axis */
    int64_t depth, height, width; /* the staged array's channels, and the result's pixels */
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
    int64_t size;
} winograd_space;

/* Planes lie an odd number of cache lines apart, so that a tile's 36 values fall in different sets. */
static planes carve_planes(carver *space, int64_t size, int64_t pitch) {
    const int64_t plane = (divide_up(size, LINE) | 1) * LINE;
    return (planes){carve(space, POINTS * plane), pitch, {SIDE * plane, plane}};
}

static winograd_space lay_out(const winograd_job *job, real *workspace) {
    const int64_t tiles = job->stage.band_outputs * job->down * job->across;
    const int64_t width = job->conv.plan.width, pitch = pitch_for(width);
    carver space = {workspace, 0};
    winograd_space s;
    s.staged = carve(&space, job->stage.size);
    s.tile = carve(&space, job->tile * job->tile * pitch);
    s.filters = carve(&space, job->kernel * job->kernel * job->depth * PANEL);
    s.weight = carve_planes(&space, packed_size(job->depth, width), 0);
    s.d_weight = carve_planes(&space, job->conv.backward ? job->depth * pitch : 0, pitch);
    s.spread = carve_planes(&space, tiles * pitch_for(job->depth), pitch_for(job->depth));
    s.result = carve_planes(&space, tiles * pitch, pitch);
    s.sums = carve(&space, spare_size(&job->conv, tiles * job->tile * job->tile));
    s.size = space.used;
    return s;
}

/* Backward reads filter k from its last tap to its first. */
static steps reversed_taps(const winograd_job *job) {
    return (steps){-job->kernel * job->conv.plan.channels, -job->conv.plan.channels};
}

static int64_t last_tap(const winograd_job *job, int64_t k) {
    return ((k + 1) * job->kernel * job->kernel - 1) * job->conv.plan.channels;
}

static void evaluate_weight(const winograd_job *job, slice channels, const winograd_space *s) {
    const int64_t depth = job->depth, length = job->kernel * job->kernel * depth;
    const real *weight = job->conv.args->weight;
    const panels layout = packed(NULL, depth, channels.count);
    for (int64_t c = 0; c < channels.count; c += PANEL) {
        const int64_t first = channels.first + c, count = lesser(PANEL, channels.count - c);
        real *to = s->weight.data + c / PANEL * layout.panel;
        if (job->conv.backward) {
            for (int64_t k = 0; k < depth; k++)
                evaluate[job->kernel](weight + last_tap(job, k) + first, reversed_taps(job), to + k * layout.row,
                                      s->weight.steps, count);
        } else {
            const panels filters = pack(s->filters, (strided){weight + first * length, 1, length}, length, count);
            const steps taps = {job->kernel * depth * filters.row, depth * filters.row};
            for (int64_t k = 0; k < depth; k++)
                evaluate[job->kernel](filters.data + k * filters.row, taps, to + k * layout.row, s->weight.steps,
                                      count);
        }
    }
}

/* Returns the band, counted in tiles. */
static band spread_band(const winograd_job *job, int64_t piece, int64_t end, const winograd_space *s) {
    const stage *plan = &job->stage;
    const source *from = job->conv.backward ? &job->conv.dz : &job->conv.x;
    const steps places = {job->down * plan->row_pitch, job->across * plan->pitch};
    band blocks = {0};
    for (int64_t first = 0; first < job->depth; first += STAGED_CHANNELS) {
        const slice channels = {first, lesser(STAGED_CHANNELS, job->depth - first)};
        blocks = stage_band(plan, from, channels, piece, end, s->staged);
        real *to = s->spread.data + first;
        for (int64_t i = 0; i < blocks.count; i++)
            for (int64_t y = 0; y < job->down; y++)
                for (int64_t x = 0; x < job->across; x++, to += s->spread.pitch)
                    spread(s->staged + plan->origins[i] + y * plan->row_pitch + x * plan->pitch, places, to,
                           s->spread.steps, channels.count);
    }
    return (band){blocks.first * job->down * job->across, blocks.count * job->down * job->across, blocks.pieces};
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
    const planes to = s->result;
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
    const planes from = s->result;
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

/* Runs p at every point. Its operands are those of the first, and lie in these planes. */
static void at_each_point(product p, const planes *a, const planes *b, const planes *c) {
    for (int point = 0; point < POINTS; point++) {
        gemm(&p);
        p.a.data += a->steps.across;
        p.b.data += b->steps.across;
        p.c += c->steps.across;
        p.start = p.start ? p.c : NULL;
    }
}

static void winograd_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const fgi_conv_args *a = job->conv.args;
    const cell at = cell_of(&job->conv.plan, task.index);
    const winograd_space s = lay_out(job, part(job->conv.workspace, task.thread));
    const bool wants_result = !job->conv.backward || a->dx, wants_d_weight = job->conv.backward && a->d_weight;
    const int64_t n = round_up(at.channels.count, LANES), pitch = s.result.pitch;
    clear(s.staged, s.filters - s.staged);
    if (wants_result)
        evaluate_weight(job, at.channels, &s);
    for (int64_t piece = at.begin; piece < at.end;) {
        const band tiles = spread_band(job, piece, at.end, &s);
        if (wants_d_weight) {
            evaluate_x(job, at.channels, tiles, &s);
            product p = {job->depth, n, tiles.count, .a = {s.spread.data, 1, s.spread.pitch}};
            p.b = as_panels(s.result.data, pitch);
            p.c = s.d_weight.data;
            p.c_pitch = p.start_pitch = pitch;
            p.start = piece == at.begin ? NULL : p.c;
            at_each_point(p, &s.spread, &s.result, &s.d_weight);
        }
        if (wants_result) {
            product p = {tiles.count, n, job->depth, .a = {s.spread.data, s.spread.pitch, 1}};
            p.b = packed(s.weight.data, job->depth, n);
            p.c = s.result.data;
            p.c_pitch = pitch;
            at_each_point(p, &s.spread, &s.weight, &s.result);
            collect_result(job, &at, tiles, &s);
        }
        piece += tiles.pieces;
    }
    for (int64_t k = 0; wants_d_weight && k < job->depth; k++)
        collect[job->kernel](s.d_weight.data + k * pitch, s.d_weight.steps,
                             d_weight_of(&job->conv, at.range) + last_tap(job, k) + at.channels.first,
                             reversed_taps(job), at.channels.count);
}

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

void winograd_conv(fgi_device *device, const conv_job *given) {
    const fgi_conv_args *a = given->args;
    const bool backward = given->backward;
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    winograd_job job = {*given, .kernel = h->kernel, .tile = SIDE + 1 - h->kernel, .down = h->dilation,
                        .across = w->dilation};
    job.depth = backward ? a->out_channels : a->window.channels;
    job.height = backward ? h->in : h->out;
    job.width = backward ? w->in : w->out;
    job.stage = plan_stage(device, blocked_axis(h, backward), blocked_axis(w, backward),
                           lesser(job.depth, STAGED_CHANNELS), BAND_TILES / (job.down * job.across));
    if (!job.stage.origins)
        return;
    const double piece_tiles = (double)(job.stage.piece_rows * job.stage.w.out * job.down * job.across);
    job.conv.plan = plan_grid(device, (grid_request){a->window.batch * job.stage.image_pieces, 1,
                                                     backward ? a->window.channels : a->out_channels, WIDEST, PANEL,
                                                     12 / piece_tiles, 12, piece_tiles * 2 * (double)job.depth});
    run_conv(device, &job.conv, lay_out(&job, NULL).size, winograd_task);
}
