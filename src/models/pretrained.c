/* A reference network from a file of its weights. */
#include <fusegrad/checkpoint.h>

/* The shape of a layer's weight in the file, if it has this rank and sizes that fit an int; else all 0. */
static fg_shape weight_shape(const fg_checkpoint *checkpoint, const char *layer, int rank) {
    char name[64];
    snprintf(name, sizeof name, "%s.weight", layer);
    const fg_shape shape = fg_checkpoint_shape(checkpoint, name);
    bool fits = shape.rank == rank;
    for (int axis = 0; fits && axis < rank; axis++)
        fits = shape.dims[axis] > 0 && shape.dims[axis] <= 1 << 20;
    return fits ? shape : FG_SCALAR;
}

static int channels_in(const fg_checkpoint *checkpoint, const fg_model_info *model) {
    return (int)weight_shape(checkpoint, model->stem, 4).dims[1];
}

static int classes_in(const fg_checkpoint *checkpoint, const fg_model_info *model) {
    return (int)weight_shape(checkpoint, model->head, 2).dims[0];
}

static bool has_ends_of(const fg_checkpoint *checkpoint, const fg_model_info *model) {
    return channels_in(checkpoint, model) > 0 && classes_in(checkpoint, model) > 0;
}

static int64_t count_mismatches(fg_checkpoint *checkpoint, const fg_model_info *model) {
    fg_context *fg = fg_checkpoint_context(checkpoint);
    const fg_random_state random = fg_get_random_state(fg);
    fg_module *net = fg_model_new(fg, model->name, 1, 1);
    const int64_t count = fg_checkpoint_mismatches(checkpoint, net);
    fg_module_free(net);
    fg_set_random_state(fg, random);
    return count;
}

const fg_model_info *fg_model_identify(fg_checkpoint *checkpoint) {
    fg_context *fg = fg_checkpoint_context(checkpoint);
    const char *name = fg_checkpoint_describe(checkpoint)->model;
    const fg_model_info *best = name ? fg_model_named(name) : NULL;
    const bool named = best != NULL;
    for (size_t i = 0; !named && fg_model_at(i); i++) {
        const fg_model_info *model = fg_model_at(i);
        if (has_ends_of(checkpoint, model) &&
            (!best || count_mismatches(checkpoint, model) < count_mismatches(checkpoint, best)))
            best = model;
    }
    if (checkpoint && !best)
        fg_fail(fg, FG_INVALID, "%s: %s", fg_checkpoint_path(checkpoint),
                fg_checkpoint_metadata(checkpoint, "fusegrad_state")
                    ? "is a run's state, for resuming; its weights lie beside it"
                    : "its tensors are not those of a built-in model; name one to see how they differ");
    return fg_error(fg) ? NULL : best;
}

fg_module *fg_model_load(fg_checkpoint *checkpoint, const fg_model_info *model, int new_classes) {
    fg_context *fg = fg_checkpoint_context(checkpoint);
    if (!model || new_classes < 0)
        fg_fail(fg, FG_INVALID, "model_load: it needs a model, and new_classes of 0 or more");
    if (!model || fg_error(fg))
        return NULL;
    /* Where the file lacks a layer, any size will do: loading then lists what is wrong. */
    const int channels = channels_in(checkpoint, model),
              classes = new_classes ? new_classes : classes_in(checkpoint, model);
    fg_module *net =
        fg_model_new(fg, model->name, channels ? channels : model->channels, classes ? classes : model->classes);
    if (fg_checkpoint_load(checkpoint, net, FG_LOAD(.except = new_classes ? model->head : NULL)) == FG_OK)
        return net;
    fg_module_free(net);
    return NULL;
}
