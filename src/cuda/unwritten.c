/* Entry points that have no kernel yet. They are weak, so a real definition takes over by being linked. */
#include "tensor/device.h"
#define UNWRITTEN(name)                                                                                                \
    void fgi_cuda_##name(fgi_device *device, const void *args);                                                        \
    __attribute__((weak)) void fgi_cuda_##name(fgi_device *device, const void *args) {                                 \
        (void)args;                                                                                                    \
        fg_fail(device->context, FG_UNSUPPORTED, "cuda: " #name " is not written yet");                                \
    }
UNWRITTEN(conv_forward)
UNWRITTEN(conv_backward)
UNWRITTEN(involution_forward)
UNWRITTEN(involution_backward)
size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const void *args);
__attribute__((weak)) size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const void *args) {
    (void)device;
    (void)args;
    return 0;
}
