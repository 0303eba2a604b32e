/* What a CPU kernel finds in its workspace must not slow it down. */
#include "cases.h"
#include "support.h"

#ifdef __SSE__
#include <stdlib.h>
#include <xmmintrin.h>

/* The bytes are a subnormal number, both in f32 and in bf16. */
static void *allocate_subnormals(size_t bytes, void *user) {
    (void)user;
    uint16_t *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
    for (size_t i = 0; memory && i < bytes / sizeof *memory; i++)
        memory[i] = 1;
    return memory;
}

static void release(void *memory, void *user) {
    (void)user;
    free(memory);
}

static void expect_no_subnormal_operand(fg_context *fg, const char *text, fg_dtype dtype) {
    op_case c;
    case_data data = {.bits = 8};
    case_results results = {0};
    cr_assert(case_parse(text, &c), "cannot parse '%s'", text);
    _MM_SET_EXCEPTION_STATE(0);
    cr_assert_eq(case_evaluate(fg, &c, dtype, CASE_AS_WRITTEN, &data, &results), FG_OK, "%s", fg_error_message(fg));
    cr_expect(!(_MM_GET_EXCEPTION_STATE() & _MM_EXCEPT_DENORM), "'%s' in %s", text, fg_dtype_name(dtype));
    case_free_results(&results);
    case_free_data(&data);
}

/* In each case a row of the workspace ends inside a vector. The flags are a thread's own, so there is only one. */
Test(workspaces, stale_lanes_are_never_operands) {
    static const char *const cases[] = {
        "conv2d x=2,3,20,20 out=16 kernel=7 stride=2 padding=3 constant=0",
        "conv2d x=2,5,9,9 out=7 kernel=3 stride=2 padding=1",
        "conv2d_fused x=2,19,9,9 out=21 kernel=1 norm silu measure",
        "conv2d_fused x=2,19,12,12 out=21 kernel=3 padding=1 norm silu measure",
        "conv2d_fused x=2,19,12,12 out=21 kernel=5 padding=2 norm silu measure",
        "conv2d_fused x=2,19,9,9 groups=19 kernel=3 padding=1 norm silu measure",
        "matmul x=21,19 y=19,23",
    };
    fg_context *fg = open_context(FG_CONTEXT(.device = "cpu", .threads = 1));
    fg_adopt_allocator(fg, FG_ALLOCATOR(.allocate = allocate_subnormals, .release = release));
    for (size_t i = 0; i < COUNT(cases); i++) {
        expect_no_subnormal_operand(fg, cases[i], FG_F32);
        expect_no_subnormal_operand(fg, cases[i], FG_BF16);
    }
    close_context(fg);
}
#endif
