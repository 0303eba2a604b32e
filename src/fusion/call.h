/* A call of an op that may still have to run. It is one of two things:
 * - pending: its result is a deferred tensor, which owns it;
 * - a recipe: it has run as a fused node, which bypasses tensors that the program still has handles to. If the program
 *   asks for the gradient of one, the call runs again by itself, and those nodes take the fused one's place. */
#ifndef FGI_FUSION_CALL_H
#define FGI_FUSION_CALL_H

#include "autograd/tape.h"
#include "defer.h"

/* A chain's calls have places 0 to FGI_LONGEST_CHAIN - 1, and the norm of a sum's second term has the one after. */
enum { FGI_LONGEST_CHAIN = 6, FGI_SHORTCUT = FGI_LONGEST_CHAIN, FGI_CHAIN_PLACES };

struct fgi_call {
    fg_context *context;
    fgi_call *older, *newer;
    uint64_t number;
    size_t bytes;

    fgi_op_kind kind;
    const char *name;
    fg_tensor (*run)(const fg_tensor in[], const void *attrs);
    fgi_tensor *operands[FGI_MOST_OPERANDS]; /* retained; only the first, and a sum's second, may be deferred */
    bool outdated;                           /* see fgi_outdate_readers */
    bool recording;                          /* these two as they were at the call */
    char layer[FGI_LAYER_PATH];

    fgi_tensor *result; /* while it is pending, */
    bool absorbed;      /* and whether a fused kernel has used its value, */
    bool loaded;        /* and whether that did more than take its mean */
    uint32_t readers;   /* the calls that have that result as an operand */

    fg_node *node;                          /* as a recipe: the fused node, */
    fgi_tensor *bypassed[FGI_CHAIN_PLACES]; /* and those tensors, or NULL; all retained */

    const void *attrs; /* a copy, which follows this struct */
};

/* The last call's own result is among the bypassed if its node measures it: the gradient that comes back through the
 * moments joins the rest inside that node. The others are the results of the chain's inner calls. */
enum { FGI_MEASURED_RESULT = 0 };

/* ---- call.c ---- */

fgi_tensor *fgi_new_deferred(const fgi_request *request); /* NULL after an error */
/* Points a deferred tensor to a new call, unless that fails. */
void fgi_call_new(const fgi_request *request, fgi_tensor *result);
/* Retains x (or NULL) as an operand, in the place of the last. */
void fgi_set_operand(fgi_call *call, int index, fgi_tensor *x);
/* Handles to them. An unmeasured norm has no mean and no variance among them. */
void fgi_operands_so_far(const fgi_call *call, fg_tensor in[FGI_MOST_OPERANDS]);
/* All that it needs to run. For an unmeasured norm, this first runs whatever takes the moments. */
void fgi_operands_of(const fgi_call *call, fg_tensor in[FGI_MOST_OPERANDS]);

/* Between these two, ops run as if at the time of the call, in a scope of their own. */
typedef struct {
    fg_scope scope;
    bool recording;
    fgi_caller caller;
    const char *deferred_op;
    char layer[FGI_LAYER_PATH];
} fgi_present;
void fgi_enter_call(const fgi_call *call, fgi_present *present);
void fgi_leave_call(const fgi_present *present);

/* The op by itself, with a result of this shape */
fg_tensor fgi_run_alone(const fgi_call *call, const fg_shape *shape);
fg_tensor fgi_in_shape(fg_tensor x, const fg_shape *shape);

/* ---- defer.c ---- */

void fgi_compute_alone(fgi_tensor *deferred);
void fgi_read_exposed_operands(fgi_tensor *deferred); /* of a new call */
/* fgi_measure_deferred, whoever is calling */
bool fgi_run_measuring(fg_tensor x, const fg_running_options *running, fg_measured *measured);

/* ---- patterns.c ---- */

typedef struct fgi_pattern fgi_pattern;
typedef struct {
    const fgi_pattern *pattern; /* NULL if none matches */
    int length;
    fgi_call *calls[FGI_CHAIN_PLACES]; /* the last call first; each reads the result of the next. NULL if unused. */
} fgi_chain;

fgi_chain fgi_match(fgi_call *last);
/* mean and variance are FG_NONE unless `measure` is set, which only a convolution or a max pool takes. */
fg_measured fgi_run_chain(const fgi_chain *chain, const fg_running_options *measure);
/* Before an activation or a gate: turns a pending op with a bias into that op, which runs, and a pending norm that adds
 * it. A gate comes only with a norm, so it asks for one `even_if_none`, which then adds zeros. */
void fgi_split_bias(fgi_tensor *deferred, bool even_if_none);

/* Is this the call of a 1x1 convolution that could fuse with a batch norm and a depthwise convolution after it? */
bool fgi_may_start_expansion(fgi_call *call);

/* ---- waiting.c ---- */

bool fgi_is_unmeasured(const fgi_call *call);
void fgi_measure_norm(fgi_call *norm); /* unless it is no norm, or has its moments */

/* A kernel that takes the norm's moments runs between these two. After an error the update is still owed. */
typedef struct fgi_waiting fgi_waiting;
typedef struct {
    fgi_waiting *waiting; /* NULL if none is */
    fg_running_options running;
} fgi_update_owed;
fgi_update_owed fgi_begin_update(const fgi_call *norm);
void fgi_end_update(fg_context *fg, const fgi_update_owed *update);
/* Gives up the update, if a call from number `first` on owes it. */
void fgi_forget_waiting(fg_context *fg, uint64_t first);

/* ---- unfuse.c ---- */

/* The chain has run, and its last call has lost its result. Keeps that as a recipe, or frees it. */
void fgi_keep_recipe(const fgi_chain *chain, fgi_tensor *result, bool measured);
void fgi_run_recipe(fgi_call *recipe); /* frees it, unless that fails */

/* ---- writes.c ---- */

/* Gives a call its own copy of an operand, which is the same tensor on the tape. */
void fgi_copy_operand(fgi_call *call, int index);
/* For an operand that a fused node saves, and the separate ops would not: the program may still overwrite it. Looks at
 * the nodes from number `first` on. */
void fgi_copy_on_write(const fgi_tensor *operand, uint64_t first);

#endif
