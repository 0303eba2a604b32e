/* A training loop of one's own, on any number of processes. The five numbered lines are all that it takes.
 *     mpirun -n 4 train_distributed [DATA [EPOCHS]]
 * A program that calls fg_train needs only the first. */
#include <fusegrad.h>
#include <fusegrad/dist.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    fg_module *net;
    fg_optimizer *optimizer;
} learner;

static fg_tensor learn(const fg_tensor batch[], void *user) {
    const learner *self = user;
    const fg_tensor loss = fg_cross_entropy(fg_forward(self->net, batch[0]), batch[1], NULL);
    const fg_tensor mean = fg_backward_over_ranks(self->net, loss, fg_numel(batch[1])); /* 4: for fg_backward */
    fg_optimizer_step(self->optimizer);
    return mean;
}

int main(int argc, char **argv) {
    const char *path = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
    const int epochs = argc > 2 ? (int)strtol(argv[2], NULL, 10) : 3;

    fg_context *fg = fg_dist_open(NULL); /* 1: for fg_open */
    fg_dataset *train = fg_dataset_open(fg, path, NULL);
    fg_dataset *test = fg_dataset_open(fg, path, FG_DATASET(.split = "test"));
    const fg_dataset_info *data = fg_dataset_describe(train);
    learner self = {fg_model_new(fg, "mobilenet-small", data->channels, data->classes),
                    fg_sgd(fg, 0.05, FG_SGD(.momentum = 0.9))};
    fg_optimizer_add_module(self.optimizer, self.net, NULL);
    fg_replicate(self.net); /* 2: start alike */
    fg_loader *loader = fg_loader_new(train, FG_LOADER(.batch = 128, .shuffle = true, .min_batch = 2,
                                                       .split_among_ranks = true)); /* 3: a part of each batch */
    fg_step *step = fg_step_new(fg, learn, &self);

    for (int epoch = 1; epoch <= epochs && fg_error(fg) == FG_OK; epoch++) {
        double loss = 0;
        for (fg_tensor batch[2]; fg_loader_next(loader, &batch[0], &batch[1]);) {
            const fg_scope scope = fg_scope_begin(fg);
            loss += fg_item(fg_step_run(step, 2, batch)) / (double)fg_loader_length(loader);
            fg_scope_end(scope);
        }
        const double accuracy = fg_evaluate(self.net, test, NULL);
        if (fg_rank(fg) == 0 && fg_error(fg) == FG_OK) /* 5: one voice */
            printf("epoch %d: loss %.4f, test accuracy %.2f%%\n", epoch, loss, 100 * accuracy);
    }
    return fg_close(fg) != FG_OK;
}
