/* The inside of a module, and what flows between layers. */
#ifndef FGI_MODULE_H
#define FGI_MODULE_H

#include "ops/op.h"
#include <fusegrad/layers.h>

/* A value that layers hand on before all of it has been computed:
 *     convolution(norm(x)),  where either part may be missing
 * A batch norm that is handed a convolution has it measure its result, and hands on a norm. A ReLU joins a norm. A
 * convolution that is handed a norm applies it on load. Every other layer settles the flow into a tensor first. */
enum {
    FGI_FLOW_X,
    FGI_FLOW_MEAN,
    FGI_FLOW_VARIANCE,
    FGI_FLOW_GAIN,
    FGI_FLOW_SHIFT,
    FGI_FLOW_WEIGHT,
    FGI_FLOW_BIAS,
    FGI_FLOW_TENSORS
};
typedef struct {
    fg_tensor tensors[FGI_FLOW_TENSORS];
    const fg_module *norm; /* the layer whose work is pending, or NULL */
    double epsilon;
    fg_activation activation;
    const fg_module *convolution; /* likewise */
    const fg_window_options *window;
} fgi_flow;

typedef fgi_flow (*fgi_layer_forward)(fg_module *self, fgi_flow in);

typedef struct {
    char *name;
    fg_tensor tensor;
    fg_tensor_role role;
} fgi_member;

struct fg_module {
    fg_context *context;
    fgi_owned owned; /* while it has no parent */
    fg_module *parent;
    char *name, *kind;
    fgi_layer_forward forward;
    void *settings; /* the layer's own struct */
    bool takes_children;
    bool training, frozen;
    fg_module **children;
    uint32_t child_count, child_capacity;
    fgi_member *members;
    uint32_t member_count, member_capacity;
    fg_shape last_output; /* for the summary */
};

/* ---- module.c ---- */

fg_module *fgi_module_new(fg_context *fg, const char *kind, fgi_layer_forward forward, const void *settings,
                          size_t bytes);
/* Ends a constructor and its scope. After an error it frees the module, and returns NULL. */
fg_module *fgi_module_finish(fg_scope scope, fg_module *module);
fg_module *fgi_adopt(fg_module *parent, const char *name, fg_module *child); /* fg_nn_append, for any parent */
fg_tensor fgi_member_at(const fg_module *module, uint32_t index);            /* FG_NONE past the last */

/* ---- tree.c ---- */

/* Calls visit on each member, in the order of a state_dict. */
typedef void (*fgi_member_visitor)(const char *path, fgi_member *member, void *user);
void fgi_visit_members(fg_module *module, fgi_member_visitor visit, void *user);
/* Counts them, and lists them in that order unless list is NULL. */
size_t fgi_list_members(const fg_module *module, const fgi_member **list);
fgi_member *fgi_find_member(fg_module *module, const char *path);

/* ---- flow.c ---- */

static inline fgi_flow fgi_flow_of(fg_tensor x) {
    return (fgi_flow){.tensors = {x}};
}
fgi_flow fgi_run(fg_module *module, fgi_flow in); /* the result has handles of its own, in the caller's scope */
void fgi_flow_release(const fgi_flow *flow);
fg_tensor fgi_settle(fgi_flow flow);
/* Computes activation(flow + residual), in one pass if the flow ends in a norm. */
fg_tensor fgi_settle_with(fgi_flow flow, fg_tensor residual, fg_activation activation);
fg_measured fgi_settle_measured(fgi_flow flow, const fg_running_options *running); /* running may be NULL */
fgi_flow fgi_then_convolve(fgi_flow flow, const fg_module *layer, fg_tensor weight, fg_tensor bias,
                           const fg_window_options *window);
fgi_flow fgi_then_activate(fgi_flow flow, fg_activation activation);

/* ---- conv.c, batch_norm.c ---- */

bool fgi_check_sizes(fg_context *fg, const char *kind, int in, int out);
/* Registers these values as a convolution's `weight`, laid out as its kernels want it. */
void fgi_register_weight(fg_module *module, fg_tensor values);
/* A batch norm in evaluation mode is x * scale + shift. */
void fgi_batch_norm_as_affine(const fg_module *norm, fg_tensor *scale, fg_tensor *shift);

#endif
