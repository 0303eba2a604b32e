/* A stand-in for libnccl.so.2, for one rank. NCCL's own sum over one rank launches nothing, so it cannot show whether
 * the streams are ordered. This one takes the values away, and gives them back late: work that does not wait for it
 * finds NaNs, and work that it does not wait for is overwritten. */
#include <cstdio>
#include <cuda_runtime.h>
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

static __global__ void borrow(volatile unsigned *words, size_t count) {
    const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count)
        return;
    const unsigned word = words[i];
    words[i] = ~0u;
    for (const long long start = clock64(); clock64() - start < 200000;)
        __nanosleep(1000);
    words[i] = word;
}

ncclResult_t ncclAllReduce(const void *, void *values, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
    const size_t words = type == ncclFloat32 ? count : 2 * count;
    borrow<<<(unsigned)(words / 256 + 1), 256, 0, stream>>>((unsigned *)values, words);
    return cudaGetLastError() == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *, int ranks, ncclUniqueId, int) {
    fputs("the slow stand-in for NCCL\n", stderr);
    return ranks == 1 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *) {
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *result) {
    return *result = ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t) {
    return "the stand-in failed";
}

ncclResult_t ncclCommDestroy(ncclComm_t) {
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) {
    return ncclSuccess;
}
