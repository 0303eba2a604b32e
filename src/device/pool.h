/* The pool: device memory that is taken from the system in segments, and handed out in blocks.
 * Work on a device is queued in order, so a block can be reused as soon as it is given back. */
#ifndef FGI_POOL_H
#define FGI_POOL_H

#include <fusegrad/stream.h>

typedef struct fgi_block fgi_block;
struct fgi_block {
    char *memory;
    size_t bytes;
    bool used, small;
    const void *graph;        /* the captured graph that has used this block, and alone may use it again */
    fgi_block *left, *right;  /* its neighbours in its segment */
    fgi_block *before, *next; /* in its bin while it is free, else among the survivors */
    fgi_block *next_scratch;
    bool borrowed;       /* it is another framework's memory, and no part of the pool */
    const void *held_by; /* the running capture, if that holds its storage already, */
    uint32_t held_at;    /* and where in its list */
};

/* The holder of device memory that only saves time, such as a cache. It lies outside the pool, but within its limit. */
typedef struct fgi_spare fgi_spare;
struct fgi_spare {
    fgi_spare *next;
    /* Frees some, and is true if it did. Unless it `must`, only where the device has little left. */
    bool (*give_way)(fgi_spare *spare, bool must);
};

enum { FGI_BINS = 64 };
typedef struct {
    /* Free blocks by the logarithm of their size. Small blocks, which often live long, have segments of their
     * own, so that they do not break up the room that activations need. */
    fgi_block *bins[2][FGI_BINS];
    uint64_t filled[2]; /* a bit for each bin that has a block */
    fgi_block *scratch;
    fgi_block *survivors; /* the blocks in use that were taken during a capture */
    size_t live, held, peak, limit;
    fgi_spare *spares;
    size_t spare_bytes;
    bool avoids_graph;      /* the next block is filled before the graph that is being captured starts */
    bool off;               /* each block is a segment and nothing is reused, so that sanitizers see every overrun */
    fg_allocator allocator; /* if it is set, segments come from it, and the pool is off */
} fgi_pool;

void fgi_pool_open(fg_context *fg, size_t limit);
void fgi_pool_close(fg_context *fg);
bool fgi_pool_reclaim(fg_context *fg, bool must); /* the first spare that can gives way; false if none did */
void fgi_pool_return_scratch(fg_context *fg);
/* Opens the blocks of a graph, or with NULL of every finished one, to everyone again. True if there were any. */
bool fgi_pool_unreserve(fg_context *fg, const void *graph);

#endif
