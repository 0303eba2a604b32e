/* Whole networks: fused against unfused, a GPU against the CPU, and the same bits twice. */
#include "support.h"

#include <string.h>

DeviceSuite(models);

typedef struct {
    fg_module *net;
    fg_tensor logits;
} trained;

/* One forward and backward pass in a new context, from the weights and images that its seed gives. */
static trained one_pass(fg_context *fg, const char *model, bool fused) {
    fg_set_fusion(fg, fused);
    trained t = {.net = fg_model_new(fg, model, 3, 5)};
    const int size = strncmp(model, "dirac", 5) == 0 ? 8 : 33;
    t.logits = fg_forward(t.net, fg_randn(fg, fg_default_dtype(fg), FG_SHAPE(2, 3, size, size)));
    fg_backward(fg_cross_entropy(t.logits, i64(fg, FG_SHAPE(2), 4, 1), NULL));
    return t;
}

typedef struct {
    const char *model;
    fg_module *expected;
    double share;
} agreement;

static void expect_same_tensor(const char *path, fg_tensor x, fg_tensor_role role, void *user) {
    const agreement *a = user;
    fg_tensor expected = fg_module_tensor(a->expected, path);
    if (role == FG_PARAMETER)
        x = fg_grad(x), expected = fg_grad(expected);
    /* A bias in front of a batch norm has no gradient but rounding errors. */
    if (a->share > 0 && fg_item(fg_sum(fg_abs(fg_cast(expected, FG_F64)))) < 1e-9)
        return;
    const char *difference = tensors_differ(x, expected, a->share);
    cr_expect(!difference, "%s, %s: %s", a->model, path, difference);
}

static void expect_agreement(const char *model, fg_context *fg, fg_context *other, bool other_is_fused, double share) {
    const trained got = one_pass(fg, model, true), expected = one_pass(other, model, other_is_fused);
    expect_close_within(got.logits, expected.logits, share);
    fg_module_visit(got.net, expect_same_tensor, &(agreement){model, expected.net, share});
    close_context(fg);
    close_context(other);
}

/* Between them these have every kind of block. */
static const char *const models[] = {"mobilenet-small", "diracnet-16-1", "rednet26"};

DeviceTest(models, fused_equals_the_cpus_unfused_in_f64) {
    const fg_context_options *options = FG_CONTEXT(.precision = FG_DOUBLE, .seed = 3);
    for (size_t i = 0; i < COUNT(models); i++)
        expect_agreement(models[i], open_beside(fg, options), open_context(options), false, 1e-7);
}

DeviceTest(models, the_same_seed_gives_the_same_bits) {
    const fg_context_options *options =
        FG_CONTEXT(.precision = fg_is_cuda(fg) ? FG_MIXED_BF16 : FG_SINGLE, .threads = 2);
    for (size_t i = 0; i < COUNT(models); i++)
        expect_agreement(models[i], open_beside(fg, options), open_beside(fg, options), true, 0);
}
