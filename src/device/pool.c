#include "tensor/context.h"
#include <stdlib.h>
#include <string.h>

/* Small blocks share segments of their own. A GPU's segments are whole pages of SEGMENT_GRAIN. A CPU has smaller pages,
 * so there any block over HOST_GRAIN is large, and a segment of over SEGMENT_GRAIN is nearly filled. None is smaller,
 * or it could not be a huge page, which saves 511 page faults. */
enum { SMALL_BYTES = 1 << 20, SEGMENT_GRAIN = 2 << 20, HOST_GRAIN = 64 << 10, LONGEST_SEARCH = 64 };

static size_t round_up(size_t bytes, size_t grain) {
    return (bytes + grain - 1) / grain * grain;
}

static int bin_of(size_t bytes) {
    return 63 - __builtin_clzll(bytes);
}

static void add_to(fgi_block **list, fgi_block *block) {
    block->before = NULL;
    block->next = *list;
    if (*list)
        (*list)->before = block;
    *list = block;
}

static void remove_from(fgi_block **list, const fgi_block *block) {
    if (block->next)
        block->next->before = block->before;
    *(block->before ? &block->before->next : list) = block->next;
}

static void add_to_bin(fgi_pool *pool, fgi_block *block) {
    const int bin = bin_of(block->bytes);
    add_to(&pool->bins[block->small][bin], block);
    pool->filled[block->small] |= UINT64_C(1) << bin;
}

static void remove_from_bin(fgi_pool *pool, const fgi_block *block) {
    const int bin = bin_of(block->bytes);
    remove_from(&pool->bins[block->small][bin], block);
    if (!pool->bins[block->small][bin])
        pool->filled[block->small] &= ~(UINT64_C(1) << bin);
}

/* The graph for which blocks are now taken, if any */
static const void *current_graph(const fg_context *fg) {
    return fg->runtime.pool.avoids_graph ? NULL : fg->runtime.replay.capture;
}

static bool is_available(const fg_context *fg, const fgi_block *block) {
    return !block->used && (!block->graph || block->graph == current_graph(fg));
}

/* The smallest free block that is large enough, taken out of its bin. */
static fgi_block *best_fit(fg_context *fg, bool small, size_t bytes) {
    fgi_block *best = NULL;
    for (uint64_t bins = fg->runtime.pool.filled[small] & UINT64_MAX << bin_of(bytes); bins && !best;
         bins &= bins - 1) {
        int tries = LONGEST_SEARCH;
        for (fgi_block *block = fg->runtime.pool.bins[small][__builtin_ctzll(bins)];
             block && tries > 0 && !(best && best->bytes == bytes); block = block->next)
            if (is_available(fg, block) && tries-- && block->bytes >= bytes && (!best || block->bytes < best->bytes))
                best = block;
    }
    if (best)
        remove_from_bin(&fg->runtime.pool, best);
    return best;
}

static void free_segment(fg_context *fg, fgi_block *block) {
    if (fg->runtime.pool.allocator.release)
        fg->runtime.pool.allocator.release(block->memory, fg->runtime.pool.allocator.user);
    else
        fg->device.backend->release(&fg->device, block->memory);
    fg->runtime.pool.held -= block->bytes;
    fgi_object_free(fg, block, sizeof *block);
}

/* Gives the system the segments that are wholly free, and returns their size. */
static size_t trim(fg_context *fg, bool small) {
    const size_t held = fg->runtime.pool.held;
    for (int bin = 0; bin < FGI_BINS && !fg->runtime.replay.capture; bin++)
        for (fgi_block *block = fg->runtime.pool.bins[small][bin], *next; block; block = next) {
            next = block->next;
            if (!block->left && !block->right && !block->graph) {
                remove_from_bin(&fg->runtime.pool, block);
                free_segment(fg, block);
            }
        }
    return held - fg->runtime.pool.held;
}

static void *allocate(fg_context *fg, size_t bytes) {
    const fg_allocator *adopted = &fg->runtime.pool.allocator;
    if (!adopted->allocate)
        return fg->device.backend->allocate(&fg->device, bytes);
    void *memory = adopted->allocate(bytes, adopted->user);
    if ((uintptr_t)memory % fg->device.alignment == 0)
        return memory;
    adopted->release(memory, adopted->user);
    fg_fail(fg, FG_INVALID, "the adopted allocator gave memory that is not aligned to %zu bytes", fg->device.alignment);
    return NULL;
}

static fgi_block *new_segment(fg_context *fg, bool small, size_t bytes) {
    fgi_pool *pool = &fg->runtime.pool;
    fgi_block *block = bytes <= pool->limit - pool->held - pool->spare_bytes ? fgi_object_new(fg, sizeof *block) : NULL;
    char *memory = block ? allocate(fg, bytes) : NULL;
    if (!memory) {
        fgi_object_free(fg, block, sizeof *block);
        return NULL;
    }
    *block = (fgi_block){.memory = memory, .bytes = bytes, .small = small};
    pool->held += bytes;
    pool->peak = pool->held > pool->peak ? pool->held : pool->peak;
    return block;
}

/* No free block is large enough. Trading the free segments for one of their joint size lets memory that forward
 * took in many pieces serve the larger needs of backward, and settles within a few steps. */
static fgi_block *grow(fg_context *fg, bool small, size_t bytes) {
    const size_t traded = trim(fg, small);
    const size_t grain = small || fg->device.is_cuda ? SEGMENT_GRAIN : HOST_GRAIN;
    const size_t least = traded > SEGMENT_GRAIN ? traded : SEGMENT_GRAIN;
    const size_t roomy = fg->runtime.pool.off ? bytes : round_up(least > bytes ? least : bytes, grain);
    fgi_block *block = new_segment(fg, small, roomy);
    if (block)
        return block;
    trim(fg, !small);
    return new_segment(fg, small, bytes);
}

static fgi_block *find_room(fg_context *fg, bool small, size_t bytes) {
    fgi_block *block = fg->runtime.pool.off ? NULL : best_fit(fg, small, bytes);
    if (!block && fg->runtime.exchange) {
        fg->runtime.exchange->collect(fg);
        block = fg->runtime.pool.off ? NULL : best_fit(fg, small, bytes);
    }
    return block ? block : grow(fg, small, bytes);
}

/* A GPU cannot free memory during a capture. */
bool fgi_pool_reclaim(fg_context *fg, bool must) {
    for (fgi_spare *spare = fg->runtime.pool.spares; spare && !fg->runtime.replay.capture; spare = spare->next)
        if (spare->give_way(spare, must))
            return true;
    return false;
}

fgi_block *fgi_memory_take(fg_context *fg, size_t wanted) {
    fgi_pool *pool = &fg->runtime.pool;
    const size_t bytes = round_up(wanted ? wanted : 1, pool->off ? 1 : fg->device.alignment);
    const bool small = bytes <= (fg->device.is_cuda ? SMALL_BYTES : HOST_GRAIN);
    fgi_block *block = find_room(fg, small, bytes);
    while (!block && fgi_pool_reclaim(fg, true))
        block = find_room(fg, small, bytes);
    if (!block && fgi_pool_unreserve(fg, NULL)) { /* graphs only save time, and can be captured again */
        fgi_retire_graphs(fg);
        block = find_room(fg, small, bytes);
    }
    if (!block) {
        fg_fail(fg, FG_NO_MEMORY, "out of memory on %s: cannot get %zu bytes, with %zu in use%s", fg->device.name,
                wanted, pool->live, pool->limit == SIZE_MAX ? "" : " under a memory_limit");
        return NULL;
    }
    fgi_block *rest = block->bytes > bytes ? fgi_object_take(fg, sizeof *rest) : NULL;
    if (rest) {
        *rest = *block;
        rest->memory += bytes;
        rest->bytes -= bytes;
        rest->left = block;
        if (rest->right)
            rest->right->left = rest;
        block->right = rest;
        block->bytes = bytes;
        add_to_bin(pool, rest);
    }
    block->used = true;
    block->graph = current_graph(fg);
    if (block->graph)
        add_to(&pool->survivors, block);
    pool->live += block->bytes;
    return block;
}

/* Joins a free block to the one on its right; neither is in a bin. */
static void absorb_right(fg_context *fg, fgi_block *block) {
    fgi_block *right = block->right;
    block->bytes += right->bytes;
    block->graph = block->graph ? block->graph : right->graph;
    block->right = right->right;
    if (block->right)
        block->right->left = block;
    fgi_object_free(fg, right, sizeof *right);
}

static bool may_join(const fg_context *fg, const fgi_block *block, const fgi_block *other) {
    return other && !other->used &&
           (other->graph == block->graph || (is_available(fg, block) && is_available(fg, other)));
}

void fgi_memory_give(fg_context *fg, fgi_block *block) {
    if (block->borrowed) {
        fg->runtime.exchange->give_back(fg, block);
        return;
    }
    fg->runtime.pool.live -= block->bytes;
    block->used = false;
    if (block->graph)
        remove_from(&fg->runtime.pool.survivors, block);
    if (fg->runtime.pool.off && !block->graph && !fg->runtime.replay.capture) {
        free_segment(fg, block);
        return;
    }
    if (may_join(fg, block, block->right)) {
        remove_from_bin(&fg->runtime.pool, block->right);
        absorb_right(fg, block);
    }
    if (may_join(fg, block, block->left)) {
        block = block->left;
        remove_from_bin(&fg->runtime.pool, block);
        absorb_right(fg, block);
    }
    add_to_bin(&fg->runtime.pool, block);
}

static bool is_reserved_for(const fg_context *fg, const fgi_block *block, const void *graph) {
    return graph ? block->graph == graph : block->graph && block->graph != fg->runtime.replay.capture;
}

bool fgi_pool_unreserve(fg_context *fg, const void *graph) {
    bool any = false;
    for (fgi_block *block = fg->runtime.pool.survivors; block; block = block->next)
        if (is_reserved_for(fg, block, graph)) {
            remove_from(&fg->runtime.pool.survivors, block);
            block->graph = NULL;
            any = true;
        }
    fgi_block *reserved = NULL; /* taken again, so that giving them back joins them to their neighbours */
    for (int bin = 0; bin < 2 * FGI_BINS; bin++)
        for (fgi_block *block = fg->runtime.pool.bins[bin / FGI_BINS][bin % FGI_BINS], *next; block; block = next) {
            next = block->next;
            if (is_reserved_for(fg, block, graph)) {
                remove_from_bin(&fg->runtime.pool, block);
                fg->runtime.pool.live += block->bytes;
                block->used = true;
                block->graph = NULL;
                block->next = reserved;
                reserved = block;
                any = true;
            }
        }
    for (fgi_block *next; reserved; reserved = next) {
        next = reserved->next;
        fgi_memory_give(fg, reserved);
    }
    return any;
}

void *fgi_scratch(fgi_device *device, size_t bytes) {
    fg_context *fg = device->context;
    fgi_block *block = fgi_memory_take(fg, bytes);
    if (!block)
        return NULL;
    block->next_scratch = fg->runtime.pool.scratch;
    fg->runtime.pool.scratch = block;
    return block->memory;
}

void fgi_pool_return_scratch(fg_context *fg) {
    for (fgi_block *block; (block = fg->runtime.pool.scratch);) {
        fg->runtime.pool.scratch = block->next_scratch;
        fgi_memory_give(fg, block);
    }
}

void fgi_pool_open(fg_context *fg, size_t limit) {
    const char *setting = getenv("FG_POOL");
    fg->runtime.pool.off = setting && strcmp(setting, "off") == 0;
    fg->recycles = !fg->runtime.pool.off;
    fg->runtime.pool.limit = limit ? limit : SIZE_MAX;
}

void fgi_pool_close(fg_context *fg) {
    trim(fg, true);
    trim(fg, false);
}
