#include "kernels/pooled_moments.h"

void fgi_cpu_pooled_moments(fgi_device *device, const fgi_pooled_moments_args *args) {
    for (int64_t c = 0; c < args->channels; c++)
        fgi_pool_channel(args, c, device->words->fault.kind != FGI_NO_FAULT);
}
