/* Seeded random forward functions that read, keep, hook, overwrite and differentiate their intermediates. Each runs in
 * f64 with fusion off and on, and must see the same. FG_TEST_PROGRAMS=3000 runs that many, in place of a sample. */
#include "support.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_ACTIONS = 24, MOST_VALUES = 4 * MOST_ACTIONS, MOST_SIGHTS = 512, LAYERS = 3 };

/* Every second program has the first of these, and the rest share the others. */
static const fg_shape shapes[] = {
    {4, {2, 4, 2, 3}}, {4, {1, 3, 3, 3}}, {4, {3, 1, 2, 3}}, {4, {5, 4, 1, 1}},    {4, {0, 4, 2, 3}},
    {4, {3, 3, 3, 1}}, {3, {3, 3, 3}},    {2, {6, 4}},       {5, {2, 2, 2, 1, 3}}, {4, {2, 19, 4, 5}},
};

typedef struct {
    uint64_t seed;
    bool replayed;  /* as a step, so it cannot touch the host */
    bool no_passes; /* leaves out backward passes */
    bool inverted;  /* mostly has the ops of inverted residuals, in their order */

    fg_context *fg;
    fg_shape shape;
    fg_module *net;
    uint64_t random;
    bool writes;
    fg_tensor values[MOST_VALUES], kept[MOST_VALUES]; /* all of that shape */
    int value_count, kept_count;
    fg_tensor sights[MOST_SIGHTS]; /* copies of what it has seen, flattened */
    int64_t lengths[MOST_SIGHTS];
    int sight_count, fused_nodes, undone_nodes, expansions, convolutions;
    double *pointer; /* from fg_mutable_data, to the first element of `exposed` */
    fg_tensor exposed;
} program;

static int below(program *p, int count) {
    p->random = p->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (int)((p->random >> 33) % (uint64_t)count);
}

static bool one_in(program *p, int count) {
    return below(p, count) == 0;
}

static fg_tensor noise_like(fg_tensor x) {
    return fg_randn(x.context, FG_F64, fg_shape_of(x));
}

static void see(program *p, fg_tensor x) {
    cr_assert_lt(p->sight_count, MOST_SIGHTS);
    p->lengths[p->sight_count] = fg_numel(x);
    p->sights[p->sight_count++] = fg_keep(fg_reshape(fg_cast(fg_detach(x), FG_F64), FG_SHAPE(fg_numel(x))));
}

static void see_number(program *p, double number) {
    see(p, fg_full(p->fg, FG_F64, FG_SCALAR, number));
}

static void see_gradient(program *p, fg_tensor x) {
    const fg_tensor gradient = fg_grad(x);
    see(p, fg_is_tensor(gradient) ? gradient : fg_full(p->fg, FG_F64, fg_shape_of(x), 0));
}

/* A recent value, more often than not */
static fg_tensor any_value(program *p) {
    return p->values[p->value_count - 1 - below(p, p->value_count > 4 && !one_in(p, 3) ? 4 : p->value_count)];
}

static fg_tensor operand(program *p) {
    return one_in(p, 6) ? any_value(p) : p->values[p->value_count - 1];
}

static void add_value(program *p, fg_tensor x) {
    p->values[p->value_count++] = x;
}

/* ---- Ops ---- */

static const char *const kinds[] = {"dense", "pointwise", "depthwise", "linear", "norm"};

static fg_module *layer(program *p, const char *kind) {
    return fg_module_child(fg_module_find(p->net, kind), (size_t)below(p, LAYERS));
}

static void convolve(program *p) {
    const int kind = p->shape.rank != 4 ? 3 : p->inverted && !one_in(p, 8) ? 1 + p->convolutions++ % 2 : below(p, 4);
    const int groups = kind == 2 ? (int)p->shape.dims[1] : 1, one_bias_in = p->inverted ? 12 : 2;
    fg_module *conv = layer(p, kinds[kind]);
    const fg_tensor x = operand(p), weight = fg_module_tensor(conv, "weight");
    const fg_tensor bias = one_in(p, one_bias_in) ? fg_module_tensor(conv, "bias") : FG_NONE;
    add_value(p, one_in(p, one_bias_in + 1) ? fg_forward(conv, x)
                 : kind == 3                ? fg_linear(x, weight, bias)
                             : fg_conv2d(x, weight, bias, FG_WINDOW(.padding = kind != 1, .groups = groups)));
}

static void normalise(program *p) {
    fg_module *norm = layer(p, "norm");
    const fg_tensor x = operand(p), weight = fg_module_tensor(norm, "weight"), bias = fg_module_tensor(norm, "bias");
    const fg_tensor mean = fg_module_tensor(norm, "running_mean"), variance = fg_module_tensor(norm, "running_var");
    const bool is_training = fg_is_training(norm);
    const int way = below(p, 6);
    if (way < 2) {
        add_value(p, fg_forward(norm, x));
    } else if (way < 5) { /* statistics that are applied and then moved count as overwritten */
        add_value(p, fg_batch_norm(x, mean, variance, way == 4 ? FG_NONE : weight, way == 4 ? FG_NONE : bias,
                                   p->writes ? one_in(p, 2) : is_training, NULL));
    } else {
        const fg_measured z = fg_moments(x, NULL);
        add_value(p, z.z);
        add_value(p, fg_affine_act(z.z,
                                   FG_NORM(.mean = z.mean, .variance = z.variance, .weight = weight, .bias = bias,
                                           .activation = one_in(p, 2) ? FG_SILU : FG_IDENTITY),
                                   FG_NONE));
    }
}

/* NCReLU doubles the channels, so a convolution or a slice follows at once. */
static fg_tensor ncrelu_and_back(program *p, fg_tensor x) {
    const fg_tensor halves = fg_ncrelu(x);
    if (p->shape.rank != 4 || one_in(p, 4))
        return fg_slice(halves, 1, 1, INT64_MAX, 2);
    const fg_tensor weight = fg_module_tensor(layer(p, "dense"), "weight");
    const fg_tensor y =
        fg_conv2d(halves, fg_concat(2, (fg_tensor[]){weight, fg_sin(weight)}, 1), FG_NONE, FG_WINDOW(.padding = 1));
    if (one_in(p, 3))
        p->kept[p->kept_count++] = fg_keep(halves);
    return y;
}

static void activate(program *p) {
    static fg_tensor (*const functions[])(fg_tensor x) = {fg_relu, fg_relu6, fg_silu, fg_hard_swish, fg_gelu, fg_tanh};
    const fg_tensor x = operand(p);
    const int which = below(p, COUNT(functions) + 3);
    add_value(p, which == 0 ? fg_leaky_relu(x, 0.2) : which < 3 ? ncrelu_and_back(p, x) : functions[which - 3](x));
}

static void combine(program *p) {
    const fg_tensor a = operand(p);
    const bool has_shortcut = one_in(p, 3);
    if (has_shortcut)
        add_value(p, fg_forward(layer(p, "norm"), p->values[0]));
    const fg_tensor b = has_shortcut ? p->values[p->value_count - 1] : any_value(p);
    add_value(p, one_in(p, 6) ? fg_mul(a, fg_tanh(b)) : one_in(p, 2) ? fg_add(a, b) : fg_add(b, a));
}

static fg_shape per_image(const program *p, int64_t images, int64_t channels) {
    return (fg_shape){p->shape.rank, {images, channels, 1, 1, 1}};
}

static fg_tensor excitation(program *p, fg_tensor x) {
    const fg_axes pixels = {p->shape.rank - 2, {-1, -2, -3}};
    if (pixels.rank == 0)
        return fg_sigmoid(x);
    const bool keeps_axes = one_in(p, 2);
    const fg_tensor mean = fg_mean_over(x, pixels, keeps_axes);
    if (keeps_axes)
        return one_in(p, 4) ? mean : fg_sigmoid(mean);
    return fg_reshape(fg_sigmoid(mean), per_image(p, p->shape.dims[0], p->shape.dims[1]));
}

/* Times a factor for each image, channel, both or neither: squeeze-and-excite, a layer scale, a mask or a gain */
static void gate(program *p) {
    const fg_tensor x = operand(p), scale = fg_module_tensor(layer(p, "norm"), "bias");
    const fg_shape per_channel = {p->shape.rank - 1, {-1, 1, 1, 1}};
    const int way = below(p, 5);
    const fg_tensor factor = way < 2    ? excitation(p, way ? x : any_value(p))
                                : way == 2 ? fg_reshape(scale, one_in(p, 2) ? per_channel : per_image(p, 1, -1))
                                : way == 3 ? fg_randn(p->fg, FG_F64, per_image(p, p->shape.dims[0], 1))
                                        : fg_mean(scale);
    add_value(p, one_in(p, 2) ? fg_mul(x, factor) : fg_mul(factor, x));
    if (way == 3 && p->writes && one_in(p, 4))
        fg_assign(factor, noise_like(factor));
}

/* A max pool, whose result is padded to the shape of the others if its stride is 2 */
static void pool(program *p) {
    const fg_tensor x = operand(p);
    if (p->shape.rank != 4)
        return;
    const int stride = one_in(p, 3) ? 2 : 1;
    fg_tensor y = fg_max_pool2d(x, FG_WINDOW(.kernel = 3, .stride = stride, .padding = 1));
    for (int axis = 2; stride > 1 && axis < 4; axis++)
        y = fg_pad(y, axis, 0, p->shape.dims[axis] - fg_shape_of(y).dims[axis], 0.5);
    add_value(p, y);
}

/* ---- What else a program may do with them ---- */

static void read_value(program *p) {
    const fg_tensor x = any_value(p);
    see_number(p, fg_requires_grad(x));
    see(p, x);
    for (fg_layout layout = FG_ROW_MAJOR; layout <= FG_CHANNELS_LAST; layout++) /* else each makes a copy of its own */
        see_number(p, fg_data(x, FG_F64, layout) == fg_data(fg_detach(x), FG_F64, layout));
}

static void read_statistics(program *p) {
    see(p, fg_module_tensor(layer(p, "norm"), one_in(p, 2) ? "running_var" : "num_batches_tracked"));
}

static void keep(program *p) {
    p->kept[p->kept_count++] = fg_keep(any_value(p));
}

static fg_tensor halve(fg_tensor gradient, void *user) {
    (void)user;
    return fg_scale(gradient, 0.5);
}

static void hook(program *p) {
    const fg_tensor x = any_value(p);
    if (fg_requires_grad(x) && one_in(p, 2))
        fg_set_hook(x, halve, NULL);
    else if (fg_requires_grad(x))
        p->kept[p->kept_count++] = fg_keep(fg_retain_grad(x));
}

static void differentiate(program *p) {
    const fg_tensor y = operand(p), x = any_value(p), seed = noise_like(y);
    const bool differentiable = one_in(p, 2);
    fg_tensor gradient;
    if (!fg_requires_grad(y) || !fg_requires_grad(x) || p->no_passes)
        return;
    if (one_in(p, 4)) {
        fg_backward_with(y, FG_GRADIENT(.seed = seed, .keep_graph = true));
        return;
    }
    fg_gradients(y, 1, &x, &gradient, FG_GRADIENT(.seed = seed, .keep_graph = true, .differentiable = differentiable));
    see(p, gradient);
    if (differentiable) /* whether it is on the tape, and how it lies, are up to the rules that made it */
        add_value(p, fg_add(fg_scale(y, 0.5), fg_tanh(gradient)));
}

static void overwrite_tensor(fg_tensor x) {
    fg_assign(x, fg_uniform(x.context, FG_F64, fg_shape_of(x), 0.2, 0.6));
}

static void overwrite(program *p) {
    static const char *const members[] = {"weight", "bias", "running_mean", "running_var"};
    if (!p->writes)
        return;
    const int kind = below(p, COUNT(kinds));
    fg_module *owner = layer(p, kinds[kind]);
    const fg_tensor member = fg_module_tensor(owner, members[below(p, kind == 4 ? 4 : 2)]);
    overwrite_tensor(one_in(p, 3) ? member : any_value(p));
}

/* No version counts such a write, so a backward pass that reads the old values would be wrong either way. */
static void write_through_pointer(program *p) {
    if (!p->no_passes || p->replayed || fg_is_cuda(p->fg))
        return;
    if (p->pointer) {
        *p->pointer += 1;
        return;
    }
    p->exposed = fg_keep(fg_module_tensor(layer(p, one_in(p, 2) ? "norm" : "dense"), "bias"));
    p->pointer = fg_mutable_data(p->exposed, FG_F64, FG_ROW_MAJOR);
}

static void switch_something(program *p) {
    const int which = below(p, 5);
    const fg_tensor x = any_value(p);
    if (which == 0)
        fg_set_recording(p->fg, !one_in(p, 2));
    else if (which == 1)
        fg_set_frozen(fg_module_find(p->net, kinds[below(p, COUNT(kinds) - !p->writes)]), one_in(p, 2));
    else if (which == 2 && !fg_requires_grad(x))
        p->kept[p->kept_count++] = fg_keep(fg_require_grad(x));
    else if (which == 3 && !p->replayed)
        fg_synchronize(p->fg);
    else if (which == 4 && p->value_count > 2) { /* lets go of the value before the last */
        fg_release(p->values[p->value_count - 2]);
        p->value_count--;
        p->values[p->value_count - 1] = p->values[p->value_count];
    }
}

static fg_tensor forward(fg_module *self, fg_tensor x, void *user) {
    (void)self;
    static void (*const ops[])(program *) = {convolve, normalise, activate, combine, gate, pool};
    static void (*const others[])(program *) = {
        read_value, read_statistics, keep, hook, differentiate, overwrite, switch_something, write_through_pointer};
    program *p = user;
    add_value(p, fg_scale(x, 1));
    int op = p->inverted ? 0 : below(p, COUNT(ops));
    for (int actions = 4 + below(p, MOST_ACTIONS - 4); actions > 0; actions--) {
        if (one_in(p, p->inverted ? 5 : 3)) {
            others[below(p, COUNT(others))](p);
            continue;
        }
        ops[op](p);
        /* Mostly as in a network: by each op, those that usually follow it */
        static const int usual[][5] = {{1, 1, 1, 1, 5}, {2, 2, 3, 4, 5}, {0, 0, 0, 4, 5},
                                       {2, 2, 2, 2, 0}, {0, 0, 3, 3, 4}, {1, 1, 1, 0, 2}};
        if (p->inverted && !one_in(p, 8))
            op = (op + 1) % 3;
        else
            op = one_in(p, 4) ? below(p, COUNT(ops)) : usual[op][below(p, 5)];
    }
    fg_set_recording(p->fg, true);
    return operand(p);
}

/* ---- Around it ---- */

static void see_member(const char *path, fg_tensor x, fg_tensor_role role, void *p) {
    (void)path;
    if (role == FG_PARAMETER)
        see_gradient(p, x);
    else
        see(p, x);
}

static void count_fusions(const fg_node_info *node, void *user) {
    program *p = user;
    p->fused_nodes += node->fused;
    p->expansions += strcmp(node->op, "conv2d_1x1_depthwise") == 0;
    p->undone_nodes += strcmp(node->op, "identity") == 0;
}

/* Returns all that it has seen. */
static fg_tensor run_once(const fg_tensor in[], void *user) {
    program *p = user;
    p->random = p->seed * UINT64_C(0x9E3779B97F4A7C15);
    p->value_count = p->kept_count = p->sight_count = p->convolutions = 0;
    p->writes = one_in(p, 3);
    const fg_tensor x = one_in(p, 4) ? in[0] : fg_require_grad(fg_detach(in[0])), y = fg_forward(p->net, x);
    fg_walk_tape(p->fg, count_fusions, p);
    see(p, y);
    fg_tensor loss = fg_sum(fg_mul(y, noise_like(y)));
    for (int i = 0; i < p->kept_count; i++)
        if (one_in(p, 3))
            loss = fg_add(loss, fg_sum(fg_tanh(p->kept[i])));
    for (int i = 0; i < p->kept_count; i++) {
        fg_tensor gradient;
        const int what = below(p, 4);
        if (what == 0 && fg_requires_grad(p->kept[i]))
            fg_set_hook(p->kept[i], halve, NULL);
        else if (what == 1 && p->writes)
            overwrite_tensor(p->kept[i]);
        else if (fg_requires_grad(p->kept[i]) && fg_requires_grad(loss) && !p->no_passes &&
                 fg_gradients(loss, 1, &p->kept[i], &gradient, FG_GRADIENT(.keep_graph = true)) == FG_OK)
            see(p, gradient);
    }
    if (fg_requires_grad(loss) && !p->no_passes)
        fg_backward_with(loss, NULL);
    see_gradient(p, x);
    for (int i = 0; i < p->kept_count; i++) {
        see(p, p->kept[i]);
        see_gradient(p, p->kept[i]);
        fg_release(p->kept[i]);
    }
    fg_module_visit(p->net, see_member, p);
    fg_set_frozen(p->net, false);
    const fg_tensor all = fg_concat((size_t)p->sight_count, p->sights, 0);
    for (int i = 0; i < p->sight_count; i++)
        fg_release(p->sights[i]);
    return all;
}

static fg_module *new_net(program *p) {
    fg_context *fg = p->fg;
    fg_module *net = fg_nn_module(fg, FG_MODULE(.forward = forward, .user = p));
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .padding = 1);
    const int channels = (int)p->shape.dims[1], width = (int)p->shape.dims[p->shape.rank - 1];
    for (size_t kind = 0; kind < COUNT(kinds); kind++) {
        fg_module *layers = fg_nn_append(net, kinds[kind], fg_nn_sequential(fg));
        for (int i = 0; i < LAYERS; i++) {
            fg_module *next = kind == 0   ? fg_nn_conv2d(fg, channels, channels, FG_WITH_BIAS, window)
                              : kind == 1 ? fg_nn_conv2d(fg, channels, channels, FG_WITH_BIAS, FG_WINDOW(.kernel = 1))
                              : kind == 2 ? fg_nn_depthwise(fg, channels, FG_WITH_BIAS, window)
                              : kind == 3 ? fg_nn_linear(fg, width, width, FG_WITH_BIAS)
                                          : fg_nn_batch_norm(fg, channels, FG_BATCH_NORM(.epsilon = 0.01));
            fg_nn_append(layers, NULL, next);
            overwrite_tensor(fg_module_tensor(next, "bias"));
            fg_set_training(next, i > 0);
        }
    }
    return net;
}

/* What the program saw, from malloc; NULL if it failed, and then the context has the error. */
static double *run(program *p, bool fused) {
    fg_context *fg = p->fg;
    const fg_scope scope = fg_scope_begin(fg);
    fg_set_fusion(fg, fused);
    fg_set_random_state(fg, (fg_random_state){p->seed, 0});
    p->shape = shapes[p->seed % 2 ? 0 : 1 + p->seed / 2 % (COUNT(shapes) - 1)];
    p->net = new_net(p);
    fg_tensor x = fg_randn(fg, FG_F64, p->shape), seen = FG_NONE;
    fg_step *step = fg_step_new(fg, run_once, p);
    for (int i = 0; i < (p->replayed ? 3 : 1); i++) /* the third is the first replay after the capture */
        seen = p->replayed ? fg_step_run(step, 1, &x) : run_once(&x, p);
    const size_t bytes = fg_error(fg) ? 0 : (size_t)fg_numel(seen) * sizeof(double);
    double *values = bytes ? malloc(bytes) : NULL;
    fg_read(seen, FG_F64, values, bytes);
    fg_step_free(step);
    fg_module_free(p->net);
    fg_release(p->exposed);
    fg_scope_end(scope);
    return values;
}

typedef struct {
    int compared, with_passes, fused, undone, expansions;
} tally;

static void expect_same_sights(const program *p, const double *fused, const double *unfused) {
    for (int sight = 0; sight < p->sight_count; fused += p->lengths[sight], unfused += p->lengths[sight++]) {
        double largest = 1, gap = 0;
        for (int64_t i = 0; i < p->lengths[sight]; i++) {
            largest = fmax(largest, fabs(unfused[i]));
            gap = fabs(fused[i] - unfused[i]) <= gap ? gap : fabs(fused[i] - unfused[i]);
            if (isnan(gap))
                break;
        }
        if (!(gap <= 1e-9 * largest)) {
            cr_expect_fail("program %lu: sight %d is off by %g of %g", (unsigned long)p->seed, sight, gap, largest);
            return;
        }
    }
}

static void compare(fg_context *fg, uint64_t seed, program plain, tally *count) {
    plain.seed = seed, plain.no_passes = seed % 7 == 0, plain.fg = fg;
    program fused = plain;
    double *expected = run(&plain, false);
    if (!expected) { /* backward needs what it has overwritten; a fused node may not, so only forward is compared */
        expect_error(fg, FG_INVALID, "overwritten");
        fused.no_passes = true;
        plain = fused;
        expected = run(&plain, false);
    }
    double *seen = run(&fused, true);
    cr_expect(expected && seen, "program %lu: %s", (unsigned long)seed, fg_error_message(fg));
    fg_clear_error(fg);
    cr_expect_eq(fused.sight_count, plain.sight_count, "program %lu", (unsigned long)seed);
    if (expected && seen && fused.sight_count == plain.sight_count)
        expect_same_sights(&plain, seen, expected);
    cr_expect_eq(fg_memory(fg, FG_BYTES_LIVE), 0, "program %lu leaks", (unsigned long)seed);
    count->compared++;
    count->with_passes += !fused.no_passes;
    count->fused += fused.fused_nodes > plain.fused_nodes;
    count->undone += fused.undone_nodes > 0;
    count->expansions += fused.expansions > 0;
    free(expected);
    free(seen);
}

static void compare_many(const fg_context *beside, const program *kind, int sample) {
    const char *setting = getenv("FG_TEST_PROGRAMS");
    const int programs = setting ? (int)strtol(setting, NULL, 10) : sample;
    fg_context *fg = open_beside(beside, FG_CONTEXT(.precision = FG_DOUBLE, .threads = 1));
    tally count = {0};
    for (int seed = 1; seed <= programs; seed++)
        compare(fg, (uint64_t)seed, *kind, &count);
    if (setting)
        fprintf(
            stderr,
            "%d programs: %d with backward passes, %d end with fusions, %d with fusions undone, %d with expansions\n",
            count.compared, count.with_passes, count.fused, count.undone, count.expansions);
    cr_expect(count.with_passes > programs / 2 && count.fused > programs / 3 && count.undone > programs / 20);
    cr_expect(!kind->inverted || count.expansions > programs / 20);
    close_context(fg);
}

DeviceSuite(programs);

DeviceTest(programs, fused_equals_unfused) {
    compare_many(fg, &(program){0}, fg_is_cuda(fg) ? 100 : 600);
}

DeviceTest(programs, fused_equals_unfused_in_a_replayed_step) {
    compare_many(fg, &(program){.replayed = true}, 100);
}

/* At these sizes, only the reference kernels leave an expanded tensor unstored. */
Test(programs, fused_equals_unfused_in_inverted_residuals) {
    cr_assert_eq(setenv("FG_CPU_ISA", "reference", 1), 0);
    fg_context *fg = open_device("cpu");
    compare_many(fg, &(program){.inverted = true}, 600);
    close_context(fg);
}
