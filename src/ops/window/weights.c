#include "weights.h"
#include "ops/op.h"

fgi_dirac_job fgi_dirac_job_of(const fg_tensor in[FGI_DIRAC_INPUTS], int parts) {
    const fg_tensor weight = in[FGI_DIRAC_WEIGHT];
    const bool is_dirac = fgi_given(in[FGI_DIRAC_ALPHA]);
    const fg_shape shape = is_dirac ? fg_shape_of(weight) : FG_SHAPE(1, fg_numel(weight), 1, 1);
    return (fgi_dirac_job){.dtype = fg_dtype_of(weight),
                           .out_channels = shape.dims[0],
                           .in_channels = shape.dims[1],
                           .kernel_h = shape.dims[2],
                           .kernel_w = shape.dims[3],
                           .parts = parts,
                           .weight = is_dirac ? fgi_in(weight, FG_CHANNELS_LAST) : fgi_read(fgi_peek(weight)),
                           .alpha = fgi_in(in[FGI_DIRAC_ALPHA], FG_ROW_MAJOR),
                           .beta = fgi_in(in[FGI_DIRAC_BETA], FG_ROW_MAJOR)};
}

/* ---- Forward ---- */

/* A retained tensor, or NULL, and the version of its values */
typedef struct {
    fgi_tensor *tensor;
    uint64_t version;
} versioned;

struct fgi_prepared {
    fgi_prepared *next;
    versioned in[FGI_DIRAC_INPUTS], y; /* y is the weight itself, unless that is a Dirac layer's */
    int parts;
    bool taken;                 /* y has become an op's result, which the program may write to */
    fgi_tensor *rounded;        /* y in 16 bits, or NULL */
    const fgi_capture *capture; /* the graph that makes these, if any: no other may count on them */
};

static versioned hold(fgi_tensor *x) {
    return (versioned){fgi_retain(x), x ? x->storage->version : 0};
}

static bool is_current(versioned x) {
    return x.tensor->storage->version == x.version && !x.tensor->storage->exposed;
}

void fgi_expect_weight(fgi_prepared **list, const fg_tensor in[FGI_DIRAC_INPUTS], int parts) {
    const fgi_tensor *weight = fgi_peek(in[FGI_DIRAC_WEIGHT]);
    if (!weight || weight->dtype != fgi_wide_type(weight->dtype) || weight->storage->exposed ||
        !(fgi_given(in[FGI_DIRAC_ALPHA]) || (weight->storage->gets_rounded && fgi_count(&weight->shape) > 0 &&
                                             fgi_is_dense(weight, fgi_memory_order(weight)))))
        return;
    fgi_prepared *entry = fgi_object_new(weight->context, sizeof *entry);
    if (!entry)
        return;
    *entry = (fgi_prepared){.next = *list, .parts = parts, .capture = weight->context->runtime.replay.capture};
    for (int i = 0; i < FGI_DIRAC_INPUTS; i++)
        entry->in[i] = hold(fgi_peek(in[i]));
    *list = entry;
}

static fgi_dirac_job prepare(fg_context *fg, fgi_prepared *entry) {
    fg_tensor in[FGI_DIRAC_INPUTS], rounded = FG_NONE;
    for (int i = 0; i < FGI_DIRAC_INPUTS; i++)
        in[i] = entry->in[i].tensor ? fgi_handle(fg, fgi_retain(entry->in[i].tensor)) : FG_NONE;
    fg_tensor y = in[FGI_DIRAC_WEIGHT];
    fgi_dirac_job job = fgi_dirac_job_of(in, entry->parts);
    job.rounded_type = fgi_product_type(y);
    if (entry->in[FGI_DIRAC_WEIGHT].tensor->storage->gets_rounded && job.rounded_type != job.dtype)
        job.rounded = fgi_out(fg, &rounded, job.rounded_type, FG_SHAPE(fg_numel(y)), FG_ROW_MAJOR);
    if (job.alpha)
        job.y = fgi_out(fg, &y, job.dtype, fg_shape_of(y), FG_CHANNELS_LAST);
    entry->y = hold(fgi_peek(y));
    entry->rounded = fgi_retain(fgi_peek(rounded));
    return job;
}

/* The list has the last layer first. So the first layers' weights are written last, and are still in the cache. */
void fgi_prepare_weights(fg_context *fg, fgi_prepared *list) {
    while (list) {
        const fg_scope scope = fg_scope_begin(fg);
        fgi_dirac_job jobs[FGI_DIRAC_MOST_JOBS];
        fgi_dirac_args args = {.host_jobs = jobs};
        for (; list && args.count < FGI_DIRAC_MOST_JOBS; list = list->next)
            jobs[args.count++] = prepare(fg, list);
        FGI_LAUNCH(fg, dirac_forward, &args);
        fg_scope_end(scope);
    }
}

void fgi_drop_prepared(fg_context *fg, fgi_prepared *list) {
    for (fgi_prepared *next; list; list = next) {
        next = list->next;
        for (int i = 0; i < FGI_DIRAC_INPUTS; i++)
            fgi_release(list->in[i].tensor);
        fgi_release(list->y.tensor);
        fgi_release(list->rounded);
        fgi_object_free(fg, list, sizeof *list);
    }
}

static fgi_prepared *usable(const fg_context *fg) {
    return fg->prepared && fg->prepared->capture == fg->runtime.replay.capture ? fg->prepared : NULL;
}

fg_tensor fgi_prepared_dirac(const fg_tensor in[FGI_DIRAC_INPUTS], int parts) {
    fg_context *fg = in[0].context;
    for (fgi_prepared *entry = usable(fg); entry; entry = entry->next) {
        bool matches = !entry->taken && entry->parts == parts;
        for (int i = 0; i < FGI_DIRAC_INPUTS && matches; i++)
            matches = entry->in[i].tensor == fgi_peek(in[i]) && is_current(entry->in[i]);
        if (matches) {
            entry->taken = true;
            return fgi_handle(fg, fgi_retain(entry->y.tensor));
        }
    }
    return FG_NONE;
}

fg_tensor fgi_prepared_rounding(fg_tensor weight, fg_dtype dtype) {
    const fgi_tensor *x = fgi_peek(weight);
    x->storage->gets_rounded = true;
    for (const fgi_prepared *entry = usable(weight.context); entry; entry = entry->next) {
        const fgi_tensor *y = entry->y.tensor;
        if (y->storage != x->storage || y->offset != x->offset || fgi_bytes(y) != fgi_bytes(x))
            continue;
        entry->in[FGI_DIRAC_WEIGHT].tensor->storage->gets_rounded = true;
        if (entry->rounded && entry->rounded->dtype == dtype && is_current(entry->y))
            return fgi_handle(weight.context, fgi_retain(entry->rounded));
    }
    return FG_NONE;
}

/* ---- Backward ---- */

struct fgi_postponed {
    fgi_postponed *earlier;
    int count; /* of it and those before it */
    fgi_dirac_job job;
    fgi_tensor *tensors[FGI_DIRAC_TENSORS];
};

void fgi_postpone_dirac(const fgi_dirac_job *job, const fg_tensor tensors[FGI_DIRAC_TENSORS]) {
    fg_context *fg = tensors[0].context;
    fgi_postponed *entry = fg->status == FG_OK ? fgi_object_new(fg, sizeof *entry) : NULL;
    if (!entry)
        return;
    *entry = (fgi_postponed){.earlier = fg->postponed, .count = fg->postponed ? fg->postponed->count + 1 : 1, *job};
    for (int i = 0; i < FGI_DIRAC_TENSORS; i++) {
        entry->tensors[i] = fgi_retain(fgi_peek(tensors[i]));
        entry->tensors[i]->storage->awaited = true;
    }
    fg->postponed = entry;
    if (entry->count == FGI_DIRAC_MOST_JOBS)
        fgi_launch_postponed(fg);
}

/* The latest first, since their dy is still in the cache. */
void fgi_launch_postponed(fg_context *fg) {
    if (!fg->postponed)
        return;
    fgi_dirac_job jobs[FGI_DIRAC_MOST_JOBS];
    fgi_dirac_args args = {.host_jobs = jobs};
    for (const fgi_postponed *entry = fg->postponed; entry; entry = entry->earlier)
        jobs[args.count++] = entry->job;
    FGI_LAUNCH(fg, dirac_backward, &args);
    for (fgi_postponed *entry; (entry = fg->postponed);) {
        fg->postponed = entry->earlier;
        for (int i = 0; i < FGI_DIRAC_TENSORS; i++) {
            entry->tensors[i]->storage->awaited = false;
            fgi_release(entry->tensors[i]);
        }
        fgi_object_free(fg, entry, sizeof *entry);
    }
}
