/* The half of an inverted residual that never stores its expanded tensor. tests/fusion/programs.c has random programs
 * around it, and the case table its gradients. */
#include "cases.h"
#include "tape.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char fused_tape[] = "conv2d_1x1_depthwise* ";

typedef struct {
    int batch, in, out, height, width;
    fg_tensor (*activation)(fg_tensor x);
    bool input_norm; /* and then a ReLU6 */
    double offset;   /* the mean of x, whose deviation is 1 */
    bool off_alignment, constant_x, no_input_clamp;
} block;

static fg_tensor run_child(fg_module *self, const char *name, fg_tensor x) {
    return fg_forward(fg_module_find(self, name), x);
}

static fg_tensor forward(fg_module *self, fg_tensor x, void *user) {
    const block *b = user;
    x = b->input_norm ? run_child(self, "bn0", x) : x;
    x = b->input_norm && !b->no_input_clamp ? fg_relu6(x) : x;
    x = b->activation(run_child(self, "bn1", run_child(self, "expand", x)));
    return run_child(self, "bn2", run_child(self, "depthwise", x));
}

/* Values that bf16 holds exactly, and that are the same in every context */
static fg_tensor coarse_noise(fg_context *fg, fg_shape shape, double offset) {
    return fg_cast(fg_add_scalar(fg_randn(fg, FG_F64, shape), offset), FG_BF16);
}

static void draw_parameter(const char *path, fg_tensor x, fg_tensor_role role, void *user) {
    (void)user;
    if (role == FG_PARAMETER)
        fg_assign(x, fg_cast(strstr(path, "bn") ? fg_uniform(x.context, FG_F64, fg_shape_of(x), 1, 2)
                                                : coarse_noise(x.context, fg_shape_of(x), 0),
                             fg_dtype_of(x)));
}

static fg_module *new_block_for(fg_context *fg, const block *b, forward_function function, void *user) {
    fg_module *net = fg_nn_module(fg, FG_MODULE(.forward = function, .user = user));
    if (b->input_norm)
        fg_nn_append(net, "bn0", fg_nn_batch_norm(fg, b->in, NULL));
    fg_nn_append(net, "expand", fg_nn_conv2d(fg, b->in, b->out, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(net, "bn1", fg_nn_batch_norm(fg, b->out, NULL));
    fg_nn_append(net, "depthwise",
                 fg_nn_depthwise(fg, b->out, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .stride = 2, .padding = 1)));
    fg_nn_append(net, "bn2", fg_nn_batch_norm(fg, b->out, NULL));
    fg_set_random_state(fg, (fg_random_state){1, 0});
    fg_module_visit(net, draw_parameter, NULL);
    return net;
}

static fg_module *new_block(fg_context *fg, const block *b, forward_function function) {
    return new_block_for(fg, b, function, (void *)b);
}

static fg_tensor new_input(fg_context *fg, const block *b, fg_dtype dtype) {
    const int64_t count = (int64_t)b->batch * b->height * b->width * b->in, skip = b->off_alignment;
    const fg_tensor values = fg_cast(coarse_noise(fg, FG_SHAPE(count + skip), b->offset), dtype);
    const fg_tensor images =
        fg_reshape(fg_slice(values, 0, skip, count + skip, 1), FG_SHAPE(b->batch, b->height, b->width, b->in));
    const fg_tensor x = fg_permute(images, FG_AXES(0, 3, 1, 2));
    return b->constant_x ? x : fg_require_grad(x);
}

/* ---- A step's results, against those of separate ops ---- */

enum { MOST_RESULTS = 24 };
typedef struct {
    fg_tensor tensors[MOST_RESULTS];
    char names[MOST_RESULTS][64];
    int count;
    bool fused;
} results;

static void note(results *r, const char *name, fg_tensor x) {
    cr_assert_lt(r->count, MOST_RESULTS);
    (void)snprintf(r->names[r->count], sizeof *r->names, "%s", name);
    r->tensors[r->count++] = fg_cast(fg_detach(x), FG_F32);
}

static void note_member(const char *path, fg_tensor x, fg_tensor_role role, void *r) {
    note(r, path, role == FG_PARAMETER ? fg_grad(x) : x);
}

/* The loss grows with y's variance, so that much of each gradient comes through the moments. */
static results train(fg_context *fg, const block *b, fg_dtype dtype) {
    results r = {0};
    fg_module *net = new_block(fg, b, forward);
    const fg_tensor x = new_input(fg, b, dtype), y = fg_cast(fg_forward(net, x), FG_F32);
    r.fused = strstr(ops_on_tape(fg), fused_tape) != NULL;
    const fg_tensor target = fg_cast(coarse_noise(fg, fg_shape_of(y), 0), FG_F32);
    fg_backward(fg_sum(fg_pow(fg_sub(fg_tanh(fg_scale(y, 0.25)), target), 2)));
    note(&r, "y", y);
    if (!b->constant_x)
        note(&r, "dx", fg_grad(x));
    fg_module_visit(net, note_member, &r);
    fg_module_free(net);
    expect_ok(fg);
    return r;
}

/* A value near a clamp's kink may get the other slope, so this measures the whole error, and not the largest. */
static double relative_error(fg_tensor x, fg_tensor expected) {
    const size_t bytes = (size_t)fg_numel(x) * sizeof(float);
    float *values = malloc(bytes), *right = malloc(bytes);
    cr_assert(values && right);
    cr_assert(fg_read(x, FG_F32, values, bytes) == FG_OK && fg_read(expected, FG_F32, right, bytes) == FG_OK);
    double error = 0, size = 0;
    for (int64_t i = 0; i < fg_numel(x); i++)
        error += pow(values[i] - right[i], 2), size += pow(right[i], 2);
    free(values);
    free(right);
    return sqrt(error / size);
}

/* Each depth, few and many warps, a last warp with half its channels, strips that hang over the edge or are missing
 * from the last four, and blocks that begin and end inside an image */
Test(cuda, expansion) {
    static const block blocks[] = {
        {19, 16, 96, 58, 90, fg_relu6, .input_norm = true},
        {33, 24, 72, 62, 60, fg_relu, .offset = 30},
        {1, 8, 24, 602, 706, fg_hard_swish, .off_alignment = true},
        {271, 32, 104, 26, 14, fg_silu, .input_norm = true},
        {23, 16, 64, 84, 70, fg_gelu, .input_norm = true, .no_input_clamp = true},
        {2501, 24, 144, 2, 12, fg_relu6, .constant_x = true},
    };
    fg_context *gpu = open_context(FG_CONTEXT(.device = "cuda", .precision = FG_MIXED_BF16)), *cpu = open_device("cpu");
    fg_set_fusion(cpu, false);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        const fg_scope on_gpu = fg_scope_begin(gpu), on_cpu = fg_scope_begin(cpu);
        const results got = train(gpu, &blocks[i], FG_BF16), again = train(gpu, &blocks[i], FG_BF16);
        if (!got.fused && i == 0 && !strstr(fg_device_name(gpu), "H100") && !strstr(fg_device_name(gpu), "H200"))
            cr_skip_test("these kernels are Hopper's");
        cr_expect(got.fused, "block %zu", i);
        const results expected = train(cpu, &blocks[i], FG_F32);
        /* Rounding norm(x) moves many values of e across a clamp's kinks. */
        const double tolerance = blocks[i].input_norm && blocks[i].activation == fg_relu6 ? 5e-2 : 2e-2;
        for (int k = 0; k < expected.count; k++) {
            const double error = relative_error(got.tensors[k], expected.tensors[k]);
            const bool cancels = blocks[i].no_input_clamp && strcmp(got.names[k], "bn0.bias") == 0;
            cr_expect_lt(cancels ? 0 : error, tolerance, "block %zu: %s is off by %g", i, got.names[k], error);
            expect_same(again.tensors[k], got.tensors[k]);
        }
        fg_scope_end(on_gpu);
        fg_scope_end(on_cpu);
    }
    close_context(gpu);
    close_context(cpu);
}

static fg_tensor gradient_of_x(const fg_tensor in[], void *net) {
    const fg_tensor x = fg_require_grad(fg_detach(in[0]));
    fg_tensor dx;
    fg_gradients(fg_sum(fg_tanh(fg_cast(fg_forward(net, x), FG_F32))), 1, &x, &dx, NULL);
    return dx;
}

Test(cuda, expansion_in_a_replayed_step) {
    const block b = {19, 16, 96, 58, 90, fg_relu6, .input_norm = true, .constant_x = true};
    fg_context *fg = open_context(FG_CONTEXT(.device = "cuda", .precision = FG_MIXED_BF16));
    fg_module *net = new_block(fg, &b, forward);
    fg_step *step = fg_step_new(fg, gradient_of_x, net);
    for (int i = 0; i < 4; i++) {
        const fg_tensor x = new_input(fg, &b, FG_BF16), replayed = fg_cast(fg_step_run(step, 1, &x), FG_F32);
        expect_same(replayed, fg_cast(gradient_of_x(&x, net), FG_F32));
    }
    expect_values(fg_module_tensor(net, "bn1.num_batches_tracked"), 8);
    close_context(fg);
}

/* ---- With the reference kernels, which fuse blocks of any size ---- */

static const block small = {2, 2, 6, 4, 6, fg_relu6, .input_norm = true};

static fg_context *open_reference(const fg_context_options *options) {
    cr_assert_eq(setenv("FG_CPU_ISA", "reference", 1), 0);
    return open_context(options);
}

Test(expansion, gives_the_results_of_separate_ops) {
    fg_context *fg = open_reference(NULL);
    fg_set_fusion(fg, false);
    const results separate = train(fg, &small, FG_F32);
    fg_set_fusion(fg, true);
    const results fused = train(fg, &small, FG_F32);
    cr_expect(fused.fused && !separate.fused);
    for (int i = 0; i < separate.count; i++)
        expect_close(fused.tensors[i], separate.tensors[i]);
    close_context(fg);
}

Test(expansion, keeps_less_than_the_expanded_tensor) {
    const block wide = {4, 2, 16, 32, 32, .activation = fg_relu};
    fg_context *fg = open_reference(NULL);
    fg_module *net = new_block(fg, &wide, forward);
    const fg_tensor x = new_input(fg, &wide, FG_F32);
    const size_t before = fg_memory(fg, FG_BYTES_LIVE);
    fg_forward(net, x);
    cr_expect_str_eq(ops_on_tape(fg), "conv2d_1x1_depthwise* affine_act ");
    cr_expect_lt(fg_memory(fg, FG_BYTES_LIVE) - before, (size_t)4 * 16 * 32 * 32 * sizeof(float));
    close_context(fg);
}

Test(expansion, has_the_derivatives_of_the_case_table) {
    fg_context *fg = open_reference(NULL);
    char text[CASE_TEXT];
    int rows = 0;
    for (size_t i = 0; case_at(CASES_SMALL, i, text); i++) {
        op_case c;
        cr_assert(case_parse(text, &c));
        rows += c.expanded;
        for (int order = 1; c.expanded && order <= 2; order++)
            cr_expect_eq(case_gradcheck(fg, &c, *FG_GRADCHECK(.order = order)), FG_OK, "%s: %s", text,
                         fg_error_message(fg));
    }
    cr_expect_gt(rows, 0);
    close_context(fg);
}

static fg_tensor first_two(fg_module *self, fg_tensor x) {
    return run_child(self, "bn1", run_child(self, "expand", x));
}

static fg_tensor reads_through_another_convolution(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    return fg_conv2d(fg_relu(first_two(self, x)), fg_full(x.context, FG_F32, FG_SHAPE(1, 6, 3, 3), 1), FG_NONE, NULL);
}

static fg_tensor drops_the_norm(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    first_two(self, x);
    return x;
}

static fg_tensor looks_at_the_statistics(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    const fg_tensor count = fg_detach(fg_module_tensor(self, "bn1.num_batches_tracked")), u = first_two(self, x);
    const fg_tensor seen = fg_cast(count, FG_F32), z = run_child(self, "depthwise", u);
    expect_values(seen, 1);
    return z;
}

static fg_tensor keeps_the_norm(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    const fg_tensor u = first_two(self, x), z = run_child(self, "bn2", run_child(self, "depthwise", u));
    fg_keep(u);
    return z;
}

Test(expansion, statistics_move_once_whoever_reads_the_norm) {
    static const struct {
        forward_function function;
        const char *tape;
    } programs[] = {{reads_through_another_convolution, "conv2d_1x1* conv2d* "},
                    {drops_the_norm, ""},
                    {looks_at_the_statistics, NULL},
                    {keeps_the_norm, NULL}};
    fg_context *fg = open_reference(NULL);
    for (size_t i = 0; i < COUNT(programs); i++) {
        const fg_scope scope = fg_scope_begin(fg);
        fg_module *nets[2];
        for (int fuses = 0; fuses < 2; fuses++) {
            const fg_scope inner = fg_scope_begin(fg);
            fg_set_fusion(fg, fuses);
            nets[fuses] = new_block(fg, &small, programs[i].function);
            fg_forward(nets[fuses], new_input(fg, &small, FG_F32));
            if (fuses && programs[i].tape)
                cr_expect_str_eq(ops_on_tape(fg), programs[i].tape);
            fg_scope_end(inner);
        }
        expect_values(fg_module_tensor(nets[1], "bn1.num_batches_tracked"), 1);
        expect_close(fg_module_tensor(nets[1], "bn1.running_var"), fg_module_tensor(nets[0], "bn1.running_var"));
        fg_scope_end(scope);
    }
    close_context(fg);
}

/* ---- A norm whose vectors are the program's own ---- */

typedef struct {
    fg_tensor mean, variance, bias;
    double momentum;
    enum { PLAIN, READS_E, MEASURES_TWICE } course;
    fg_status after_the_norm;
} own_norm;

static fg_tensor apply_own(const own_norm *norm, fg_tensor e) {
    return fg_batch_norm(e, norm->mean, norm->variance, FG_NONE, norm->bias, true,
                         FG_BATCH_NORM(.momentum = norm->momentum));
}

static fg_tensor has_its_own_norm(fg_module *self, fg_tensor x, void *user) {
    own_norm *norm = user;
    const fg_tensor a = fg_silu(run_child(self, "bn0", x)), e = run_child(self, "expand", a), u = apply_own(norm, e);
    norm->after_the_norm = fg_error(x.context);
    if (norm->course == READS_E)
        fg_sum(e);
    if (norm->course == MEASURES_TWICE) { /* a has then had a reader, so the second norm does not wait */
        fg_sum(run_child(self, "expand", a));
        apply_own(norm, e);
    }
    return run_child(self, "depthwise", u);
}

/* Returns the result, and then all of `flat`: three vectors, of which the statistics are the first two. */
static fg_tensor run_own_norm(fg_context *fg, bool fuses, own_norm norm, bool has_bias) {
    fg_set_fusion(fg, fuses);
    const fg_tensor flat = counting(fg, FG_F32, FG_SHAPE(18), 1);
    norm.mean = fg_slice(flat, 0, 0, 6, 1);
    norm.variance = fg_slice(flat, 0, 6, 12, 1);
    norm.bias = has_bias ? fg_slice(flat, 0, 12, 18, 1) : FG_NONE;
    fg_module *net = new_block_for(fg, &small, has_its_own_norm, &norm);
    const fg_tensor z = fg_forward(net, new_input(fg, &small, FG_F32));
    return fg_concat(2, (fg_tensor[]){fg_reshape(z, FG_SHAPE(-1)), flat}, 0);
}

static void expect_the_results_of_separate_ops(own_norm norm, bool has_bias) {
    fg_context *fg = open_reference(NULL);
    expect_close(run_own_norm(fg, true, norm, has_bias), run_own_norm(fg, false, norm, has_bias));
    close_context(fg);
}

Test(expansion, a_momentum_of_zero_stays_zero) {
    expect_the_results_of_separate_ops((own_norm){.momentum = FG_ZERO, .course = READS_E}, false);
}

Test(expansion, the_statistics_may_share_storage_with_the_bias) {
    expect_the_results_of_separate_ops((own_norm){.course = PLAIN}, true);
}

Test(expansion, a_second_norm_may_move_the_same_statistics) {
    expect_the_results_of_separate_ops((own_norm){.course = MEASURES_TWICE}, false);
}

Test(expansion, statistics_that_cannot_be_written_are_refused_at_the_call) {
    fg_context *fg = open_reference(NULL);
    const fg_tensor flat = counting(fg, FG_F32, FG_SHAPE(12), 1);
    const fg_tensor refused[] = {fg_slice(flat, 0, 0, 12, 2),
                                 fg_reshape(counting(fg, FG_F32, FG_SHAPE(2, 3), 1), FG_SHAPE(6))};
    for (size_t i = 0; i < COUNT(refused); i++) {
        own_norm norm = {.mean = counting(fg, FG_F32, FG_SHAPE(6), 1), .variance = refused[i]};
        fg_module *net = new_block_for(fg, &small, has_its_own_norm, &norm);
        fg_forward(net, new_input(fg, &small, FG_F32));
        cr_expect_eq(norm.after_the_norm, FG_INVALID);
        expect_error(fg, FG_INVALID, i ? "a reshape" : "does not lie row-major");
    }
    close_context(fg);
}

/* ---- Errors ---- */

static fg_tensor runs_out_and_retries(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    fg_context *fg = x.context;
    const fg_tensor z = run_child(self, "depthwise", first_two(self, x));
    const fg_tensor ballast = fg_empty(fg, FG_U8, FG_SHAPE(32 << 20), FG_ROW_MAJOR);
    cr_expect_eq(fg_error(fg), FG_OK);
    fg_mean(z);
    cr_expect_eq(fg_error(fg), FG_NO_MEMORY);
    fg_clear_error(fg);
    fg_release(ballast);
    return z;
}

static fg_tensor fails_after_the_norm(fg_module *self, fg_tensor x, void *user) {
    (void)user;
    first_two(self, x);
    return fg_fail(x.context, FG_INVALID, "the user's own");
}

Test(expansion, an_update_survives_a_retry_but_not_a_failed_forward) {
    const block wide = {1, 1, 64, 128, 128, .activation = fg_relu}; /* e has 4 MiB */
    fg_context *fg = open_reference(FG_CONTEXT(.memory_limit = 40 << 20));
    fg_module *retried = new_block(fg, &wide, runs_out_and_retries),
              *failed = new_block(fg, &wide, fails_after_the_norm);
    const fg_tensor x = new_input(fg, &wide, FG_F32);
    fg_forward(retried, x);
    expect_values(fg_module_tensor(retried, "bn1.num_batches_tracked"), 1);
    fg_forward(failed, x);
    expect_error(fg, FG_INVALID, "the user's own");
    expect_values(fg_module_tensor(failed, "bn1.num_batches_tracked"), 0);
    close_context(fg);
}
