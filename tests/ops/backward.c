/* The backward calls that need no tape, against the tape. */
#include "support.h"

DeviceSuite(direct_backward);

typedef enum { DEPTHWISE, MULTIPLIER, INVOLUTION, NCRELU, DGMM, CDGMM, MUL, BROADCAST, KINDS } kind;
#define WINDOW FG_WINDOW(.kernel = 3, .stride_h = 2, .padding = 1)

static fg_tensor forward(kind op, const fg_tensor in[]) {
    switch (op) {
    case DEPTHWISE:
    case MULTIPLIER: return fg_conv2d_depthwise(in[0], in[1], in[2], WINDOW);
    case INVOLUTION: return fg_involution2d(in[0], in[1], in[2], WINDOW);
    case NCRELU: return fg_ncrelu(in[0]);
    case DGMM: return fg_dgmm(in[0], in[1], FG_LEFT);
    case CDGMM: return fg_cdgmm(in[0], in[1], FG_RIGHT);
    default: return fg_mul(in[0], in[1]);
    }
}

static fg_status backward(kind op, fg_tensor g, const fg_tensor in[], fg_tensor *const to[]) {
    switch (op) {
    case DEPTHWISE:
    case MULTIPLIER: return fg_conv2d_depthwise_backward(g, in[0], in[1], WINDOW, to[0], to[1], to[2]);
    case INVOLUTION: return fg_involution2d_backward(g, in[0], in[1], WINDOW, to[0], to[1], to[2]);
    case NCRELU: return fg_ncrelu_backward(g, in[0], to[0]);
    case DGMM: return fg_dgmm_backward(g, in[0], in[1], FG_LEFT, to[0], to[1]);
    case CDGMM: return fg_cdgmm_backward(g, in[0], in[1], FG_RIGHT, to[0], to[1]);
    default: return fg_mul_backward(g, in[0], in[1], to[0], to[1]);
    }
}

static size_t make_inputs(fg_context *fg, kind op, fg_dtype dtype, int64_t n, fg_tensor in[]) {
    const fg_shape image = FG_SHAPE(n, 8, 5, 4), shapes[KINDS][3] = {
                                                     [DEPTHWISE] = {image, FG_SHAPE(8, 1, 3, 3), FG_SHAPE(8)},
                                                     [MULTIPLIER] = {image, FG_SHAPE(16, 1, 3, 3), FG_SHAPE(16)},
                                                     [INVOLUTION] = {image, FG_SHAPE(n, 18, 3, 4), FG_SHAPE(8)},
                                                     [NCRELU] = {image},
                                                     [DGMM] = {FG_SHAPE(n, 5), FG_SHAPE(n)},
                                                     [CDGMM] = {FG_SHAPE(n, 5, 2), FG_SHAPE(5, 2)},
                                                     [MUL] = {image, image},
                                                     [BROADCAST] = {FG_SHAPE(n, 1, 3), FG_SHAPE(4, 1)},
                                                 };
    size_t count = 0;
    for (; count < 3 && shapes[op][count].rank > 0; count++)
        in[count] = fg_require_grad(fg_randn(fg, dtype, shapes[op][count]));
    return count;
}

/* For each set of wanted gradients, both fused (on detached inputs) and recorded. */
static void expect_the_tapes_gradients(fg_context *fg, kind op, fg_dtype dtype, int64_t batch, double share) {
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor in[3] = {FG_NONE}, detached[3] = {FG_NONE}, expected[3];
    const size_t count = make_inputs(fg, op, dtype, batch, in);
    const fg_tensor y = forward(op, in), g = fg_randn(fg, fg_dtype_of(y), fg_shape_of(y));
    fg_gradients(y, count, in, expected, FG_GRADIENT(.seed = g));
    for (size_t i = 0; i < count; i++)
        detached[i] = fg_detach(in[i]);
    for (unsigned set = 0; set < 2u << count; set++) {
        const bool recorded = set >> count;
        const size_t handles = fg_memory(fg, FG_HANDLES_LIVE);
        fg_tensor got[3], *to[3];
        for (size_t i = 0; i < 3; i++)
            to[i] = i < count && set >> i & 1 ? &got[i] : NULL;
        cr_expect_eq(backward(op, g, recorded ? in : detached, to), FG_OK, "%s", fg_error_message(fg));
        cr_expect_eq(fg_memory(fg, FG_HANDLES_LIVE), handles + !!to[0] + !!to[1] + !!to[2]);
        for (size_t i = 0; i < count; i++)
            if (to[i]) {
                cr_expect_eq(fg_dtype_of(got[i]), dtype);
                cr_expect(recorded || !fg_requires_grad(got[i]));
                expect_close_within(got[i], expected[i], share);
            }
    }
    cr_expect(fg_set_recording(fg, true));
    fg_scope_end(scope);
}

DeviceTest(direct_backward, gives_what_the_tape_gives) {
    fg_context *mixed = open_beside(fg, FG_CONTEXT(.precision = FG_MIXED_BF16));
    for (kind op = 0; op < KINDS; op++) {
        for (fg_dtype dtype = FG_F32; dtype <= FG_F16; dtype++)
            expect_the_tapes_gradients(fg, op, dtype, 3, -1);
        expect_the_tapes_gradients(fg, op, FG_F32, 0, -1);
        expect_the_tapes_gradients(mixed, op, FG_F32, 3, tolerance_of(FG_BF16));
    }
    close_context(mixed);
}

static fg_tensor squared_gradients(const fg_tensor in[], void *user) {
    const kind op = *(const kind *)user;
    fg_tensor first, second;
    backward(op, in[0], in + 1, (fg_tensor *const[]){&first, &second, NULL});
    const fg_tensor sum = fg_sum(fg_mul(first, first));
    return op == NCRELU ? sum : fg_add(sum, fg_sum(fg_mul(second, second)));
}

DeviceTest(direct_backward, is_differentiable) {
    for (kind op = 0; op < KINDS; op++) {
        fg_tensor in[4] = {FG_NONE};
        make_inputs(fg, op, FG_F64, 1, in + 1);
        in[0] = fg_require_grad(fg_randn(fg, FG_F64, fg_shape_of(forward(op, in + 1))));
        fg_gradcheck(squared_gradients, op == NCRELU ? 2 : 3, in, FG_GRADCHECK(.user = &op));
        expect_ok(fg);
    }
}

DeviceTest(direct_backward, names_what_is_wrong) {
    for (kind op = 0; op < KINDS; op++) {
        fg_tensor in[3] = {FG_NONE}, dx = FG_NONE, *const to[] = {&dx, NULL, NULL};
        make_inputs(fg, op, FG_F32, 2, in);
        const fg_shape shape = fg_shape_of(forward(op, in));
        cr_expect_eq(backward(op, fg_randn(fg, FG_F32, FG_SHAPE(7)), in, to), FG_INVALID);
        expect_error(fg, FG_INVALID, "_backward: grad is [7], and must be [2,");
        cr_expect(dx.context == fg && !fg_is_tensor(dx));
        backward(op, fg_randn(fg, FG_F64, shape), in, to);
        expect_error(fg, FG_INVALID, "grad is f64");
        backward(op, FG_NONE, in, to);
        expect_error(fg, FG_INVALID, "grad is FG_NONE");
        in[0] = FG_NONE;
        backward(op, fg_randn(fg, FG_F32, shape), in, to);
        cr_expect_neq(fg_error(fg), FG_OK);
        fg_clear_error(fg);
        cr_expect(fg_set_recording(fg, true));
    }
}
