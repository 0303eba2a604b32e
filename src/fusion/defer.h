/* Deferred tensors: how an op offers itself for fusion.
 *
 * While fg_forward runs, an op that takes part in a pattern (patterns.c) checks its arguments and returns a tensor with
 * a shape and a type, but no values. A later op may extend that chain of calls. Whatever else needs the values has
 * them computed, once, by the kernel of the longest pattern that matches. */
#ifndef FGI_FUSION_DEFER_H
#define FGI_FUSION_DEFER_H

#include "tensor/tensor.h"

/* The ops that patterns are made of, with their operands and attrs. A chain runs through operand 0. */
typedef enum {
    FGI_NO_OP,
    FGI_CONV_OP,       /* x, weight, bias; fgi_conv_attrs */
    FGI_LINEAR_OP,     /* the same */
    FGI_NORM_OP,       /* z, mean, variance, weight, bias; fgi_norm_attrs */
    FGI_ACTIVATION_OP, /* x; fgi_activation, which may be FG_NCRELU */
    FGI_ADD_OP,        /* two terms of one shape and type */
    FGI_GATE_OP,       /* x [N,C,...], and a factor of its type that is the same for all pixels of an image */
    FGI_MEAN_OP,       /* x [N,C,...], averaged over its pixels */
    FGI_MAX_POOL_OP,   /* x; fgi_window */
} fgi_op_kind;

enum { FGI_MOST_OPERANDS = 5 };

/* An op's call, with its arguments checked */
typedef struct {
    fgi_op_kind kind;
    const char *name;                                          /* a literal, for messages */
    fg_tensor (*run)(const fg_tensor in[], const void *attrs); /* the op by itself */
    fg_tensor in[FGI_MOST_OPERANDS];
    const void *attrs;
    size_t attrs_size;
    fg_dtype dtype; /* of the result, as `run` makes it */
    fg_shape shape;
    fg_layout layout;
} fgi_request;

/* Returns a deferred tensor if the request matches a pattern, and else runs it. */
fg_tensor fgi_defer(const fgi_request *request);

static inline bool fgi_is_deferred(fg_tensor x) {
    const fgi_tensor *tensor = fgi_peek(x);
    return tensor && tensor->deferred;
}

/* The calls that x brings to a sum: a deferred norm with no activation yet, and gates on that. 0 if x is no such. */
int fgi_length_of_term(fg_tensor x);

/* If x is a deferred convolution or max pool, computes it along with its moments, and is true. running has been
 * checked. */
bool fgi_measure_deferred(fg_tensor x, const fg_running_options *running, fg_measured *measured);

/* Is x a deferred convolution that may never have to be stored? Then a batch norm of it need not measure it yet. */
bool fgi_norm_may_wait(fg_tensor x);
/* Defers such a norm, whose request has no mean and no variance. FG_NONE if it must measure at once after all. */
fg_tensor fgi_defer_unmeasured(const fgi_request *norm, const fg_running_options *running);

/* ---- For those who run modules ---- */

/* Forgets the fusions that nobody can ask to undo any more, and so frees their operands. */
void fgi_sweep_calls(fg_context *fg);
/* A leaf is frozen or thawed, and an error keeps the calls that read it from going first. They will fail if run. */
void fgi_outdate_readers(const fgi_tensor *leaf);
/* Leaves nothing to do for the calls from number `first` on: each tensor that has a handle is computed, and no fused
 * node bypasses it. */
void fgi_finish_calls(fg_context *fg, uint64_t first);

#endif
