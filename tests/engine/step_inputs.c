/* A step's function gets copies of its inputs, although the step makes as few as it can. */
#include "support.h"

enum { RUNS = 5, LENGTH = 3000 };

typedef struct {
    fg_tensor given; /* the program's own handle to the input */
    fg_tensor kept;
    size_t bytes_in_use;
} program;

static fg_tensor in_16_bits(fg_tensor x) {
    return fg_cast(fg_cast(x, FG_BF16), FG_F32);
}

static fg_tensor only_casts(const fg_tensor in[], void *user) {
    (void)user;
    return in_16_bits(in[0]);
}

static fg_tensor reads_after_a_cast(const fg_tensor in[], void *user) {
    (void)user;
    const fg_tensor rounded = in_16_bits(in[0]);
    return fg_sub(in[0], rounded);
}

/* The memory of these temporaries is free again when the inputs are first used. */
static fg_tensor uses_them_late(const fg_tensor in[], void *user) {
    (void)user;
    for (int i = 0; i < 2; i++)
        fg_release(fg_full(in[0].context, FG_F32, FG_SHAPE(2, LENGTH), 7));
    const fg_tensor rounded = in_16_bits(in[0]);
    return fg_add(rounded, in[1]);
}

static fg_tensor casts_a_view(const fg_tensor in[], void *user) {
    (void)user;
    return in_16_bits(fg_transpose(in[0], 0, 1));
}

static fg_tensor writes_to_a_cast(const fg_tensor in[], void *user) {
    (void)user;
    const fg_tensor first = fg_cast(in[0], FG_BF16);
    fg_assign(first, fg_scale(first, 2));
    return fg_add(fg_cast(first, FG_F32), in_16_bits(in[0]));
}

static fg_tensor writes_to_its_copy(const fg_tensor in[], void *user) {
    const fg_tensor view = fg_slice(in[0], 0, 1, 2, 1);
    fg_assign(view, fg_scale(view, 3));
    (void)user;
    return fg_sub(in_16_bits(in[0]), in[1]);
}

static fg_tensor writes_to_the_original(const fg_tensor in[], void *user) {
    const program *p = user;
    fg_assign(p->given, fg_scale(p->given, 3));
    return fg_add(in_16_bits(in[0]), in[1]);
}

static fg_tensor returns_its_copy(const fg_tensor in[], void *user) {
    (void)user;
    return in[1];
}

static void change(fg_tensor x, int run) {
    fg_assign(x, fg_scale(counting(x.context, FG_F32, fg_shape_of(x), 1000 * run), 0.37));
}

DeviceTest(training, a_step_s_function_cannot_tell_its_inputs_from_copies) {
    const fg_function functions[] = {only_casts,       reads_after_a_cast, uses_them_late,         casts_a_view,
                                     writes_to_a_cast, writes_to_its_copy, writes_to_the_original, returns_its_copy};
    for (size_t i = 0; i < 2 * COUNT(functions); i++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_tensor whole = fg_full(fg, FG_F32, FG_SHAPE(2, LENGTH), 0);
        program stepped = {.given = i % 2 ? fg_slice(whole, 1, 1, LENGTH, 2) : whole};
        fg_step *step = fg_step_new(fg, functions[i / 2], &stepped);
        for (int run = 0; run < RUNS; run++) {
            change(stepped.given, run);
            program plain = {.given = fg_cast(stepped.given, FG_F32)};
            const fg_tensor copies[] = {fg_cast(plain.given, FG_F32), fg_cast(plain.given, FG_F32)};
            const fg_tensor result = fg_step_run(step, 2, (const fg_tensor[]){stepped.given, stepped.given});
            expect_same(result, functions[i / 2](copies, &plain));
            expect_same(stepped.given, plain.given);
        }
        fg_step_free(step);
        fg_scope_end(scope);
    }
}

static fg_tensor keeps_its_copy(const fg_tensor in[], void *user) {
    program *p = user;
    p->kept = fg_keep(in[0]);
    return FG_NONE;
}

DeviceTest(training, an_input_that_a_step_keeps_does_not_follow_the_original) {
    program p = {.given = fg_full(fg, FG_F32, FG_SHAPE(LENGTH), 0)};
    fg_step *step = fg_step_new(fg, keeps_its_copy, &p);
    for (int run = 0; run < RUNS; run++) {
        change(p.given, run);
        const fg_tensor expected = fg_cast(p.given, FG_F32);
        fg_step_run(step, 1, &p.given);
        change(p.given, RUNS);
        expect_same(p.kept, expected);
    }
}

static fg_tensor measures_memory(const fg_tensor in[], void *user) {
    program *p = user;
    fg_cast(in[0], FG_BF16);
    p->bytes_in_use = fg_memory(in[0].context, FG_BYTES_LIVE);
    return FG_NONE;
}

DeviceTest(training, an_input_that_is_only_cast_is_not_copied) {
    program p = {.given = fg_full(fg, FG_F32, FG_SHAPE(1 << 16), 0)};
    const size_t before = fg_memory(fg, FG_BYTES_LIVE);
    fg_step *step = fg_step_new(fg, measures_memory, &p);
    for (int run = 0; run < RUNS; run++) {
        fg_step_run(step, 1, &p.given);
        cr_expect_eq(p.bytes_in_use, before + (2 << 16), "run %d", run);
    }
}

static fg_tensor keeps_a_cast(const fg_tensor in[], void *user) {
    program *p = user;
    p->kept = fg_keep(fg_cast(in[0], FG_F32));
    return fg_scale(in[1], 2);
}

DeviceTest(training, what_a_step_kept_of_one_input_can_be_its_next_run_s_other_input) {
    program p = {.kept = fg_full(fg, FG_F32, FG_SHAPE(1), 0)};
    fg_step *step = fg_step_new(fg, keeps_a_cast, &p);
    for (int run = 0; run < RUNS; run++) {
        const fg_tensor in[] = {fg_full(fg, FG_F32, FG_SHAPE(1), run + 1), p.kept};
        expect_values(fg_step_run(step, 2, in), 2 * run);
    }
}

static fg_tensor keeps_its_copy_and_fails(const fg_tensor in[], void *user) {
    keeps_its_copy(in, user);
    return fg_fail(in[0].context, FG_INVALID, "stopped");
}

static fg_tensor reads_what_was_kept(const fg_tensor in[], void *user) {
    (void)in;
    return fg_scale(((const program *)user)->kept, 1);
}

DeviceTest(training, an_input_that_a_failed_run_keeps_has_memory_of_its_own) {
    program p = {.given = counting(fg, FG_F32, FG_SHAPE(LENGTH), 1)};
    const size_t before = fg_memory(fg, FG_BYTES_LIVE);
    fg_step_run(fg_step_new(fg, keeps_its_copy_and_fails, &p), 1, &p.given);
    expect_error(fg, FG_INVALID, "stopped");
    cr_expect_geq(fg_memory(fg, FG_BYTES_LIVE), before + LENGTH * sizeof(float));
    fg_step *reader = fg_step_new(fg, reads_what_was_kept, &p);
    for (int run = 0; run < RUNS; run++)
        expect_same(fg_step_run(reader, 0, NULL), p.given);
}

static fg_tensor tries_to_write(const fg_tensor in[], void *user) {
    program *p = user;
    p->kept = fg_keep(in[0]);
    cr_expect_null(fg_mutable_data(in[0], FG_F32, FG_ROW_MAJOR));
    return FG_NONE;
}

Test(training, an_input_is_safe_if_there_is_no_memory_for_its_copy) {
    fg_context *fg = open_context(FG_CONTEXT(.memory_limit = 6 << 20));
    program p = {.given = fg_full(fg, FG_F32, FG_SHAPE(1 << 20), 2)};
    fg_step_run(fg_step_new(fg, tries_to_write, &p), 1, &p.given);
    expect_error(fg, FG_NO_MEMORY, "out of memory");
    cr_expect_null(fg_to_dlpack(p.given)); /* through which the kept copy could be changed */
    expect_error(fg, FG_NO_MEMORY, "out of memory");
    fg_release(p.kept);
    fg_assign(fg_slice(p.given, 0, 0, 1, 1), f32(fg, FG_SHAPE(1), 5));
    expect_values(fg_slice(p.given, 0, 0, 2, 1), 5, 2);
    close_context(fg);
}
