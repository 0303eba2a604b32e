/* A captured graph replays its kernels on fixed addresses, so all the memory behind them must stay its own.
 * The pool reserves the blocks taken during the capture, and the capture holds the storage of older tensors. */
#include "tensor.h"
#include <stdlib.h>

typedef struct {
    fgi_storage *storage;
    bool written;
} held_storage;

struct fgi_capture {
    void *graph;
    held_storage *held;
    uint32_t count, capacity;
};

void fgi_capture_begin(fg_context *fg) {
    if (fg->status == FG_OK && (fg->capture = fgi_calloc(fg, 1, sizeof *fg->capture)))
        fg->device.backend->capture_begin(&fg->device);
}

void fgi_capture_hold(fg_context *fg, fgi_storage *storage, bool written) {
    fgi_capture *capture = fg->capture;
    if (storage->block->graph == capture)
        return;
    if (storage->seen_by != capture) {
        if (capture->count == capture->capacity) {
            held_storage *held = fgi_grow(fg, capture->held, &capture->capacity, sizeof *held);
            if (!held)
                return;
            capture->held = held;
        }
        storage->references++;
        storage->seen_by = capture;
        storage->seen_at = capture->count;
        capture->held[capture->count++].storage = storage;
    }
    capture->held[storage->seen_at].written |= written;
}

fgi_capture *fgi_capture_end(fg_context *fg) {
    fgi_capture *capture = fg->capture;
    if (!capture)
        return NULL;
    capture->graph = fg->device.backend->capture_end(&fg->device);
    fg->capture = NULL;
    for (uint32_t i = 0; i < capture->count; i++)
        capture->held[i].storage->seen_by = NULL;
    if (capture->graph)
        return capture;
    fgi_capture_free(fg, capture);
    return NULL;
}

void fgi_capture_replay(fg_context *fg, const fgi_capture *capture) {
    if (fg->status != FG_OK)
        return;
    fg->device.backend->replay(&fg->device, capture->graph);
    for (uint32_t i = 0; i < capture->count; i++)
        capture->held[i].storage->version += capture->held[i].written;
}

void fgi_capture_free(fg_context *fg, fgi_capture *capture) {
    if (!capture)
        return;
    if (capture->graph)
        fg->device.backend->graph_free(&fg->device, capture->graph);
    for (uint32_t i = 0; i < capture->count; i++)
        fgi_storage_release(fg, capture->held[i].storage);
    fgi_pool_unreserve(fg, capture);
    free(capture->held);
    free(capture);
}
