/* What the plan must know of gram.cu. */
#ifndef FGI_CUDA_HOPPER_GRAM_H
#define FGI_CUDA_HOPPER_GRAM_H

#include "cuda/conv/methods.h"

FGI_BEGIN_DECLS

enum {
    FGI_GRAM_ROWS = 64, /* of a tile. The outputs are taken in panels of as many. */
    FGI_GRAM_MAX_INS = 64,
    FGI_GRAM_GROUP_PANELS = 3, /* of d_weight, in the registers of one warpgroup */
    FGI_GRAM_MAX_OUTS = 2 * FGI_GRAM_GROUP_PANELS * FGI_GRAM_ROWS,
    FGI_GRAM_MIN_STAGES = 2,
    FGI_GRAM_MAX_STAGES = 6,
    FGI_GRAM_TABLE_BYTES = (2 * FGI_GRAM_MAX_OUTS + FGI_GRAM_MAX_INS) * 4 + FGI_GRAM_MAX_STAGES * 8,
};

/* For a 1x1 convolution on Hopper whose rows are all aligned packs. The small matrices would underflow in f16. */
static inline fgi_conv_kernel fgi_plan_gram(const fgi_conv_args *args, const fgi_card *card) {
    const int64_t in = args->window.channels, out = args->out_channels;
    fgi_conv_kernel kernel;
    memset(&kernel, 0, sizeof kernel);
    if (args->dtype != FG_BF16 || !args->dx || !args->d_weight || !args->moments.d_mean || args->has_bias ||
        fgi_needs_smooth_class(args) || in > FGI_GRAM_MAX_INS || out > FGI_GRAM_MAX_OUTS || out <= in ||
        fgi_pieces(fgi_pixels_out(&args->window), FGI_GRAM_ROWS) < 4 * (int64_t)card->multiprocessors)
        return kernel;
    const int rows_bytes = fgi_tile_bytes(FGI_GRAM_ROWS, (int)out), box_bytes = fgi_tile_bytes(FGI_GRAM_ROWS, 64);
    kernel.method = FGI_CONV_GRAM;
    kernel.width = in <= FGI_GRAM_MAX_INS / 2 ? FGI_GRAM_MAX_INS / 2 : FGI_GRAM_MAX_INS;
    kernel.stage_bytes = rows_bytes + box_bytes;
    const int fixed_bytes = fgi_tile_bytes(2 * kernel.width, 64) + box_bytes + rows_bytes + FGI_GRAM_TABLE_BYTES;
    kernel.shared_bytes = (size_t)fixed_bytes + FGI_GRAM_MIN_STAGES * (size_t)kernel.stage_bytes;
    return kernel;
}

void fgi_gram_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *kernel);

FGI_END_DECLS
#endif
