/* CUDA kernels whose source is a string, compiled as the program runs by NVRTC. On a CPU both calls are errors. */
#ifndef FUSEGRAD_KERNEL_H
#define FUSEGRAD_KERNEL_H

#include "context.h"

FG_BEGIN_DECLS

typedef struct fg_kernel fg_kernel;

/* The extern "C" __global__ function `name` of source. constants (or NULL) is a printf format for lines that go
 * before the source, such as "#define COUNT %d". The source may include CUDA's own headers.
 * A context compiles each pair of source and constants once, and keeps it until fg_close, so call this wherever the
 * kernel is needed. NULL on failure; the message then carries the compiler's log. */
const fg_kernel *fg_compile_kernel(fg_context *fg, const char *source, const char *name, const char *constants, ...)
    __attribute__((format(printf, 4, 5)));

typedef struct {
    size_t size;
    int64_t blocks, blocks_y, blocks_z; /* blocks = 0 launches nothing; the other two default to 1 */
    int threads, threads_y, threads_z;  /* of a block; default 256, 1 and 1 */
    size_t shared_bytes;                /* dynamic shared memory */
    char end_;
} fg_grid_options;
#define FG_GRID(...) FG_OPTIONS(fg_grid_options, __VA_ARGS__)

/* Queues a kernel on the context's stream, in a replayed step too. arguments holds the address of each of the
 * kernel's arguments, in order. It does nothing if the context has an error, so the kernel and the pointers from
 * fg_data need no checks of their own. */
fg_status fg_launch_kernel(fg_context *fg, const fg_kernel *kernel, const fg_grid_options *grid,
                           const void *const arguments[]);

FG_END_DECLS
#endif
