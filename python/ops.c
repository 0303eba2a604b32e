#include "core.h"
#include <string.h>

/* A window's settings come in pairs, for the height and the width. */
enum { STRIDE = 0, PADDING = 2, DILATION = 4, KERNEL = 6, IMAGE = KERNEL };

static int exactly(int64_t value) { /* 0 would mean the default */
    return value == 0 ? FG_ZERO : (int)value;
}

static fg_window_options window_of(const int64_t s[], bool has_kernel) {
    return (fg_window_options)FG_INIT(
        fg_window_options, .stride_h = exactly(s[STRIDE]), .stride_w = exactly(s[STRIDE + 1]),
        .padding_h = exactly(s[PADDING]), .padding_w = exactly(s[PADDING + 1]), .dilation_h = exactly(s[DILATION]),
        .dilation_w = exactly(s[DILATION + 1]), .kernel_h = has_kernel ? exactly(s[KERNEL]) : 0,
        .kernel_w = has_kernel ? exactly(s[KERNEL + 1]) : 0);
}

static fg_tensor depthwise(const fg_tensor in[], const int64_t s[]) {
    const fg_window_options window = window_of(s, false);
    return fg_conv2d_depthwise(in[0], in[1], in[2], &window);
}

static fg_status depthwise_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    const fg_window_options window = window_of(s, false);
    return fg_conv2d_depthwise_backward(in[0], in[1], in[2], &window, wanted[0], wanted[1], wanted[2]);
}

static fg_tensor involution(const fg_tensor in[], const int64_t s[]) {
    const fg_window_options window = window_of(s, true);
    return fg_involution2d(in[0], in[1], in[2], &window);
}

static fg_status involution_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    const fg_window_options window = window_of(s, true);
    return fg_involution2d_backward(in[0], in[1], in[2], &window, wanted[0], wanted[1], wanted[2]);
}

static fg_tensor im2col(const fg_tensor in[], const int64_t s[]) {
    const fg_window_options window = window_of(s, true);
    return fg_im2col(in[0], &window);
}

static fg_tensor col2im(const fg_tensor in[], const int64_t s[]) {
    const fg_window_options window = window_of(s, false);
    return fg_col2im(in[0], s[IMAGE], s[IMAGE + 1], &window);
}

static fg_tensor ncrelu(const fg_tensor in[], const int64_t s[]) {
    (void)s;
    return fg_ncrelu(in[0]);
}

static fg_status ncrelu_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    (void)s;
    return fg_ncrelu_backward(in[0], in[1], wanted[0]);
}

static fg_tensor dgmm(const fg_tensor in[], const int64_t s[]) {
    return fg_dgmm(in[0], in[1], (fg_side)s[0]);
}

static fg_status dgmm_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    return fg_dgmm_backward(in[0], in[1], in[2], (fg_side)s[0], wanted[0], wanted[1]);
}

static fg_tensor cdgmm(const fg_tensor in[], const int64_t s[]) {
    return fg_cdgmm(in[0], in[1], (fg_side)s[0]);
}

static fg_status cdgmm_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    return fg_cdgmm_backward(in[0], in[1], in[2], (fg_side)s[0], wanted[0], wanted[1]);
}

static fg_tensor hadamard(const fg_tensor in[], const int64_t s[]) {
    (void)s;
    return fg_mul(in[0], in[1]);
}

static fg_status hadamard_backward(const fg_tensor in[], const int64_t s[], fg_tensor *const wanted[]) {
    (void)s;
    return fg_mul_backward(in[0], in[1], in[2], wanted[0], wanted[1]);
}

const builtin *find_builtin(const char *name) {
    static const builtin ops[] = {
        {"conv2d_depthwise", 3, 6, depthwise, depthwise_backward},
        {"involution2d", 3, 8, involution, involution_backward},
        {"im2col", 1, 8, im2col, NULL},
        {"col2im", 1, 8, col2im, NULL},
        {"ncrelu", 1, 0, ncrelu, ncrelu_backward},
        {"dgmm", 2, 1, dgmm, dgmm_backward},
        {"cdgmm", 2, 1, cdgmm, cdgmm_backward},
        {"hadamard", 2, 0, hadamard, hadamard_backward},
    };
    for (size_t i = 0; i < sizeof ops / sizeof *ops; i++)
        if (strcmp(ops[i].name, name) == 0)
            return &ops[i];
    return NULL;
}
