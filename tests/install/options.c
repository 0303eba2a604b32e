/* The public headers and their macros, in the part of the language that C11 and C++17 share. */
#include <fusegrad.h>
#include <stdio.h>

static void twice_forward(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)node, (void)attrs;
    out[0] = fg_scale(in[0], 2);
}

int main(void) {
    fg_context *fg = fg_open(FG_CONTEXT(.seed = 1, .device = "cpu")); /* not in the order of the struct */
    const fg_tensor x = fg_full(fg, FG_F32, FG_SHAPE(1, 1, 3, 5), 7), one = fg_full(fg, FG_F32, FG_SHAPE(1), 1);
    const fg_measured m = fg_conv2d_fused(
        x, fg_full(fg, FG_F32, FG_SHAPE(1, 1, 1, 2), 1), FG_NONE, FG_WINDOW(.stride_w = 3, .stride_h = 2),
        FG_FUSION(.input_norm = FG_NORM(.mean = one, .variance = one, .epsilon = 3), .measure = true));
    const fg_op twice = FG_OP(.name = "twice", .forward = twice_forward);
    const fg_tensor sum = fg_sum_over(fg_apply(&twice, 1, &m.z, NULL), FG_AXES(2, 3), false);
    const double result = fg_item(fg_add(sum, fg_full(fg, FG_F32, FG_SCALAR, 0.5)));
    const double expected = 4 * 2 * 2 * (7 - 1) / 2.0 + 0.5; /* four outputs of two taps, twice */
    printf("%g, expected %g\n", result, expected);
    return fg_close(fg) != FG_OK || result != expected;
}
