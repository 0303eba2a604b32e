/* What the plan must know of strided.cu. */
#ifndef FGI_CUDA_HOPPER_STRIDED_H
#define FGI_CUDA_HOPPER_STRIDED_H

#include "cuda/conv/methods.h"

FGI_BEGIN_DECLS

enum {
    FGI_STRIDED_SIDE = 8, /* of a tile of z */
    FGI_STRIDED_MAX_INS = 32,
    FGI_STRIDED_SLICE = 32, /* the outputs are taken in slices of this many */
    FGI_STRIDED_MAX_OUTS = 3 * FGI_STRIDED_SLICE,
    FGI_STRIDED_MIN_STAGES = 2,
    FGI_STRIDED_MAX_STAGES = 4,
    FGI_STRIDED_TABLE_BYTES = 2 * FGI_STRIDED_MAX_OUTS * 4 + FGI_STRIDED_MAX_STAGES * 8,
};

/* Shared memory holds the weights, then in backward the tiles of g and dx, then the stages and the table. */
typedef struct {
    int g_at, dx_at, stages_at;
    int x_bytes, dz_bytes; /* as they are fetched */
    int z_after_dz, stage_bytes;
} fgi_strided_layout;

static inline fgi_strided_layout fgi_strided_layout_of(bool backward, int slices) {
    const int side = FGI_STRIDED_SIDE, outs = slices * FGI_STRIDED_SLICE;
    fgi_strided_layout at = {0, 0, 0, 0, 0, 0, 0};
    if (backward) {
        at.x_bytes = fgi_tile_bytes(2 * side * side, 64);
        at.dz_bytes = (side + 1) * (side + 1) * outs * 2;
        at.z_after_dz = (int)fgi_pieces(at.dz_bytes, 128) * 128;
        at.g_at = fgi_tile_bytes(3 * 2 * outs, 64);
        at.dx_at = at.g_at + fgi_tile_bytes((side + 1) * side, 2 * outs);
        at.stages_at = at.dx_at + at.x_bytes;
    } else {
        at.x_bytes = fgi_tile_bytes((2 * side + 1) * (side + 1), 64);
        at.stages_at = slices * fgi_tile_bytes(FGI_STRIDED_SLICE, 9 * FGI_STRIDED_MAX_INS);
    }
    at.stage_bytes = (int)fgi_pieces(at.x_bytes + 2 * at.z_after_dz, 1024) * 1024;
    return at;
}

static inline bool fgi_axis_is_halved(const fgi_axis *axis) {
    return axis->kernel == 3 && axis->stride == 2 && axis->padding == 1 && axis->dilation == 1 && axis->in % 2 == 0 &&
           axis->out >= FGI_STRIDED_SIDE;
}

/* For an ungrouped 16-bit convolution on Hopper whose arrays are all aligned */
static inline fgi_conv_kernel fgi_plan_strided(const fgi_conv_args *args, bool backward) {
    const int64_t in = args->window.channels, out = args->out_channels;
    fgi_conv_kernel kernel;
    memset(&kernel, 0, sizeof kernel);
    if (!fgi_axis_is_halved(&args->window.h) || !fgi_axis_is_halved(&args->window.w) || in % 8 != 0 || out % 8 != 0 ||
        in > FGI_STRIDED_MAX_INS || out > FGI_STRIDED_MAX_OUTS || fgi_needs_smooth_class(args) ||
        (backward && !(args->dx && args->d_weight)))
        return kernel;
    const int slices = (int)fgi_pieces(out, FGI_STRIDED_SLICE);
    const fgi_strided_layout layout = fgi_strided_layout_of(backward, slices);
    kernel.method = FGI_CONV_STRIDED;
    kernel.width = slices * FGI_STRIDED_SLICE;
    kernel.stage_bytes = layout.stage_bytes;
    kernel.shared_bytes =
        (size_t)layout.stages_at + FGI_STRIDED_MIN_STAGES * (size_t)layout.stage_bytes + FGI_STRIDED_TABLE_BYTES;
    return kernel;
}

void fgi_strided_forward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);
void fgi_strided_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);

FGI_END_DECLS
#endif
