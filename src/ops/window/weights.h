/* One launch for the weights of many layers, each of which is too small to fill a GPU. Every layer keeps its own node,
 * so the tape, and all that a program can see, stay as they would be without this.
 *
 * Forward: before a module runs, its Dirac weights are built, and the weights that its convolutions rounded to 16 bits
 * in an earlier run are rounded. An op takes such a result if nothing has written to its inputs since.
 * Backward: a Dirac weight's kernel waits for the others, until the pass ends or something uses one of its tensors. */
#ifndef FGI_OPS_WEIGHTS_H
#define FGI_OPS_WEIGHTS_H

#include "kernels/dirac.h"
#include "tensor/tensor.h"

enum { FGI_DIRAC_WEIGHT, FGI_DIRAC_ALPHA, FGI_DIRAC_BETA, FGI_DIRAC_INPUTS };

/* Sizes and inputs. Without alpha and beta, the weight may have any shape, and must be dense. */
fgi_dirac_job fgi_dirac_job_of(const fg_tensor in[FGI_DIRAC_INPUTS], int parts);

/* ---- For those who run modules ---- */

/* Lists a Dirac layer's weight, or with FG_NONE for alpha and beta any other tensor of a module. */
void fgi_expect_weight(fgi_prepared **list, const fg_tensor in[FGI_DIRAC_INPUTS], int parts);
void fgi_prepare_weights(fg_context *fg, fgi_prepared *list); /* ops find the results if it is fg->prepared */
void fgi_drop_prepared(fg_context *fg, fgi_prepared *list);

/* ---- For ops. The first two give FG_NONE if the result is not prepared. ---- */

fg_tensor fgi_prepared_dirac(const fg_tensor in[FGI_DIRAC_INPUTS], int parts);
/* A dense weight's memory as dtype. Having been asked for, it will be prepared for later runs. */
fg_tensor fgi_prepared_rounding(fg_tensor weight, fg_dtype dtype);

enum { FGI_DIRAC_TENSORS = 2 * FGI_DIRAC_INPUTS + 1 }; /* the inputs, dy, and their gradients */
/* Queues a backward job for fgi_launch_postponed, and holds the tensors that it points to. */
void fgi_postpone_dirac(const fgi_dirac_job *job, const fg_tensor tensors[FGI_DIRAC_TENSORS]);

#endif
