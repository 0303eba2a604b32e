/* Contexts, sticky errors, handles, scopes and memory. */
#include "support.h"
#include <pthread.h>
#include <string.h>

DeviceSuite(context);

DeviceTest(context, the_first_error_sticks_until_it_is_cleared) {
    const fg_tensor a = f32(fg, FG_SHAPE(2), 1, 2), b = f32(fg, FG_SHAPE(3), 1, 2, 3);
    const fg_tensor failed = fg_add(a, b);
    cr_expect(failed.context == fg && !fg_is_tensor(failed));
    cr_expect(!fg_is_tensor(fg_relu(a)));
    cr_expect(isnan(fg_item(fg_sum(a))));
    cr_expect_eq(fg_assign(a, a), FG_INVALID);
    cr_expect_eq(fg_shape_of(b).dims[0], 3, "shape queries work in spite of an error");
    expect_error(fg, FG_INVALID, "add", "[2]", "[3]");
    expect_values(fg_add(a, a), 2, 4);
    fg_relu(failed);
    expect_error(fg, FG_INVALID, "relu", "empty handle");
}

static void count_errors(fg_status status, const char *message, void *count) {
    *(int *)count += status != FG_OK && message[0];
}

Test(context, each_error_is_announced_once_and_close_returns_the_last) {
    int errors = 0;
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .on_error = count_errors, .user = &errors));
    fg_relu(fg_exp(fg_full(fg, FG_I64, FG_SCALAR, 1)));
    cr_expect_eq(errors, 1);
    fg_clear_error(fg);
    fg_full(fg, FG_F32, FG_SHAPE(-1), 0);
    cr_expect_eq(errors, 2);
    cr_expect_eq(fg_close(fg), FG_INVALID);
}

static void clear_at_once(fg_status status, const char *message, void *fg) {
    (void)status, (void)message;
    fg_clear_error(*(fg_context **)fg);
}

Test(context, on_error_cannot_clear_the_error_of_a_call_that_is_still_running) {
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .on_error = clear_at_once, .user = &fg));
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(1, 8, 3, 3), 0);
    cr_expect(!fg_is_tensor(fg_conv2d(x, counting(fg, FG_F32, FG_SHAPE(2, 1, 3, 3), 0), FG_NONE, NULL)));
    cr_expect_eq(fg_close(fg), FG_INVALID);
}

Test(context, one_without_its_device_has_an_error_that_cannot_be_cleared) {
    const char *const devices[] = {"tpu", "cuda:", "cuda:-1", "cuda:999"};
    for (size_t i = 0; i < COUNT(devices); i++) {
        int errors = 0;
        fg_context *fg = fg_open(FG_CONTEXT(.device = devices[i], .on_error = count_errors, .user = &errors));
        fg_clear_error(fg);
        cr_expect_neq(fg_error(fg), FG_OK, "%s", devices[i]);
        cr_expect_null(fg_nn_linear(fg, 2, 2, FG_WITH_BIAS));
        cr_expect(!fg_is_tensor(fg_randn(fg, FG_F32, FG_SHAPE(2))));
        cr_expect_eq(errors, 1);
        cr_expect_neq(fg_close(fg), FG_OK);
    }
}

Test(context, null_objects_are_accepted) {
    cr_expect_eq(fg_error(NULL), FG_NO_MEMORY);
    cr_expect(!fg_is_tensor(
        fg_forward(fg_nn_append(fg_nn_sequential(NULL), NULL, fg_nn_relu(NULL)), fg_randn(NULL, FG_F32, FG_SCALAR))));
    cr_expect_neq(fg_optimizer_step(fg_sgd(NULL, 0.1, NULL)), FG_OK);
    cr_expect_neq(fg_backward(fg_add(FG_NONE, FG_NONE)), FG_OK);
    cr_expect(!fg_is_tensor(fg_conv2d(FG_NONE, FG_NONE, FG_NONE, NULL)));
    cr_expect(!fg_is_tensor(fg_step_run(fg_step_new(NULL, NULL, NULL), 0, NULL)));
    cr_expect_null(fg_model_new(NULL, "resnet18", 3, 10));
    fg_scope_end(fg_scope_begin(NULL));
    cr_expect_eq(fg_close(NULL), FG_NO_MEMORY);
}

DeviceTest(context, options_of_older_and_newer_releases) {
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(1, 1, 2, 2), 1);
    fg_window_options older = FG_INIT(fg_window_options, .kernel = 2, .groups = 7);
    older.size = offsetof(fg_window_options, groups); /* what lies past its size is not read */
    expect_values(fg_max_pool2d(x, &older), 4);
    struct {
        fg_window_options known;
        int added;
    } newer;
    memset(&newer, 0, sizeof newer);
    newer.known.size = sizeof newer;
    newer.known.kernel = 2;
    expect_values(fg_max_pool2d(x, &newer.known), 4);
    newer.added = 1;
    fg_max_pool2d(x, &newer.known);
    expect_error(fg, FG_UNSUPPORTED, "max_pool2d", "field");
    fg_max_pool2d(x, &(fg_window_options){.kernel = 2});
    expect_error(fg, FG_INVALID, "size 0");
}

DeviceTest(context, scopes_own_their_handles) {
    const fg_scope outer = fg_scope_begin(fg);
    const fg_tensor a = f32(fg, FG_SCALAR, 1);
    const fg_scope inner = fg_scope_begin(fg);
    const fg_tensor b = fg_scale(a, 2), kept = fg_keep(b), returned = fg_scope_return(inner, fg_scale(b, 2));
    cr_expect(!fg_is_tensor(b));
    expect_values(returned, 4);
    const fg_scope left_open = fg_scope_begin(fg);
    const fg_tensor c = fg_scale(a, 3);
    fg_scope_end(outer);
    cr_expect(!fg_is_tensor(a) && !fg_is_tensor(returned) && !fg_is_tensor(c));
    cr_expect_eq(fg_item(kept), 2);
    fg_scope_end(left_open);
    expect_error(fg, FG_INVALID, "already ended");
    fg_release(kept);
    cr_expect_eq(fg_memory(fg, FG_HANDLES_LIVE), 0);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0);
}

DeviceTest(context, a_stale_or_foreign_handle_is_an_error) {
    const fg_tensor stale = f32(fg, FG_SCALAR, 1);
    fg_release(stale);
    const fg_tensor in_its_slot = f32(fg, FG_SCALAR, 2);
    cr_expect(isnan(fg_item(stale)));
    expect_error(fg, FG_INVALID, "fg_item", "stale");
    fg_release(stale);
    expect_error(fg, FG_INVALID, "fg_release", "stale");
    cr_expect_eq(fg_shape_of(stale).rank, -1);
    cr_expect_eq(fg_numel(stale), -1);
    fg_relu((fg_tensor){fg, UINT64_MAX});
    expect_error(fg, FG_INVALID, "stale");
    fg_add(in_its_slot, FG_NONE);
    expect_error(fg, FG_INVALID, "add", "b", "FG_NONE");
    fg_context *other = open_device("cpu");
    fg_add(in_its_slot, f32(other, FG_SCALAR, 1));
    expect_error(fg, FG_INVALID, "another context");
    close_context(other);
}

DeviceTest(context, arrays_must_have_exactly_the_right_size) {
    float values[4] = {1, 2, 3, 4};
    fg_from_data(fg, FG_F64, FG_SHAPE(4), values, sizeof values);
    expect_error(fg, FG_INVALID, "32 bytes", "16");
    const fg_tensor x = fg_from_data(fg, FG_F32, FG_SHAPE(2, 2), values, sizeof values);
    fg_read(x, FG_F32, values, 12);
    expect_error(fg, FG_INVALID, "fg_read", "16 bytes", "12");
    fg_item(x);
    expect_error(fg, FG_INVALID, "[2,2]", "fg_read");
    fg_read(fg_transpose(x, 0, 1), FG_F32, values, sizeof values);
    cr_expect(values[1] == 3 && values[2] == 2);
    fg_empty(fg, FG_F32, FG_SHAPE(INT64_C(1) << 40, INT64_C(1) << 40), FG_ROW_MAJOR);
    expect_error(fg, FG_INVALID, "too many elements");
    fg_add(x, fg_cast(x, FG_F64));
    expect_error(fg, FG_INVALID, "f32", "f64", "fg_cast");
}

DeviceTest(context, assignment_goes_through_views_but_not_reshapes) {
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(2, 2), 1);
    fg_assign(x, fg_transpose(x, 0, 1));
    expect_values(x, 1, 3, 2, 4);
    fg_assign(fg_slice(fg_detach(x), 1, 1, 2, 1), f32(fg, FG_SHAPE(2, 1), 8, 9));
    expect_values(x, 1, 8, 2, 9);
    fg_assign(fg_reshape(x, FG_SHAPE(4)), counting(fg, FG_F32, FG_SHAPE(4), 0));
    expect_error(fg, FG_INVALID, "reshape");
    fg_assign(fg_broadcast_to(f32(fg, FG_SCALAR, 0), FG_SHAPE(2, 2)), x);
    expect_error(fg, FG_INVALID, "broadcast");
    fg_assign(x, counting(fg, FG_F32, FG_SHAPE(4), 0));
    expect_error(fg, FG_INVALID, "[2,2]", "[4]");
    const fg_tensor stack = counting(fg, FG_F32, FG_SHAPE(1, 2, 2), 1); /* these ops end in a reshape of their own */
    const fg_tensor results[] = {fg_matmul(stack, x), fg_linear(stack, x, FG_NONE),
                                 fg_im2col(stack, FG_WINDOW(.kernel = 1))};
    for (size_t i = 0; i < COUNT(results); i++)
        cr_expect_eq(fg_assign(results[i], fg_neg(results[i])), FG_OK);
    expect_values(stack, 1, 2, 3, 4);
    expect_values(x, 1, 8, 2, 9);
}

Test(context, raw_memory_has_the_type_and_layout_that_was_asked_for) {
    fg_context *fg = open_device("cpu");
    const fg_tensor x = counting(fg, FG_F32, FG_SHAPE(1, 2, 1, 2), 1);
    const float *pixels = fg_data(x, FG_F32, FG_CHANNELS_LAST);
    cr_expect(pixels[0] == 1 && pixels[1] == 3 && pixels[2] == 2);
    ((float *)fg_mutable_data(x, FG_F32, FG_ROW_MAJOR))[2] = 7;
    cr_expect_eq(((const float *)fg_data(x, FG_F32, FG_CHANNELS_LAST))[1], 7);
    cr_expect_null(fg_mutable_data(x, FG_F32, FG_CHANNELS_LAST));
    expect_error(fg, FG_INVALID, "channels-last");
    cr_expect_null(fg_data(x, FG_F64, FG_ROW_MAJOR));
    expect_error(fg, FG_INVALID, "f32", "f64");
    cr_expect_not_null(fg_data(fg_empty(fg, FG_F32, FG_SHAPE(0), FG_ROW_MAJOR), FG_F32, FG_ROW_MAJOR));
    close_context(fg);
}

DeviceTest(context, running_out_of_memory_leaves_the_program_running) {
    fg_empty(fg, FG_F32, FG_SHAPE(INT64_C(1) << 48), FG_ROW_MAJOR);
    expect_error(fg, FG_NO_MEMORY, "out of memory", "1125899906842624 bytes");
    expect_values(fg_sum(counting(fg, FG_F32, FG_SHAPE(3), 1)), 6);
}

DeviceTest(context, the_random_stream_is_the_seed_s_on_every_device) {
    fg_context *cpu = open_context(FG_CONTEXT(.seed = 5));
    fg_set_random_state(fg, (fg_random_state){5, 0});
    const fg_tensor normal = fg_randn(fg, FG_F64, FG_SHAPE(20000));
    expect_close(normal, fg_randn(cpu, FG_F64, FG_SHAPE(20000)));
    cr_expect_float_eq(fg_item(fg_mean(normal)), 0, 0.03);
    cr_expect_float_eq(fg_item(fg_mean(fg_pow(normal, 2))), 1, 0.04);
    const fg_random_state state = fg_get_random_state(fg);
    const fg_tensor uniform = fg_uniform(fg, FG_F32, FG_SHAPE(20000), 2, 4);
    cr_expect_float_eq(fg_item(fg_mean(uniform)), 3, 0.02);
    expect_same(fg_clamp(uniform, 2, 4), uniform);
    fg_set_random_state(fg, state);
    expect_same(fg_uniform(fg, FG_F32, FG_SHAPE(20000), 2, 4), uniform);
    close_context(cpu);
}

/* Blocks of random sizes come and go; each must keep its own value, and all memory must come back. */
Test(context, the_pool_never_hands_out_memory_twice) {
    fg_context *fg = open_device("cpu");
    fg_tensor held[48] = {{0}};
    unsigned state = 1;
    for (int turn = 0; turn < 1500; turn++) {
        state = state * 1103515245u + 12345u;
        const unsigned slot = (state >> 8) % COUNT(held), size = 1 + (state >> 12) % (slot % 8 ? 3000 : 600000);
        if (fg_is_tensor(held[slot])) {
            const fg_scope scope = fg_scope_begin(fg);
            cr_assert_eq(fg_item(fg_sum(fg_add_scalar(held[slot], -(double)slot))), 0);
            fg_scope_end(scope);
            fg_release(held[slot]);
        }
        held[slot] = fg_full(fg, FG_F32, FG_SHAPE(size), slot);
    }
    for (size_t slot = 0; slot < COUNT(held); slot++)
        fg_release(held[slot]);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0);
    cr_expect_lt(fg_memory(fg, FG_BYTES_PEAK), 40 << 20);
    close_context(fg);
}

static void *fit_a_line(void *loss) {
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .threads = 1, .seed = 3));
    fg_module *line = fg_nn_linear(fg, 8, 1, FG_WITH_BIAS);
    fg_optimizer *sgd = fg_sgd(fg, 0.01, NULL);
    fg_optimizer_add_module(sgd, line, NULL);
    for (int step = 0; step < 200; step++) {
        const fg_scope scope = fg_scope_begin(fg);
        const fg_tensor x = fg_randn(fg, FG_F32, FG_SHAPE(16, 8));
        const fg_tensor error = fg_mse_loss(fg_forward(line, x), fg_sum_over(x, FG_AXES(1), true));
        fg_backward(error);
        fg_optimizer_step(sgd);
        *(double *)loss = fg_item(error);
        fg_scope_end(scope);
    }
    fg_close(fg);
    return NULL;
}

Test(context, two_contexts_on_two_threads_share_nothing) {
    double alone, together[2];
    pthread_t other;
    fit_a_line(&alone);
    cr_assert_eq(pthread_create(&other, NULL, fit_a_line, &together[0]), 0);
    fit_a_line(&together[1]);
    pthread_join(other, NULL);
    cr_expect(alone < 0.1 && together[0] == alone && together[1] == alone);
}
