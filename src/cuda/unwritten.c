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
UNWRITTEN(cross_entropy_forward)
UNWRITTEN(cross_entropy_backward)
UNWRITTEN(dirac_forward)
UNWRITTEN(dirac_backward)
UNWRITTEN(im2col)
UNWRITTEN(col2im)
UNWRITTEN(involution_forward)
UNWRITTEN(involution_backward)
UNWRITTEN(ncrelu_split)
UNWRITTEN(ncrelu_merge)
UNWRITTEN(moments_forward)
UNWRITTEN(moments_backward)
UNWRITTEN(affine_act_forward)
UNWRITTEN(affine_act_backward)
UNWRITTEN(optimizer_step)
UNWRITTEN(pool)
UNWRITTEN(unpool)
UNWRITTEN(dgmm_forward)
UNWRITTEN(dgmm_backward)
UNWRITTEN(hadamard_backward)
UNWRITTEN(reduce)
UNWRITTEN(unary)
size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const void *args);
__attribute__((weak)) size_t fgi_cuda_conv_stash_bytes(fgi_device *device, const void *args) {
    (void)device;
    (void)args;
    return 0;
}
__attribute__((weak)) bool fgi_cuda_present(void) {
    return false;
}
__attribute__((weak)) void fgi_cuda_open(fgi_device *device, int index) {
    fg_fail(device->context, FG_UNSUPPORTED, "cuda:%d: not written yet", index);
}
