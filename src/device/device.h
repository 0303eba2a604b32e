/* The device interface: all that the engine asks of a back end, and all that a kernel may ask of the engine.
 * Work is queued in order. Every pointer is to the device's memory, unless it is named host. */
#ifndef FGI_DEVICE_H
#define FGI_DEVICE_H

#include <fusegrad/tensor.h>

#ifdef __cplusplus
#define FGI_BEGIN_DECLS extern "C" {
#define FGI_END_DECLS }
#else
#define FGI_BEGIN_DECLS
#define FGI_END_DECLS
#endif

FGI_BEGIN_DECLS

/* A loop over up to three strided operands of one shape; operand 0 is written. Axes are sorted by operand
 * 0's strides and merged where all operands allow it, so dense operands of one layout give rank 1 with
 * strides of 1. Strides count elements, and 0 broadcasts. rank and count are at least 1. */
typedef struct {
    int rank;
    int64_t count;
    int64_t dims[FG_MAX_RANK];
    int64_t strides[3][FG_MAX_RANK];
} fgi_walk;

/* to = from, between any two types. Floats round to the nearest even, and truncate to integers. */
typedef struct {
    fgi_walk walk;
    fg_dtype to_type, from_type;
    void *to;
    const void *from;
    bool guarded; /* the types are the same, and nothing is written while the device has a fault */
} fgi_copy_args;

/* y = a op b in a floating-point type, with IEEE's one rounding. FGI_EQUAL gives 1 or 0. */
typedef enum { FGI_ADD, FGI_SUB, FGI_MUL, FGI_DIV, FGI_EQUAL } fgi_binary_op;
typedef struct {
    fgi_walk walk;
    fgi_binary_op op;
    fg_dtype dtype;
    void *y;
    const void *a, *b;
} fgi_binary_args;

/* y[i] = offset + scale * fgi_random_value(seed, position + i, normal) (kernels/random.h), for the state in
 * the device's words, whose position then moves on by count. */
typedef struct {
    fg_dtype dtype;
    int64_t count;
    bool normal;
    double offset, scale;
    void *y;
} fgi_random_args;

/* A fault that depends on values. A kernel sets it if it is clear; while it is set, no kernel changes a
 * parameter, optimizer state or a running statistic. The engine reports and clears it when it next waits. */
typedef enum {
    FGI_NO_FAULT,
    FGI_BAD_LABEL,
    FGI_LOSS_NOT_FINITE,
    FGI_GRADIENT_NOT_FINITE,
    FGI_BAD_GATHER_INDEX,
    FGI_BAD_SELECT_INDEX,
    FGI_BAD_ONE_HOT_LABEL
} fgi_fault_kind;
typedef struct {
    int64_t kind;
    int64_t culprit; /* the label or index, or the tag of the parameter */
    int64_t classes; /* or the size of the axis */
} fgi_fault;

/* The loss scale as the last backward pass found it, and whether any optimizer has met an overflow since */
typedef struct {
    float scale, steady_steps;
    bool overflowed;
} fgi_scale_history;

/* What changes between replays of a step, and so must live on the device. */
typedef struct {
    fgi_fault fault;
    fg_random_state random;
    fgi_scale_history scale_history;
    unsigned not_finite_tag; /* where the blocks of a GPU's optimizer step report a gradient; 0 between steps */
} fgi_words;

typedef struct fgi_device fgi_device;
typedef struct fgi_feed fgi_feed;

/* A function that fails calls fg_fail(device->context, ...), and returns. None is given a count of 0. */
typedef struct {
    void (*close)(fgi_device *device);
    /* Aligned to device->alignment. NULL, and no error, if there is no room. Works during a capture. */
    void *(*allocate)(fgi_device *device, size_t bytes);
    void (*release)(fgi_device *device, void *memory); /* queued work may still be using it */
    /* host may be reused as soon as either returns; download waits for all queued work. */
    void (*upload)(fgi_device *device, void *to, const void *host, size_t bytes);
    void (*download)(fgi_device *device, void *host, const void *from, size_t bytes);

    void (*fill)(fgi_device *device, fg_dtype dtype, void *y, int64_t count, double value);
    void (*random)(fgi_device *device, const fgi_random_args *args);
    void (*copy)(fgi_device *device, const fgi_copy_args *args);
    void (*binary)(fgi_device *device, const fgi_binary_args *args);
    void (*check_loss)(fgi_device *device, fg_dtype dtype, const void *loss); /* FGI_LOSS_NOT_FINITE */
    void (*stamp_time)(fgi_device *device,
                       int64_t *nanoseconds); /* when the work before it ends, by any steady clock */

    /* The rest are NULL on a CPU. */
    void *(*stream)(fgi_device *device); /* also makes this the calling thread's GPU */
    void (*wait)(fgi_device *device);    /* for all queued work */
    void (*capture_begin)(fgi_device *device);
    /* Always ends the capture. Returns its graph, or NULL if it failed or the context has an error. */
    void *(*capture_end)(fgi_device *device);
    void (*replay)(fgi_device *device, void *graph);
    void (*graph_free)(fgi_device *device, void *graph);
    /* A feed copies batches of up to `bytes` to the device while the step before computes. `memory` is 2 * bytes of
     * the device's. The batches are to be made in `host`, pinned memory that the feed owns. send has read its batch
     * when it returns, and returns where the copy is for work queued until the next send. */
    fgi_feed *(*feed_new)(fgi_device *device, void *memory, size_t bytes, void **host, size_t host_bytes);
    const void *(*feed_send)(fgi_feed *feed, const void *host, size_t bytes);
    void (*feed_free)(fgi_feed *feed);
} fgi_backend;

struct fgi_device {
    /* Set by the engine. */
    fg_context *context;
    fg_precision precision;
    fgi_words *words; /* allocated once the back end is open */
    /* If set, queued work may never end: a wait must poll this, and give up when it is false. */
    bool (*keep_waiting)(fg_context *fg);
    /* Set by the back end as it opens. */
    const fgi_backend *backend;
    void *state;
    bool is_cuda;
    bool lost; /* set beside an error after which the device cannot go on */
    int threads;
    size_t alignment;
    char name[128];
};

/* requested if it is positive, else the default of fg_context_options.threads. */
int fgi_cpu_thread_count(int requested);
/* These find device->threads set, and leave backend NULL if they fail. */
void fgi_cpu_open(fgi_device *device);
void fgi_cuda_open(fgi_device *device, int index);
/* The GPU for "auto", or -1. If the machine seems to have one that cannot be used, a note on stderr says why. */
int fgi_cuda_pick(void);

/* A kernel runs between these two. begin is NULL if the context has an error; end returns the kernel's
 * scratch memory, and on a CPU reports its fault at once. */
fgi_device *fgi_kernel_begin(fg_context *fg);
void fgi_kernel_end(fg_context *fg);

/* A workspace from the pool, aligned like any tensor. It goes back when the kernel's entry point returns, so
 * ask from the calling thread, and use it only on the context's stream. NULL, with the error set, on failure. */
void *fgi_scratch(fgi_device *device, size_t bytes);

FGI_END_DECLS
#endif
