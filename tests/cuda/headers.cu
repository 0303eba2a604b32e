/* The public headers and their option macros, as nvcc sees them. */
#include <fusegrad.h>

/* Sums of ones over windows of 2x3 with stride (1, 2): the options are out of order, and one lies inside another. */
extern "C" fg_tensor convolve_under_nvcc(fg_context *fg) {
    const fg_tensor x = fg_full(fg, FG_F32, FG_SHAPE(1, 1, 3, 5), 1),
                    weight = fg_full(fg, FG_F32, FG_SHAPE(1, 1, 2, 3), 1);
    const fg_tensor mean = fg_full(fg, FG_F32, FG_SHAPE(1), -1), variance = fg_full(fg, FG_F32, FG_SHAPE(1), 15);
    const fg_window_options window = FG_INIT(fg_window_options, .stride_w = 2, .stride_h = 1);
    return fg_conv2d_fused(x, weight, FG_NONE, &window,
                           FG_FUSION(.input_norm = FG_NORM(.epsilon = 1, .mean = mean, .variance = variance)))
        .z;
}
