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

static fg_tensor upsample_alone(fg_module *self, fg_tensor x, void *user) {
    const layer *l = user;
    (void)self;
    return fg_conv_transpose2d(x, l->in[WEIGHT], l->in[BIAS], l->window);
}

/* The result, its gradients, and those of a penalty on the first of them */
static void differentiate_twice(layer *l, fg_tensor results[1 + 2 * NORM_WEIGHT]) {
    const fg_tensor y = results[0] = run_as_layer(upsample_alone, l->in[X], l);
    const fg_tensor loss = fg_sum(fg_mul(y, y));
    fg_gradients(loss, NORM_WEIGHT, l->in, results + 1, FG_GRADIENT(.differentiable = true));
    const fg_tensor penalty = fg_sum(fg_mul(results[1], results[1]));
    fg_gradients(fg_add(loss, penalty), NORM_WEIGHT, l->in, results + 1 + NORM_WEIGHT, NULL);
}

DeviceTest(patterns, a_transposed_convolution_that_tiles_keeps_its_type_and_layout) {
    static const fg_dtype types[] = {FG_F32, FG_BF16};
    static const int sizes[][5] = {{2, 1, 3, 2, 1}, {2, 3, 1, 1, 2}, {1, 2, 2, 1, 1}, {0, 2, 3, 2, 2}, {3, 2, 3, 3, 2}};
    for (size_t i = 0; i < COUNT(types) * COUNT(sizes); i++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_dtype dtype = types[i % COUNT(types)];
        const int *size = sizes[i / COUNT(types)]; /* N, H, W, kh, kw */
        const fg_shape shapes[] = {FG_SHAPE(size[0], 4, size[1], size[2]), FG_SHAPE(4, 3, size[3], size[4]),
                                   FG_SHAPE(3)};
        layer l = {.window = FG_WINDOW(.stride_h = size[3], .stride_w = size[4])};
        for (size_t k = 0; k < COUNT(shapes); k++)
            l.in[k] = fg_require_grad(fg_randn(fg, dtype, shapes[k]));
        fg_tensor results[2][1 + 2 * NORM_WEIGHT];
        for (int fused = 0; fused < 2; fused++) {
            fg_set_fusion(fg, fused);
            differentiate_twice(&l, results[fused]);
        }
        for (size_t k = 0; k < COUNT(results[0]); k++)
            expect_close(results[1][k], results[0][k]);
        fg_mutable_data(results[1][0], dtype, FG_CHANNELS_LAST);
        expect_ok(fg);
        fg_scope_end(scope);
    }
}

/* Whatever is computed from a reshape lies as that does, and a program may count on it. */
Test(patterns, splitting_an_axis_of_a_channels_last_tensor_gives_a_row_major_one) {
    fg_context *fg = open_device("cpu");
    const fg_tensor x = fg_permute(counting(fg, FG_F32, FG_SHAPE(1, 2, 2, 4), 0), FG_AXES(0, 3, 1, 2));
    const float *values = fg_mutable_data(fg_neg(fg_reshape(x, FG_SHAPE(1, 2, 2, 2, 2))), FG_F32, FG_ROW_MAJOR);
    cr_expect(values && values[1] == -4);
    close_context(fg);
}
