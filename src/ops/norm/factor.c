/* A norm's backward need not write dx = h * weight * r, if h is in memory anyway: as the gradient of a residual, or as
 * the incoming gradient itself. It then hands on h, and leaves the factor weight * r to the node that measured x, which
 * applies it along with the moments' gradients (kernels/norm.h). Nothing else may see those three gradients. */
#include "norm.h"
#include "ops/op.h"

/* On a GPU the factor may cost a convolution two small launches, which are worth about this much memory traffic. */
enum { LEAST_GPU_BYTES = 16 << 20 };

/* A GPU may put the factor into the rounded weight. In f16 that product can underflow, whatever the loss scale. */
void fgi_accept_factor(fg_node *node, fg_tensor z) {
    const fgi_tensor *tensor = fgi_peek(z);
    if (tensor && (!node->context->device.is_cuda || (fgi_bytes(tensor) >= LEAST_GPU_BYTES && tensor->dtype != FG_F16)))
        fg_save(node, FGI_SAVED_FACTOR, FG_NONE);
}

static bool accepts_factor(const fg_node *node) {
    return fgi_is_builtin(&node->op) && node->op.outputs == FGI_MEASURED_OUTPUTS &&
           node->saved_count > FGI_SAVED_FACTOR && node->saved[FGI_SAVED_FACTOR].used;
}

static int inputs_from(const fg_node *reader, const fg_node *writer) {
    int count = 0;
    for (int i = 0; i < reader->input_count; i++)
        count += reader->inputs[i].node == writer;
    return count;
}

bool fgi_may_leave_factor(const fg_node *node, int first) {
    enum { MOST_NODES_BETWEEN = 64 };
    const fg_node *writer = node->inputs[first].node;
    if (!writer || !accepts_factor(writer) || !fgi_may_share_gradients(node->context) ||
        inputs_from(node, writer) != FGI_MEASURED_OUTPUTS)
        return false;
    for (int i = 0; i < FGI_MEASURED_OUTPUTS; i++) { /* x and its moments, as no earlier rule has left a gradient for */
        const fgi_input *input = &node->inputs[first + i];
        const fgi_output *output = &writer->outputs[i];
        if (input->node != writer || input->output != i || !input->needed || output->sum || output->hook ||
            output->wanted)
            return false;
    }
    const fg_node *next = node->next; /* nor will any that this pass has yet to run */
    for (int i = 0; i < MOST_NODES_BETWEEN && next != writer && inputs_from(next, writer) == 0; i++)
        next = next->next;
    return next == writer;
}

/* A pass that fails may leave a factor behind. So it comes with the mean's gradient, by which the writer knows it. */
void fgi_leave_factor(const fg_node *node, int first, fg_tensor factor, const fg_tensor grad_in[]) {
    fg_save(node->inputs[first].node, FGI_SAVED_FACTOR, factor);
    fg_save(node->inputs[first].node, FGI_SAVED_D_MEAN, grad_in[first + FGI_NORM_MEAN]);
}

fg_tensor fgi_take_factor(fg_node *node, const fg_tensor grad[]) {
    if (!accepts_factor(node) || !node->saved[FGI_SAVED_FACTOR].tensor)
        return FG_NONE;
    const bool is_of_this_pass = node->saved[FGI_SAVED_D_MEAN].tensor == fgi_peek(grad[FGI_MEAN]);
    const fg_tensor factor = is_of_this_pass ? fg_saved(node, FGI_SAVED_FACTOR) : FG_NONE;
    fg_save(node, FGI_SAVED_FACTOR, FG_NONE);
    fg_save(node, FGI_SAVED_D_MEAN, FG_NONE);
    for (int i = 0; i < FGI_MEASURED_OUTPUTS; i++) /* the mean's hook may have replaced its gradient */
        if (node->outputs[i].hook && (is_of_this_pass || i == FGI_MEAN))
            return fg_fail(node->context, FG_UNSUPPORTED,
                           "a hook was set on a result of this op after its norm's backward had run; set it before "
                           "the backward pass, or turn fusion off");
    return factor;
}
