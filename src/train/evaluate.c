/* Accuracy, loss and confusion on a data set. */
#include "run.h"
#include <fusegrad/autograd.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    double seen, right, loss;
} tally;

static void count_batch(fg_tensor logits, fg_tensor answers, const fg_dataset *dataset,
                        const fg_evaluate_options *options, tally *sum) {
    fgi_arena arena = {.fg = dataset->arena.fg};
    const fg_shape shape = fg_shape_of(logits);
    const int64_t rows = fg_numel(answers), classes = shape.dims[1];
    if (shape.rank != 2 || shape.dims[0] != rows || classes < dataset->info.classes)
        fg_fail(arena.fg, FG_INVALID, "evaluate: the network gives %s for %" PRId64 " images of %d classes",
                FGI_SHAPE_TEXT(shape), rows, dataset->info.classes);
    if (options->confusion && options->classes != classes)
        fg_fail(arena.fg, FG_INVALID, "evaluate: the confusion matrix is for %d classes, and the network has %" PRId64,
                options->classes, classes);
    double *values = fgi_arena_alloc(&arena, (size_t)(rows * classes), sizeof *values);
    int64_t *labels = fgi_arena_alloc(&arena, (size_t)rows, sizeof *labels);
    if (values && labels && fg_read(answers, FG_I64, labels, (size_t)rows * sizeof *labels) == FG_OK &&
        fg_read(logits, FG_F64, values, (size_t)(rows * classes) * sizeof *values) == FG_OK)
        for (const double *row = values; row < values + rows * classes; row += classes) {
            const int64_t label = *labels++;
            int64_t guess = 0;
            double exponentials = 0;
            for (int64_t k = 1; k < classes; k++)
                guess = row[k] > row[guess] ? k : guess;
            for (int64_t k = 0; k < classes; k++)
                exponentials += exp(row[k] - row[guess]);
            sum->loss += log(exponentials) + row[guess] - row[label];
            sum->seen++;
            sum->right += guess == label;
            if (options->confusion)
                options->confusion[label * classes + guess]++;
        }
    fgi_arena_free(&arena);
}

/* A GPU needs large batches to be busy, and a CPU small ones to stay in its cache. */
static int default_batch(fg_dataset *dataset) {
    const fg_preprocessing *size = fg_dataset_preprocessing(dataset);
    const double area = size ? (double)size->height * size->width : 1;
    return (int)(fg_is_cuda(dataset->arena.fg) ? fmin(1 + 0x1p21 / area, 1000) : fmin(1 + 0x1p17 / area, 100));
}

typedef struct {
    fg_module *module;
    bool training;
} mode;

/* Parents come before their children, which is the order to set them again in. */
static void note_modes(fgi_arena *arena, fg_module *module, mode **modes, size_t *count) {
    mode *grown = fgi_arena_grow(arena, *modes, *count, sizeof *grown);
    if (!grown)
        return;
    (*modes = grown)[(*count)++] = (mode){module, fg_is_training(module)};
    for (size_t i = 0; i < fg_module_child_count(module); i++)
        note_modes(arena, fg_module_child(module, i), modes, count);
}

static tally count_all(fg_module *net, fg_dataset *dataset, const fg_evaluate_options *options) {
    fg_context *fg = dataset->arena.fg;
    const int batch = options->batch ? options->batch : default_batch(dataset) * fg_rank_count(fg);
    const int64_t cells = options->confusion ? (int64_t)options->classes * options->classes : 0;
    const int other = fgi_first_rank_that_differs(
        fg, fgi_hash(dataset->info.fingerprint, (int64_t[]){batch, cells}, 2 * sizeof(int64_t)));
    if (other)
        fg_fail(fg, FG_INVALID, "evaluate: ranks 0 and %d differ in their data, batch or confusion matrix", other);
    fgi_broadcast_buffers(net);
    fg_loader *loader =
        fg_loader_new(dataset, FG_LOADER(.batch = batch, .workers = options->workers, .split_among_ranks = true));
    tally sum = {0};
    for (fg_tensor images, labels; !(options->stop && *options->stop) && fg_loader_next(loader, &images, &labels);) {
        const fg_scope scope = fg_scope_begin(fg);
        if (fg_numel(labels) > 0)
            count_batch(fg_forward(net, images), labels, dataset, options, &sum);
        fg_scope_end(scope);
    }
    fg_loader_free(loader);
    fgi_sum_on_host(fg, &sum, sizeof sum / sizeof(double), FG_F64);
    fgi_sum_on_host(fg, options->confusion, cells, FG_I64);
    return sum;
}

double fg_evaluate(fg_module *net, fg_dataset *dataset, const fg_evaluate_options *given) {
    fgi_arena arena = {.fg = dataset ? dataset->arena.fg : fg_module_context(net)};
    fg_evaluate_options options = FG_INIT(fg_evaluate_options, );
    if (!net || !dataset || dataset->labels[0] == FGI_NO_LABEL)
        fg_fail(arena.fg, FG_INVALID, "evaluate: it needs a network and a data set with labels");
    if (!dataset || fg_error(arena.fg) || !fgi_read_options(arena.fg, "evaluate", given, &options)) {
        fgi_poll_ranks(arena.fg);
        return NAN;
    }
    if (options.confusion && options.classes > 0)
        memset(options.confusion, 0, (size_t)options.classes * (size_t)options.classes * sizeof *options.confusion);

    mode *modes = NULL;
    size_t count = 0;
    note_modes(&arena, net, &modes, &count);
    const bool was_recording = fg_set_recording(arena.fg, false);
    if (count > 0)
        fg_set_training(net, false);
    const tally sum = count_all(net, dataset, &options);
    for (size_t i = 0; i < count; i++)
        fg_set_training(modes[i].module, modes[i].training);
    fg_set_recording(arena.fg, was_recording);
    fgi_arena_free(&arena);

    const double images = sum.seen == (double)dataset->info.count && !fg_error(arena.fg) ? sum.seen : NAN;
    if (options.loss)
        *options.loss = sum.loss / images;
    return sum.right / images;
}
