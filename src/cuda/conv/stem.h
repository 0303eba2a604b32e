/* What the plan and stem.cu share: which windows the stem's kernels take, and their shared memory. */
#ifndef FGI_CUDA_CONV_STEM_H
#define FGI_CUDA_CONV_STEM_H

#include "plan.h"
#include "tiling.h"

enum {
    FGI_STEM_TILE_WIDTH = 8, /* in pixels of z */
    FGI_STEM_TILE_HEIGHT = 16,
    FGI_STEM_STAGES = 2,
    FGI_STEM_MAX_CHANNELS = 8,
    FGI_STEM_MAX_OUTS = 4096,
    FGI_STEM_MAX_RUN_PACKS = 16,
    FGI_STEM_MAX_WINDOW_PACKS = 24,
    FGI_STEM_MAX_STRIDE = 8,
    FGI_STEM_MAX_WIDTH = 4096, /* of z: each strip has blocks of its own, and each block its partial sums */
};

/* A pack is 8 values. A run is one line of a window: its width times the channels. */
typedef struct {
    int slice;                   /* the output channels of a block */
    int run_packs, window_packs; /* each run is filled up to whole packs */
    int lines, line_packs;       /* the patch of x that a tile reads. A line may start anywhere in its first pack, */
    int line_pitch;              /* so in a stage they lie this many values apart, which is as in x modulo 8 */
    /* Shared memory starts with the runs. The operand is the weights and the bias, or z's total gradient. */
    int operand_at, stages_at, stage_bytes, bytes;
} fgi_stem_layout;

static inline fgi_stem_layout fgi_stem_layout_of(const fgi_conv_args *args, bool backward) {
    const fgi_axis h = args->window.h, w = args->window.w;
    const int64_t channels = args->window.channels;
    fgi_stem_layout at;
    at.slice = args->out_channels <= 16 ? 16 : args->out_channels <= 32 ? 32 : 64;
    at.run_packs = (int)fgi_pieces(w.kernel * channels, 8);
    at.window_packs = h.kernel * at.run_packs;
    at.lines = (FGI_STEM_TILE_HEIGHT - 1) * h.stride + h.kernel;
    at.line_packs = (int)fgi_pieces(7 + ((FGI_STEM_TILE_WIDTH - 1) * w.stride + w.kernel) * channels, 8);
    at.line_pitch = at.line_packs * 8 + (int)(w.in * channels % 8);
    /* Backward's products take 8 packs of a window at a time, and so may read 7 too many. */
    at.operand_at = (at.lines * at.run_packs + (backward ? 7 : 0)) * FGI_STEM_TILE_WIDTH * 16;
    at.stages_at = at.operand_at + (backward ? FGI_STEM_TILE_WIDTH * FGI_STEM_TILE_HEIGHT * at.slice * 2 + 128
                                             : at.slice * ((at.window_packs + 1) * 16 + 4));
    at.stage_bytes = (at.lines * at.line_pitch / 8 + 3) * 16; /* a run is read in whole packs, and a word more */
    /* In the end, forward adds up the moments of 32 quads of lanes there. */
    at.bytes = (int)fgi_at_least(at.stages_at + FGI_STEM_STAGES * at.stage_bytes, backward ? 0 : 32 * at.slice * 16);
    return at;
}

/* A flat image would leave most of each tile empty. The kernels count the values of x in int, and a tile may hang over
 * the image by the margin. */
static inline bool fgi_stem_takes(const fgi_conv_args *args) {
    const fgi_axis h = args->window.h, w = args->window.w;
    const int64_t channels = args->window.channels;
    const double margin = FGI_STEM_TILE_HEIGHT * FGI_STEM_MAX_STRIDE + 256;
    if (channels > FGI_STEM_MAX_CHANNELS || args->out_channels % 8 != 0 || args->out_channels > FGI_STEM_MAX_OUTS ||
        h.out < 4 || h.dilation > 1 || w.dilation > 1 || h.stride > FGI_STEM_MAX_STRIDE ||
        w.stride > FGI_STEM_MAX_STRIDE || w.out > FGI_STEM_MAX_WIDTH)
        return false;
    const int64_t run_packs = fgi_pieces(w.kernel * channels, 8);
    const double lines = (double)args->window.batch * (double)h.in + 2.0 * h.padding + margin;
    return run_packs <= FGI_STEM_MAX_RUN_PACKS && h.kernel * run_packs <= FGI_STEM_MAX_WINDOW_PACKS &&
           lines * ((double)w.in + 2.0 * w.padding + margin) * (double)channels < INT32_MAX;
}

#endif
