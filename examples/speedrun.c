/* Trains a network with no skip connections on small grey images, such as Fashion-MNIST's, in as little time as it can.
 * docs/speedrun.md explains the recipe.
 *     speedrun DATA SEED [NAME=VALUE...] */
#include <fusegrad.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LAYERS = 6, WHITENED = 8, VIEWS = 18, MAX_SIDE = 32, NEWTON_STEPS = 3 };
static const int quarters[LAYERS] = {1, 2, 2, 4, 4, 4}; /* each 3x3 layer's channels, in quarters of the width */
static const double muon_rate = 0.14, muon_momentum = 0.7, smoothing = 0.1, norm_momentum = 0.4;
static const double bias_rate = 0.03, head_rate = 0.67, sgd_momentum = 0.85, decay = 3e-7;

typedef struct {
    int held_out, steps, batch, width, bf16;
} settings;

typedef struct {
    const fg_dataset_info *info;
    fg_loader *loader;
} part;

typedef struct {
    int width;
    fg_dtype dtype; /* of the images, and of Newton-Schulz */
    fg_module *net;
    fg_optimizer *sgd;
    fg_tensor views, filters[LAYERS];
    /* [LAYERS * width, 3, 3, width]. Each filter has a corner of its own slab, and the rest of the slab stays zero. */
    fg_tensor weights, gradients, velocity;
    fg_tensor zeros, ones, shares; /* a number for each row of those; a share is 1 / sqrt(its layer's outputs) */
} learner;

/* ---- Data. A shifted or mirrored view of an image is a gather of its pixels. ---- */

/* The training part without its last held_out images; or, for testing, those images, or else the test part */
static part open_part(fg_context *fg, const char *path, settings s, bool training) {
    fg_dataset *set = fg_dataset_open(fg, path, FG_DATASET(.split = training || s.held_out ? "train" : "test"));
    const fg_dataset_info *info = fg_dataset_describe(set);
    if (info->channels != 1 || info->height != info->width || info->height < 8 || info->height > MAX_SIDE)
        fg_fail(fg, FG_INVALID, "speedrun: the images must be grey and square, with sides from 8 to %d", MAX_SIDE);
    if (training && info->count - s.held_out < s.batch)
        fg_fail(fg, FG_INVALID, "speedrun: with held_out=%d, fewer than batch=%d images are left", s.held_out, s.batch);
    bool is_sorted = s.held_out && info->labels;
    for (int64_t i = 1; is_sorted && i < info->count; i++)
        is_sorted = info->labels[i - 1] <= info->labels[i];
    if (is_sorted)
        fg_fail(fg, FG_INVALID, "speedrun: held_out takes the last images, but these are sorted by class");
    if (s.held_out && !fg_error(fg)) {
        bool *keep = malloc((size_t)info->count * sizeof *keep);
        for (int64_t i = 0; keep && i < info->count; i++)
            keep[i] = (i < info->count - s.held_out) == training;
        fg_dataset_keep(set, keep); /* NULL is an error */
        free(keep);
    }
    fg_dataset_set_preprocessing(set, FG_PREPROCESSING(.mean = &(double){0}, .std = &(double){1}));
    const int min_batch = training ? s.batch : 1;
    return (part){info, fg_loader_new(set, FG_LOADER(.batch = s.batch, .min_batch = min_batch, .shuffle = training))};
}

/* [VIEWS, (side + 1)^2]: the pixel that each view shows at each place, or side^2 for black. View 6 * y + 2 * x + m
 * moves the image by (y - 1, x - 1), and mirrors it if m is 1. The whitening takes the extra row and column away. */
static fg_tensor view_table(fg_context *fg, int side) {
    int64_t table[VIEWS * (MAX_SIDE + 1) * (MAX_SIDE + 1)], count = 0;
    for (int view = 0; view < VIEWS; view++)
        for (int place = 0; place < (side + 1) * (side + 1); place++) {
            const int y = place / (side + 1) + 1 - view / 6, x = place % (side + 1) + 1 - view / 2 % 3;
            const bool inside = y >= 0 && y < side && x >= 0 && x < side;
            table[count++] = inside ? y * side + (view % 2 ? side - 1 - x : x) : side * side;
        }
    return fg_from_data(fg, FG_I64, FG_SHAPE(VIEWS, count / VIEWS), table, (size_t)count * sizeof *table);
}

/* Of images [N,1,side,side], each seen in its own one of the views [N] */
static fg_tensor logits_of(const learner *self, fg_tensor images, fg_tensor views) {
    const int64_t count = fg_numel(views), side = fg_shape_of(images).dims[2];
    const fg_tensor pixels = fg_pad(fg_reshape(fg_cast(images, self->dtype), FG_SHAPE(count, -1)), 1, 0, 1, 0);
    const fg_tensor seen = fg_gather(pixels, 1, fg_index_select(self->views, 0, views));
    return fg_forward(self->net, fg_reshape(seen, FG_SHAPE(count, 1, side + 1, side + 1)));
}

/* ---- The network ---- */

static fg_tensor vector(fg_context *fg, int length, double value) {
    return fg_full(fg, FG_F32, FG_SHAPE(length), value);
}

/* Filter i's [out,in,3,3] in the weights or the gradients, whose storage it shares */
static fg_tensor corner(const learner *self, fg_tensor stack, int i) {
    const fg_shape filter = fg_shape_of(self->filters[i]);
    const fg_tensor rows = fg_slice(stack, 0, (int64_t)i * self->width, (int64_t)i * self->width + filter.dims[0], 1);
    return fg_permute(fg_slice(rows, 3, 0, filter.dims[1], 1), FG_AXES(0, 3, 1, 2));
}

/* Appends a layer to the network, and returns the layer's tensor of that name. */
static fg_tensor append(const learner *self, fg_module *layer, const char *name) {
    fg_nn_append(self->net, NULL, layer);
    return fg_module_tensor(layer, name);
}

/* The batch's loss is a sum, so the decay grows with the batch. A rate multiplies the decay, which this undoes. */
static void train_by_sgd(const learner *self, fg_tensor x, double rate, int batch) {
    const double undone = decay * batch / rate;
    fg_optimizer_add(self->sgd, x,
                     FG_GROUP(.learning_rate_scale = rate, .weight_decay = undone, .decay_vectors = true));
}

static learner build(fg_context *fg, settings s, const fg_dataset_info *data) {
    const int rows = LAYERS * s.width;
    const fg_shape stack = FG_SHAPE(rows, 3, 3, s.width);
    const fg_batch_norm_options *norm = FG_BATCH_NORM(.momentum = norm_momentum);
    learner self = {s.width,
                    s.bf16 ? FG_BF16 : FG_F32,
                    fg_nn_sequential(fg),
                    .views = view_table(fg, data->height),
                    .weights = fg_full(fg, FG_F32, stack, 0),
                    .gradients = fg_full(fg, FG_F32, stack, 0),
                    .velocity = fg_full(fg, FG_F32, stack, 0),
                    .zeros = vector(fg, rows, 0),
                    .ones = vector(fg, rows, 1)};
    self.sgd = fg_sgd(fg, 1, FG_SGD(.momentum = sgd_momentum, .nesterov = true));
    fg_set_schedule(self.sgd, FG_SCHEDULE(.decay = FG_LINEAR, .steps = s.steps));

    /* Where shifting and mirroring leave the images' statistics as they are, the principal axes of 2x2 patches are the
     * Haar filters. So these and a norm whiten. Each comes with its negative, so that ReLU loses nothing. */
    static const float signs[] = {1, 1, 1, 1, 1, -1, 1, -1, 1, 1, -1, -1, 1, -1, -1, 1};
    const fg_tensor haar = fg_from_data(fg, FG_F32, FG_SHAPE(4, 1, 2, 2), signs, sizeof signs);
    const fg_tensor whitening =
        append(&self, fg_nn_conv2d(fg, 1, WHITENED, FG_NO_BIAS, FG_WINDOW(.kernel = 2)), "weight");
    fg_assign(whitening, fg_concat(2, (fg_tensor[]){haar, fg_neg(haar)}, 0));
    fg_nn_append(self.net, NULL, fg_nn_batch_norm(fg, WHITENED, norm));
    fg_nn_append(self.net, NULL, fg_nn_relu(fg));
    fg_module_require_grad(self.net, false);

    fg_tensor shares[LAYERS];
    for (int i = 0; i < LAYERS; i++) {
        const int in = i ? s.width * quarters[i - 1] / 4 : WHITENED, out = s.width * quarters[i] / 4;
        self.filters[i] =
            append(&self, fg_nn_conv2d(fg, in, out, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .padding = 1)), "weight");
        if (i % 2 == 0)
            fg_nn_append(self.net, NULL, fg_nn_max_pool(fg, FG_WINDOW(.kernel = 2)));
        train_by_sgd(&self, append(&self, fg_nn_batch_norm(fg, out, norm), "bias"), bias_rate, s.batch);
        fg_nn_append(self.net, NULL, fg_nn_relu(fg));
        /* The first outputs pass the inputs on, in place of a skip connection. The others start at random. */
        const fg_tensor noise = fg_pad(vector(fg, in, 0), 0, 0, out - in, sqrt(1.0 / 3));
        const fg_tensor random = fg_randn(fg, FG_F32, FG_SHAPE(out, in, 3, 3));
        fg_assign(self.filters[i], fg_dirac_weight(random, vector(fg, out, 1), noise, 1));
        fg_assign(corner(&self, self.weights, i), self.filters[i]);
        shares[i] = vector(fg, s.width, 1 / sqrt(out));
    }
    self.shares = fg_concat(LAYERS, shares, 0);

    fg_nn_append(self.net, NULL, fg_nn_max_pool(fg, FG_WINDOW(.kernel = data->height / 8)));
    fg_nn_append(self.net, NULL, fg_nn_flatten(fg));
    const fg_tensor head = append(&self, fg_nn_linear(fg, s.width, data->classes, FG_NO_BIAS), "weight");
    fg_assign(head, fg_scale(fg_randn(fg, FG_F32, fg_shape_of(head)), 1.0 / s.width));
    train_by_sgd(&self, head, head_rate / s.width / s.width, s.batch);
    return self;
}

/* ---- Muon, on all filters at once. Rows and columns of zeros change nothing in it, and stay zero. ---- */

/* Scales each row of a stack to its length, in one launch: that is a Dirac weight with no identity. */
static fg_tensor scale_rows(const learner *self, fg_tensor stack, fg_tensor lengths) {
    const fg_tensor rows = fg_reshape(stack, FG_SHAPE(fg_numel(lengths), -1, 1, 1));
    return fg_reshape(fg_dirac_weight(rows, self->zeros, lengths, 1), fg_shape_of(stack));
}

/* Newton-Schulz: X = a X + (b G + c G G) X, where G = X X^T, drives singular values of at most 1 to about 1. */
static fg_tensor orthogonalise(fg_tensor x) {
    const double a = 3.4445, b = -4.7750, c = 2.0315;
    for (int i = 0; i < NEWTON_STEPS; i++) {
        const fg_tensor gram = fg_matmul(x, fg_transpose(x, 1, 2));
        x = fg_add(fg_scale(x, a), fg_matmul(fg_add(fg_scale(gram, b), fg_matmul(fg_scale(gram, c), gram)), x));
    }
    return x;
}

static void muon(const learner *self, fg_tensor rate) {
    for (int i = 0; i < LAYERS; i++)
        fg_assign(corner(self, self->gradients, i), fg_grad(self->filters[i]));
    fg_assign(self->velocity, fg_scale(fg_add(self->velocity, self->gradients), muon_momentum));
    const fg_tensor nesterov = scale_rows(self, fg_add(self->velocity, self->gradients), self->shares);
    const fg_tensor matrices = fg_reshape(fg_cast(nesterov, self->dtype), FG_SHAPE(LAYERS, self->width, -1));
    const fg_tensor update = fg_reshape(fg_mul(orthogonalise(matrices), rate), fg_shape_of(self->weights));
    fg_assign(self->weights, scale_rows(self, fg_sub(self->weights, update), self->ones));
    for (int i = 0; i < LAYERS; i++)
        fg_assign(self->filters[i], corner(self, self->weights, i));
}

/* ---- The run ---- */

/* A GPU replays this as one graph, so what changes from step to step is an input: images, labels and Muon's rate. */
static fg_tensor learn(const fg_tensor in[], void *user) {
    const learner *self = user;
    const fg_tensor views = fg_cast(fg_uniform(in[0].context, FG_F64, fg_shape_of(in[1]), 0, VIEWS), FG_I64);
    const fg_tensor logits = logits_of(self, in[0], views);
    const fg_tensor loss = fg_cross_entropy(logits, in[1], FG_LOSS(.label_smoothing = smoothing, .reduction = FG_SUM));
    fg_backward(loss);
    fg_optimizer_step(self->sgd);
    muon(self, in[2]);
    return loss;
}

/* The share of the loader's next `count` images whose label has the largest sum of logits over six views */
static double accuracy(fg_context *fg, const learner *self, fg_loader *loader, int64_t count) {
    static const int views[] = {0, 1, 8, 9, 16, 17}; /* moved up and left, still, and down and right */
    fg_set_training(self->net, false);
    fg_module_require_grad(self->net, false);
    fg_tensor images, labels, right = vector(fg, 1, 0);
    for (int64_t seen = 0; seen < count && fg_loader_next(loader, &images, &labels); seen += fg_numel(labels)) {
        const fg_scope scope = fg_scope_begin(fg);
        fg_tensor logits = vector(fg, 1, 0);
        for (size_t i = 0; i < sizeof views / sizeof *views; i++)
            logits = fg_add(logits, logits_of(self, images, fg_full(fg, FG_I64, fg_shape_of(labels), views[i])));
        const fg_tensor hits = fg_cast(fg_eq(fg_argmax(logits, 1, false), labels), FG_F32);
        right = fg_scope_return(scope, fg_add(right, fg_sum(hits)));
    }
    return fg_item(right) / (double)count;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

typedef struct {
    double loss, accuracy, seconds; /* the loss is the last batch's mean */
} outcome;

/* Builds a new network, trains it, and tests it on `count` images, all on the clock. fg_close frees what it makes. */
static outcome run(fg_context *fg, settings s, part train, fg_loader *test, int64_t count) {
    if (fg_loader_seek(train.loader, 0, 0) != FG_OK || fg_synchronize(fg) != FG_OK)
        return (outcome){0};
    const double start = now();
    learner self = build(fg, s, train.info);
    fg_step *step = fg_step_new(fg, learn, &self);
    outcome result = {0};
    fg_tensor images, labels;
    for (int i = 0; i < s.steps && !fg_error(fg);)
        if (fg_loader_next(train.loader, &images, &labels)) { /* false between two epochs */
            const fg_scope scope = fg_scope_begin(fg);
            const fg_tensor rate = vector(fg, 1, muon_rate * (1 - (double)i / s.steps));
            const fg_tensor loss = fg_step_run(step, 3, (fg_tensor[]){images, labels, rate});
            if (++i == s.steps) /* only once, since reading waits for a GPU */
                result.loss = fg_item(loss) / s.batch;
            fg_scope_end(scope);
        }
    result.accuracy = accuracy(fg, &self, test, count);
    result.seconds = now() - start;
    return result;
}

/* Is the argument this prefix, and then a whole number from low to high? If so, that is the new *value. */
static bool parse(const char *argument, const char *prefix, int low, int high, int *value) {
    if (strncmp(argument, prefix, strlen(prefix)) != 0)
        return false;
    char *end;
    const long number = strtol(argument + strlen(prefix), &end, 10);
    *value = (int)number;
    return end > argument + strlen(prefix) && !*end && number >= low && number <= high;
}

int main(int argc, char **argv) {
    const double launch = now();
    settings s = {.steps = 576, .batch = 1250, .width = 256, .bf16 = 1};
    int seed = 0, at = argc > 2 && parse(argv[2], "", 0, INT32_MAX, &seed) ? 3 : 2;
    while (at > 2 && at < argc &&
           (parse(argv[at], "held_out=", 0, INT32_MAX, &s.held_out) || parse(argv[at], "bf16=", 0, 1, &s.bf16) ||
            parse(argv[at], "steps=", 1, INT32_MAX, &s.steps) || parse(argv[at], "batch=", 2, INT32_MAX, &s.batch) ||
            parse(argv[at], "width=", 4 * WHITENED, 1024, &s.width)))
        at++;
    if (argc < 3 || at < argc) {
        if (at < argc)
            fprintf(stderr, "speedrun: argument %d is not a valid %s\n", at, at == 2 ? "seed" : "setting");
        fputs("usage: speedrun DATA SEED [held_out=N] [steps=N] [batch=N] [width=32..1024] [bf16=0|1]\n", stderr);
        return 2;
    }
    fg_context *fg = fg_open(FG_CONTEXT(.seed = (uint64_t)seed, .precision = s.bf16 ? FG_MIXED_BF16 : FG_SINGLE));
    const part train = open_part(fg, argv[1], s, true), test = open_part(fg, argv[1], s, false);
    if (test.info->height != train.info->height)
        fg_fail(fg, FG_INVALID, "speedrun: the test images differ in size from the training images");

    /* One step of a network that is then thrown away has a GPU load its libraries and plan its kernels. */
    run(fg, (settings){.steps = 1, .batch = s.batch, .width = s.width, .bf16 = s.bf16}, train, train.loader, s.batch);

    const double start_up = now() - launch;
    const outcome result = run(fg, s, train, test.loader, test.info->count);
    if (!fg_error(fg))
        printf("{\"device\": \"%s\", \"last_loss\": %.4f, \"%s_accuracy\": %.4f, \"seconds\": %.3f, "
               "\"start_up_seconds\": %.3f}\n",
               fg_is_cuda(fg) ? "cuda" : "cpu", result.loss, s.held_out ? "held_out" : "test", result.accuracy,
               result.seconds, start_up);
    return fg_close(fg) != FG_OK;
}
