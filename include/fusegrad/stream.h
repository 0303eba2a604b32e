/* A context as a guest of another framework: on its GPU, its stream and its memory. See docs/interop.md. */
#ifndef FUSEGRAD_STREAM_H
#define FUSEGRAD_STREAM_H

#include "context.h"

FG_BEGIN_DECLS

int fg_cuda_device(const fg_context *fg); /* the N of "cuda:N"; -1 on a CPU */

/* Queues all later work on a cudaStream_t of the context's GPU, after the work so far; the host does not wait. NULL
 * is the legacy default stream, and on a CPU the only value. The stream must last until the next such call, or
 * fg_close. The context's own stream, which fg_cuda_stream gave at first, can be adopted again. */
fg_status fg_adopt_stream(fg_context *fg, void *stream);

typedef struct {
    size_t size;
    /* Memory aligned to 64 bytes on a CPU and to 256 on a GPU; NULL if there is none. bytes is never 0. */
    void *(*allocate)(size_t bytes, void *user);
    /* Work queued on the context's stream may still use it. After fg_close, an export's deleter calls this. */
    void (*release)(void *memory, void *user);
    void *user;
    char end_;
} fg_allocator;
#define FG_ALLOCATOR(...) FG_OPTIONS(fg_allocator, __VA_ARGS__)

/* Takes each tensor and workspace from the allocator, in place of the pool. Call it before making any tensor.
 * The context then keeps no memory between calls, so fg_adopt_stream no longer orders one stream after another, and
 * may be given a stream that its owner is capturing. */
fg_status fg_adopt_allocator(fg_context *fg, const fg_allocator *allocator);

FG_END_DECLS
#endif
