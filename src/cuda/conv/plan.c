/* The choice among the methods. No timing takes part, so the same call gives the same bits.
 *
 * The first half says, for each method, whether it takes a case. The second goes through them in order of preference.
 * When a step gives the norm or the moments to a pass of their own, it takes them out of its copy of the arguments, and
 * the later steps see what the kernels will. */
#include "plan.h"
#include "hopper/dense_weight.h"
#include "hopper/gram.h"
#include "hopper/halo.h"
#include "hopper/strided.h"
#include "stem.h"
#include "tiling.h"

enum {
    STASH_LIMIT = 32 << 20, /* bytes; from here on norm(x) is computed again in backward, to save memory */
    MAX_CHANNELS = 1 << 20, /* the tensor-core kernels count these and the rows in int */
    MAX_ROWS = 1 << 30,
    MIN_UNCACHED_BYTES = 16 << 20,
    /* With a gate, a fused tile keeps to one image, and a wide one to a few. Smaller images take a pass. */
    MIN_GATED_PIXELS = (FGI_WIDE_ROWS - 2) / (FGI_WIDE_MAX_IMAGES - 1) + 1,
};

static const fgi_conv_kernel none = {.method = FGI_CONV_NONE};

/* Stands for the scratch memory that a pass will write: set, and aligned. */
static void *scratch(void) {
    static _Alignas(16) const char memory[16];
    return (void *)memory;
}

static bool is_aligned(const void *pointer) {
    return (uintptr_t)pointer % 16 == 0;
}

static bool images_are_aligned(const fgi_conv_args *args) {
    return is_aligned(args->x) && is_aligned(args->z) && is_aligned(args->dz) && is_aligned(args->dx) &&
           is_aligned(args->gate.values);
}

static int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t round_up(int64_t value, int64_t multiple) {
    return fgi_pieces(value, multiple) * multiple;
}

static int64_t element_bytes(const fgi_conv_args *args) {
    return (int64_t)fg_dtype_size(args->dtype);
}

static double multiplications(const fgi_conv_args *args) {
    return (double)fgi_pixels_out(&args->window) * (double)args->out_channels * (double)fgi_conv_depth(args);
}

static bool may_use_tensor_cores(const fgi_conv_args *args, const fgi_card *card) {
    return args->dtype == FG_F32 ? card->allows_tf32 : args->dtype != FG_F64;
}

static bool has_moments(const fgi_conv_args *args, bool backward) {
    return backward ? args->moments.d_mean != NULL : args->moments.mean != NULL;
}

/* ---- Sliding ---- */

/* Rows, and elements within one, are counted in int, and the strips of a row must fit a grid. */
static bool can_slide(const fgi_conv_args *args) {
    const fgi_axis h = args->window.h, w = args->window.w;
    const int64_t height = h.in + 2 * (int64_t)h.padding + 16, width = w.in + 2 * (int64_t)w.padding + 64;
    /* The clamp class applies its activation to the padding too, which must stay 0. */
    const fgi_activation_class activation = fgi_class_of(args->norm.activation.kind);
    const bool moves_zero = args->norm.mean && (activation.low > 0 || activation.high < 0);
    return args->dtype != FG_F64 && args->out_channels == args->window.channels && h.dilation == 1 && w.dilation == 1 &&
           !moves_zero && args->window.batch * height < INT32_MAX / 256 && width < 1 << 16 &&
           width * args->window.channels < INT32_MAX / 64;
}

static bool axis_matches(const fgi_axis *axis, fgi_sliding_shape shape) {
    return axis->kernel == shape.kernel && axis->stride == shape.stride &&
           axis->padding % shape.stride == shape.kernel / 2 % shape.stride;
}

/* The workers' usual 32 lanes would split the lines of memory between blocks, and the image is too large for the cache
 * to hide that. */
static bool gains_by_whole_pixels(const fgi_conv_args *args, fgi_sliding_shape shape, fgi_sliding_layout layout) {
    const int64_t channels = args->window.channels, lanes = channels / layout.channels;
    const int64_t bytes = fgi_pixels_in(&args->window) * channels * element_bytes(args);
    const bool is_one_tile = lanes <= 32 && 32 % lanes == 0;
    return shape.in_packs && lanes <= FGI_SLIDING_THREADS && lanes % 32 != 0 && !is_one_tile &&
           bytes >= MIN_UNCACHED_BYTES;
}

static fgi_conv_kernel sliding(const fgi_conv_args *args, bool backward) {
    if (!can_slide(args))
        return none;
    const bool packed = images_are_aligned(args) && args->window.channels * element_bytes(args) % 16 == 0;
    const bool smooth = fgi_needs_smooth_class(args), fuses = args->norm.mean || has_moments(args, backward);
    fgi_conv_kernel best = none;
    int64_t best_cost = INT64_MAX;
    for (int i = 0; i < FGI_SLIDING_SHAPES; i++) {
        const fgi_sliding_shape shape = fgi_sliding_shape_at(i);
        if (!axis_matches(&args->window.h, shape) || !axis_matches(&args->window.w, shape) ||
            shape.in_packs != packed || (shape.fusion == FGI_FUSES_SMOOTH) != smooth ||
            (fuses && shape.fusion == FGI_FUSES_NOTHING))
            continue;
        /* Wide strips share more of their halo, but may hang further over the image's edge. */
        const int width = backward ? shape.backward_width : shape.forward_width;
        const int64_t cost = fgi_pieces(args->window.w.out, width) * (width + 1);
        if (cost >= best_cost)
            continue;
        const fgi_sliding_layout layout = fgi_sliding_layout_of(shape, backward, (int)element_bytes(args));
        best = (fgi_conv_kernel){FGI_CONV_SLIDING, (size_t)(layout.ring_bytes + 4 * layout.weights), .shape = i};
        best.whole_pixels = gains_by_whole_pixels(args, shape, layout);
        best_cost = cost;
    }
    return best;
}

/* ---- Fused ---- */

static bool suits_tensor_core_kernels(const fgi_conv_args *args) {
    return element_bytes(args) == 2 && args->groups == 1 && args->window.channels < MAX_CHANNELS &&
           args->out_channels < MAX_CHANNELS && fgi_pixels_out(&args->window) < MAX_ROWS;
}

/* 1x1, with rows of whole packs of 16 bytes */
static bool has_whole_packs(const fgi_conv_args *args) {
    return fgi_is_pointwise(&args->window) && args->window.channels % 8 == 0 && args->out_channels % 8 == 0;
}

static bool can_gather(const fgi_axis *axis) {
    return fgi_extent(axis) <= FGI_GATHER_MAX_EXTENT && axis->in + axis->padding < 1 << 24;
}

/* A window is gathered where the libraries are weak: over few channels, and for a d_weight that would leave most of the
 * card idle in cuDNN, as it has few output channels, or few rows too. A gathered window has no norm and no dx. */
static bool gains_by_gathering(const fgi_conv_args *args, bool backward) {
    const fgi_window *const window = &args->window;
    if (args->norm.mean || (backward && args->dx) || !can_gather(&window->h) || !can_gather(&window->w) ||
        window->w.in * window->channels >= INT32_MAX / 16)
        return false;
    const bool narrow = args->out_channels <= 32 || (args->out_channels <= 64 && multiplications(args) <= 1 << 29);
    return window->channels <= FGI_GATHER_FEW_CHANNELS || (backward && window->channels % 8 == 0 && narrow);
}

/* With one stage */
static fgi_conv_kernel fused_of_size(const fgi_conv_args *args, const fgi_card *card, bool backward, int width,
                                     int slice) {
    const fgi_fused_layout layout = fgi_fused_layout_of(backward, width, slice);
    const int x_bytes = fgi_is_pointwise(&args->window) ? layout.tile_rows * (backward ? slice : width) * 2
                        : card->hopper                  ? fgi_band_bytes(&args->window, layout.tile_rows)
                                                        : 0;
    const int dz_bytes = backward ? layout.tile_rows * width * 2 : 0, z_bytes = args->moments.d_mean ? dz_bytes : 0;
    const int stage_bytes = x_bytes + dz_bytes + z_bytes;
    const int gate_bytes = backward && args->gate.d_values ? FGI_FUSED_GATE_BYTES : 0;
    const int fixed_bytes = backward && !args->dx ? layout.result_at : layout.stages_at + gate_bytes;
    return (fgi_conv_kernel){FGI_CONV_FUSED, (size_t)(fixed_bytes + stage_bytes), .width = width, .slice = slice,
                             .stage_bytes = stage_bytes};
}

/* Takes the widest slice that fits and leaves few multiprocessors idle. Each slice reads and transforms all the
 * unsliced channels again, which on a large layer soon costs more than passes around cuBLAS. */
static fgi_conv_kernel fused(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    const bool smooth = fgi_needs_smooth_class(args);
    const int64_t sliced = backward ? fgi_conv_depth(args) : args->out_channels;
    const int64_t unsliced = backward ? args->out_channels : fgi_conv_depth(args);
    if (card->arch < 80 || !suits_tensor_core_kernels(args) || unsliced > FGI_FUSED_MAX_WIDTH ||
        !(fgi_is_pointwise(&args->window) || gains_by_gathering(args, backward)) ||
        (smooth && !(has_whole_packs(args) && images_are_aligned(args))) ||
        (args->gate.values && args->gate.pixels < MIN_GATED_PIXELS))
        return none;
    int width = FGI_FUSED_MIN_SIDE;
    while (width < unsliced)
        width *= 2;
    /* A half-empty last slice costs a backward as much as a full one. With few outputs, narrower ones cost little. */
    const bool halves = backward && sliced > 128 && fgi_pieces(sliced, 64) % 2 == 1 && width <= (smooth ? 64 : 32);
    fgi_conv_kernel best = none;
    int64_t slices = 0, blocks = 0;
    for (int slice = halves ? 64 : FGI_FUSED_MAX_SLICE; slice >= FGI_FUSED_MIN_SIDE; slice /= 2) {
        const fgi_conv_kernel kernel = fused_of_size(args, card, backward, width, slice);
        if (!fgi_fused_is_compiled(backward, card->hopper, smooth, width, slice) ||
            kernel.shared_bytes > card->max_shared_bytes ||
            (best.method && slice < sliced && blocks >= card->multiprocessors * 3 / 4))
            continue;
        best = kernel;
        slices = fgi_pieces(sliced, slice);
        blocks =
            slices * fgi_pieces(fgi_pixels_out(&args->window), fgi_fused_layout_of(backward, width, slice).tile_rows);
    }
    const bool is_small = blocks <= 4 * (int64_t)card->multiprocessors;
    return is_small || unsliced * (slices - 1) <= 2 * sliced ? best : none;
}

/* ---- Stem ---- */

static fgi_conv_kernel stem(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    if (card->arch < 80 || !suits_tensor_core_kernels(args) || !images_are_aligned(args) ||
        fgi_is_pointwise(&args->window) || args->norm.mean || args->dx || !fgi_stem_takes(args))
        return none;
    const size_t bytes = (size_t)fgi_stem_layout_of(args, backward).bytes;
    return bytes <= card->max_shared_bytes ? (fgi_conv_kernel){.method = FGI_CONV_STEM, .shared_bytes = bytes} : none;
}

/* ---- Wide ---- */

static bool can_be_wide(const fgi_conv_args *args, const fgi_card *card) {
    return card->hopper && suits_tensor_core_kernels(args) && has_whole_packs(args);
}

/* For z or dx. With nothing to fuse, or too few tiles to fill the GPU, cuBLAS is better. With few columns and a
 * great depth it is bound by reading x or dz, and passes around cuBLAS would move more. */
static fgi_conv_kernel wide(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    const int64_t in = args->window.channels, columns = backward ? in : args->out_channels;
    const int64_t tiles =
        fgi_pieces(fgi_pixels_out(&args->window), FGI_WIDE_ROWS) * fgi_pieces(columns, FGI_WIDE_COLUMNS);
    const bool fuses = backward ? args->norm.mean && args->dx && !args->gate.values
                                : (args->norm.mean || args->moments.mean) && in <= FGI_WIDE_MAX_NORMED &&
                                      (!args->gate.values || args->gate.pixels >= MIN_GATED_PIXELS);
    const int64_t depth = backward ? args->out_channels : in;
    const bool is_wide =
        columns > FGI_WIDE_COLUMNS / 2 || (depth > FGI_WIDE_COLUMNS && (!backward || columns > FGI_WIDE_COLUMNS / 4));
    const bool suits =
        can_be_wide(args, card) && images_are_aligned(args) && fuses && is_wide && 2 * tiles >= card->multiprocessors;
    return suits ? (fgi_conv_kernel){.method = FGI_CONV_WIDE, .shared_bytes = FGI_WIDE_SHARED_BYTES} : none;
}

/* Every 256 input channels compute the total gradient again, so beyond 512 one pass before cuBLAS is quicker. And a
 * block needs 16 stages' worth of rows to repay storing its sums. With few input channels it has few sums, and the
 * fused kernel is better unless there are many outputs. */
static fgi_conv_kernel wide_weight(const fgi_conv_args *args, const fgi_card *card) {
    const int64_t in = args->window.channels, out = args->out_channels;
    const bool is_narrow = in <= FGI_WIDE_WEIGHT_INS / 2;
    const int64_t least_rows =
        fgi_wide_weight_splits(in, out, card->multiprocessors) * (is_narrow ? 8 : 16) * FGI_WIDE_WEIGHT_ROWS;
    const bool suits = can_be_wide(args, card) && images_are_aligned(args) && args->d_weight && args->moments.d_mean &&
                       !args->gate.values && (!is_narrow || (in >= 48 && out > FGI_FUSED_MAX_WIDTH / 2)) &&
                       in <= 2 * (int64_t)FGI_WIDE_WEIGHT_INS && out > FGI_WIDE_WEIGHT_OUTS / 2 &&
                       fgi_pixels_out(&args->window) >= least_rows;
    return suits ? (fgi_conv_kernel){.method = FGI_CONV_WIDE_WEIGHT, .shared_bytes = FGI_WIDE_WEIGHT_SHARED_BYTES}
                 : none;
}

/* ---- Halo ---- */

static fgi_conv_kernel halo(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    const bool may = card->hopper && suits_tensor_core_kernels(args) && images_are_aligned(args);
    return may && (!backward || args->dx) ? fgi_plan_halo(args, card, backward) : none;
}

/* ---- Dense weight ---- */

static fgi_conv_kernel dense_weight(const fgi_conv_args *args, const fgi_card *card) {
    const bool suits = card->hopper && suits_tensor_core_kernels(args) && images_are_aligned(args) && args->d_weight &&
                       is_aligned(args->d_weight) && fgi_suits_dense_weight(args, card->multiprocessors);
    return suits ? (fgi_conv_kernel){.method = FGI_CONV_DENSE_WEIGHT, .shared_bytes = FGI_DENSE_WEIGHT_SHARED_BYTES}
                 : none;
}

/* ---- Transposed ---- */

/* For a layer that widens the channels in forward, or narrows them in backward, and has the tiles to fill the card. It
 * takes the fewest slices that fit. */
static fgi_conv_kernel transposed(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    const int64_t in = args->window.channels, out = args->out_channels;
    const int64_t many = backward ? in : out, few = backward ? out : in, all_groups = fgi_pieces(many, 64);
    const int64_t tiles = fgi_pieces(fgi_pixels_out(&args->window), FGI_TRANSPOSED_ROWS);
    const bool fuses = backward ? args->dx && args->d_weight && !args->norm.adds &&
                                      (!args->gate.values || args->gate.pixels >= MIN_GATED_PIXELS)
                                : !fgi_needs_smooth_class(args);
    const bool gains = many > 64 && many > few && tiles >= card->multiprocessors;
    if (!can_be_wide(args, card) || !images_are_aligned(args) || !is_aligned(args->weight) || !fuses || !gains ||
        few > 64 * (int64_t)FGI_TRANSPOSED_MAX_PANELS)
        return none;
    const int panels = (int)fgi_pieces(few, 64);
    for (int most = fgi_transposed_max_groups(backward, panels); most > 1; most--) {
        const int groups = (int)fgi_pieces(all_groups, fgi_pieces(all_groups, most));
        const int boxes = backward ? groups + (args->moments.d_mean ? 2 : 1) * panels : panels;
        const int stage_bytes = boxes * fgi_tile_bytes(FGI_TRANSPOSED_ROWS, 64);
        const int bytes =
            fgi_transposed_fixed_bytes(backward, groups, panels) + FGI_TRANSPOSED_MIN_STAGES * stage_bytes;
        if ((size_t)bytes <= card->max_shared_bytes)
            return (fgi_conv_kernel){FGI_CONV_TRANSPOSED, (size_t)bytes, .width = 64 * panels, .slice = 64 * groups,
                                     .stage_bytes = stage_bytes};
    }
    return none;
}

/* ---- Gram and strided, for few input channels ---- */

static fgi_conv_kernel gram_or_strided(const fgi_conv_args *args, const fgi_card *card, bool backward) {
    if (!card->hopper || !suits_tensor_core_kernels(args) || !images_are_aligned(args) || !is_aligned(args->weight))
        return none;
    return backward && has_whole_packs(args) ? fgi_plan_gram(args, card) : fgi_plan_strided(args, backward);
}

/* ---- The libraries ---- */

static bool is_plain_3(const fgi_axis *axis) {
    return axis->kernel == 3 && axis->stride == 1 && axis->dilation == 1 && axis->out >= FGI_WINOGRAD_STEP;
}

static bool suits_winograd(const fgi_conv_args *args, const fgi_card *card) {
    const int64_t in = args->window.channels, out = args->out_channels;
    return args->dtype == FG_F32 && !card->allows_tf32 && args->groups == 1 && is_plain_3(&args->window.h) &&
           is_plain_3(&args->window.w) && lesser(in, out) >= 16 && fgi_pixels_out(&args->window) >= 256 &&
           fgi_winograd_bytes(fgi_at_least(fgi_winograd_tiles(&args->window) * (in + out), in * out)) <=
               FGI_WINOGRAD_MAX_BYTES;
}

/* cuDNN is slow to load, and no better than im2col for one tap, for a few channels, or in true f32. */
static bool gains_by_cudnn(const fgi_conv_args *args, const fgi_card *card) {
    return card->has_cudnn && may_use_tensor_cores(args, card) && args->window.channels >= 8 &&
           (args->window.h.kernel > 1 || args->window.w.kernel > 1);
}

static bool is_within_cudnn_limits(const fgi_conv_args *args) {
    return images_are_aligned(args) && is_aligned(args->weight) && is_aligned(args->d_weight) &&
           fgi_pixels_in(&args->window) * args->window.channels <= INT32_MAX &&
           fgi_pixels_out(&args->window) * args->out_channels <= INT32_MAX;
}

/* ---- Changes to the arguments ---- */

static void *moved_to_scratch(const void *array) {
    return array ? scratch() : NULL;
}

static fgi_conv_args without_norm(fgi_conv_args args) {
    if (args.norm.mean)
        args.x = scratch();
    args.norm = (fgi_norm){0};
    args.gate = (fgi_gate){0};
    return args;
}

static fgi_conv_args without_moments(fgi_conv_args args) {
    if (args.moments.d_mean)
        args.dz = scratch(), args.z = NULL;
    args.moments = (fgi_moments){0};
    return args;
}

/* The libraries are slow on narrow or odd groups, so neighbours are merged until their channels are multiples of 32.
 * A narrow layer becomes one group. */
static int64_t merged_groups(const fgi_conv_args *args, const fgi_card *card) {
    enum { MULTIPLE = 32, WIDEST = 256 };
    const int64_t groups = args->groups, in = args->window.channels / groups, out = args->out_channels / groups;
    if (args->dtype == FG_F64)
        return groups;
    if (groups * lesser(in, out) <= (may_use_tensor_cores(args, card) ? 2 * MULTIPLE : WIDEST))
        return 1;
    for (int64_t n = 1; n <= groups && n * lesser(in, out) <= WIDEST; n++)
        if (n == groups || (groups % n == 0 && n * in % MULTIPLE == 0 && n * out % MULTIPLE == 0))
            return groups / n;
    return groups;
}

/* im2col and the libraries' tensor-core kernels are fast on rows of a multiple of 16 bytes. But padding takes launches,
 * which a small product cannot repay. */
static fgi_conv_args with_padded_channels(fgi_conv_args args, const fgi_card *card) {
    const bool gains = may_use_tensor_cores(&args, card) || (args.dtype == FG_F32 && !fgi_is_pointwise(&args.window));
    if (args.groups > 1 || !gains || multiplications(&args) < 1 << 24)
        return args;
    const int64_t pack = 16 / element_bytes(&args);
    const bool pads_in = args.window.channels % pack != 0, pads_out = args.out_channels % pack != 0;
    if (pads_in)
        args.x = moved_to_scratch(args.x), args.dx = moved_to_scratch(args.dx);
    if (pads_out)
        args.z = moved_to_scratch(args.z), args.dz = moved_to_scratch(args.dz);
    if (pads_in || pads_out)
        args.weight = moved_to_scratch(args.weight), args.d_weight = moved_to_scratch(args.d_weight);
    args.window.channels = round_up(args.window.channels, pack);
    args.out_channels = round_up(args.out_channels, pack);
    return args;
}

/* ---- Plans ---- */

/* Gives a kernel all the results that these arguments want. */
static void assign(fgi_conv_plan *plan, const fgi_conv_args *args, bool backward, fgi_conv_kernel kernel) {
    if (!backward)
        plan->z = kernel;
    if (backward && args->dx)
        plan->dx = kernel;
    if (backward && args->d_weight)
        plan->d_weight = kernel;
}

static void plan_depthwise(fgi_conv_plan *plan, fgi_conv_args args, bool backward) {
    fgi_conv_kernel kernel = sliding(&args, backward);
    if (!kernel.method) {
        plan->norm_pass = args.norm.mean != NULL;
        args = without_norm(args);
        if (args.out_channels > args.window.channels) {
            plan->groups = plan->in_channels = args.groups = args.window.channels = args.out_channels;
            args.x = moved_to_scratch(args.x), args.dx = moved_to_scratch(args.dx);
        }
        kernel = sliding(&args, backward);
    }
    if (!kernel.method) {
        kernel.method = FGI_CONV_ANY_WINDOW;
        plan->moments_pass = has_moments(&args, backward);
    }
    assign(plan, &args, backward, kernel);
}

/* For arguments with no norm or moments left */
static void plan_library(fgi_conv_plan *plan, fgi_conv_args args, const fgi_card *card, bool backward) {
    if (element_bytes(&args) == 2) {
        plan->rounds_weight |= !backward || args.dx;
        args.weight = scratch();
    }
    fgi_conv_kernel kernel = {.method = FGI_CONV_WINOGRAD};
    if (!suits_winograd(&args, card)) {
        const bool gains = gains_by_cudnn(&args, card);
        args = with_padded_channels(args, card);
        kernel.method = gains && is_within_cudnn_limits(&args) ? FGI_CONV_CUDNN : FGI_CONV_IM2COL;
    }
    plan->in_channels = args.window.channels;
    plan->out_channels = args.out_channels;
    assign(plan, &args, backward, kernel);

    if (backward && args.d_weight && !fgi_is_pointwise(&args.window)) {
        args.dx = NULL;
        const fgi_conv_kernel gathering = fused(&args, card, true);
        if (gathering.method)
            plan->d_weight = gathering;
    }
}

/* What a stash holds, if there is one. Backward does not see forward's bias, moments or addresses, so this must not
 * depend on them. A forward that may be wide or halo never writes norm(x), and a backward that may be fused never
 * reads it. */
static fgi_conv_stash stash_layout(const fgi_conv_args *args, const fgi_card *card) {
    const fgi_conv_args bare = {.dtype = args->dtype,
                                .window = args->window,
                                .out_channels = args->out_channels,
                                .groups = args->groups,
                                .norm = args->norm,
                                .gate = {moved_to_scratch(args->gate.values), args->gate.pixels, NULL}};
    fgi_conv_args back = bare;
    back.dx = back.d_weight = scratch();
    const bool keeps_weight = element_bytes(args) == 2 && !args->rounded_weight;
    const int64_t weight = keeps_weight ? args->out_channels * fgi_conv_depth(args) * 2 : 0;
    const int64_t input = fgi_pixels_in(&args->window) * args->window.channels * element_bytes(args);
    const bool keeps_input = args->norm.mean && (input < STASH_LIMIT || fgi_conv_splits(args)) &&
                             !wide(&bare, card, false).method && !halo(&bare, card, false).method &&
                             !fused(&back, card, true).method &&
                             (!dense_weight(&back, card).method || fgi_dense_weight_wants_normed_x(args));
    return (fgi_conv_stash){(size_t)round_up(weight, 256), keeps_input ? (size_t)round_up(input, 256) : 0};
}

static void plan_dense_forward(fgi_conv_plan *plan, fgi_conv_args args, const fgi_card *card) {
    const fgi_conv_stash stash = stash_layout(&args, card);
    plan->z = gram_or_strided(&args, card, false);
    if (!plan->z.method)
        plan->z = transposed(&args, card, false);
    if (plan->z.method)
        return;

    /* The fused kernel reads x once for each slice, so with several the wide one is better, unless x is narrow. */
    const fgi_conv_kernel by_wide = wide(&args, card, false);
    plan->z = fused(&args, card, false);
    if (by_wide.method && plan->z.slice < args.out_channels && (!plan->z.method || args.window.channels > 64))
        plan->z = by_wide;
    if (!plan->z.method)
        plan->z = halo(&args, card, false);
    if (!plan->z.method) {
        plan->norm_pass = args.norm.mean != NULL;
        args = without_norm(args);
        plan->z = fused(&args, card, false);
    }
    if (!plan->z.method)
        plan->z = halo(&args, card, false);
    if (plan->z.method == FGI_CONV_WIDE || plan->z.method == FGI_CONV_HALO) {
        plan->rounds_weight = true;
        plan->stash = stash;
    }
    if (plan->z.method)
        return;

    plan->bias_pass = args.bias != NULL;
    plan->moments_pass = args.moments.mean != NULL;
    plan->stash = stash;
    plan_library(plan, without_moments(args), card, false);
}

typedef fgi_conv_kernel method_chooser(const fgi_conv_args *args, const fgi_card *card, bool backward);

/* False if that method cannot do it all. Given the total gradient, a kernel fetches no z and needs less shared memory.
 * But the wide kernel of d_weight does better than that pass. */
static bool plan_backward_by(method_chooser *method, fgi_conv_plan *plan, fgi_conv_args args, const fgi_card *card) {
    fgi_conv_kernel kernel = method(&args, card, true);
    if (!kernel.method && args.moments.d_mean && (method == transposed || !wide_weight(&args, card).method)) {
        args = without_moments(args);
        kernel = method(&args, card, true);
        plan->moments_pass = kernel.method != FGI_CONV_NONE;
    }
    assign(plan, &args, true, kernel);
    return kernel.method != FGI_CONV_NONE;
}

static void plan_dense_backward(fgi_conv_plan *plan, fgi_conv_args args, const fgi_card *card) {
    if (args.stash)
        plan->stash = stash_layout(&args, card);
    const fgi_conv_kernel narrow = gram_or_strided(&args, card, true);
    assign(plan, &args, true, narrow);
    const fgi_conv_kernel by_dense = dense_weight(&args, card);
    if (narrow.method || plan_backward_by(transposed, plan, args, card) ||
        (!by_dense.method && plan_backward_by(fused, plan, args, card)))
        return;

    /* Each wide kernel leaves what the other result needs: d_weight's the total gradient, and dx's norm(x). */
    fgi_conv_args rest = without_moments(args);
    plan->d_weight = by_dense.method ? by_dense : wide_weight(&args, card);
    plan->dx = (fgi_is_pointwise(&args.window) ? wide : halo)(&rest, card, true);
    plan->norm_pass = args.norm.mean && !plan->dx.method && (args.dx || !plan->d_weight.method);
    if (!plan->dx.method && !plan->d_weight.method && plan_backward_by(fused, plan, without_norm(args), card))
        return;

    plan->moments_pass =
        args.moments.d_mean && (by_dense.method ? fgi_dense_weight_wants_total(&args) : !plan->d_weight.method);
    plan->rounds_weight = plan->dx.method != FGI_CONV_NONE;
    if (plan->dx.method)
        rest.dx = NULL;
    if (plan->d_weight.method)
        rest.d_weight = NULL;
    plan_library(plan, without_norm(rest), card, true);
}

static fgi_conv_plan plan_conv(fgi_conv_args args, const fgi_card *card, bool backward) {
    fgi_conv_plan plan = {
        .groups = args.groups, .in_channels = args.window.channels, .out_channels = args.out_channels};
    if (fgi_is_depthwise(&args)) {
        plan_depthwise(&plan, args, backward);
        return plan;
    }
    plan.groups = merged_groups(&args, card);
    if (plan.groups != args.groups)
        args.weight = moved_to_scratch(args.weight), args.d_weight = moved_to_scratch(args.d_weight);
    args.groups = plan.groups;
    const fgi_conv_kernel by_stem = stem(&args, card, backward);
    if (by_stem.method)
        assign(&plan, &args, backward, by_stem);
    else
        (backward ? plan_dense_backward : plan_dense_forward)(&plan, args, card);
    return plan;
}

fgi_conv_plan fgi_plan_conv_forward(const fgi_conv_args *args, const fgi_card *card) {
    return plan_conv(*args, card, false);
}

/* Only a kernel that writes the arguments' own dx can add to it. */
static bool can_add(const fgi_conv_plan *plan, const fgi_conv_args *args) {
    if (plan->norm_pass || plan->in_channels != args->window.channels)
        return false;
    switch (plan->dx.method) {
    case FGI_CONV_FUSED: return args->window.channels % 8 == 0 && is_aligned(args->dx);
    case FGI_CONV_IM2COL: return fgi_is_pointwise(&args->window);
    case FGI_CONV_GRAM:
    case FGI_CONV_WIDE:
    case FGI_CONV_HALO:
    case FGI_CONV_CUDNN: return true;
    default: return false;
    }
}

fgi_conv_plan fgi_plan_conv_backward(const fgi_conv_args *args, const fgi_card *card) {
    fgi_conv_plan plan = plan_conv(*args, card, true);
    plan.dx.adds = args->norm.adds && can_add(&plan, args);
    return plan;
}
