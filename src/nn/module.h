/* The inside of a module. */
#ifndef FGI_MODULE_H
#define FGI_MODULE_H

#include "ops/op.h"
#include "outline.h"
#include <fusegrad/layers.h>

typedef fg_tensor (*fgi_layer_forward)(fg_module *self, fg_tensor x);

/* The layers that other code must be able to tell. The `kind` of a user's module has no say in this. */
typedef enum {
    FGI_OTHER_LAYER,
    FGI_CALLBACK_LAYER, /* calls a function that it was given, which may do anything */
    FGI_BATCH_NORM_LAYER,
    FGI_DIRAC_LAYER,
    FGI_DROPOUT_LAYER,
    FGI_DROP_PATH_LAYER
} fgi_layer_type;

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
    fgi_layer_type type;
    fgi_layer_forward forward;
    void (*forward_many)(fg_module *self, const fg_tensor in[], fg_tensor out[]); /* in its place, if set */
    size_t inputs, outputs;
    void *settings; /* the layer's own struct, which fg_module_copy copies as bytes */
    size_t settings_bytes;
    bool takes_children;
    bool training, frozen;
    bool no_gradients; /* by fg_module_require_grad */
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

/* ---- forward.c ---- */

/* fg_forward, for a layer that runs its child. x and the result may be deferred. */
fg_tensor fgi_run(fg_module *module, fg_tensor x);

/* ---- summary.c ---- */

/* Exchanges the training switches of a tree with those in modes (if not NULL) from `next` on; returns their end. */
size_t fgi_swap_modes(fg_module *module, bool *modes, size_t next);

/* ---- conv.c, batch_norm.c, dirac.c ---- */

bool fgi_check_sizes(fg_context *fg, const char *kind, int in, int out);
/* Registers these values as a convolution's `weight`, laid out as its kernels want it. */
void fgi_register_weight(fg_module *module, fg_tensor values);
/* A batch norm in evaluation mode is x * scale + shift. */
void fgi_batch_norm_as_affine(const fg_module *norm, fg_tensor *scale, fg_tensor *shift);
void fgi_expect_dirac(const fg_module *layer, fgi_prepared **list); /* fgi_expect_weight of its weight */

#endif
