/* Defines DiracNet-16-1, a plain network with no skip connections, and trains it with a loop of its own.
 *     train_diracnet [DATA [EPOCHS]] */
#include <fusegrad.h>
#include <stdio.h>
#include <stdlib.h>

/* Each Dirac layer's weight is a learnt mix of the identity and an ordinary filter, which stands in for a shortcut. */
static fg_module *diracnet(fg_context *fg, int channels, int classes) {
    const fg_window_options *window = FG_WINDOW(.kernel = 3, .padding = 1);
    fg_module *net = fg_nn_sequential(fg);
    int in = 16;
    fg_nn_append(net, "conv", fg_nn_conv2d(fg, channels, in, FG_NO_BIAS, window));
    fg_nn_append(net, "bn", fg_nn_batch_norm(fg, in, NULL));
    fg_nn_append(net, "act", fg_nn_relu(fg));
    for (int out = 16; out <= 64; out *= 2) {
        if (out > 16)
            fg_nn_append(net, NULL, fg_nn_max_pool(fg, FG_WINDOW(.kernel = 2)));
        for (int layer = 0; layer < 4; layer++, in = out)
            fg_nn_append(net, NULL, fg_nn_dirac(fg, in, out, window, FG_DIRAC(.ncrelu = true, .batch_norm = true)));
    }
    fg_nn_append(net, "pool", fg_nn_global_avg_pool(fg));
    fg_nn_append(net, "fc", fg_nn_linear(fg, in, classes, FG_WITH_BIAS));
    return net;
}

typedef struct {
    fg_module *net;
    fg_optimizer *sgd;
} learner;

/* A GPU replays this function as one graph. */
static fg_tensor learn(const fg_tensor batch[], void *user) {
    const learner *self = user;
    const fg_tensor loss = fg_cross_entropy(fg_forward(self->net, batch[0]), batch[1], NULL);
    fg_backward(loss);
    fg_optimizer_step(self->sgd);
    return loss;
}

int main(int argc, char **argv) {
    const char *path = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
    const long epochs = argc > 2 ? strtol(argv[2], NULL, 10) : 3;

    fg_context *fg = fg_open(NULL);
    fg_dataset *train = fg_dataset_open(fg, path, NULL);
    fg_dataset *test = fg_dataset_open(fg, path, FG_DATASET(.split = "test"));
    fg_loader *batches = fg_loader_new(train, FG_LOADER(.batch = 128, .shuffle = true, .min_batch = 2));
    const int64_t steps = epochs * fg_loader_length(batches);

    learner self = {.net = diracnet(fg, fg_dataset_describe(train)->channels, fg_dataset_describe(train)->classes),
                    .sgd = fg_sgd(fg, 0.1, FG_SGD(.momentum = 0.9, .nesterov = true))};
    fg_optimizer_add_module(self.sgd, self.net, FG_GROUP(.weight_decay = 5e-4));
    fg_set_schedule(self.sgd, FG_SCHEDULE(.decay = FG_COSINE, .steps = steps, .warmup_steps = steps / 20));
    fg_step *step = fg_step_new(fg, learn, &self);

    for (long epoch = 1; epoch <= epochs; epoch++) {
        for (fg_tensor batch[2]; fg_loader_next(batches, &batch[0], &batch[1]);)
            fg_release(fg_step_run(step, 2, batch));
        const double accuracy = fg_evaluate(self.net, test, NULL);
        if (fg_error(fg))
            break;
        printf("epoch %ld: test accuracy %.2f%%\n", epoch, 100 * accuracy);
    }
    return fg_close(fg) != FG_OK;
}
