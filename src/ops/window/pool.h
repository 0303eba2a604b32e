/* A max pool after its checks, for src/fusion to run with a norm on either side. */
#ifndef FGI_OPS_POOL_H
#define FGI_OPS_POOL_H

#include "ops/norm/norm.h"

/* input is x and its norm's vectors, which are FG_NONE if `norm` is NULL. It measures unless `running` is NULL. */
fg_measured fgi_fused_max_pool(const fgi_window *window, const fg_tensor input[FGI_NORM_INPUTS],
                               const fgi_norm_attrs *norm, const fg_running_options *running);

#endif
