/* Defines a half-width MobileNet, trains it and prints its test accuracy.
 *     train_mobilenet [DATA [EPOCHS]] */
#include <fusegrad.h>
#include <stdio.h>
#include <stdlib.h>

/* The library fuses each batch norm and activation into the convolutions on either side of it. */
static fg_module *with_norm(fg_context *fg, fg_module *convolution, int channels) {
    fg_module *unit = fg_nn_sequential(fg);
    fg_nn_append(unit, "conv", convolution);
    fg_nn_append(unit, "bn", fg_nn_batch_norm(fg, channels, NULL));
    fg_nn_append(unit, "act", fg_nn_relu6(fg));
    return unit;
}

static fg_module *mobilenet(fg_context *fg, int channels, int classes) {
    static const struct {
        int width, blocks, stride;
    } stages[] = {{32, 1, 1}, {64, 2, 2}, {128, 2, 2}, {256, 6, 2}, {512, 2, 2}};
    fg_module *net = fg_nn_sequential(fg);
    int in = 16;
    fg_module *stem = fg_nn_conv2d(fg, channels, in, FG_NO_BIAS, FG_WINDOW(.kernel = 3, .padding = 1));
    fg_nn_append(net, "stem", with_norm(fg, stem, in));
    for (int s = 0; s < 5; s++)
        for (int block = 0; block < stages[s].blocks; block++) {
            const int out = stages[s].width, stride = block == 0 ? stages[s].stride : 1;
            const fg_window_options *window = FG_WINDOW(.kernel = 3, .stride = stride, .padding = 1);
            fg_nn_append(net, NULL, with_norm(fg, fg_nn_depthwise(fg, in, FG_NO_BIAS, window), in));
            fg_nn_append(net, NULL, with_norm(fg, fg_nn_conv2d(fg, in, out, FG_NO_BIAS, FG_WINDOW(.kernel = 1)), out));
            in = out;
        }
    fg_nn_append(net, "pool", fg_nn_global_avg_pool(fg));
    fg_nn_append(net, "head", fg_nn_linear(fg, in, classes, FG_WITH_BIAS));
    return net;
}

static void report(const fg_progress *progress, void *user) {
    (void)user;
    if (progress->event == FG_EPOCH_DONE)
        printf("epoch %d: loss %.4f, test accuracy %.2f%%\n", progress->epoch, progress->train_loss,
               100 * progress->test_accuracy);
}

int main(int argc, char **argv) {
    const char *path = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
    const int epochs = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 3;

    /* The first error is printed, and makes the calls after it do nothing, so one check at the end is enough. */
    fg_context *fg = fg_open(NULL);
    fg_dataset *train = fg_dataset_open(fg, path, NULL);
    fg_dataset *test = fg_dataset_open(fg, path, FG_DATASET(.split = "test"));
    fg_module *net = mobilenet(fg, fg_dataset_describe(train)->channels, fg_dataset_describe(train)->classes);
    fg_train(net, train, test, FG_TRAIN(.epochs = epochs, .batch = 128, .learning_rate = 0.1, .on_progress = report));
    return fg_close(fg) != FG_OK;
}
