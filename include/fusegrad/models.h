/* The reference networks, with PyTorch's tensor names. */
#ifndef FUSEGRAD_MODELS_H
#define FUSEGRAD_MODELS_H

#include "module.h"

FG_BEGIN_DECLS

/* The library owns these, so a later release can add fields at the end. */
typedef struct {
    const char *name;
    const char *stem, *head;           /* the paths of its first convolution and of its last, linear layer */
    int channels, image_size, classes; /* of its benchmark; a model takes any */
} fg_model_info;

/* mobilenet-small, mobilenet, diracnet-16-1, diracnet-28-4, rednet26 and resnet18; then NULL */
const fg_model_info *fg_model_at(size_t index);
const fg_model_info *fg_model_named(const char *name); /* NULL if there is none */

/* A network from images [N,channels,H,W] to logits [N,classes]. */
fg_module *fg_model_new(fg_context *fg, const char *name, int channels, int classes);

FG_END_DECLS
#endif
