/* Writes the pages that page.py opens, into the working folder. */
#include "cases.h"
#include <fusegrad.h>
#include <math.h>
#include <stdlib.h>

static fg_tensor variable(fg_context *fg, const char *name, double value) {
    return fg_require_grad(fg_set_name(fg_full(fg, FG_F64, FG_SCALAR, value), name));
}

/* y = w x + x, and loss = y y: one tensor with two readers, and one that a reader takes twice */
static void scalars(fg_context *fg) {
    const fg_tensor w = variable(fg, "w", 3), x = variable(fg, "x", 2);
    fg_exp(w); /* on the tape, but no part of the loss */
    const fg_tensor y = fg_set_name(fg_add(fg_mul(w, x), x), "y");
    fg_backward(fg_set_name(fg_mul(y, y), "loss"));
    fg_backward(fg_sqrt(w)); /* the page is of the first pass */
}

static void block(fg_context *fg) {
    fg_module *net = fg_nn_sequential(fg), *branch = fg_nn_sequential(fg);
    fg_nn_append(net, "stem", fg_nn_conv2d(fg, 1, 4, FG_NO_BIAS, FG_WINDOW(.kernel = 3)));
    fg_nn_append(net, "stem_bn", fg_nn_batch_norm(fg, 4, NULL));
    fg_nn_append(net, "stem_act", fg_nn_relu(fg));
    fg_nn_append(branch, "depthwise", fg_nn_depthwise(fg, 4, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .padding = 1)));
    fg_nn_append(branch, "bn", fg_nn_batch_norm(fg, 4, NULL));
    fg_nn_append(branch, "act", fg_nn_relu6(fg));
    fg_nn_append(branch, "pointwise", fg_nn_conv2d(fg, 4, 4, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(branch, "bn2", fg_nn_batch_norm(fg, 4, NULL));
    fg_nn_append(net, "block", fg_nn_residual(fg, branch, NULL, FG_RELU));
    fg_nn_append(net, "head", fg_nn_conv2d(fg, 4, 4, FG_WITH_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(net, "head_act", fg_nn_function(fg, "silu", fg_silu));
    const fg_tensor y = fg_forward(net, fg_set_name(fg_randn(fg, FG_F32, FG_SHAPE(2, 1, 18, 18)), "images"));
    const fg_tensor loss = fg_mean(fg_pow(y, 2));
    printf("%zu\n", fg_memory(fg, FG_BYTES_SAVED));
    fg_backward(loss);
}

static fg_tensor ncrelu_and_gate(fg_module *self, fg_tensor x, void *user) {
    (void)self, (void)user;
    const fg_tensor weight = fg_randn(x.context, FG_F32, FG_SHAPE(2, 4, 3, 3));
    const fg_tensor y = fg_conv2d(fg_ncrelu(fg_max_pool2d(x, FG_WINDOW(.kernel = 2))), weight, FG_NONE, NULL);
    return fg_mul(y, fg_randn(x.context, FG_F32, FG_SHAPE(2, 2, 1, 1)));
}

/* Two chains that fusion gives a norm which changes nothing */
static void no_norm(fg_context *fg) {
    const fg_tensor x = fg_require_grad(fg_randn(fg, FG_F32, FG_SHAPE(2, 2, 8, 8)));
    fg_backward(fg_sum(fg_forward(fg_nn_module(fg, FG_MODULE(.forward = ncrelu_and_gate)), x)));
}

/* On a CPU only the reference kernels fuse this, so it has a context of its own. */
static fg_status expansion(void) {
    setenv("FG_CPU_ISA", "reference", 1);
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu"));
    fg_record_page(fg, "expansion.html");
    fg_module *net = fg_nn_sequential(fg);
    fg_nn_append(net, "expand", fg_nn_conv2d(fg, 2, 6, FG_NO_BIAS, FG_WINDOW(.kernel = 1)));
    fg_nn_append(net, "bn", fg_nn_batch_norm(fg, 6, NULL));
    fg_nn_append(net, "act", fg_nn_relu6(fg));
    fg_nn_append(net, "depthwise", fg_nn_depthwise(fg, 6, FG_NO_BIAS, FG_WINDOW(.kernel = 3)));
    fg_backward(fg_sum(fg_forward(net, fg_randn(fg, FG_F32, FG_SHAPE(2, 2, 4, 4)))));
    return fg_close(fg);
}

static void mobilenet(fg_context *fg) {
    const fg_tensor images = fg_set_name(fg_randn(fg, FG_F32, FG_SHAPE(2, 3, 224, 224)), "images");
    const fg_tensor labels = fg_set_name(fg_full(fg, FG_I64, FG_SHAPE(2), 3), "labels");
    fg_backward(fg_cross_entropy(fg_forward(fg_model_new(fg, "mobilenet", 3, 1000), images), labels, NULL));
}

static void long_chain(fg_context *fg) {
    fg_tensor x = variable(fg, "x", 0);
    for (int i = 0; i < 5000; i++)
        x = fg_add_scalar(x, 1);
    fg_backward(x);
}

#define MARKUP "</script><!--<img src=x onerror=\"document.title='run'\">&amp;\\{{x}}"

static void pass_on(fg_node *node, const fg_tensor in[], fg_tensor out[], const void *attrs) {
    (void)node, (void)attrs;
    out[0] = in[0];
}

static void give_a_scalar(fg_node *node, const fg_tensor grad[], fg_tensor grad_in[], const void *attrs) {
    (void)node, (void)attrs;
    grad_in[0] = fg_sum(grad[0]);
}

static int describe(const void *attrs, fg_attribute attributes[FG_MAX_ATTRIBUTES]) {
    (void)attrs;
    attributes[0] = (fg_attribute){.name = "backward", .word = "dx = <b>g</b>"};
    return 1;
}

/* Markup in every name, values that JSON has no numbers for, a tensor too large to read whole, and a rule that fails */
static void odd(fg_context *fg) {
    static const fg_op op = FG_OP(.name = MARKUP, .forward = pass_on, .backward = give_a_scalar, .describe = describe);
    const double values[] = {NAN, -INFINITY, 1};
    const fg_tensor x =
        fg_require_grad(fg_set_name(fg_from_data(fg, FG_F64, FG_SHAPE(3), values, sizeof values), MARKUP));
    const fg_tensor wide = fg_broadcast_to(fg_apply(&op, 1, &x, NULL), FG_SHAPE(400000, 3));
    fg_tensor parts[40];
    for (int i = 0; i < 40; i++)
        parts[i] = fg_slice(wide, 0, 0, i % 2, 1);
    if (fg_backward_with(fg_sum(fg_concat(40, parts, 0)), NULL) == FG_INVALID)
        fg_clear_error(fg);
}

/* A loss that is NaN, from a tensor whose name is too wide for its box */
static void not_finite(fg_context *fg) {
    const fg_tensor x = fg_set_name(fg_full(fg, FG_F32, FG_SHAPE(8, 8), 1), "WWWWWWWWWWWWWWWWWWWW😀😀😀😀😀😀😀😀😀😀");
    if (fg_backward(fg_sum(fg_log(fg_neg(fg_require_grad(x))))) == FG_INVALID)
        fg_clear_error(fg);
}

static fg_tensor twice(fg_tensor gradient, void *user) {
    (void)user;
    return fg_scale(gradient, 2);
}

/* The second pass of a second derivative, whose ops have run before its page is asked for */
static void second_order(fg_context *fg) {
    const fg_tensor x = variable(fg, "x", 2);
    fg_tensor slope;
    fg_gradients(fg_mul(fg_mul(x, x), x), 1, &x, &slope, FG_GRADIENT(.differentiable = true));
    fg_record_page(fg, "second.html");
    fg_backward(fg_set_hook(fg_neg(slope), twice, NULL));
}

/* A trace of the first and second backward pass of every small case, which names the ops that a page can meet */
static void trace_cases(fg_context *fg) {
    FILE *trace = fopen("cases.txt", "w");
    fg_set_trace(fg, trace);
    char text[CASE_TEXT];
    op_case c;
    for (size_t i = 0; case_at(CASES_SMALL, i, text) && case_parse(text, &c); i++)
        case_gradcheck(fg, &c, *FG_GRADCHECK(.order = 2, .fast = true));
    fg_set_trace(fg, NULL);
    if (trace)
        fclose(trace);
}

int main(void) {
    static const struct {
        const char *path;
        void (*run)(fg_context *fg);
    } pages[] = {{"scalars.html", scalars},    {"block.html", block},     {"mobilenet.html", mobilenet},
                 {"long.html", long_chain},    {"odd.html", odd},         {"nan.html", not_finite},
                 {"first.html", second_order}, {"no-norm.html", no_norm}, {NULL, trace_cases}};
    int failures = 0;
    for (size_t i = 0; i < sizeof pages / sizeof *pages; i++) {
        fg_context *fg = fg_open(NULL);
        fg_record_page(fg, pages[i].path);
        pages[i].run(fg);
        failures += fg_close(fg) != FG_OK;
    }
    return failures + (expansion() != FG_OK);
}
