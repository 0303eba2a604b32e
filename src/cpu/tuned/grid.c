#include "tuned.h"

enum { MOST_WAVES = 4, MOST_EXTRA_SLICES = 64 };

/* Tries each number of slices, with enough ranges to give each thread one task, two tasks, and so on. */
grid plan_grid(const fgi_device *device, grid_request r) {
    const double total = (double)r.groups * ((double)r.units + r.unit_overhead) * (double)r.channels * r.cost;
    const fgi_split whole = fgi_split_work(device, (int64_t)fmin(total, 0x1p60) + 1, 1);
    const int threads = whole.threads;
    const int64_t grains = divide_up(r.channels, r.grain), fewest = divide_up(grains, greater(r.widest / r.grain, 1));
    const int64_t most = threads > 1 ? lesser(grains, fewest + MOST_EXTRA_SLICES) : fewest;
    grid best = {0};
    double best_time = INFINITY;
    for (int64_t slices = fewest; slices <= most; slices++) {
        const int64_t width = lesser(divide_up(grains, slices) * r.grain, r.channels);
        if (divide_up(r.channels, width) != slices)
            continue;
        for (int64_t waves = 1; waves <= MOST_WAVES; waves++) {
            const int64_t ranges = lesser(greater(waves * threads / (slices * r.groups), 1), r.units);
            const int64_t tasks = ranges * slices * r.groups;
            /* Threads never run at one speed, so part of a task's time is spent waiting for the last. */
            const int64_t steps = fgi_steps_for(r.units, ranges, threads);
            const double turns = (double)divide_up(tasks, threads) + (threads > 1 ? 0.15 / (double)steps : 0);
            const double time =
                turns * ((double)divide_up(r.units, ranges) + r.unit_overhead) * ((double)width + r.channel_overhead);
            if (time < best_time) {
                best_time = time;
                best = (grid){r.units,
                              r.groups,
                              r.channels,
                              ranges,
                              slices,
                              width,
                              {tasks, tasks, tasks > 1 ? threads : 1, steps, whole.crowding}};
            }
        }
    }
    return best;
}

cell cell_of(const grid *plan, int64_t task) {
    const int64_t first = task % plan->slices * plan->width, group = task / plan->slices % plan->groups;
    const int64_t range = task / plan->slices / plan->groups;
    return (cell){range,
                  fgi_range_begin(plan->units, plan->ranges, plan->split.steps, range),
                  fgi_range_begin(plan->units, plan->ranges, plan->split.steps, range + 1),
                  group,
                  {group * plan->channels + first, lesser(plan->width, plan->channels - first)}};
}

typedef struct {
    real *to;
    parts from;
    int64_t count;
} sum_job;

static void sum_task(const void *job, fgi_task task) {
    const sum_job *j = job;
    for (int64_t index = 0; index < j->count; index++) {
        const real *from = part(j->from, index);
        for (int64_t i = task.begin; i < task.end; i++)
            j->to[i] += from[i];
    }
}

void add_parts(const fgi_device *device, real *to, int64_t size, parts from, int64_t count) {
    if (count > 0)
        fgi_parallel(device, size, count, sum_task, &(sum_job){to, from, count});
}
