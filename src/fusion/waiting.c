/* A batch norm in training whose moments wait. Taking them means computing z, and a depthwise convolution may yet
 * follow that can do without (kernels/expansion.h). Until then the norm is a call with no mean and no variance.
 *
 * Only one norm at a time owes its running statistics their update. That happens when the norm or its fused chain
 * runs, when anything else touches the statistics, or at the latest when fg_forward returns. */
#include "call.h"
#include "ops/norm/norm.h"

enum { STATISTICS = 3 };

struct fgi_waiting {
    fgi_tensor *result;                 /* the norm's, which is deferred; retained, like the next */
    fgi_tensor *statistics[STATISTICS]; /* the running mean and variance, and the count of batches or NULL */
    uint64_t versions[STATISTICS];      /* which count the update already */
    double momentum;
};

bool fgi_is_unmeasured(const fgi_call *call) {
    return call->kind == FGI_NORM_OP && !call->operands[FGI_NORM_MEAN];
}

/* This also takes back the count of the late write, or a node that has saved a statistic meanwhile would find it
 * overwritten. */
static void set_awaited(const fgi_waiting *waiting, bool awaited) {
    for (int i = 0; i < STATISTICS && waiting->statistics[i]; i++) {
        waiting->statistics[i]->storage->awaited = awaited;
        waiting->statistics[i]->storage->version = waiting->versions[i];
    }
}

void fgi_forget_waiting(fg_context *fg, uint64_t first) {
    fgi_waiting *waiting = fg->calls.waiting;
    if (!waiting || waiting->result->deferred->number < first)
        return;
    fg->calls.waiting = NULL;
    set_awaited(waiting, false);
    for (int i = 0; i < STATISTICS; i++)
        fgi_release(waiting->statistics[i]);
    fgi_release(waiting->result);
    fgi_object_free(fg, waiting, sizeof *waiting);
}

static bool may_move_late(const fgi_tensor *statistic, const fgi_request *norm) {
    const fgi_storage *storage = statistic->storage;
    if (storage->exposed || storage->twin) /* whoever has its address could see that the update is late */
        return false;
    if (statistic->reshaped || !fgi_is_dense(statistic, fgi_layout_order(statistic->shape.rank, FG_ROW_MAJOR)))
        return false; /* the write may be refused, which is an error of this call */
    return fgi_peek(norm->in[FGI_NORM_WEIGHT])->storage != storage && /* the write would make the norm run first */
           fgi_peek(norm->in[FGI_NORM_BIAS])->storage != storage;
}

fg_tensor fgi_defer_unmeasured(const fgi_request *norm, const fg_running_options *running) {
    fg_context *fg = norm->in[FGI_X].context;
    fgi_waiting waiting = {
        .statistics = {fgi_peek(running->mean), fgi_peek(running->variance), fgi_peek(running->batches)},
        .momentum = running->momentum};
    for (int i = 0; i < STATISTICS && waiting.statistics[i]; i++)
        if (!may_move_late(waiting.statistics[i], norm))
            return FG_NONE;
    fgi_end_waiting(fg);
    for (int i = 0; i < STATISTICS && waiting.statistics[i]; i++) /* to all others, the write is now */
        fgi_write(waiting.statistics[i]);
    waiting.result = fgi_new_deferred(norm);
    const fg_tensor result = fgi_handle_unless_failed(fg, waiting.result);
    if (fg->status == FG_OK && waiting.statistics[0] && (fg->calls.waiting = fgi_object_new(fg, sizeof waiting))) {
        fgi_retain(waiting.result);
        for (int i = 0; i < STATISTICS && waiting.statistics[i]; i++)
            waiting.versions[i] = fgi_retain(waiting.statistics[i])->storage->version;
        *fg->calls.waiting = waiting;
        set_awaited(&waiting, true);
    }
    if (fg->status == FG_OK)
        fgi_read_exposed_operands(waiting.result);
    return result;
}

fgi_update_owed fgi_begin_update(const fgi_call *norm) {
    fg_context *fg = norm->context;
    fgi_update_owed update = {.running = FG_INIT(fg_running_options, )};
    if (!fg->calls.waiting || fg->calls.waiting->result != norm->result)
        return update;
    update.waiting = fg->calls.waiting;
    fg->calls.waiting = NULL;
    set_awaited(update.waiting, false);
    fg_tensor *const handles[] = {&update.running.mean, &update.running.variance, &update.running.batches};
    for (int i = 0; i < STATISTICS && update.waiting->statistics[i]; i++)
        *handles[i] = fgi_handle(fg, fgi_retain(update.waiting->statistics[i]));
    update.running.momentum = update.waiting->momentum;
    return update;
}

void fgi_end_update(fg_context *fg, const fgi_update_owed *update) {
    if (!update->waiting)
        return;
    fg->calls.waiting = update->waiting;
    set_awaited(update->waiting, true);
    if (fg->status == FG_OK)
        fgi_forget_waiting(fg, 0);
}

void fgi_measure_norm(fgi_call *norm) {
    fg_context *fg = norm->context;
    if (!fgi_is_unmeasured(norm) || fg->status != FG_OK)
        return;
    fgi_tensor *result = fgi_retain(norm->result);
    fgi_present present;
    fgi_enter_call(norm, &present);
    const fgi_update_owed update = fgi_begin_update(norm);
    const fg_tensor x = fgi_handle(fg, fgi_retain(norm->operands[FGI_X]));
    fg_running_options as_given = update.running; /* in which 0 would mean the default */
    as_given.momentum = as_given.momentum == 0 ? FG_ZERO : as_given.momentum;
    fg_measured z;
    if (!fgi_run_measuring(x, &update.running, &z))
        z = fg_moments(x, update.waiting ? &as_given : NULL);
    const fg_tensor operands[] = {z.z, z.mean, z.variance};
    for (int i = 0; i < FGI_MEASURED_OUTPUTS && fg->status == FG_OK; i++)
        fgi_set_operand(norm, i, fgi_peek(operands[i]));
    fgi_end_update(fg, &update);
    fgi_leave_call(&present);
    fgi_release(result);
}

void fgi_end_waiting(fg_context *fg) {
    if (fg->calls.waiting)
        fgi_measure_norm(fg->calls.waiting->result->deferred);
}
