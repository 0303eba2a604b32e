/* 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for a tile's 16 outputs, not 144.
 * At each of the 36 points, over a band of tiles,
 *     result = collect(spread(staged 6x6 tiles) * evaluate(weight))
 * In backward the staged array is dz and the taps are reversed, and the adjoint gives the other gradient:
 *     d_weight = collect(spread(staged tiles)^T * evaluate(4x4 tiles of x)) */
#include "conv.h"
#include "gemm.h"
#include "stage.h"

enum { TILE = 4, SIDE = 6, POINTS = SIDE * SIDE, STAGED_CHANNELS = 64, BAND_TILES = 56, WIDEST = 128 };

/* The points are 0, +-P, +-Q and infinity. These lose fewer digits than 1 and 2. */
#define P ((real)0.625)
#define Q ((real)1.5)

typedef enum { SPREAD, EVALUATE, COLLECT } transform;

/* Along one axis: SPREAD takes 6 values to 6, EVALUATE `size` to 6, and its adjoint COLLECT 6 to `size`. A size of 3
 * means the weight, which also takes the divisors of the interpolation. */
INLINE void transform_line(transform kind, int size, const vec in[SIDE], vec out[SIDE]) {
    const real both = P * P * Q * Q, either = P * P + Q * Q;
    const real at_zero = size == 3 ? 1 / both : 1;
    if (kind == SPREAD) {
        out[0] = madd(splat(both), in[0], madd(splat(-either), in[2], in[4]));
        out[5] = madd(splat(both), in[1], madd(splat(-either), in[3], in[5]));
    } else if (kind == EVALUATE) {
        out[0] = in[0] * at_zero;
        out[5] = in[size - 1];
    } else {
        out[0] = in[0] * at_zero;
        out[1] = out[2] = out[3] = splat(-(real)0);
        out[size - 1] = in[5];
    }
#pragma GCC unroll 16
    for (int i = 1; i < 5; i += 2) {
        const real point = i == 1 ? P : Q, square = point * point, other = either - square;
        const real scale = size == 3 ? 1 / (2 * square * (square - other)) : 1;
        if (kind == COLLECT) {
            const vec even = (in[i] + in[i + 1]) * scale, odd = (in[i] - in[i + 1]) * scale;
            out[0] += even;
            out[1] = madd(splat(point), odd, out[1]);
            out[2] = madd(splat(square), even, out[2]);
            out[3] = madd(splat(square * point), odd, out[3]);
        } else {
            const vec even =
                kind == SPREAD ? madd(splat(-other), in[2], in[4]) : madd(splat(square), in[2], in[0]) * scale;
            const vec odd = kind == SPREAD ? madd(splat(-other), in[1], in[3])
                            : size == 3    ? in[1] * scale
                                           : madd(splat(square), in[3], in[1]);
            out[i] = madd(splat(point), odd, even);
            out[i + 1] = madd(splat(-point), odd, even);
        }
    }
}

/* Both axes, for up to LANES channels. The arrays' steps are {between rows, between columns}. */
INLINE void transform_tile(transform kind, int size, const real *from, const int64_t from_step[2], int64_t from_count,
                           real *to, const int64_t to_step[2], int64_t to_count) {
    const int ins = kind == EVALUATE ? size : SIDE, outs = kind == COLLECT ? size : SIDE;
    vec half[SIDE][SIDE], line[SIDE], result[SIDE];
    for (int y = 0; y < ins; y++) {
        UNROLLED (x, ins)
            line[x] = load_some(from + y * from_step[0] + x * from_step[1], from_count);
        transform_line(kind, size, line, result);
        UNROLLED (x, outs)
            half[x][y] = result[x];
    }
    for (int x = 0; x < outs; x++) {
        transform_line(kind, size, half[x], result);
        UNROLLED (y, outs)
            store_some(to + y * to_step[0] + x * to_step[1], result[y], to_count);
    }
}

typedef struct {
    conv_job conv;
    stage stage;
    int64_t depth, height, width; /* the staged array's channels, and the result's pixels */
} winograd_job;

/* A matrix for each point. */
typedef struct {
    real *data;
    int64_t pitch, step[2];
} planes;

typedef struct {
    real *staged, *tile, *filters;
    planes weight, d_weight, spread, result;
    int64_t size;
} winograd_space;

/* Planes lie an odd number of cache lines apart, so that a tile's 36 values fall in different sets. */
static planes carve_planes(carver *space, int64_t size, int64_t pitch) {
    const int64_t plane = (divide_up(size, LINE) | 1) * LINE;
    return (planes){carve(space, POINTS * plane), pitch, {SIDE * plane, plane}};
}

static winograd_space lay_out(const winograd_job *job, real *workspace) {
    const int64_t tiles = job->stage.band_outputs, width = job->conv.plan.width, pitch = pitch_for(width);
    carver space = {workspace, 0};
    winograd_space s;
    s.staged = carve(&space, job->stage.size);
    s.tile = carve(&space, pitch * TILE * TILE);
    s.filters = carve(&space, 9 * job->depth * LANES);
    s.weight = carve_planes(&space, packed_size(job->depth, width), 0);
    s.d_weight = carve_planes(&space, job->conv.backward ? job->depth * pitch : 0, pitch);
    s.spread = carve_planes(&space, tiles * pitch_for(job->depth), pitch_for(job->depth));
    s.result = carve_planes(&space, tiles * pitch, pitch);
    s.size = space.used;
    return s;
}

static void evaluate_weight(const winograd_job *job, slice channels, const winograd_space *s) {
    const int64_t depth = job->depth, inputs = job->conv.args->window.channels;
    const real *weight = job->conv.args->weight;
    const panels layout = packed(NULL, depth, channels.count);
    const int64_t reversed[] = {-3 * inputs, -inputs}, filter_step[] = {3 * depth * LANES, depth * LANES};
    if (job->conv.backward) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t c = 0; c < channels.count; c += LANES)
                transform_tile(
                    EVALUATE, 3, weight + (9 * k + 8) * inputs + channels.first + c, reversed, channels.count - c,
                    s->weight.data + c / PANEL * layout.panel + k * layout.row + c % PANEL, s->weight.step, LANES);
        return;
    }
    for (int64_t c = 0; c < channels.count; c += LANES) {
        const strided filters = {weight + (channels.first + c) * 9 * depth, 1, 9 * depth};
        pack(s->filters, filters, 9 * depth, lesser(LANES, channels.count - c));
        for (int64_t k = 0; k < depth; k++)
            transform_tile(EVALUATE, 3, s->filters + k * LANES, filter_step, LANES,
                           s->weight.data + c / PANEL * layout.panel + k * layout.row + c % PANEL, s->weight.step,
                           LANES);
    }
}

static void collect_d_weight(const winograd_job *job, const cell *at, const planes *from) {
    const int64_t inputs = job->conv.args->window.channels, reversed[] = {-3 * inputs, -inputs};
    real *to = d_weight_of(&job->conv, at->range) + 8 * inputs + at->channels.first;
    for (int64_t k = 0; k < job->depth; k++)
        for (int64_t c = 0; c < at->channels.count; c += LANES)
            transform_tile(COLLECT, 3, from->data + k * from->pitch + c, from->step, LANES, to + 9 * k * inputs + c,
                           reversed, at->channels.count - c);
}

static band spread_band(const winograd_job *job, int64_t piece, int64_t end, const winograd_space *s) {
    const source *from = job->conv.backward ? &job->conv.dz : &job->conv.x;
    const int64_t step[] = {job->stage.row_pitch, job->stage.pitch};
    const planes to = s->spread;
    band tiles = {0};
    for (int64_t first = 0; first < job->depth; first += STAGED_CHANNELS) {
        const slice channels = {first, lesser(STAGED_CHANNELS, job->depth - first)};
        tiles = stage_band(&job->stage, from, channels, piece, end, s->staged);
        for (int64_t i = 0; i < tiles.count; i++)
            for (int64_t c = 0; c < channels.count; c += LANES)
                transform_tile(SPREAD, SIDE, s->staged + job->stage.origins[i] + c, step, LANES,
                               to.data + i * to.pitch + first + c, to.step, LANES);
    }
    return tiles;
}

/* A tile's first pixel, and how much of the tile is inside the image. */
typedef struct {
    int64_t pixel, rows, columns;
} tile_place;

static tile_place place_of(const winograd_job *job, int64_t tile) {
    const int64_t row = tile / job->stage.w.out, x = tile % job->stage.w.out * TILE, y = row % job->stage.h.out * TILE;
    return (tile_place){(row / job->stage.h.out * job->height + y) * job->width + x, lesser(TILE, job->height - y),
                        lesser(TILE, job->width - x)};
}

static void evaluate_x(const winograd_job *job, slice channels, band tiles, const winograd_space *s) {
    const planes to = s->result;
    const int64_t step[] = {TILE * to.pitch, to.pitch};
    for (int64_t i = 0; i < tiles.count; i++) {
        const tile_place at = place_of(job, tiles.first + i);
        if (at.rows < TILE || at.columns < TILE)
            clear(s->tile, TILE * step[0]);
        for (int64_t y = 0; y < at.rows; y++)
            read_pixels(&job->conv.x, (run){at.pixel + y * job->width, at.columns, 1}, channels, s->tile + y * step[0],
                        to.pitch);
        for (int64_t c = 0; c < channels.count; c += LANES)
            transform_tile(EVALUATE, TILE, s->tile + c, step, LANES, to.data + i * to.pitch + c, to.step, LANES);
    }
}

static void collect_result(const winograd_job *job, const cell *at, band tiles, const winograd_space *s) {
    const conv_job *conv = &job->conv;
    const planes from = s->result;
    const int64_t channels = conv->plan.channels, count = at->channels.count, step[] = {TILE * from.pitch, from.pitch};
    const real *bias = conv->backward || !conv->args->bias ? NULL : (const real *)conv->args->bias + at->channels.first;
    real *result = conv->backward ? conv->args->dx : conv->args->z;
    for (int64_t i = 0; i < tiles.count; i++) {
        const tile_place place = place_of(job, tiles.first + i);
        for (int64_t c = 0; c < count; c += LANES)
            transform_tile(COLLECT, TILE, from.data + i * from.pitch + c, from.step, LANES, s->tile + c, step, LANES);
        for (int64_t y = 0; y < place.rows; y++)
            for (int64_t x = 0; x < place.columns; x++) {
                const real *value = s->tile + y * step[0] + x * step[1];
                real *to = result + (place.pixel + y * job->width + x) * channels + at->channels.first;
                for (int64_t c = 0; c < count; c += LANES)
                    store_some(to + c, bias ? load(value + c) + load_some(bias + c, count - c) : load(value + c),
                               count - c);
            }
    }
    const int64_t first = place_of(job, tiles.first).pixel,
                  pixels = place_of(job, tiles.first + tiles.count).pixel - first;
    if (conv->backward)
        through_norm(&conv->sums, at, &conv->x, result, first, pixels);
    else
        measure(&conv->sums, at, result, first, pixels);
}

/* Runs p at every point. Its operands are those of the first, and b and c lie in these planes. */
static void at_each_point(product p, const planes *a, const planes *b, const planes *c) {
    for (int point = 0; point < POINTS; point++) {
        gemm(&p);
        p.a.data += a->step[1];
        p.b.data += b->step[1];
        p.c += c->step[1];
        p.start = p.start ? p.c : NULL;
    }
}

static void winograd_task(const void *data, fgi_task task) {
    const winograd_job *job = data;
    const fgi_conv_args *a = job->conv.args;
    const cell at = cell_of(&job->conv.plan, task.index);
    const winograd_space s = lay_out(job, part(job->conv.workspace, task.thread));
    const bool wants_result = !job->conv.backward || a->dx, wants_d_weight = job->conv.backward && a->d_weight;
    const int64_t n = at.channels.count, pitch = s.result.pitch;
    clear(s.staged, job->stage.size);
    if (wants_result)
        evaluate_weight(job, at.channels, &s);
    for (int64_t piece = at.begin; piece < at.end;) {
        const band tiles = spread_band(job, piece, at.end, &s);
        if (wants_d_weight) {
            evaluate_x(job, at.channels, tiles, &s);
            at_each_point((product){job->depth,
                                    n,
                                    tiles.count,
                                    {s.spread.data, 1, s.spread.pitch},
                                    as_panels(s.result.data, pitch),
                                    s.d_weight.data,
                                    pitch,
                                    piece == at.begin ? NULL : s.d_weight.data,
                                    pitch},
                          &s.spread, &s.result, &s.d_weight);
        }
        if (wants_result) {
            at_each_point((product){tiles.count,
                                    n,
                                    job->depth,
                                    {s.spread.data, s.spread.pitch, 1},
                                    packed(s.weight.data, job->depth, n),
                                    s.result.data,
                                    pitch,
                                    NULL,
                                    0},
                          &s.spread, &s.weight, &s.result);
            collect_result(job, &at, tiles, &s);
        }
        piece += tiles.pieces;
    }
    if (wants_d_weight)
        collect_d_weight(job, &at, &s.d_weight);
}

static stage_axis tiled_axis(const fgi_axis *axis, bool backward) {
    const stage_axis plain = staged_axis(axis, backward);
    return (stage_axis){plain.in, divide_up(plain.out, TILE), 1, plain.offset, TILE, SIDE};
}

static bool is_plain_three(const fgi_axis *axis) {
    return axis->kernel == 3 && axis->stride == 1 && axis->dilation == 1;
}

/* The transforms pay off over enough channels and tiles, and tiles must be at least half inside the image. */
bool suits_winograd(const fgi_conv_args *a) {
    const fgi_window *window = &a->window;
    const int64_t tiles = window->batch * divide_up(window->h.out, TILE) * divide_up(window->w.out, TILE);
    return a->groups == 1 && is_plain_three(&window->h) && is_plain_three(&window->w) && window->channels >= 16 &&
           a->out_channels >= 16 && tiles >= 16 && output_pixels(window) >= tiles * TILE * TILE / 2;
}

void winograd_conv(fgi_device *device, const conv_job *given) {
    const fgi_conv_args *a = given->args;
    const bool backward = given->backward;
    const fgi_axis *h = &a->window.h, *w = &a->window.w;
    winograd_job job = {*given, .depth = backward ? a->out_channels : a->window.channels,
                        .height = backward ? h->in : h->out, .width = backward ? w->in : w->out};
    job.stage = plan_stage(device, tiled_axis(h, backward), tiled_axis(w, backward), lesser(job.depth, STAGED_CHANNELS),
                           BAND_TILES);
    if (!job.stage.origins)
        return;
    const double piece_tiles = (double)(job.stage.piece_rows * job.stage.w.out);
    job.conv.plan = plan_grid(device, (grid_request){a->window.batch * job.stage.image_pieces, 1,
                                                     backward ? a->window.channels : a->out_channels, WIDEST, PANEL,
                                                     12 / piece_tiles, 12, piece_tiles * 2 * (double)job.depth});
    run_conv(device, &job.conv, lay_out(&job, NULL).size, winograd_task);
}
