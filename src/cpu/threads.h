/* Threads. Work is cut into tasks by its size and device->threads alone, and any thread may take any task, so
 * results do not depend on how many threads OpenMP grants, and a slow core holds nobody up for long. */
#ifndef FGI_CPU_THREADS_H
#define FGI_CPU_THREADS_H

#include "tensor/device.h"

static inline int64_t lesser(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t greater(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t b) {
    return divide_up(a, b) * b;
}

/* A task: items begin up to end. A partial sum belongs to its index, and a workspace to its thread. */
typedef struct {
    int64_t index, begin, end;
    int thread;
} fgi_task;

/* A thread that shares its core with another program is put to sleep for milliseconds, and the others wait for it at
 * the end of each kernel. While that costs more than the thread gives, it rests. Times are in seconds. */
typedef struct {
    double spent, lost; /* on parallel work since the last decision; of that, beyond what a thread less would take */
    double rest_until;
} fgi_crowding;

typedef struct {
    int64_t items, tasks;
    int threads;
    fgi_crowding *crowding;
} fgi_split;

enum { LEAST_TASK_COST = 1 << 15 };

/* cost is that of an item, in elements read or written; a multiply-add in a matrix product counts as 1/16.
 * Work that would not pay for waking a thread becomes a single task. */
fgi_split fgi_split_work(const fgi_device *device, int64_t items, int64_t cost);
void fgi_run_tasks(fgi_split split, void (*run)(const void *job, fgi_task task), const void *job);

static inline void fgi_parallel(const fgi_device *device, int64_t items, int64_t cost,
                                void (*run)(const void *job, fgi_task task), const void *job) {
    if ((double)items * (double)cost < LEAST_TASK_COST)
        run(job, (fgi_task){.end = items});
    else
        fgi_run_tasks(fgi_split_work(device, items, cost), run, job);
}

#endif
