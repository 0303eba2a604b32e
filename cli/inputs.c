#include "inputs.h"
#include <unistd.h>

static int weight_size(const cli_inputs *in, const char *layer, int axis) {
    char name[64];
    snprintf(name, sizeof name, "%s.weight", layer);
    const fg_shape shape = fg_checkpoint_shape(in->weights, name);
    return shape.rank > axis && shape.dims[axis] <= INT32_MAX ? (int)shape.dims[axis] : 0;
}

void cli_open_inputs(const cli_call *call, cli_inputs *in) {
    if (!isnan(in->std[0]) && !(in->std[0] > 0 && in->std[1] > 0 && in->std[2] > 0))
        cli_wrong_usage(call, "--std takes numbers above 0");
    in->model = in->model_name ? cli_model_named(call, in->model_name) : NULL;
    in->fg = cli_open(call, &in->common);
    in->class_names = in->labels ? fg_read_class_names(in->fg, in->labels) : NULL;
    in->weights = in->load ? fg_checkpoint_open(in->fg, in->load) : NULL;
    in->model = in->weights && !in->model ? fg_model_identify(in->weights) : in->model;
    if (in->weights && in->model) {
        in->channels = weight_size(in, in->model->stem, 1);
        in->classes = weight_size(in, in->model->head, 0);
    }
}

int cli_count_names(const char *const *names) {
    int count = 0;
    while (names && names[count])
        count++;
    return count;
}

const char *const *cli_loaded_class_names(const cli_inputs *in) {
    const char *const *names = in->labels ? in->class_names : fg_checkpoint_describe(in->weights)->class_names;
    if (names && cli_count_names(names) != in->classes)
        fg_fail(in->fg, FG_INVALID, "%s has %d class names, but the model has %d classes",
                in->labels ? in->labels : in->load, cli_count_names(names), in->classes);
    return fg_error(in->fg) ? NULL : names;
}

fg_dataset *cli_open_data(const cli_inputs *in, const fg_dataset_options *options) {
    static const char *const usual[] = {"/usr/share/datasets/fashion-mnist", "data/fashion-mnist"};
    const char *path = in->data;
    for (size_t i = 0; !path && i < sizeof usual / sizeof *usual; i++)
        path = access(usual[i], F_OK) == 0 ? usual[i] : NULL;
    if (!path)
        fg_fail(in->fg, FG_IO,
                "give --data PATH, or get Fashion-MNIST, which is looked for in %s (Debian's package "
                "dataset-fashion-mnist) and %s",
                usual[0], usual[1]);
    fg_dataset_options chosen = *options;
    chosen.skip_bad = in->skip_bad;
    return fg_dataset_open(in->fg, path, &chosen);
}

void cli_say_notes(const fg_dataset *dataset) {
    for (const char *const *note = fg_dataset_describe(dataset)->notes; *note; note++)
        cli_say("%s", *note);
}

void cli_preprocess_as_weights(const cli_inputs *in, fg_dataset *dataset) {
    const fg_preprocessing *saved = fg_checkpoint_describe(in->weights)->preprocessing;
    if (saved && saved->channels && in->channels && saved->channels != in->channels)
        fg_fail(in->fg, FG_INVALID, "%s takes %d channels, but its preprocessing is for %d", in->load, in->channels,
                saved->channels);
    fg_dataset_set_preprocessing(dataset, saved);
    fg_dataset_set_preprocessing(dataset, FG_PREPROCESSING(.channels = in->channels));
}

static const double *for_each_channel(const cli_inputs *in, const char *option, const double given[3], int channels,
                                      double values[FG_MAX_CHANNELS]) {
    if (isnan(given[0]))
        return NULL;
    if (channels != 3 && (given[0] != given[1] || given[0] != given[2]))
        fg_fail(in->fg, FG_INVALID, "%s has 3 numbers, but the images have %d channel%s", option, channels,
                channels == 1 ? "" : "s");
    for (int c = 0; c < FG_MAX_CHANNELS; c++)
        values[c] = given[c % 3];
    return values;
}

void cli_preprocess_as_given(const cli_inputs *in, fg_dataset *dataset) {
    const int channels = in->channels ? in->channels : fg_dataset_describe(dataset)->channels;
    double mean[FG_MAX_CHANNELS], std[FG_MAX_CHANNELS];
    fg_dataset_set_preprocessing(dataset,
                                 FG_PREPROCESSING(.height = in->image_size, .width = in->image_size,
                                                  .mean = for_each_channel(in, "--mean", in->mean, channels, mean),
                                                  .std = for_each_channel(in, "--std", in->std, channels, std)));
}
