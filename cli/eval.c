/* fusegrad eval */
#include "inputs.h"
#include <inttypes.h>
#include <stdlib.h>

enum { MOST_CONFUSION_CLASSES = 4096, MOST_PRINTED_COLUMNS = 32 };

typedef struct {
    int classes;
    const char *const *names;
    int64_t *confusion; /* NULL if there are too many classes */
    int64_t images;
    double accuracy, loss, seconds;
} results;

static const char *recorded(const cli_inputs *in, const char *key, const char *fallback) {
    const char *text = fg_checkpoint_metadata(in->weights, key);
    return text ? text : fallback;
}

/* Data with no held-out part is evaluated whole, unless it is what these weights were trained on. */
static fg_dataset *open_held_out(const cli_inputs *in, double val_split, const char *const *names) {
    const bool given = !isnan(val_split);
    fg_dataset_options options =
        FG_INIT(fg_dataset_options, .split = "test", .class_names = names, .whole_if_unsplit = true,
                .val_split = given ? val_split : strtod(recorded(in, CLI_VAL_SPLIT_KEY, "0"), NULL),
                .seed = given ? in->common.seed : strtoull(recorded(in, CLI_SPLIT_SEED_KEY, "0"), NULL, 10));
    fg_dataset *data = cli_open_data(in, &options);
    const fg_dataset_info *info = fg_dataset_describe(data);
    if (!given && info->split_by_seed && info->fingerprint != strtoull(recorded(in, CLI_HELD_OUT_KEY, ""), NULL, 16)) {
        fg_dataset_free(data);
        options.val_split = 0;
        data = cli_open_data(in, &options);
    }
    cli_say_notes(data);
    return data;
}

static int64_t images_of(const results *r, int label) {
    int64_t total = 0;
    for (int k = 0; k < r->classes; k++)
        total += r->confusion[label * r->classes + k];
    return total;
}

static double accuracy_of(const results *r, int label) {
    return (double)r->confusion[label * r->classes + label] / (double)images_of(r, label);
}

static void print_json(const results *r) {
    cli_json line = {0};
    cli_json_number(&line, "test_accuracy", r->accuracy);
    cli_json_number(&line, "test_loss", r->loss);
    cli_json_integer(&line, "images", r->images);
    cli_json_number(&line, "seconds", r->seconds);
    if (r->names) {
        cli_json_open(&line, "class_names", '[');
        for (int k = 0; k < r->classes; k++)
            cli_json_text(&line, NULL, r->names[k]);
        cli_json_close(&line, ']');
    }
    if (r->confusion) {
        cli_json_open(&line, "class_accuracy", '[');
        for (int k = 0; k < r->classes; k++)
            cli_json_number(&line, NULL, accuracy_of(r, k));
        cli_json_close(&line, ']');
        cli_json_open(&line, "confusion", '[');
        for (int label = 0; label < r->classes; label++) {
            cli_json_open(&line, NULL, '[');
            for (int k = 0; k < r->classes; k++)
                cli_json_integer(&line, NULL, r->confusion[label * r->classes + k]);
            cli_json_close(&line, ']');
        }
        cli_json_close(&line, ']');
    }
    cli_json_end(&line);
}

/* Names come last on a line, so that their width does not matter. A wide matrix gives way to its largest mistakes. */
static void print_table(const results *r) {
    const bool whole = r->classes <= MOST_PRINTED_COLUMNS;
    printf("\nclass  images  accuracy  %s", whole ? "taken for:" : "most often mistaken for");
    for (int k = 0; whole && k < r->classes; k++)
        printf(" %5d", k);
    putchar('\n');
    for (int label = 0; label < r->classes; label++) {
        const int64_t *row = r->confusion + (ptrdiff_t)label * r->classes;
        if (images_of(r, label) == 0)
            continue;
        printf("%5d %7" PRId64 " %8.2f%%  %10s", label, images_of(r, label), 100 * accuracy_of(r, label), "");
        int worst = label == 0;
        for (int k = 0; k < r->classes; k++) {
            worst = k != label && row[k] > row[worst] ? k : worst;
            if (whole)
                printf(" %5" PRId64, row[k]);
        }
        if (!whole && row[worst] > 0)
            printf("%5d (%4" PRId64 "x)", worst, row[worst]);
        else if (!whole)
            printf("%13s", "-");
        if (r->names) {
            fputs("  ", stdout);
            cli_put_text(r->names[label], stdout);
        }
        putchar('\n');
    }
}

static void evaluate(const cli_inputs *in, fg_module *net, fg_dataset *data, const char *const *names) {
    const fg_dataset_info *info = fg_dataset_describe(data);
    results r = {.classes = in->classes, .names = names, .images = info->count};
    if (info->classes > in->classes || (info->photos && info->classes != in->classes))
        fg_fail(in->fg, FG_INVALID, "the data has %d classes, and the model %d%s", info->classes, in->classes,
                info->photos ? "; --labels FILE says which folder is which class" : "");
    if (!names && info->classes == in->classes)
        r.names = info->class_names;
    if (r.classes <= MOST_CONFUSION_CLASSES)
        r.confusion = calloc((size_t)r.classes * (size_t)r.classes, sizeof *r.confusion);
    const double start = cli_seconds();
    r.accuracy = fg_evaluate(net, data,
                             FG_EVALUATE(.batch = in->batch, .workers = in->workers, .loss = &r.loss,
                                         .confusion = r.confusion, .classes = r.classes));
    r.seconds = cli_seconds() - start;
    const bool prints = !fg_error(in->fg) && fg_rank(in->fg) == 0;
    if (prints && in->common.json) {
        print_json(&r);
    } else if (prints) {
        printf("test accuracy %.2f%%  loss %.4f  %" PRId64 " images  %.1f s\n", 100 * r.accuracy, r.loss, r.images,
               r.seconds);
        if (r.confusion)
            print_table(&r);
    }
    free(r.confusion);
}

int cli_eval(cli_call *call) {
    cli_inputs in = CLI_INPUTS;
    double val_split = NAN;
    const cli_option options[] = {
        {"--load", "FILE", CLI_TEXT, &in.load, "the weights"},
        {"--data", "PATH", CLI_TEXT, &in.data, "its held-out part is evaluated (default: Fashion-MNIST)"},
        {"--val-split", "X", CLI_NUMBER, &val_split,
         "if it has none (default: what train held out of it, else all of it)"},
        {"--model", "NAME", CLI_TEXT, &in.model_name, "(default: known from the weights)"},
        {"--batch", "N", CLI_COUNT, &in.batch, "images at a time (default: by their size)"},
        CLI_INPUT_OPTIONS(&in),
        {0},
    };
    cli_parse(call, options);
    if (!in.load || val_split >= 1)
        cli_wrong_usage(call, in.load ? "--val-split takes a share below 1" : "it needs --load FILE");
    in.common.collective = true;
    cli_open_inputs(call, &in);
    fg_module *net = fg_model_load(in.weights, in.model, 0);
    fg_replicate(net); /* another machine may have another file of that name */
    const char *const *names = cli_loaded_class_names(&in);
    fg_dataset *data = open_held_out(&in, val_split, names);
    cli_preprocess_as_weights(&in, data);
    cli_preprocess_as_given(&in, data);
    if (fg_dataset_preprocessing(data))
        evaluate(&in, net, data, names);
    return cli_close(in.fg);
}
