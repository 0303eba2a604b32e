/* The chains of ops that one kernel computes. A new pattern is a row of the table, and the kernel that it runs. */
#include "call.h"
#include "kernels/conv.h"
#include "ops/op.h"
#include "ops/window/expansion.h"
#include "ops/window/pool.h"

typedef struct {
    fgi_op_kind kind;
    bool optional;
} step;

struct fgi_pattern {
    step steps[FGI_LONGEST_CHAIN];        /* the last op first */
    bool (*fits)(const fgi_chain *chain); /* or NULL */
    fg_measured (*run)(const fgi_chain *chain, const fg_running_options *measure);
};

/* ---- A chain that starts with a norm, which gates, a sum and an activation may follow ---- */

enum { MOST_GATES = 2 }; /* a layer scale, and drop-path's mask */

typedef struct {
    const fgi_call *call;              /* NULL if the chain has no norm */
    const fgi_call *gates[MOST_GATES]; /* these, or NULL, have the factors as their second operands, */
    const fgi_call *sum;               /* and this the residual */
    const fgi_call *last_step;         /* the activation, or else the norm */
    fgi_norm_attrs attrs;
    bool is_bare;    /* the norm itself has no activation, so one may follow */
    bool same_shape; /* its result is not z in another shape */
} normed;

static normed norm_from(fgi_call *const calls[], int length) {
    const fgi_call *first = calls[length - 1];
    if (first->kind != FGI_NORM_OP)
        return (normed){0};
    normed norm = {.call = first, .last_step = first, .attrs = *(const fgi_norm_attrs *)first->attrs};
    norm.is_bare = norm.attrs.activation.kind == FG_IDENTITY;
    norm.same_shape = fgi_same_shape(&first->result->shape, &first->operands[FGI_X]->shape);
    for (int i = 0; i < length; i++)
        if (calls[i]->kind == FGI_ACTIVATION_OP) {
            norm.last_step = calls[i];
            norm.attrs.activation = *(const fgi_activation *)calls[i]->attrs;
        } else if (calls[i]->kind == FGI_GATE_OP) {
            norm.gates[norm.gates[0] != NULL] = calls[i];
        } else if (calls[i]->kind == FGI_ADD_OP) {
            norm.sum = calls[i];
        }
    return norm;
}

static normed norm_of(const fgi_chain *chain) {
    return norm_from(chain->calls, chain->length);
}

static normed shortcut_of(const fgi_chain *chain) {
    return chain->calls[FGI_SHORTCUT] ? norm_from(&chain->calls[FGI_SHORTCUT], 1) : (normed){0};
}

int fgi_length_of_term(fg_tensor x) {
    fgi_call *call = fgi_is_deferred(x) ? fgi_peek(x)->deferred : NULL;
    int gates = 0;
    for (; call && call->kind == FGI_GATE_OP; gates++)
        call = call->operands[0]->deferred;
    const normed norm = call ? norm_from(&call, 1) : (normed){0};
    return norm.is_bare && norm.same_shape ? gates + 1 : 0;
}

static bool is_ncrelu(const normed *norm) {
    return norm->attrs.activation.kind == FG_NCRELU;
}

/* A kernel has room for one activation, after the sum if there is one. */
static bool has_one_activation(const normed *norm) {
    return norm->is_bare || (norm->last_step == norm->call && !norm->sum);
}

/* The product of the chain's gates, or FG_NONE */
static fg_tensor gate_of(const normed *norm) {
    fg_tensor product = FG_NONE, in[FGI_MOST_OPERANDS];
    for (int i = 0; i < MOST_GATES && norm->gates[i]; i++) {
        fgi_operands_of(norm->gates[i], in);
        product = i ? fg_mul(product, in[1]) : in[1];
    }
    return product;
}

/* Alone, a bias or an addition saves nothing, and nor does a norm or a product that no gradient passes. */
static void allow_overwriting(const normed *norm, uint64_t first_node) {
    for (int i = 0; norm->call && i < FGI_NORM_INPUTS; i++)
        if (!norm->call->result->will_require_grad || (norm->attrs.only_bias && i == FGI_NORM_BIAS))
            fgi_copy_on_write(norm->call->operands[i], first_node);
    for (int i = 0; i < MOST_GATES && norm->gates[i]; i++)
        fgi_copy_on_write(norm->gates[i]->operands[1], first_node);
    if (norm->sum && !norm->sum->operands[1]->deferred && !fgi_class_of(norm->attrs.activation.kind).is_clamp)
        fgi_copy_on_write(norm->sum->operands[1], first_node);
}

/* The node is the norm's, whichever layer had the other ops. */
static void take_the_name_of(const fgi_call *norm) {
    memcpy(norm->context->layer, norm->layer, sizeof norm->layer);
    norm->context->deferred_op = norm->name;
}

static bool fits_one_pass(const fgi_chain *chain) {
    const normed norm = norm_of(chain);
    const bool needs_channels = norm.sum || norm.gates[0];
    return has_one_activation(&norm) && (norm.same_shape || !(needs_channels || is_ncrelu(&norm))) &&
           !(needs_channels && is_ncrelu(&norm));
}

static fg_measured run_one_pass(const fgi_chain *chain, const fg_running_options *measure) {
    (void)measure;
    const normed norm = norm_of(chain), shortcut = shortcut_of(chain);
    fg_tensor in[FGI_PASS_INPUTS] = {FG_NONE}, terms[FGI_MOST_OPERANDS];
    fgi_operands_of(norm.call, in);
    if (norm.sum) {
        fgi_operands_of(norm.sum, terms);
        in[FGI_RESIDUAL] = terms[1];
    }
    if (shortcut.call)
        fgi_operands_of(shortcut.call, in + FGI_RESIDUAL);
    in[FGI_GATE] = gate_of(&norm);
    take_the_name_of(norm.call);
    return (fg_measured){.z = fgi_norm_pass(in, &(fgi_pass_attrs){norm.attrs, shortcut.attrs})};
}

static bool fits_pooling(const fgi_chain *chain) {
    const normed norm = norm_of(chain);
    return has_one_activation(&norm) && norm.same_shape && !is_ncrelu(&norm);
}

static fg_measured run_mean(const fgi_chain *chain, const fg_running_options *measure) {
    (void)measure;
    const normed norm = norm_of(chain);
    fg_tensor in[FGI_MOST_OPERANDS];
    fgi_operands_of(norm.call, in);
    return (fg_measured){.z = fgi_norm_mean(in, &norm.attrs, chain->calls[0]->result->shape)};
}

static fg_measured run_max_pool(const fgi_chain *chain, const fg_running_options *measure) {
    const normed norm = norm_of(chain);
    fg_tensor in[FGI_MOST_OPERANDS];
    fgi_operands_of(norm.call ? norm.call : chain->calls[0], in);
    return fgi_fused_max_pool(chain->calls[0]->attrs, in, norm.call ? &norm.attrs : NULL, measure);
}

/* ---- A convolution or a linear op applies a norm as it loads, and a convolution can measure what it stores ---- */

static bool is_1x1(const fgi_conv_attrs *conv) {
    return conv->form.groups == 1 && fgi_is_pointwise(&conv->form.window);
}

static bool takes_ncrelu(const fgi_conv_attrs *conv) {
    return conv->form.groups == 1 && !fgi_is_pointwise(&conv->form.window);
}

static bool fits_on_load(const fgi_chain *chain) {
    const normed norm = norm_of(chain);
    const fgi_call *last = chain->calls[0];
    const fgi_tensor *z = norm.call->operands[FGI_X];
    /* A clamp costs next to nothing, but a smooth activation is not worked out for one reader after another. */
    const bool is_repeated = norm.last_step->loaded && !fgi_class_of(norm.attrs.activation.kind).is_clamp;
    return !is_repeated && has_one_activation(&norm) && (!is_ncrelu(&norm) || takes_ncrelu(last->attrs)) &&
           (!norm.gates[0] || is_1x1(last->attrs)) &&
           z->dtype == last->result->dtype && /* else z must be normalised before it is rounded to 16 bits */
           (last->kind == FGI_LINEAR_OP ? z->shape.rank == 2 : norm.same_shape);
}

/* An NCReLU with no norm before it. Alone it would keep a row-major x row-major, which no convolution reads. */
static bool fits_lone_ncrelu(const fgi_chain *chain) {
    const fgi_call *ncrelu = chain->calls[chain->length - 1], *last = chain->calls[0];
    const fgi_tensor *x = ncrelu->operands[0];
    if (((const fgi_activation *)ncrelu->attrs)->kind != FG_NCRELU || x->shape.rank != 4 ||
        fgi_is_dense(x, fgi_layout_order(4, FG_ROW_MAJOR)) || fgi_count(&x->shape) == 0)
        return false;
    return last == ncrelu ||
           (takes_ncrelu(last->attrs) && !ncrelu->loaded && !x->deferred && x->dtype == last->result->dtype);
}

/* The kernels take an activation only with a norm, so this puts one that changes nothing before a lone NCReLU. */
static fgi_norm_attrs identity_norm(const fgi_call *ncrelu, fg_tensor in[FGI_NORM_INPUTS]) {
    fgi_operands_of(ncrelu, in);
    const fg_dtype wide = fgi_wide_type(ncrelu->result->dtype);
    const fg_shape vector = FG_SHAPE(ncrelu->operands[0]->shape.dims[1]);
    in[FGI_NORM_MEAN] = in[FGI_NORM_BIAS] = fg_full(ncrelu->context, wide, vector, 0);
    in[FGI_NORM_VARIANCE] = in[FGI_NORM_WEIGHT] = fg_full(ncrelu->context, wide, vector, 1);
    return (fgi_norm_attrs){.activation.kind = FG_NCRELU, .only_bias = true};
}

/* A convolution, with the norm that it reads through, and measuring if `measure` is set */
static fgi_conv_attrs conv_of(const fgi_chain *chain, const fg_running_options *measure) {
    const normed norm = norm_of(chain);
    fgi_conv_attrs conv = *(const fgi_conv_attrs *)chain->calls[0]->attrs;
    conv.has_norm = chain->length > 1;
    conv.norm = norm.attrs;
    conv.measures = measure != NULL;
    if (measure)
        conv.running = *measure;
    return conv;
}

static fg_measured run_convolution(const fgi_chain *chain, const fg_running_options *measure) {
    const normed norm = norm_of(chain);
    fgi_conv_attrs conv = conv_of(chain, measure);
    fg_tensor own[FGI_MOST_OPERANDS], input[FGI_MOST_OPERANDS] = {FG_NONE};
    fgi_operands_of(chain->calls[0], own);
    input[FGI_X] = own[0];
    if (norm.call)
        fgi_operands_of(norm.call, input);
    else if (conv.has_norm)
        conv.norm = identity_norm(chain->calls[1], input);
    return fgi_convolve(&conv, input, gate_of(&norm), own[1], own[2]);
}

static bool has_bias(const fgi_chain *chain) {
    return chain->calls[0]->operands[2] != NULL;
}

/* ---- Two such convolutions, the norm between which has not measured the first one's result ---- */

/* The calls from the last back to the nearest norm */
static fgi_chain later_half(const fgi_chain *chain) {
    fgi_chain half = *chain;
    half.length = chain->calls[1]->kind == FGI_NORM_OP ? 2 : 3;
    return half;
}

/* No bias and no gate; and its input is in memory, or else a norm that it can apply. */
static bool is_plain(const fgi_chain *chain) {
    const normed norm = norm_of(chain);
    return !has_bias(chain) && !norm.gates[0] &&
           (norm.call ? fits_on_load(chain) : !chain->calls[0]->operands[0]->deferred);
}

bool fgi_may_start_expansion(fgi_call *call) {
    /* The node saves more than the separate ops would with a frozen weight. */
    if (call->kind != FGI_CONV_OP || !is_1x1(call->attrs) || (call->recording && !fgi_requires_grad(call->operands[1])))
        return false;
    const fgi_chain chain = fgi_match(call);
    const fgi_conv_attrs expand = conv_of(&chain, NULL);
    return is_plain(&chain) && fgi_fuses_expansion(call->context, &expand, NULL);
}

static bool fits_expansion(const fgi_chain *chain) {
    const fgi_chain later = later_half(chain);
    fgi_call *first = chain->calls[later.length];
    const normed middle = norm_of(&later);
    const fgi_conv_attrs depthwise = conv_of(&later, NULL);
    if (depthwise.form.groups == 1 || !fgi_is_unmeasured(middle.call) || !is_plain(&later) ||
        !fgi_may_start_expansion(first))
        return false;
    const fgi_chain earlier = fgi_match(first);
    const fgi_conv_attrs expand = conv_of(&earlier, NULL);
    return fgi_fuses_expansion(first->context, &expand, &depthwise);
}

static fg_measured run_expansion(const fgi_chain *chain, const fg_running_options *measure) {
    const fgi_chain later = later_half(chain), earlier = fgi_match(chain->calls[later.length]);
    const fgi_call *middle = norm_of(&later).call, *first = earlier.calls[0], *input = norm_of(&earlier).call;
    fg_context *fg = first->context;
    fg_tensor in[FGI_EXPANSION_INPUTS] = {FG_NONE}, own[FGI_MOST_OPERANDS];
    fgi_operands_of(first, own);
    in[FGI_X] = own[0];
    if (input)
        fgi_operands_of(input, in);
    in[FGI_EXPAND_WEIGHT] = own[1];
    fgi_operands_so_far(middle, own);
    in[FGI_GAMMA] = own[FGI_NORM_WEIGHT];
    in[FGI_BETA] = own[FGI_NORM_BIAS];
    fgi_operands_of(later.calls[0], own);
    in[FGI_DEPTHWISE_WEIGHT] = own[1];

    const uint64_t first_node = fg->tape.nodes_made;
    const fgi_update_owed update = fgi_begin_update(middle);
    const fgi_expansion_attrs attrs = {conv_of(&earlier, &update.running), conv_of(&later, measure)};
    const fg_measured z = fgi_expand_depthwise(&attrs, in);
    fgi_end_update(fg, &update);
    if (!(input ? earlier.calls[1]->result->will_require_grad : fgi_requires_grad(first->operands[0])))
        fgi_copy_on_write(first->operands[1], first_node); /* alone, it saves its weight only for dx */
    return z;
}

/* ---- The table. A chain of one op waits for what follows; longer rows come first. ---- */

// clang-format off
#define ONE(op) {FGI_##op##_OP, false}
#define MAYBE(op) {FGI_##op##_OP, true}
static const fgi_pattern patterns[] = {
    {{ONE(CONV), MAYBE(ACTIVATION), ONE(NORM), ONE(CONV), MAYBE(ACTIVATION), MAYBE(NORM)},
                                                                            fits_expansion,   run_expansion},
    {{ONE(CONV), MAYBE(GATE), MAYBE(ACTIVATION), ONE(NORM)},                fits_on_load,     run_convolution},
    {{ONE(LINEAR), MAYBE(ACTIVATION), ONE(NORM)},                           fits_on_load,     run_convolution},
    {{ONE(MEAN), MAYBE(ACTIVATION), ONE(NORM)},                             fits_pooling,     run_mean},
    {{ONE(MAX_POOL), MAYBE(ACTIVATION), ONE(NORM)},                         fits_pooling,     run_max_pool},
    {{MAYBE(ACTIVATION), ONE(ADD), MAYBE(GATE), MAYBE(GATE), ONE(NORM)},    fits_one_pass,    run_one_pass},
    {{MAYBE(GATE), MAYBE(GATE), MAYBE(ACTIVATION), ONE(NORM)},              fits_one_pass,    run_one_pass},
    {{MAYBE(CONV), ONE(ACTIVATION)},                                        fits_lone_ncrelu, run_convolution},
    {{ONE(CONV)},                                                           NULL,             run_convolution},
    {{ONE(MAX_POOL)},                                                       NULL,             run_max_pool},
    {{ONE(LINEAR)},                                                         has_bias,         run_convolution},
};
// clang-format on

/* The calls that a pattern takes, back from the last; a chain with no pattern if one is missing. */
static fgi_chain follow(const fgi_pattern *pattern, fgi_call *last) {
    fgi_chain chain = {.pattern = pattern};
    fgi_call *call = last;
    for (const step *next = pattern->steps; next < pattern->steps + FGI_LONGEST_CHAIN && next->kind; next++) {
        if (call && call->kind == next->kind && call->recording == last->recording) {
            chain.calls[chain.length++] = call;
            if (call->kind == FGI_ADD_OP)
                chain.calls[FGI_SHORTCUT] = call->operands[1]->deferred;
            call = call->operands[0]->deferred;
        } else if (!next->optional) {
            return (fgi_chain){0};
        }
    }
    return chain;
}

fgi_chain fgi_match(fgi_call *last) {
    for (const fgi_pattern *pattern = patterns; pattern < patterns + sizeof patterns / sizeof *patterns; pattern++) {
        const fgi_chain chain = follow(pattern, last);
        if (chain.pattern && (!pattern->fits || pattern->fits(&chain)))
            return chain;
    }
    return (fgi_chain){0};
}

fg_measured fgi_run_chain(const fgi_chain *chain, const fg_running_options *measure) {
    const uint64_t first_node = chain->calls[0]->context->tape.nodes_made;
    const fg_measured out = chain->pattern->run(chain, measure);
    const normed norm = norm_of(chain), shortcut = shortcut_of(chain);
    allow_overwriting(&norm, first_node);
    allow_overwriting(&shortcut, first_node);
    const fgi_call *first = chain->calls[chain->length - 1];
    if (first->kind == FGI_ACTIVATION_OP && !first->result->will_require_grad)
        fgi_copy_on_write(first->operands[0], first_node);
    return out;
}

/* ---- A bias is a norm with mean 0, variance 1 and weight 1, so the patterns above serve it too ---- */

void fgi_split_bias(fgi_tensor *x, bool even_if_none) {
    fgi_call *call = x->deferred;
    fg_context *fg = x->context;
    if ((call->kind != FGI_CONV_OP && call->kind != FGI_LINEAR_OP) || !(call->operands[2] || even_if_none) ||
        fg->status != FG_OK)
        return;
    fgi_present present;
    fgi_enter_call(call, &present);
    fg_tensor in[FGI_MOST_OPERANDS];
    fgi_operands_of(call, in);
    const fg_dtype wide = fgi_wide_type(x->dtype);
    const fg_shape vector = FG_SHAPE(fg_shape_of(in[1]).dims[0]);
    const fg_tensor zeros = fg_full(fg, wide, vector, 0), ones = fg_full(fg, wide, vector, 1);
    const fg_tensor bias = fgi_given(in[2]) ? in[2] : zeros;

    fgi_conv_attrs conv = *(const fgi_conv_attrs *)call->attrs;
    if (call->kind == FGI_LINEAR_OP)
        conv.shape = FG_SHAPE(conv.form.window.batch, fg_numel(bias));
    fgi_request request = fgi_conv_request(&conv, in[0], in[1], FG_NONE);
    fgi_tensor *z = fgi_new_deferred(&request);
    if (z)
        fgi_compute(z);

    const fgi_norm_attrs attrs = {.epsilon = 0, .only_bias = true};
    request = fgi_norm_request(call->name, (const fg_tensor[]){fgi_handle(fg, z), zeros, ones, ones, fgi_as_wide(bias)},
                               &attrs);
    fgi_call_new(&request, x);
    if (x->deferred != call)
        fgi_call_free(call);
    fgi_leave_call(&present);
}
