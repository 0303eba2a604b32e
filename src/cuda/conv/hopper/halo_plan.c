/* Which cases the halo kernel takes, and in what tiles: of all shapes, the one that should take the fewest cycles. */
#include "cuda/conv/tiling.h"
#include "halo.h"

enum {
    MAX_HALO_BYTES = FGI_HALO_WORKERS * 32 * 16, /* a worker has a bit for each of its packs */
    MAX_KERNEL = 7,  /* so that the columns past a tile's end still read within shared memory */
    MAX_LINES = 128, /* of a tile. No side of TMA's box may pass 256. */
    MIN_WEIGHT_STAGES = 4,
    STREAMED_WEIGHT_BYTES = 64 << 10,
    BARRIER_BYTES = 8 * (3 * FGI_HALO_MAX_STAGES + 2 * FGI_HALO_MAX_WEIGHT_STAGES + 4),
};

static int lesser(int64_t a, int64_t b) {
    return (int)(a < b ? a : b);
}

static int round_up(int value, int multiple) {
    return (int)fgi_pieces(value, multiple) * multiple;
}

/* dx is a convolution of dz with the mirrored window. */
static fgi_axis mirrored(fgi_axis axis) {
    const int64_t in = axis.in;
    axis.in = axis.out, axis.out = in;
    axis.padding = axis.kernel - 1 - axis.padding;
    return axis;
}

/* While one halo is multiplied, the next is on its way, and another may be being normed. Through a norm, backward has a
 * result tile for each warpgroup, in which x arrives. */
static void lay_out_shared_memory(fgi_halo_tiling *t, int budget, bool has_norm, bool backward) {
    /* The last line of a halo ends in the padding that would start the next. */
    t->halo_bytes = round_up((t->halo_pixels + t->w.padding) * t->chunk * 2, 1024);
    /* NCReLU's dx takes half of a whole tile, and swaps values through the other half. */
    t->result_bytes = (t->slice == 32 ? 256 : round_up(t->columns, 16)) * 128;
    t->results = has_norm && backward ? 2 : 1;
    const int weight_bytes = 64 * t->chunk * 2;
    const int table_bytes = has_norm && !backward ? round_up(t->depth, t->chunk) * 8 : 0;
    const int room = budget - t->results * t->result_bytes - table_bytes - BARRIER_BYTES;
    const int spare = room - (has_norm && !backward ? 3 : 2) * t->halo_bytes;
    t->shared_bytes = 0;
    if (t->halo_bytes > MAX_HALO_BYTES || spare < MIN_WEIGHT_STAGES * weight_bytes)
        return;
    const int all_weights = t->halos * t->h.kernel * t->w.kernel;
    const bool stay = all_weights <= FGI_HALO_MAX_WEIGHT_STAGES && all_weights * weight_bytes <= spare;
    t->weight_stages = stay ? all_weights : lesser(spare, STREAMED_WEIGHT_BYTES) / weight_bytes;
    t->halo_stages = lesser((room - t->weight_stages * weight_bytes) / t->halo_bytes, FGI_HALO_MAX_STAGES);
    t->result_at = t->halo_stages * t->halo_bytes;
    t->weights_at = t->result_at + t->results * t->result_bytes;
    t->table_at = t->weights_at + t->weight_stages * weight_bytes;
    t->barriers_at = t->table_at + table_bytes;
    t->shared_bytes = t->barriers_at + BARRIER_BYTES;
}

/* The groups of 8 columns must lie evenly in the halo. So a tile is either a strip 8 pixels wide, or has whole lines,
 * in which the padding's columns are computed and thrown away. Adjacent whole lines share their padding. */
static void shape_lines(fgi_halo_tiling *t, bool whole) {
    const int whole_pitch = (int)t->w.in + t->w.padding, strip_pitch = 8 + t->w.kernel - 1;
    t->width = whole ? whole_pitch : 8;
    t->pitch = whole ? whole_pitch : t->w.out <= 8 ? lesser(whole_pitch, strip_pitch) : strip_pitch;
    t->group_step = whole ? 8 : t->pitch;
    t->strips = (int)fgi_pieces(t->w.out, t->width);
}

/* Up to a factor. A product takes its columns, and a little for loading its weights; each pixel of a halo takes some of
 * shared memory's bandwidth; and one tile's loading and finishing overlap nothing. */
static int64_t cycles(const fgi_halo_tiling *t) {
    const int64_t halo = (int64_t)t->h.kernel * t->w.kernel * 2 * (t->columns + 32) + t->halo_pixels;
    return fgi_pieces(t->tiles, t->parts) * t->halos * halo + 4 * (int64_t)(t->halo_pixels + t->columns);
}

fgi_halo_tiling fgi_halo_tiling_of(const fgi_conv_args *args, bool backward, int multiprocessors,
                                   size_t max_shared_bytes) {
    const bool splits = fgi_conv_splits(args);
    const int in = (int)args->window.channels / (splits ? 2 : 1), out = (int)args->out_channels;
    fgi_halo_tiling t = {.h = backward ? mirrored(args->window.h) : args->window.h,
                         .w = backward ? mirrored(args->window.w) : args->window.w,
                         .depth = backward ? out : in,
                         .channels = backward ? in : out,
                         .slice = backward && splits ? 32 : 64};
    t.chunk = t.depth <= 32 ? 32 : 64;
    t.halos = (int)fgi_pieces(t.depth, t.chunk) * (splits && !backward ? 2 : 1);
    t.slices = (int)fgi_pieces(t.channels, t.slice);
    const int most_parts = (int)fgi_at_least(multiprocessors / t.slices, 1);

#define LIST(columns) columns,
    const int sizes[] = {FGI_HALO_EACH_COLUMNS(LIST)};
    fgi_halo_tiling best = t;
    for (size_t i = 0; i < 2 * sizeof sizes / sizeof *sizes; i++) {
        t.columns = sizes[i / 2];
        shape_lines(&t, i % 2);
        for (t.lines = lesser(lesser(t.h.out, t.columns / t.width), MAX_LINES); t.lines > 0; t.lines--) {
            t.images = lesser(args->window.batch, t.columns / (t.width * t.lines));
            t.halo_pixels = (t.lines + t.h.kernel - 1) * t.images * t.pitch;
            t.bands = (int)fgi_pieces(t.h.out, t.lines);
            t.tiles = t.strips * t.bands * (int)fgi_pieces(args->window.batch, t.images);
            t.parts = (int)fgi_pieces(t.tiles, fgi_pieces(t.tiles, most_parts));
            lay_out_shared_memory(&t, (int)max_shared_bytes, args->norm.mean, backward);
            if (t.shared_bytes && (!best.shared_bytes || cycles(&t) < cycles(&best)))
                best = t;
        }
    }
    return best;
}

static bool suits(const fgi_axis *axis) {
    return axis->stride == 1 && axis->dilation == 1 && axis->kernel <= MAX_KERNEL && axis->padding < axis->kernel &&
           axis->in < 1 << 20;
}

fgi_conv_kernel fgi_plan_halo(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    const fgi_conv_kernel none = {.method = FGI_CONV_NONE};
    const fgi_window *const window = &args->window;
    if (!suits(&window->h) || !suits(&window->w) || fgi_is_pointwise(window) || fgi_pixels_in(window) >= 1 << 30 ||
        window->channels % (fgi_conv_splits(args) ? 16 : 8) != 0 || args->out_channels % 8 != 0)
        return none;
    const fgi_halo_tiling t = fgi_halo_tiling_of(args, backward, card->multiprocessors, card->max_shared_bytes);
    /* Each slice applies the norm again, and a smooth activation takes longer than the products. */
    const bool is_slow = !backward && t.slices > 1 && fgi_needs_smooth_class(args) && !fgi_conv_splits(args);
    return t.shared_bytes && !is_slow
               ? (fgi_conv_kernel){.method = FGI_CONV_HALO, .shared_bytes = (size_t)t.shared_bytes}
               : none;
}
