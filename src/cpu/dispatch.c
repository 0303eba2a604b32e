/* The entry points, each of which picks a kernel from one of the sets. */
#include "kernels.h"

#define ENTRY_POINT(name, family)                                                                                      \
    void fgi_cpu_##name(fgi_device *device, const fgi_##family##_args *args) {                                         \
        fgi_reference_##name(device, args);                                                                            \
    }
FGI_CPU_KERNELS(ENTRY_POINT)

size_t fgi_cpu_conv_stash_bytes(fgi_device *device, const fgi_conv_args *args) {
    (void)device, (void)args;
    return 0;
}
