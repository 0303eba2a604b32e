/* How the halo kernel (halo.cu) cuts a convolution into tiles, and lays out its shared memory. Like the plan, this
 * needs no CUDA. */
#ifndef FGI_CUDA_HOPPER_HALO_H
#define FGI_CUDA_HOPPER_HALO_H

#include "cuda/conv/plan.h"

FGI_BEGIN_DECLS

enum {
    FGI_HALO_MAX_STAGES = 6,
    FGI_HALO_MAX_WEIGHT_STAGES = 36,
    FGI_HALO_WORKERS = 96, /* the threads that apply the norm */
};

/* The sizes of a product's N that are compiled */
#define FGI_HALO_EACH_COLUMNS(DO) DO(256) DO(224) DO(216) DO(208) DO(128)

/* Forward takes x to z, and backward dz to dx: a source to a result. */
typedef struct {
    fgi_axis h, w;       /* from the source to the result */
    int depth, channels; /* of the source and of the result, as they are stored */
    int chunk;           /* the channels of the source in one halo: 32 or 64 */
    int halos;           /* of one tile. NCReLU makes two of each chunk of x. */
    int slice;           /* the channels of the result that a block takes: 64, or 32 of NCReLU's dx */

    /* A tile is [lines, images, width] pixels of the result, and lies in the first of a product's `columns`. Its halo
     * is [lines + h.kernel - 1, images, pitch] pixels of the source. */
    int lines, images, width, columns, pitch, halo_pixels;
    int group_step;           /* the pixels of a halo from one group of 8 columns to the next */
    int strips, bands, tiles; /* across an image, down it, and in all */
    int slices, parts;        /* the grid: block (i, j) takes slice i of every parts-th tile from j on */

    /* Shared memory starts with the ring of halos. If a tile's weights fill their ring just once, they stay there. */
    int halo_bytes, halo_stages, weight_stages;
    int result_bytes, results; /* the tiles from which TMA stores: 1 or 2 */
    int result_at, weights_at, table_at, barriers_at;
    int shared_bytes; /* 0 if no tile fits */
} fgi_halo_tiling;

/* For a case that fgi_plan_halo takes */
fgi_halo_tiling fgi_halo_tiling_of(const fgi_conv_args *args, bool backward, int multiprocessors,
                                   size_t max_shared_bytes);

/* The kernel of z or of dx, or none. For Hopper, one group, and aligned arrays of a 16-bit type. */
fgi_conv_kernel fgi_plan_halo(const fgi_conv_args *args, const fgi_card *card, bool backward);

FGI_END_DECLS
#endif
