/* One backward pass. Its caller collects the nodes, marks the outputs that it wants, and propagates. */
#ifndef FGI_BACKWARD_H
#define FGI_BACKWARD_H

#include "tape.h"

typedef struct {
    fg_context *fg;
    const char *call;
    fgi_tensor *output;
    fg_node *nodes; /* linked by next */
    bool keep_graph, differentiable;
} fgi_pass;

/* Lists, through next, what a node depends on: the leaves, then the ops in the order they ran. Each is claimed for
 * `owner` in its field `pass`, and the caller must clear that again. */
fg_node *fgi_collect(fg_node *last, const void *owner, const char *call);
/* Leaves the gradient of each wanted output in its field `gathered`. */
void fgi_propagate(fgi_pass *p, fg_tensor seed);

void fgi_gather(fg_context *fg, fgi_output *output, fg_tensor gradient); /* adds it to `gathered` */
bool fgi_check_gradient(fg_context *fg, const char *source, const char *name, fg_tensor gradient, fg_dtype dtype,
                        const fg_shape *shape);

#endif
