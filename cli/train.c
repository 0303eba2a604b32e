/* fusegrad train */
#include "inputs.h"
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#define AUGMENTATIONS "none|flip-shift|crop-flip" /* in the order of fg_augment */
#define ADAPTED_KEY "adapted_defaults"

typedef struct {
    cli_inputs in;
    fg_train_options recipe;
    int augment; /* -1 unless given */
    double val_split;
    const char *freeze;
    bool no_save, sync_bn;
    fg_dataset *train, *held_out;
    bool new_head, adapted;
} training;

static volatile sig_atomic_t stop_requested;

static void request_stop(int signal) {
    (void)signal;
    stop_requested = 1;
}

static void parse(cli_call *call, training *run) {
    fg_train_options *recipe = &run->recipe;
    cli_inputs *in = &run->in;
    recipe->learning_rate = recipe->weight_decay = recipe->min_crop_area = NAN;
    const cli_option options[] = {
        {"--model", "NAME", CLI_TEXT, &in->model_name, "(default: that of --load, else mobilenet-small)"},
        {"--data", "PATH", CLI_TEXT, &in->data, "photo folders, IDX, CIFAR, .npz or .npy (default: Fashion-MNIST)"},
        {"--epochs", "N", CLI_COUNT, &recipe->epochs, "(default 3 *)"},
        {"--batch", "N", CLI_COUNT, &recipe->batch, "images in a step, over all ranks (default 128 *)"},
        {"--lr", "X", CLI_NUMBER, &recipe->learning_rate, "the peak learning rate (default 0.1, for adamw 0.001 *)"},
        {"--augment", AUGMENTATIONS, CLI_CHOICE, &run->augment, "(default none, for photos crop-flip)"},
        {"--min-crop-area", "X", CLI_NUMBER, &recipe->min_crop_area,
         "the least share that crop-flip keeps (default 0.08 *)\n"
         "                          * For photos or a new head these follow from the size of the set."},
        {"--optimizer", "sgd|adamw", CLI_CHOICE, &recipe->optimizer, "(default sgd, with Nesterov momentum 0.9)"},
        {"--weight-decay", "X", CLI_NUMBER, &recipe->weight_decay, "(default 0.0005, for adamw 0.05)"},
        {"--label-smoothing", "X", CLI_NUMBER, &recipe->label_smoothing, "(default 0)"},
        {"--no-shuffle", NULL, CLI_FLAG, &recipe->no_shuffle, "take the images in their stored order"},
        {"--sync-bn", NULL, CLI_FLAG, &run->sync_bn, "under mpirun, batch norm measures the whole batch, not a part"},
        {"--val-split", "X", CLI_NUMBER, &run->val_split,
         "the share to hold out if the data has no such part (default 0.1)"},
        {"--load", "FILE", CLI_TEXT, &in->load, "start from these weights; other classes get a new head"},
        {"--freeze", "PREFIX,...", CLI_TEXT, &run->freeze, "layers to leave as they are, such as conv1,bn1,layer1"},
        {"--save", "FILE", CLI_TEXT, &recipe->save, "after each epoch (default MODEL.safetensors)"},
        {"--no-save", NULL, CLI_FLAG, &run->no_save, "write no weights and no state"},
        {"--resume", NULL, CLI_FLAG, &recipe->resume, "go on from where the same command was stopped"},
        {"--log", "FILE", CLI_TEXT, &recipe->log, "write each epoch's figures as CSV"},
        {"--plot", "FILE.svg", CLI_TEXT, &recipe->plot, "draw them"},
        CLI_INPUT_OPTIONS(in),
        {0},
    };
    cli_parse(call, options);
    if (run->val_split >= 1)
        cli_wrong_usage(call, "--val-split takes a share below 1");
    if (recipe->label_smoothing > 1)
        cli_wrong_usage(call, "--label-smoothing takes a share from 0 to 1");
    if (recipe->min_crop_area == 0 || recipe->min_crop_area > 1)
        cli_wrong_usage(call, "--min-crop-area takes a share above 0 and at most 1");
    if (run->no_save && (recipe->save || recipe->resume))
        cli_wrong_usage(call, "--no-save contradicts %s", recipe->save ? "--save" : "--resume");
    if (recipe->plot && (strlen(recipe->plot) < 4 || strcasecmp(strchr(recipe->plot, 0) - 4, ".svg") != 0))
        cli_wrong_usage(call, "--plot writes SVG, so its file must end in .svg");
    double *const numbers[] = {&recipe->learning_rate, &recipe->weight_decay, &recipe->min_crop_area};
    for (int i = 0; i < 3; i++)
        *numbers[i] = isnan(*numbers[i]) ? 0 : *numbers[i] == 0 ? FG_ZERO : *numbers[i];
    recipe->workers = in->workers;
}

static bool is_loaded(const cli_inputs *in, const char *path) {
    struct stat loaded, other;
    return in->load && path && stat(in->load, &loaded) == 0 && stat(path, &other) == 0 &&
           loaded.st_dev == other.st_dev && loaded.st_ino == other.st_ino;
}

static bool differ(const char *const *names, const char *const *others) {
    for (; names && others && *names && *others; names++, others++)
        if (strcmp(*names, *others) != 0)
            return true;
    return false;
}

static void open_data(training *run) {
    const cli_inputs *in = &run->in;
    const char *const *loaded_names = fg_checkpoint_describe(in->weights)->class_names;
    fg_dataset_options options = FG_INIT(fg_dataset_options, .val_split = run->val_split, .seed = in->common.seed,
                                         .class_names = in->class_names);
    run->train = cli_open_data(in, &options);
    const fg_dataset_info *data = fg_dataset_describe(run->train);
    run->new_head = in->weights && (data->classes != in->classes || differ(data->class_names, loaded_names));
    if (!run->new_head && !data->class_names && cli_count_names(loaded_names) == data->classes && run->train) {
        options.class_names = loaded_names; /* the head stays, and so do its names */
        fg_dataset_free(run->train);
        run->train = cli_open_data(in, &options);
    }
    options.split = "test";
    if (fg_dataset_describe(run->train)->has_held_out)
        run->held_out = cli_open_data(in, &options);
    cli_say_notes(run->train);
    cli_say_notes(run->held_out);
}

static void choose_recipe(training *run) {
    const cli_inputs *in = &run->in;
    /* A run that saves over the file that it loaded finds its new head there when it resumes. */
    const bool had_new_head =
        run->recipe.resume && is_loaded(in, run->recipe.save) && fg_checkpoint_metadata(in->weights, ADAPTED_KEY);
    run->adapted = fg_dataset_describe(run->train)->photos || run->new_head || had_new_head;
    cli_preprocess_as_weights(in, run->train);
    if (run->adapted)
        fg_adapt_recipe(&run->recipe, run->train, in->weights != NULL);
    cli_preprocess_as_given(in, run->train);
    if (run->augment >= 0)
        run->recipe.augment = (fg_augment)run->augment;
}

static void freeze(fg_module *net, const char *list) {
    while (list && *list && net) {
        char path[256], names[512] = "";
        const int length = (int)strcspn(list += strspn(list, ", "), ", ");
        snprintf(path, sizeof path, "%.*s", length - (length > 0 && list[length - 1] == '.'), list);
        list += length;
        fg_module *layer = *path ? fg_module_find(net, path) : NULL;
        if (layer)
            fg_set_frozen(layer, true);
        if (layer || length == 0)
            continue;
        for (size_t i = 0; i < fg_module_child_count(net); i++)
            snprintf(names + strlen(names), sizeof names - strlen(names), " %s",
                     fg_module_name(fg_module_child(net, i)));
        fg_fail(fg_module_context(net), FG_INVALID, "--freeze: there is no layer '%s'; paths begin with one of%s", path,
                names);
    }
}

static void count_trained(const char *path, fg_tensor x, fg_tensor_role role, void *count) {
    (void)path;
    *(int64_t *)count += role == FG_PARAMETER && fg_requires_grad(x) ? fg_numel(x) : 0;
}

static void say_plan(const training *run, fg_module *net, int64_t trained) {
    static const char *const augmentations[] = {"none", "flip-shift", "crop-flip"};
    const cli_inputs *in = &run->in;
    const fg_dataset_info *data = fg_dataset_describe(run->train);
    const fg_preprocessing *input = fg_dataset_preprocessing(run->train);
    const fg_train_options *recipe = &run->recipe;
    if (!input)
        return;
    cli_say("training %s (%" PRId64 " parameters) on %s, in %s", in->model->name, trained, fg_device_name(in->fg),
            cli_precision_name(in->common.precision));
    cli_say("%" PRId64 " images of %d classes, and %" PRId64 " held out, at %dx%dx%d", data->count, data->classes,
            fg_dataset_describe(run->held_out)->count, input->channels, input->height, input->width);
    if (run->freeze)
        cli_say("%" PRId64 " more parameters are frozen", fg_parameter_count(net) - trained);
    if (run->new_head)
        cli_say("replacing the head, '%s': the weights are for %d other classes", in->model->head, in->classes);
    if (in->weights && !fg_checkpoint_describe(in->weights)->preprocessing && (isnan(in->mean[0]) || isnan(in->std[0])))
        cli_say("the weights name no preprocessing, so this training set normalises the images; see --mean and --std");
    if (run->adapted)
        cli_say("settings for a set of this size: --epochs %d --batch %d --lr %g --image-size %d --augment %s "
                "--min-crop-area %g",
                recipe->epochs, recipe->batch, fmax(recipe->learning_rate, 0), input->height,
                augmentations[recipe->augment], recipe->min_crop_area);
}

static fg_module *build_network(training *run) {
    const cli_inputs *in = &run->in;
    const fg_dataset_info *data = fg_dataset_describe(run->train);
    fg_module *net = in->weights ? fg_model_load(in->weights, in->model, run->new_head ? data->classes : 0)
                                 : fg_model_new(in->fg, in->model->name, data->channels, data->classes);
    int64_t trained = 0;
    freeze(net, run->freeze);
    const fg_scope scope = fg_scope_begin(in->fg);
    fg_module_visit(net, count_trained, &trained);
    fg_scope_end(scope);
    if (trained == 0)
        fg_fail(in->fg, FG_INVALID, "--freeze leaves nothing to train");
    say_plan(run, net, trained);
    return net;
}

static void train(training *run, fg_module *net, cli_progress *progress) {
    const cli_inputs *in = &run->in;
    fg_train_options recipe = run->recipe;
    char last[96], best[96], share[32], seed[32], checksum[32];
    snprintf(last, sizeof last, "%s.safetensors", in->model->name);
    snprintf(best, sizeof best, "%s.best.safetensors", in->model->name);
    if (is_loaded(in, last) || is_loaded(in, best))
        snprintf(last, sizeof last, "%s-tuned.safetensors", in->model->name);
    progress->save = recipe.save = recipe.save || run->no_save ? recipe.save : last;

    snprintf(share, sizeof share, "%.17g", run->val_split);
    snprintf(seed, sizeof seed, "%" PRIu64, in->common.seed);
    snprintf(checksum, sizeof checksum, "%016" PRIx64, fg_dataset_describe(run->held_out)->fingerprint);
    const char *const split = fg_dataset_describe(run->held_out)->split_by_seed ? CLI_VAL_SPLIT_KEY : NULL;
    const char *const metadata[] = {ADAPTED_KEY,      "yes",    split, share, CLI_SPLIT_SEED_KEY, seed,
                                    CLI_HELD_OUT_KEY, checksum, NULL};
    recipe.metadata = run->adapted ? metadata : metadata + 2;
    recipe.model = in->model->name;
    recipe.loaded_from = in->load;
    recipe.stop = &stop_requested;
    recipe.on_progress = cli_show_progress;
    recipe.user = progress;

    const struct sigaction stop = {.sa_handler = request_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    fg_train(net, run->train, run->held_out, &recipe);
}

int cli_train(cli_call *call) {
    training run = {.in = CLI_INPUTS, .recipe = FG_INIT(fg_train_options, ), .augment = -1, .val_split = 0.1};
    parse(call, &run);
    if (!run.in.load && !run.in.model_name)
        run.in.model_name = "mobilenet-small";
    run.in.common.collective = true;
    cli_open_inputs(call, &run.in);
    fg_set_sync_batch_norm(run.in.fg, run.sync_bn);
    open_data(&run);
    choose_recipe(&run);
    cli_progress progress = {.json = run.in.common.json};
    fg_module *net = fg_error(run.in.fg) ? NULL : build_network(&run);
    if (!fg_error(run.in.fg))
        train(&run, net, &progress);
    const int status = cli_close(run.in.fg);
    return progress.stopped ? CLI_FAILED : status;
}
