/* The sizes of dense_weight.cu, and the cases that it takes. Like the plan, this needs no CUDA. */
#ifndef FGI_CUDA_HOPPER_DENSE_WEIGHT_H
#define FGI_CUDA_HOPPER_DENSE_WEIGHT_H

#include "cuda/conv/plan.h"
#include "cuda/conv/tiling.h"

enum {
    FGI_DENSE_WEIGHT_CHANNELS = 64, /* of a block, both in and out */
    FGI_DENSE_WEIGHT_PIXELS = 8,    /* a line is this many adjacent pixels of this many images */
    FGI_DENSE_WEIGHT_IMAGES = 8,
    FGI_DENSE_WEIGHT_SHARED_BYTES = 8 * ((26 << 10) + 3 * 8), /* eight stages and their barriers */
};

/* The grid is [outs, ins, splits], and the splits share out the lines. */
typedef struct {
    int64_t outs, ins, splits, lines;
} fgi_dense_weight_grid;

static inline fgi_dense_weight_grid fgi_dense_weight_grid_of(const fgi_conv_args *args, int multiprocessors) {
    const fgi_window *const window = &args->window;
    const int halves = fgi_conv_splits(args) ? 2 : 1;
    const int64_t outs = fgi_pieces(args->out_channels, FGI_DENSE_WEIGHT_CHANNELS);
    const int64_t ins = halves * fgi_pieces(window->channels / halves, FGI_DENSE_WEIGHT_CHANNELS);
    const int64_t lines = fgi_pieces(window->batch, FGI_DENSE_WEIGHT_IMAGES) *
                          fgi_pieces(window->w.in, FGI_DENSE_WEIGHT_PIXELS) * window->h.in;
    const int64_t splits = fgi_at_least(multiprocessors / (outs * ins), 1);
    const fgi_dense_weight_grid grid = {outs, ins, splits < lines ? splits : lines, lines};
    return grid;
}

static inline bool fgi_is_padded_3(const fgi_axis *axis) {
    return axis->kernel == 3 && axis->stride == 1 && axis->dilation == 1 && axis->padding == 1;
}

/* For Hopper, one group, and aligned arrays of a 16-bit type. cuDNN is quicker if much of the GPU would be idle or
 * multiply zeros, or if a block has too few lines to repay storing its sums. */
static inline bool fgi_suits_dense_weight(const fgi_conv_args *args, int multiprocessors) {
    const fgi_window *const window = &args->window;
    if (!fgi_is_padded_3(&window->h) || !fgi_is_padded_3(&window->w) || args->out_channels % 8 != 0 ||
        window->channels % (fgi_conv_splits(args) ? 16 : 8) != 0)
        return false;
    const fgi_dense_weight_grid grid = fgi_dense_weight_grid_of(args, multiprocessors);
    const int64_t blocks = grid.outs * grid.ins * grid.splits;
    const int64_t images = fgi_pieces(window->batch, FGI_DENSE_WEIGHT_IMAGES) * FGI_DENSE_WEIGHT_IMAGES;
    const double busy = (double)blocks / (double)(fgi_pieces(blocks, multiprocessors) * multiprocessors);
    const double real = (double)(window->batch * window->w.in) / (double)(images * (window->w.in + window->w.in % 2));
    return busy * real >= 0.6 && (grid.lines >= 2 * (int64_t)multiprocessors || grid.lines >= 16 * grid.splits);
}

/* Each block applies the norm anew, and a smooth activation takes longer than the products. One pass before the kernel
 * is quicker than that, unless a single block reads each value and has a full share of channels. */
static inline bool fgi_dense_weight_wants_normed_x(const fgi_conv_args *args) {
    return fgi_needs_smooth_class(args) && !fgi_conv_splits(args) &&
           (args->out_channels > FGI_DENSE_WEIGHT_CHANNELS || args->window.channels < FGI_DENSE_WEIGHT_CHANNELS);
}

/* With both the norm and the total gradient, shared memory cannot keep up with the products. A pass for the second
 * costs less than that if many blocks would each compute it. */
static inline bool fgi_dense_weight_wants_total(const fgi_conv_args *args) {
    return args->norm.mean && !fgi_dense_weight_wants_normed_x(args) &&
           args->window.channels > 4 * (int64_t)FGI_DENSE_WEIGHT_CHANNELS;
}

#endif
