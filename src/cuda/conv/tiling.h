/* What the plan must know of the convolution kernels: which versions are compiled, their tiles, and their shared
 * memory. The plan calls these functions as it runs and the kernels as they compile, so the two cannot disagree. */
#ifndef FGI_CUDA_CONV_TILING_H
#define FGI_CUDA_CONV_TILING_H

#include "kernels/kernel.h"

#ifdef __cplusplus
#define FGI_CONSTEXPR constexpr
#else
#define FGI_CONSTEXPR static inline
#endif

FGI_CONSTEXPR int64_t fgi_pieces(int64_t count, int64_t piece) {
    return (count + piece - 1) / piece;
}

FGI_CONSTEXPR int64_t fgi_at_least(int64_t value, int64_t least) {
    return value < least ? least : value;
}

/* Of a 16-bit Tile of warpgroup.cuh */
FGI_CONSTEXPR int fgi_tile_bytes(int rows, int columns) {
    return rows * (int)fgi_pieces(columns, 64) * 128;
}

/* The most blocks that share one image, if each takes `turns` adjacent tiles */
FGI_CONSTEXPR int fgi_blocks_of_image(int tiles_of_image, int turns) {
    return turns % tiles_of_image == 0 ? 1 : (int)fgi_pieces(tiles_of_image - 1, turns) + 1;
}

/* ---- Sliding (depthwise/slide.cuh) ---- */

enum { FGI_SLIDING_THREADS = 128, FGI_SLIDING_SHAPES = 16 };

typedef enum {
    FGI_FUSES_NOTHING,
    FGI_FUSES_CLAMP,  /* the moments, and a norm with a clamp; either may be absent */
    FGI_FUSES_SMOOTH, /* a norm with a smooth activation, and the moments if they are wanted */
} fgi_sliding_fusion;

typedef struct {
    int kernel, stride;
    int forward_width, backward_width; /* the columns of z in a strip, as registers allow */
    fgi_sliding_fusion fusion;
    bool in_packs; /* it needs channels that fill aligned packs of 16 bytes */
} fgi_sliding_shape;

/* Each is compiled for f32, bf16 and f16. Of two that serve equally well, the plan takes the first. */
FGI_CONSTEXPR fgi_sliding_shape fgi_sliding_shape_at(int index) {
    const fgi_sliding_shape shapes[FGI_SLIDING_SHAPES] = {
        {3, 1, 7, 7, FGI_FUSES_NOTHING, true}, {3, 1, 7, 7, FGI_FUSES_CLAMP, true},
        {3, 1, 4, 4, FGI_FUSES_CLAMP, true},   {3, 1, 7, 7, FGI_FUSES_SMOOTH, true},
        {3, 2, 4, 4, FGI_FUSES_NOTHING, true}, {3, 2, 4, 4, FGI_FUSES_CLAMP, true},
        {3, 2, 2, 2, FGI_FUSES_CLAMP, true},   {3, 2, 4, 4, FGI_FUSES_SMOOTH, true},
        {5, 1, 7, 7, FGI_FUSES_CLAMP, true},   {5, 1, 7, 7, FGI_FUSES_SMOOTH, true},
        {5, 2, 4, 4, FGI_FUSES_CLAMP, true},   {5, 2, 4, 4, FGI_FUSES_SMOOTH, true},
        {7, 1, 7, 4, FGI_FUSES_NOTHING, true}, {7, 1, 7, 4, FGI_FUSES_CLAMP, true},
        {3, 1, 7, 7, FGI_FUSES_CLAMP, false},  {3, 2, 4, 4, FGI_FUSES_CLAMP, false}};
    return shapes[index];
}

typedef struct {
    int channels;     /* of a thread */
    int depth, reach; /* the rows of z that a thread holds; the columns of x (backward: of z) that its strip reads */
    int step_bytes;   /* what a block fetches for one step */
    int stages;       /* the steps in its ring */
    int ring_bytes;   /* dynamic shared memory, in which the block afterwards adds up its sums */
    int weights;      /* floats of static shared memory */
} fgi_sliding_layout;

FGI_CONSTEXPR fgi_sliding_layout fgi_sliding_layout_of(fgi_sliding_shape shape, bool backward, int element_bytes) {
    const int k = shape.kernel, s = shape.stride, threads = FGI_SLIDING_THREADS;
    const int channels = k == 3 && shape.in_packs ? 2 : 1, phase = k / 2 % s;
    const int halo = (k - 1 - phase) / s + (s - 1 + phase) / s;
    const int depth = backward ? 1 + halo : (k + s - 1) / s;
    const int reach = backward ? shape.backward_width + halo : (shape.forward_width - 1) * s + k;
    /* Forward fetches s rows of x. Backward fetches s rows of x with no halo, one of dz, and perhaps one of z. */
    const int pixels =
        backward ? s * s * shape.backward_width + (shape.fusion == FGI_FUSES_NOTHING ? 1 : 2) * reach : s * reach;
    const int step_bytes = pixels * threads * channels * element_bytes, fit = (40 << 10) / step_bytes;
    const int stages = fit < 2 ? 2 : fit > 4 ? 4 : fit;
    const int sum_bytes = threads * channels * (backward ? k * k + 2 : 4) * 4;
    const fgi_sliding_layout layout = {channels,
                                       depth,
                                       reach,
                                       step_bytes,
                                       stages,
                                       stages * step_bytes > sum_bytes ? stages * step_bytes : sum_bytes,
                                       (32 * channels * k * k + threads - 1) / threads * threads};
    return layout;
}

/* ---- Fused (fused/block.cuh) ----
 *
 * A block takes a `slice` of the output channels in forward, and of the input channels in backward. It takes all of
 * the other channels, rounded up to a `width`. Both are powers of two. */

enum {
    FGI_FUSED_MIN_SIDE = 32,
    FGI_FUSED_MAX_SLICE = 128,
    FGI_FUSED_MAX_WIDTH = 512,
    FGI_FUSED_BARRIER_BYTES = 128,
    FGI_FUSED_GATE_BYTES = 256 * 8 * 4, /* each thread's sums for the gate's gradient, just before the barriers */
    FGI_GATHER_MAX_EXTENT = 15,
    FGI_GATHER_FEW_CHANNELS = 7,
};

/* Only Hopper has the shared memory for the largest, and a choice of slices. To keep the build short, the smooth class
 * has few sizes: those of the layers that usually follow such an activation, which narrow the channels. */
FGI_CONSTEXPR bool fgi_fused_is_compiled(bool backward, bool hopper, bool smooth, int width, int slice) {
    if (!hopper)
        return slice == 64 && width <= (smooth && backward ? 128 : 256);
    if (width * slice > 256 * 128)
        return false;
    if (!smooth || (width == 32 && slice == 32))
        return true;
    if (backward)
        return slice == 128 || (width <= 64 && slice == 64);
    return (slice == 64 && width > 32) || (width == 128 && slice == 32) || (width == 256 && slice == 128);
}

/* Offsets in shared memory, which starts with the tile of the unsliced operand: norm(x), or z's total gradient */
typedef struct {
    int tile_rows;
    int x_at;      /* backward: norm(x) [tile_rows, slice] */
    int result_at; /* z or dx [tile_rows, slice] */
    int weight_at; /* [slice, width] in forward, [width, slice] in backward */
    int norm_at;   /* scale and shift of each input channel, or the taps of a gathered window */
    int output_at; /* of each output channel: the bias in forward, the total gradient's scale and shift in backward */
    int stages_at; /* the ring, which its barriers precede. A backward with no dx has it at result_at. */
} fgi_fused_layout;

FGI_CONSTEXPR fgi_fused_layout fgi_fused_layout_of(bool backward, int width, int slice) {
    fgi_fused_layout at = {0, 0, 0, 0, 0, 0, 0};
    if (backward) {
        at.tile_rows = width * slice <= 64 * 32 ? 128 : 64;
        at.x_at = fgi_tile_bytes(at.tile_rows, width);
        at.output_at = at.x_at + fgi_tile_bytes(at.tile_rows, slice);
        at.norm_at = at.output_at + width * 8;
        at.result_at = (at.norm_at + slice * 8 + FGI_FUSED_BARRIER_BYTES + 1023) / 1024 * 1024;
        at.weight_at = at.result_at + fgi_tile_bytes(at.tile_rows, slice);
        at.stages_at = at.weight_at + fgi_tile_bytes(width, slice) + FGI_FUSED_BARRIER_BYTES;
    } else {
        at.tile_rows = (int)fgi_at_least(8192 / fgi_at_least(width, slice), 64);
        at.result_at = fgi_tile_bytes(at.tile_rows, width);
        at.weight_at = at.result_at + fgi_tile_bytes(at.tile_rows, slice);
        at.norm_at = at.weight_at + fgi_tile_bytes(slice, width);
        at.output_at = at.norm_at + width * 8;
        at.stages_at = at.output_at + slice * 4 + FGI_FUSED_BARRIER_BYTES;
    }
    return at;
}

/* The rows or columns of x that one window spans */
FGI_INLINE int64_t fgi_extent(const fgi_axis *axis) {
    return (axis->kernel - 1) * (int64_t)axis->dilation + 1;
}

/* A band is the rows of x that the windows of one tile read. This is room for any tile's band, with its ends rounded to
 * packs; 0 if bands do not suit. From one row of z to the next the windows move down by the stride, and from one image
 * to the next also by the rows that they left over. */
static inline int fgi_band_bytes(const fgi_window *window, int tile_rows) {
    const fgi_axis *const h = &window->h;
    const int64_t moves = fgi_pieces(tile_rows - 1, window->w.out);
    const int64_t left_over = fgi_at_least(h->in - h->out * h->stride, 0);
    const int64_t rows = moves * h->stride + fgi_pieces(moves, h->out) * left_over + fgi_extent(h);
    const double bytes = 2.0 * (double)rows * (double)window->w.in * (double)window->channels + 32;
    const bool suits = window->channels <= FGI_GATHER_FEW_CHANNELS && h->padding < fgi_extent(h) && bytes <= 16 << 10;
    return suits ? (int)fgi_pieces((int64_t)bytes, 128) * 128 : 0;
}

/* ---- Wide (hopper/wide.cu and wide_weight.cu, which check these sums against their layouts) ---- */

enum {
    FGI_WIDE_ROWS = 128, /* a block's tile of z or dx */
    FGI_WIDE_COLUMNS = 256,
    FGI_WIDE_MAX_NORMED = 2048, /* input channels in forward */
    FGI_WIDE_MAX_IMAGES = 7,    /* that a tile may reach into, if there is a gate */
    /* Three stages and their gates, the tile, the norm's table and the barriers */
    FGI_WIDE_SHARED_BYTES = 3 * ((48 << 10) + FGI_WIDE_MAX_IMAGES * 128) + (64 << 10) + FGI_WIDE_MAX_NORMED * 8 + 8 * 8,

    FGI_WIDE_WEIGHT_OUTS = 128, /* a block's part of d_weight */
    FGI_WIDE_WEIGHT_INS = 256,
    FGI_WIDE_WEIGHT_ROWS = 32,                               /* of a stage */
    FGI_WIDE_WEIGHT_SHARED_BYTES = 7 * ((32 << 10) + 3 * 8), /* seven stages and their barriers */
};

/* How many blocks share out the rows of each part of d_weight */
static inline int64_t fgi_wide_weight_splits(int64_t in, int64_t out, int multiprocessors) {
    const int64_t parts = fgi_pieces(out, FGI_WIDE_WEIGHT_OUTS) * fgi_pieces(in, FGI_WIDE_WEIGHT_INS);
    return fgi_at_least(multiprocessors / parts, 1);
}

/* ---- Transposed (hopper/transposed.cuh) ----
 *
 * A block has a warpgroup for each 64 channels of its slice of the side with many channels. It takes the whole of the
 * other side, in `panels` of 64 channels. */

enum {
    FGI_TRANSPOSED_ROWS = 64,
    FGI_TRANSPOSED_MAX_PANELS = 3,
    FGI_TRANSPOSED_MIN_STAGES = 3,
    FGI_TRANSPOSED_MAX_STAGES = 8,
    FGI_TRANSPOSED_Z_BUFFERS = 3,
};

/* As registers allow */
FGI_CONSTEXPR int fgi_transposed_max_groups(bool backward, int panels) {
    return backward ? 5 - panels : 4;
}

/* Shared memory is made of boxes [64, 64]: the weights, in forward the buffers of z, and the stages. After them lie a
 * scale and a shift for each channel of the panels, and the barriers. */
FGI_CONSTEXPR int fgi_transposed_fixed_bytes(bool backward, int groups, int panels) {
    return groups * (panels + (backward ? 0 : FGI_TRANSPOSED_Z_BUFFERS)) * fgi_tile_bytes(64, 64) + panels * 64 * 8 +
           FGI_TRANSPOSED_MAX_STAGES * 8;
}

/* ---- Winograd (library/winograd.cu) ---- */

enum { FGI_WINOGRAD_STEP = 4, FGI_WINOGRAD_POINTS = 6, FGI_WINOGRAD_MAX_BYTES = 256 << 20 };

/* Of one image */
static inline int64_t fgi_winograd_tiles(const fgi_window *window) {
    return fgi_pieces(fgi_at_least(window->h.in, window->h.out), FGI_WINOGRAD_STEP) *
           fgi_pieces(fgi_at_least(window->w.in, window->w.out), FGI_WINOGRAD_STEP);
}

/* Of this many transformed tiles of one channel each */
static inline int64_t fgi_winograd_bytes(int64_t tiles) {
    return tiles * FGI_WINOGRAD_POINTS * FGI_WINOGRAD_POINTS * (int64_t)sizeof(float);
}

#endif
