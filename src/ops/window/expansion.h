/* A 1x1 convolution, a batch norm in training and a depthwise convolution as one node, for src/fusion. */
#ifndef FGI_OPS_EXPANSION_H
#define FGI_OPS_EXPANSION_H

#include "conv.h"

/* After x and its norm's vectors: the 1x1 convolution's weight, the batch norm's two, and the depthwise weight */
enum { FGI_EXPAND_WEIGHT = FGI_NORM_INPUTS, FGI_GAMMA, FGI_BETA, FGI_DEPTHWISE_WEIGHT, FGI_EXPANSION_INPUTS };

/* The batch norm is split between the two as usual: `expand` measures, and `depthwise` has the norm. */
typedef struct {
    fgi_conv_attrs expand, depthwise;
} fgi_expansion_attrs;

/* Has the device a kernel for a 1x1 convolution and this second one? If that is NULL: for any second one? */
bool fgi_fuses_expansion(fg_context *fg, const fgi_conv_attrs *expand, const fgi_conv_attrs *depthwise);
fg_measured fgi_expand_depthwise(const fgi_expansion_attrs *attrs, const fg_tensor given[FGI_EXPANSION_INPUTS]);

#endif
