/* Running an op's backward rule with no forward and no tape, for the calls of fusegrad/backward.h. */
#ifndef FGI_OPS_DIRECT_H
#define FGI_OPS_DIRECT_H

#include "op.h"
#include <fusegrad/backward.h>

enum { FGI_DIRECT_INPUTS = 2 };

/* Such a call makes its checks, has begin check grad and open a scope, computes the gradients that are wanted, and
 * returns through end whether or not it has failed. */
typedef struct {
    const char *name;
    fg_tensor grad, in[FGI_DIRECT_INPUTS];      /* the second may be FG_NONE */
    fg_tensor *wanted[FGI_DIRECT_INPUTS + 1];   /* the last is for a bias */
    fg_tensor gradients[FGI_DIRECT_INPUTS + 1]; /* in any floating-point type */
    fg_scope scope;
    bool was_recording;
} fgi_direct;

fg_context *fgi_direct_context(const fgi_direct *call);
/* shape is that of the op's result. Leaves recording on only if there is something to record. */
bool fgi_direct_begin(fgi_direct *call, fg_shape shape);
/* Sets call->gradients by the rule of an op that is linear in each of its two inputs, `in`, and saves input i in
 * slot i if the other one needs a gradient. */
void fgi_direct_rule(fgi_direct *call, const fg_op *op, const fg_tensor in[FGI_DIRECT_INPUTS], const void *attrs);
fg_status fgi_direct_end(fgi_direct *call);

#endif
