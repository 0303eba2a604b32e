/* What train, eval and predict share: the weights, the data and its preprocessing. */
#ifndef CLI_INPUTS_H
#define CLI_INPUTS_H

#include "cli.h"
#include <math.h>

typedef struct {
    cli_common common;
    const char *model_name, *data, *load, *labels;
    int batch, image_size, workers;
    double mean[3], std[3]; /* NaN unless given */
    bool skip_bad;

    /* Set by cli_open_inputs */
    fg_context *fg;
    fg_checkpoint *weights;         /* NULL without --load */
    const fg_model_info *model;     /* NULL without --load and --model */
    int channels, classes;          /* of the weights */
    const char *const *class_names; /* from --labels */
} cli_inputs;

/* clang-format off */
#define CLI_INPUTS {.mean = {NAN}, .std = {NAN}}
#define CLI_INPUT_OPTIONS(in)                                                                                          \
    {"--labels", "FILE", CLI_TEXT, &(in)->labels, "the classes' names, one a line"},                                   \
    {"--image-size", "N", CLI_COUNT, &(in)->image_size, "resize to N by N (default: the weights', else the data's)"},  \
    {"--mean", "X[,X,X]", CLI_TRIPLE, (in)->mean, "subtracted from pixels / 255 (default: as for the size)"},          \
    {"--std", "X[,X,X]", CLI_TRIPLE, (in)->std, "which are then divided by this"},                                     \
    {"--skip-bad", NULL, CLI_FLAG, &(in)->skip_bad, "leave out photos that cannot be read, and count them"},           \
    {"--workers", "N", CLI_COUNT, &(in)->workers, "threads that decode photos (default: --threads)"},                  \
    CLI_COMMON_OPTIONS(&(in)->common)
/* clang-format on */

/* Opens the context, and the files of --load and --labels. */
void cli_open_inputs(const cli_call *call, cli_inputs *in);
/* The names of the loaded weights' classes, from --labels or from the file; NULL if they have none. */
const char *const *cli_loaded_class_names(const cli_inputs *in);
int cli_count_names(const char *const *names);

/* Opens --data, or else Fashion-MNIST, with --skip-bad. */
fg_dataset *cli_open_data(const cli_inputs *in, const fg_dataset_options *options);
void cli_say_notes(const fg_dataset *dataset);
/* The second of these overrules the first. */
void cli_preprocess_as_weights(const cli_inputs *in, fg_dataset *dataset);
void cli_preprocess_as_given(const cli_inputs *in, fg_dataset *dataset);

/* train records in the weights how it held images out, so that eval can find the same ones. */
#define CLI_VAL_SPLIT_KEY "val_split"
#define CLI_SPLIT_SEED_KEY "val_split_seed"
#define CLI_HELD_OUT_KEY "held_out_checksum"

/* An fg_train_options.on_progress; `user` points to one of these. */
typedef struct {
    bool json;
    const char *save;
    bool stopped, bar_shown;
    double shown_at;
} cli_progress;
void cli_show_progress(const fg_progress *progress, void *user);

#endif
