/* Pooling: pool takes [N, H, W, C] to [N, H', W', C], and unpool is its adjoint, which takes gradients back.
 * Under ceil_mode a window may hang over the padding's end, but it always starts before the image's. */
#ifndef FGI_KERNELS_POOL_H
#define FGI_KERNELS_POOL_H

#include "norm.h"

FGI_BEGIN_DECLS

typedef enum {
    /* The greatest tap inside the image, whose number kh * kernel_w + kw goes to choice (if set): the first
     * of equal ones, also when all are -inf, or the last NaN. -inf, and tap 0, if no tap is inside. */
    FGI_POOL_MAX,
    /* The tap that choice names, or 0 if it is outside. A maximum's gradient is the adjoint of this. */
    FGI_POOL_CHOSEN,
    /* The sum, over the number of taps inside the image or its padding. Dilation is 1. */
    FGI_POOL_AVERAGE,
    /* The mean of inputs floor(o * in / out) up to ceil((o + 1) * in / out); only in and out are set. */
    FGI_POOL_ADAPTIVE,
} fgi_pool_op;

typedef struct {
    fgi_pool_op op;
    fg_dtype dtype;
    fgi_window window;
    const void *from;
    void *to;
    void *choice;         /* [N, H', W', C] */
    fg_dtype choice_type; /* FG_U8 for up to 256 taps, else FG_I64 */

    /* A max pool and its adjoint can carry batch norm's halves:
     *     y = max_pool(norm(x)),  and the moments of y
     * norm(x) is rounded to dtype before it is compared. Among the taps that a clamp takes to one of its bounds any may
     * be chosen, since none has a gradient. In unpool, `from` is dy and `to` is dx, which takes norm.adds. */
    fgi_norm norm;
    fgi_moments moments; /* with no factor */
    const void *x, *y;   /* for unpool: both if it has a norm, and y with the moments' gradients */
} fgi_pool_args;

FGI_KERNEL(pool, fgi_pool_args);
FGI_KERNEL(unpool, fgi_pool_args); /* never FGI_POOL_MAX */

FGI_END_DECLS
#endif
