/* Sums between GPUs. NCCL is loaded on first use. The caller makes the rank's GPU current. */
#ifndef FGI_DIST_NCCL_SUMS_H
#define FGI_DIST_NCCL_SUMS_H

#include "job.h"
#include <cuda_runtime_api.h>

typedef struct fgi_nccl fgi_nccl;

fgi_nccl *fgi_nccl_open(fgi_job *job); /* collective; NULL on failure */
void fgi_nccl_sum(fgi_nccl *nccl, void *values, int64_t count, fg_dtype dtype, cudaStream_t stream);
void fgi_nccl_poll(fgi_nccl *nccl);
void fgi_nccl_close(fgi_nccl *nccl, bool failed);

#endif
