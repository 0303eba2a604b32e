/* Batch norm's two halves as parts of a node, for the ops that carry them (kernels/norm.h has the formulas). */
#ifndef FGI_OPS_NORM_H
#define FGI_OPS_NORM_H

#include "fusion/defer.h"
#include "kernels/norm.h"
#include <fusegrad/autograd.h>

/* An op that reads through a norm has these as its first inputs, and saves them in the same slots. The vectors are
 * FG_NONE if it has no norm. An op that measures has the three outputs, and saves two of them. */
enum { FGI_X, FGI_NORM_MEAN, FGI_NORM_VARIANCE, FGI_NORM_WEIGHT, FGI_NORM_BIAS, FGI_NORM_INPUTS };
enum { FGI_Z, FGI_MEAN, FGI_VARIANCE, FGI_MEASURED_OUTPUTS };
enum { FGI_SAVED_Z = FGI_NORM_INPUTS, FGI_SAVED_MEAN, FGI_SAVED_FACTOR, FGI_SAVED_D_MEAN, FGI_FREE_SLOTS };

typedef struct {
    double epsilon;
    fgi_activation activation; /* or FG_NCRELU */
    bool only_bias;            /* the mean is 0 and the scale 1, and neither has a gradient */
} fgi_norm_attrs;

/* ---- The reader's half (reader.c). `first` is the input, and the slot, of the tensor that the norm reads. ---- */

/* Checks a caller's norm of in[FGI_X], and sets the other inputs from it. */
bool fgi_read_norm(const char *op, const fg_norm_options *given, fg_tensor in[], fgi_norm_attrs *attrs);
/* The same for one that is yet to get its mean and variance */
bool fgi_read_unmeasured_norm(const char *op, const fg_norm_options *given, fg_tensor in[], fgi_norm_attrs *attrs);
fgi_norm fgi_norm_of(const fg_tensor in[], const fgi_norm_attrs *attrs);
int fgi_describe_norm(const void *attrs, fg_attribute out[]); /* of any attrs that start with fgi_norm_attrs */
bool fgi_norm_needs_grad(const fg_node *node, int first);     /* x, or any of the vectors */
void fgi_save_norm(fg_node *node, int first, const fg_tensor in[]);
void fgi_saved_norm(const fg_node *node, int first, fg_tensor in[]);
/* Makes the gradients of x and the vectors for a kernel to fill, and returns that of x. With `may_add` they can be
 * those that x's later readers have left, and then norm->adds is set. With norm->factor, x gets none. */
void *fgi_norm_gradients(const fg_node *node, int first, fg_tensor grad_in[], fgi_norm *norm, bool may_add);
bool fgi_may_share_gradients(const fg_context *fg); /* fusion is on, and no tool shows each rule's own */
bool fgi_may_overwrite(const fgi_tensor *gradient); /* it is channels-last, and has one holder */
/* The same gradients through ops: given h, and given g, the gradient of the activation's result. */
void fgi_compose_norm_gradients(const fg_tensor in[], const fgi_norm_attrs *attrs, fg_tensor h, fg_tensor grad_in[]);
void fgi_compose_reader_gradients(const fg_tensor in[], const fgi_norm_attrs *attrs, fg_tensor g, fg_tensor grad_in[]);
fg_tensor fgi_times_slope(fg_tensor g, fg_tensor u, fgi_activation activation); /* for a clamp, u may be its result */

/* A gate (or FG_NONE) has the type of x, and broadcasts to it with one value for all pixels. The kernel gets it spread
 * over the channels, and over the images too with `by_image`. *gradient (or NULL) is made in that shape for the kernel
 * to fill, and fgi_gate_gradient takes it back to the gate's own. */
fgi_gate fgi_gate_of(fg_tensor gate, fg_shape x, bool by_image, fg_tensor *gradient);
fg_tensor fgi_gate_gradient(fg_tensor spread, fg_tensor gate);

/* ---- That half as a pass of its own (affine_act.c, mean.c) ---- */

/* Its inputs: x and its norm; a residual and its norm; a gate. All but the first five may be FG_NONE. */
enum { FGI_RESIDUAL = FGI_NORM_INPUTS, FGI_GATE = FGI_RESIDUAL + FGI_NORM_INPUTS, FGI_PASS_INPUTS };
typedef struct {
    fgi_norm_attrs norm, residual_norm;
} fgi_pass_attrs;

fg_tensor fgi_norm_pass(const fg_tensor in[FGI_PASS_INPUTS], const fgi_pass_attrs *attrs);
fg_tensor fgi_apply_norm(const fg_tensor in[], const fgi_norm_attrs *attrs); /* with no residual and no gate */
/* The mean of that over each image, as `shape`. x is not empty. */
fg_tensor fgi_norm_mean(const fg_tensor in[], const fgi_norm_attrs *attrs, fg_shape shape);
/* fg_affine_act, for the op `name` */
fg_tensor fgi_affine_act(const char *name, fg_tensor z, const fg_norm_options *norm, fg_tensor residual);
/* The norm as a call that may be deferred */
fgi_request fgi_norm_request(const char *name, const fg_tensor in[], const fgi_norm_attrs *attrs);

/* ---- The writer's half ---- */

/* Checks a caller's running statistics (or NULL) for a z of this type and shape. */
bool fgi_read_running(fg_context *fg, const char *op, const fg_running_options *given, fg_dtype dtype, fg_shape z,
                      fg_running_options *running);
/* Makes out[FGI_MEAN] and out[FGI_VARIANCE] for such a z. The second does so for out[FGI_Z], and saves the outputs. */
fgi_moments fgi_new_moments(fg_context *fg, fg_dtype dtype, fg_shape z, fg_tensor out[],
                            const fg_running_options *running);
fgi_moments fgi_moments_out(fg_node *node, fg_tensor out[], const fg_running_options *running);
bool fgi_moments_have_grad(const fg_tensor grad[]);
fgi_moments fgi_moments_gradients(fg_node *node, const fg_tensor grad[]);
/* The whole gradient of z, through ops: in the wide type from both moments' gradients, and from whatever a node has. */
fg_tensor fgi_add_moments_gradients(fg_tensor z, fg_tensor mean, const fg_tensor grad[]);
fg_tensor fgi_compose_total_gradient(fg_node *node, const fg_tensor grad[]);
/* Ends the scope, and returns the outputs in the outer one. */
fg_measured fgi_return_measured(fg_scope scope, const fg_tensor out[]);

/* ---- A norm's factor, which its backward may leave to the node that measured x (factor.c) ---- */

/* In forward, for a node whose backward uses its gradients only in z's total gradient */
void fgi_accept_factor(fg_node *node, fg_tensor z);
/* The factor that those three lack, or FG_NONE. Both ways to the total gradient above call this. */
fg_tensor fgi_take_factor(fg_node *node, const fg_tensor grad[]);
/* For the rule of a node that reads through a norm. grad_in has the norm's gradients. */
bool fgi_may_leave_factor(const fg_node *node, int first);
void fgi_leave_factor(const fg_node *node, int first, fg_tensor factor, const fg_tensor grad_in[]);

/* ---- Both halves ---- */

/* fg_batch_norm, for a layer too. In training, `running` (or NULL) moves; otherwise `norm` has the statistics. */
fg_tensor fgi_batch_norm(fg_tensor x, fg_norm_options norm, const fg_running_options *running, bool training);

bool fgi_check_epsilon(fg_context *fg, const char *op, double epsilon);
/* A vector [C] as [C,1,...], so that it broadcasts along the channels of a tensor of this rank. */
fg_tensor fgi_per_channel(fg_tensor vector, int rank);

#endif
