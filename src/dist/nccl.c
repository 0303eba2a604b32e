#include "nccl_sums.h"
#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>
#include <string.h>

struct fgi_nccl {
    fg_context *fg;
    ncclComm_t comm;
    __typeof__(ncclGetUniqueId) *get_id;
    __typeof__(ncclCommInitRank) *init;
    __typeof__(ncclAllReduce) *all_reduce;
    __typeof__(ncclCommGetAsyncError) *get_error;
    __typeof__(ncclGetErrorString) *describe;
    __typeof__(ncclCommDestroy) *destroy;
    __typeof__(ncclCommAbort) *abort;
};

static bool find(void *library, void *pointer, const char *name) {
    void *const function = library ? dlsym(library, name) : NULL;
    memcpy(pointer, &function, sizeof function);
    return function != NULL;
}

static bool load(fgi_nccl *nccl) {
    static const char *const paths[] = {CUDA_ROOT "/lib64/libnccl.so.2", CUDA_ROOT "/lib/libnccl.so.2"};
    void *library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_LOCAL);
    for (size_t i = 0; i < sizeof paths / sizeof *paths && !library; i++)
        library = dlopen(paths[i], RTLD_LAZY | RTLD_LOCAL);
    if (find(library, &nccl->get_id, "ncclGetUniqueId") && find(library, &nccl->init, "ncclCommInitRank") &&
        find(library, &nccl->all_reduce, "ncclAllReduce") && find(library, &nccl->get_error, "ncclCommGetAsyncError") &&
        find(library, &nccl->describe, "ncclGetErrorString") && find(library, &nccl->destroy, "ncclCommDestroy") &&
        find(library, &nccl->abort, "ncclCommAbort"))
        return true;
    fg_fail(nccl->fg, FG_UNSUPPORTED, "NCCL does not load: %s" FGI_WITHOUT_NCCL, dlerror());
    return false;
}

static bool check(const fgi_nccl *nccl, ncclResult_t result, const char *what) {
    if (result != ncclSuccess)
        fg_fail(nccl->fg, FG_DEVICE_FAULT, "NCCL: %s: %s", what, nccl->describe(result));
    return result == ncclSuccess;
}

fgi_nccl *fgi_nccl_open(fgi_job *job) {
    fgi_nccl *nccl = calloc(1, sizeof *nccl);
    if (!nccl) {
        fg_fail(job->fg, FG_NO_MEMORY, "fg_dist_open: out of host memory");
        return NULL;
    }
    nccl->fg = job->fg;
    union {
        int64_t words[sizeof(ncclUniqueId) / sizeof(int64_t)];
        ncclUniqueId id;
    } meeting = {{0}};
    const bool loaded = load(nccl);
    if (loaded && job->rank == 0)
        check(nccl, nccl->get_id(&meeting.id), "starting");
    /* The sum also keeps every rank out of NCCL's wait if one has failed. */
    if (fgi_sum_words(job, meeting.words, sizeof meeting / sizeof(int64_t)) && loaded &&
        check(nccl, nccl->init(&nccl->comm, job->rank_count, meeting.id, job->rank), "connecting the GPUs"))
        return nccl;
    free(nccl);
    return NULL;
}

void fgi_nccl_sum(fgi_nccl *nccl, void *values, int64_t count, fg_dtype dtype, cudaStream_t stream) {
    const ncclDataType_t type = dtype == FG_F32 ? ncclFloat32 : dtype == FG_F64 ? ncclFloat64 : ncclInt64;
    check(nccl, nccl->all_reduce(values, values, (size_t)count, type, ncclSum, nccl->comm, stream), "starting a sum");
}

void fgi_nccl_poll(fgi_nccl *nccl) {
    ncclResult_t result = ncclSuccess;
    if (check(nccl, nccl->get_error(nccl->comm, &result), "asking about sums"))
        check(nccl, result, "a sum failed");
}

/* After a failure, kernels may be waiting for a rank that will never come. */
void fgi_nccl_close(fgi_nccl *nccl, bool failed) {
    check(nccl, failed ? nccl->abort(nccl->comm) : nccl->destroy(nccl->comm), "closing");
    free(nccl);
}
