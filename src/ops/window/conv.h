/* Convolution and the linear op after their checks, for src/fusion to run with a norm on either side. */
#ifndef FGI_OPS_CONV_H
#define FGI_OPS_CONV_H

#include "bilinear.h"
#include "kernels/conv.h"
#include "ops/norm/norm.h"

typedef struct {
    fgi_bilinear form;
    fg_shape shape; /* of the result, as the caller gets it */
    bool is_linear; /* x [...,I] and weight [O,I] are taken as 1x1 images */
    fgi_norm_attrs norm;
    bool has_norm, measures;
    fg_running_options running; /* read only by forward */
} fgi_conv_attrs;

/* The three products of a convolution of x, for fgi_partial */
fgi_bilinear fgi_conv_form(fg_tensor x, fg_shape weight, fgi_window window, int64_t groups);
fgi_conv_args fgi_conv_geometry(const fgi_bilinear *form); /* with no pointers yet */
/* input is x and its norm's vectors, which are FG_NONE if it has no norm. kernels/conv.h says which convolutions take a
 * gate. */
fg_measured fgi_convolve(const fgi_conv_attrs *conv, const fg_tensor input[FGI_NORM_INPUTS], fg_tensor gate,
                         fg_tensor weight, fg_tensor bias);
fgi_request fgi_conv_request(const fgi_conv_attrs *conv, fg_tensor x, fg_tensor weight, fg_tensor bias);

#endif
