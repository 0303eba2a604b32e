/* The kernels behind the device interface; device/device.h says what each does. */
#ifndef FGI_CUDA_BACKEND_H
#define FGI_CUDA_BACKEND_H

#include "runtime.h"

FGI_BEGIN_DECLS

void fgi_cuda_fill(fgi_device *device, fg_dtype dtype, void *y, int64_t count, double value);
void fgi_cuda_random(fgi_device *device, const fgi_random_args *args);
void fgi_cuda_copy(fgi_device *device, const fgi_copy_args *args);
void fgi_cuda_binary(fgi_device *device, const fgi_binary_args *args);
void fgi_cuda_check_loss(fgi_device *device, fg_dtype dtype, const void *loss);
void fgi_cuda_stamp_time(fgi_device *device, int64_t *nanoseconds);

fgi_feed *fgi_cuda_feed_new(fgi_device *device, void *memory, size_t bytes, void **host, size_t host_bytes);
const void *fgi_cuda_feed_send(fgi_feed *feed, const void *host, size_t bytes);
void fgi_cuda_feed_free(fgi_feed *feed);

/* Makes the GPU of cuda->index current, and fills in what cuda and device say of it. False, with an error, if it cannot
 * be used. */
bool fgi_cuda_select_card(fgi_device *device, fgi_cuda_state *cuda);
/* Any one kernel, to ask which of the compiled architectures the GPU runs. */
const void *fgi_cuda_sample_kernel(void);

FGI_END_DECLS
#endif
