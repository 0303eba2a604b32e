/* How a GPU will run a convolution, decided before anything is launched. A plan is a pure function of the arguments
 * and the card. Of the arguments' pointers it takes only whether they are set, and whether they are multiples of 16.
 * It needs no CUDA, so tests/cuda/plan.c checks it for every card on any machine. conv.cu carries it out. */
#ifndef FGI_CUDA_CONV_PLAN_H
#define FGI_CUDA_CONV_PLAN_H

#include "kernels/conv.h"

FGI_BEGIN_DECLS

typedef struct {
    int arch; /* of the code that runs: 75 for sm_75 */
    int multiprocessors;
    size_t max_shared_bytes; /* of one block */
    bool hopper;             /* the code is sm_90a, so it has wgmma and TMA */
    bool allows_tf32;
    bool has_cudnn;
} fgi_card;

typedef enum {
    FGI_CONV_NONE, /* this result is not wanted */
    /* These can apply the norm and take the moments as they go. */
    FGI_CONV_SLIDING,
    FGI_CONV_FUSED,
    FGI_CONV_GRAM,
    FGI_CONV_STRIDED,
    FGI_CONV_WIDE,
    FGI_CONV_WIDE_WEIGHT,
    FGI_CONV_DENSE_WEIGHT,
    FGI_CONV_TRANSPOSED,
    FGI_CONV_HALO,
    FGI_CONV_STEM, /* only the moments */
    /* These cannot. The last three, the libraries, have no bias either. */
    FGI_CONV_ANY_WINDOW,
    FGI_CONV_WINOGRAD,
    FGI_CONV_CUDNN,
    FGI_CONV_IM2COL,
} fgi_conv_method;

typedef struct {
    fgi_conv_method method;
    size_t shared_bytes; /* that a block needs; some take more stages if they can. 0 if it is static, or none. */
    int shape;           /* sliding: an index for fgi_sliding_shape_at */
    bool whole_pixels;   /* sliding: a worker takes all the channels */
    int width, slice, stage_bytes; /* fused and transposed: see tiling.h */
    bool adds;                     /* to dx in place. If the arguments ask for that and it does not, a pass does. */
} fgi_conv_kernel;

/* What forward keeps for backward: the rounded weight, and then norm(x). A size is 0, or a multiple of 256. */
typedef struct {
    size_t weight_bytes, input_bytes;
} fgi_conv_stash;

typedef struct {
    /* Forward has z alone. Where dx and d_weight have one method, one call of it computes both. */
    fgi_conv_kernel z, dx, d_weight;

    /* What takes a pass of its own. All else that the arguments ask for is fused into the kernels. The gate
     * goes with the norm. */
    bool norm_pass, bias_pass, moments_pass, rounds_weight;

    /* The kernels see these sizes, which may differ from the arguments'. Narrow groups are merged, a depthwise
     * convolution's x is repeated until it has a channel for each output, and the libraries' channels are padded. */
    int64_t groups, in_channels, out_channels;

    /* Forward fills all of this, if it is given a stash. Backward finds this in one, if it is given one. */
    fgi_conv_stash stash;
} fgi_conv_plan;

fgi_conv_plan fgi_plan_conv_forward(const fgi_conv_args *args, const fgi_card *card);
fgi_conv_plan fgi_plan_conv_backward(const fgi_conv_args *args, const fgi_card *card);

static inline bool fgi_plan_uses(const fgi_conv_plan *plan, fgi_conv_method method) {
    return plan->z.method == method || plan->dx.method == method || plan->d_weight.method == method;
}

/* The size of one output channel's weights */
static inline int64_t fgi_conv_depth(const fgi_conv_args *args) {
    return (int64_t)args->window.h.kernel * args->window.w.kernel * (args->window.channels / args->groups);
}

static inline bool fgi_is_depthwise(const fgi_conv_args *args) {
    return args->groups > 1 && args->groups == args->window.channels;
}

/* Only the kernels of the smooth class have a gate, so with one they take the clamps too. */
static inline bool fgi_needs_smooth_class(const fgi_conv_args *args) {
    return args->norm.mean && (args->gate.values || !fgi_class_of(args->norm.activation.kind).is_clamp);
}

FGI_END_DECLS
#endif
