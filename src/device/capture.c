/* A captured graph replays its kernels on fixed addresses, so all the memory behind them must stay its own.
 * The pool reserves the blocks taken during the capture, and the capture holds the storage of older tensors. */
#include "tensor/tensor.h"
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
    while (fgi_pool_reclaim(fg, false))
        continue;
    if (fg->status == FG_OK && (fg->runtime.replay.capture = fgi_calloc(fg, 1, sizeof *fg->runtime.replay.capture)))
        fg->device.backend->capture_begin(&fg->device);
}

void fgi_capture_hold(fg_context *fg, fgi_storage *storage, bool written) {
    fgi_capture *capture = fg->runtime.replay.capture;
    if (storage->borrows)
        fgi_unshare(fg, storage);
    if (storage->borrows || storage->block->graph == capture)
        return;
    if (storage->block->held_by != capture) {
        if (capture->count == capture->capacity) {
            held_storage *held = fgi_grow(fg, capture->held, &capture->capacity, sizeof *held);
            if (!held)
                return;
            capture->held = held;
        }
        storage->references++;
        storage->block->held_by = capture;
        storage->block->held_at = capture->count;
        capture->held[capture->count++].storage = storage;
    }
    capture->held[storage->block->held_at].written |= written;
}

fgi_capture *fgi_capture_end(fg_context *fg) {
    fgi_capture *capture = fg->runtime.replay.capture;
    if (!capture)
        return NULL;
    capture->graph = fg->device.backend->capture_end(&fg->device);
    fg->runtime.replay.capture = NULL;
    for (uint32_t i = 0; i < capture->count; i++)
        capture->held[i].storage->block->held_by = NULL;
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

void fgi_toggle_mode(fg_context *fg, const void *object, uint64_t which) {
    const uint64_t key = (uint64_t)(uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15) + which;
    fg->runtime.replay.mode ^= (key ^ key >> 29) * UINT64_C(0xBF58476D1CE4E5B9);
}

void fgi_retire_graphs(fg_context *fg) {
    fg->revision++;
}

bool fgi_host_may_transfer(fg_context *fg, const char *call) {
    if (fg && fg->runtime.replay.in_step)
        fg_fail(fg, FG_INVALID, "%s: a replayed step cannot move values between host and device; do it outside", call);
    return fg_error(fg) == FG_OK;
}
