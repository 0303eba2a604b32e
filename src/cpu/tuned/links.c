#include "links.h"

/* The links along one axis: those of position i are links[starts[i]] up to links[starts[i + 1]]. */
typedef struct {
    int64_t size, other_size, most;
    int64_t *starts;
    pixel_link *links;
} axis_links;

/* Counts each position's links into starts[position + 2]; or, once there are links, files them. */
static void visit_links(axis_links *table, const fgi_axis *axis, fgi_pool_op op, bool inputs) {
    const bool averaged = op == FGI_POOL_AVERAGE || op == FGI_POOL_ADAPTIVE;
    for (int64_t output = 0; output < axis->out; output++) {
        const fgi_span span = averaged ? averaged_span(op, axis, output) : (fgi_span){0, axis->kernel, 1};
        for (int64_t tap = 0; tap < span.count; tap++) {
            const int64_t input = averaged ? span.first + tap : tap_input(axis, output, tap);
            const int64_t own = inputs ? input : output;
            if (input >= 0 && table->links)
                table->links[table->starts[own + 1]++] = (pixel_link){inputs ? output : input, tap, span.divisor};
            else if (input >= 0)
                table->starts[own + 2]++;
        }
    }
}

static bool link_axis(fgi_device *device, axis_links *table, const fgi_axis *axis, fgi_pool_op op, bool inputs) {
    *table =
        (axis_links){.size = inputs ? axis->in : axis->out, .other_size = inputs ? axis->out : axis->in, .most = 1};
    const size_t bytes = (size_t)(table->size + 2) * sizeof(int64_t);
    table->starts = fgi_scratch(device, bytes);
    if (!table->starts)
        return false;
    memset(table->starts, 0, bytes);
    visit_links(table, axis, op, inputs);
    for (int64_t i = 2; i < table->size + 2; i++) {
        table->most = greater(table->most, table->starts[i]);
        table->starts[i] += table->starts[i - 1];
    }
    table->links = fgi_scratch(device, (size_t)(table->starts[table->size + 1] + 1) * sizeof(pixel_link));
    if (table->links)
        visit_links(table, axis, op, inputs);
    return table->links != NULL;
}

typedef struct {
    axis_links h, w;
    int64_t kernel_w, list_size;
    pixel_link *lists; /* by thread */
    pixel_kernel *kernel;
    const void *args;
} pixel_job;

static void pixel_task(const void *data, fgi_task task) {
    const pixel_job job = *(const pixel_job *)data;
    const axis_links *h = &job.h, *w = &job.w;
    pixel_link *list = job.lists + task.thread * job.list_size;
    for (int64_t pixel = task.begin; pixel < task.end;) {
        const int64_t row = pixel / w->size, image = row / h->size, y = row % h->size;
        for (int64_t x = pixel % w->size; x < w->size && pixel < task.end; x++, pixel++) {
            const pixel_link *left = w->links + w->starts[x], *right = w->links + w->starts[x + 1];
            int64_t count = 0;
            for (int64_t i = h->starts[y], end = h->starts[y + 1]; i < end; i++) {
                const pixel_link down = h->links[i];
                for (const pixel_link *across = left; across < right; across++)
                    list[count++] = (pixel_link){(image * h->other_size + down.pixel) * w->other_size + across->pixel,
                                                 down.tap * job.kernel_w + across->tap, down.divisor * across->divisor};
            }
            job.kernel(job.args, pixel, list, count);
        }
    }
}

void for_each_pixel(fgi_device *device, const fgi_window *window, fgi_pool_op op, bool inputs, pixel_kernel *kernel,
                    const void *args) {
    pixel_job job = {.kernel_w = window->w.kernel, .kernel = kernel, .args = args};
    if (!link_axis(device, &job.h, &window->h, op, inputs) || !link_axis(device, &job.w, &window->w, op, inputs))
        return;
    const int64_t most = job.h.most * job.w.most;
    const fgi_split split =
        fgi_split_work(device, window->batch * job.h.size * job.w.size, most * (window->channels + 8));
    job.list_size = round_up(most, 8) + 8; /* whole cache lines */
    job.lists = fgi_scratch(device, (size_t)(split.threads * job.list_size) * sizeof(pixel_link));
    if (job.lists)
        fgi_run_tasks(split, pixel_task, &job);
}
