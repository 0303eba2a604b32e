/* A transposed convolution whose windows tile its result runs as a 1x1 convolution inside a module. */
#include "tape.h"
#include <string.h>

enum { X, WEIGHT, BIAS, NORM_WEIGHT, INPUTS };

typedef struct {
    fg_tensor in[INPUTS];
    const fg_window_options *window;
} layer;

static fg_tensor upsample(fg_module *self, fg_tensor x, void *user) {
    const layer *l = user;
    (void)self;
    const fg_tensor normed = fg_batch_norm(x, FG_NONE, FG_NONE, l->in[NORM_WEIGHT], FG_NONE, true, NULL);
    const fg_tensor y = fg_conv_transpose2d(fg_relu(normed), l->in[WEIGHT], l->in[BIAS], l->window);
    return fg_concat(2, (const fg_tensor[]){fg_tanh(y), y}, 1);
}

DeviceTest(patterns, a_transposed_convolution_that_tiles_takes_the_norm_on_load) {
    const struct {
        const fg_window_options *window;
        bool tiles;
    } rows[] = {{FG_WINDOW(.stride_h = 2, .stride_w = 3), true},
                {FG_WINDOW(.stride_h = 2, .stride_w = 3, .output_padding_w = 1), false},
                {FG_WINDOW(.stride_h = 2, .stride_w = 3, .padding = 1), false},
                {FG_WINDOW(.stride = 2), false}};
    for (size_t i = 0; i < COUNT(rows); i++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_shape shapes[INPUTS] = {FG_SHAPE(2, 6, 4, 7), FG_SHAPE(6, 5, 2, 3), FG_SHAPE(5), FG_SHAPE(6)};
        layer l = {.window = rows[i].window};
        for (int k = 0; k < INPUTS; k++)
            l.in[k] = fg_require_grad(fg_randn(fg, FG_F32, shapes[k]));
        fg_tensor y[2], gradients[2][INPUTS];
        for (int fused = 0; fused < 2; fused++) {
            fg_set_fusion(fg, fused);
            y[fused] = run_as_layer(upsample, l.in[X], &l);
            cr_expect_eq(strstr(ops_on_tape(fg), "conv2d_1x1*") != NULL, fused && rows[i].tiles, "%s", ops_on_tape(fg));
            fg_gradients(fg_sum(fg_mul(y[fused], y[fused])), INPUTS, l.in, gradients[fused], NULL);
        }
        expect_close(y[1], y[0]);
        for (int k = 0; k < INPUTS; k++)
            expect_close(gradients[1][k], gradients[0][k]);
        fg_scope_end(scope);
    }
}
