/* Runs a kernel on a context's device. */
#ifndef FGI_LAUNCH_H
#define FGI_LAUNCH_H

#include "fgi_config.h"
#include "tensor/support.h"

#if FGI_WITH_CUDA
#define FGI_PICK(device, name) ((device)->is_cuda ? fgi_cuda_##name : fgi_cpu_##name)
#else
#define FGI_PICK(device, name) fgi_cpu_##name
#endif

/* FGI_LAUNCH(fg, reduce, &args) does nothing if the context has an error, so the pointers in args need no
 * checks of their own. */
#define FGI_LAUNCH(fg, name, args)                                                                                     \
    do {                                                                                                               \
        fgi_device *const device_ = fgi_kernel_begin(fg);                                                              \
        if (device_) {                                                                                                 \
            FGI_PICK(device_, name)(device_, args);                                                                    \
            fgi_kernel_end(fg);                                                                                        \
        }                                                                                                              \
    } while (0)

#endif
