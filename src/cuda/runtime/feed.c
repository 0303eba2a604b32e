/* A feed copies batches to the GPU while it computes, by double buffering: the feed's own stream fills one slot while
 * the context's stream reads the other. */
#include "backend.h"
#include "kernels/batch.h"
#include "tensor/support.h"
#include <stdlib.h>

struct fgi_feed {
    fgi_device *device;
    cudaStream_t stream;
    void *pinned;
    char *memory; /* two slots */
    size_t bytes, slot;
    cudaEvent_t copied, finished[2]; /* finished: all the work that was queued while a slot was the newest */
};

#define CHECK(call) fgi_cuda_check(feed->device, call, "copying a batch to the GPU")

fgi_feed *fgi_cuda_feed_new(fgi_device *device, void *memory, size_t bytes, void **host, size_t host_bytes) {
    fgi_feed *feed = fgi_calloc(device->context, 1, sizeof *feed);
    if (!feed)
        return NULL;
    *feed = (fgi_feed){.device = device, .memory = memory, .bytes = bytes};
    /* Queued work may still be using the memory for its last owner. */
    if (fgi_cuda_wait(device, NULL) && CHECK(cudaStreamCreateWithFlags(&feed->stream, cudaStreamNonBlocking)) &&
        CHECK(cudaMallocHost(&feed->pinned, host_bytes)) &&
        CHECK(cudaEventCreateWithFlags(&feed->copied, cudaEventDisableTiming)))
        for (int i = 0; i < 2; i++)
            CHECK(cudaEventCreateWithFlags(&feed->finished[i], cudaEventDisableTiming | cudaEventBlockingSync));
    *host = feed->pinned;
    return feed;
}

const void *fgi_cuda_feed_send(fgi_feed *feed, const void *host, size_t bytes) {
    cudaStream_t compute = fgi_cuda_stream(feed->device);
    const size_t last = feed->slot, slot = feed->slot = 1 - last;
    char *memory = feed->memory + slot * feed->bytes;
    if (!CHECK(cudaEventRecord(feed->finished[last], compute)) || !fgi_cuda_wait(feed->device, feed->finished[slot]))
        return NULL;
    const bool sent = CHECK(cudaMemcpyAsync(memory, host, bytes, cudaMemcpyHostToDevice, feed->stream)) &&
                      CHECK(cudaEventRecord(feed->copied, feed->stream)) && fgi_cuda_wait(feed->device, feed->copied);
    return sent ? memory : NULL;
}

void fgi_cuda_feed_free(fgi_feed *feed) {
    if (!feed || fgi_cuda_is_stuck(feed->device)) {
        free(feed);
        return;
    }
    fgi_cuda_stream(feed->device);
    if (feed->stream) {
        cudaStreamSynchronize(feed->stream);
        cudaStreamDestroy(feed->stream);
    }
    cudaEvent_t events[] = {feed->copied, feed->finished[0], feed->finished[1]};
    for (int i = 0; i < 3 && events[i]; i++)
        cudaEventDestroy(events[i]);
    cudaFreeHost(feed->pinned);
    free(feed);
}

size_t fgi_cuda_free_bytes(fgi_device *device) {
    size_t free_bytes = 0, total = 0;
    fgi_cuda_stream(device);
    return fgi_cuda_check(device, cudaMemGetInfo(&free_bytes, &total), "asking for the free memory") ? free_bytes : 0;
}
