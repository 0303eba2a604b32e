/* Max pooling, for pool.cu's entry points. */
#ifndef FGI_CUDA_MAX_POOL_CUH
#define FGI_CUDA_MAX_POOL_CUH

#include "kernels/pool.h"

namespace fgi {

void max_pool(fgi_device *device, const fgi_pool_args &args); /* FGI_POOL_MAX or FGI_POOL_CHOSEN */
void max_unpool(fgi_device *device, const fgi_pool_args &args);

} // namespace fgi
#endif
