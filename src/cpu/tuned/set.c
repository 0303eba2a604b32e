#include "tuned.h"

#define TUNED_ENTRY(name, family) TUNED(name),
const fgi_kernel_set TUNED(set) = {FGI_CPU_KERNELS(TUNED_ENTRY)};
