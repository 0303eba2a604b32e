/* Two contexts in one process share nothing. */
#include "support.h"
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

DeviceSuite(two_contexts);

typedef struct {
    fg_context *fg;
    void (*between_calls)(void *user);
    void *user;
    fg_module *net;
    fg_optimizer *optimizer;
    fg_tensor logits;
} learner;

static fg_tensor learn(const fg_tensor in[], void *user) {
    const learner *self = user;
    const fg_tensor logits = fg_dropout(fg_forward(self->net, in[0]), 0.1);
    self->between_calls(self->user);
    fg_backward(fg_cross_entropy(logits, in[1], NULL));
    self->between_calls(self->user);
    fg_optimizer_step(self->optimizer);
    self->between_calls(self->user);
    return logits;
}

/* On a GPU the steps warm up, are captured and are replayed. The two models use cuBLAS, cuDNN and our own kernels. */
static void *train(void *user) {
    learner *self = user;
    fg_context *fg = self->fg;
    self->logits = fg_full(fg, FG_F32, FG_SHAPE(4, 3), 0);
    for (int model = 0; model < 2; model++) {
        self->between_calls(self->user);
        self->net = fg_model_new(fg, model ? "diracnet-16-1" : "mobilenet-small", 1, 3);
        self->between_calls(self->user);
        self->optimizer = fg_sgd(fg, 0.01, FG_SGD(.momentum = 0.9));
        fg_optimizer_add_module(self->optimizer, self->net, NULL);
        fg_step *step = fg_step_new(fg, learn, self);
        for (int i = 0; i < 4; i++) {
            self->between_calls(self->user);
            const fg_tensor images = fg_randn(fg, FG_F32, FG_SHAPE(4, 1, 8, 8));
            self->between_calls(self->user);
            const fg_tensor labels = fg_from_data(fg, FG_I64, FG_SHAPE(4), (int64_t[]){0, 1, 2, 0}, 32);
            self->between_calls(self->user);
            self->logits = fg_add(self->logits, fg_step_run(step, 2, (fg_tensor[]){images, labels}));
        }
        self->between_calls(self->user);
        fg_step_free(step);
    }
    self->between_calls(self->user);
    fg_synchronize(fg);
    return NULL;
}

static void go_on(void *user) {
    (void)user;
}

static void keep_in_step(void *barrier) {
    pthread_barrier_wait(barrier);
}

static fg_tensor trained_alone(const fg_context *beside, uint64_t seed) {
    learner alone = {.fg = open_beside(beside, FG_CONTEXT(.seed = seed, .threads = 1)), .between_calls = go_on};
    train(&alone);
    return alone.logits;
}

/* The barrier makes each call of one thread meet the same call of the other, captures too. */
DeviceTest(two_contexts, train_at_once_to_the_bits_of_each_alone) {
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, 2);
    learner learners[2];
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        learners[i] = (learner){.fg = open_beside(fg, FG_CONTEXT(.seed = i, .threads = 1)),
                                .between_calls = keep_in_step,
                                .user = &barrier};
        cr_assert_eq(pthread_create(&threads[i], NULL, train, &learners[i]), 0);
    }
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&barrier);
    cr_expect(tensors_differ(learners[0].logits, learners[1].logits, 1e-2));
    for (int i = 0; i < 2; i++) {
        const fg_tensor alone = trained_alone(fg, i);
        expect_same(learners[i].logits, alone);
        close_context(alone.context);
        close_context(learners[i].fg);
    }
}

/* ---- Each call selects its GPU. A second context of the driver's stands in for another GPU. ---- */

typedef struct {
    int (*create)(void **context, unsigned flags, int gpu);
    int (*set_current)(void *context);
    int (*get_current)(void **context);
    void *other;
    int returns; /* how often the library had made its own current again */
} driver;

static void select_the_other(void *user) {
    driver *cuda = user;
    void *current = NULL;
    cuda->get_current(&current);
    cuda->returns += current != cuda->other;
    cr_expect_eq(cuda->set_current(cuda->other), 0);
}

Test(cuda, each_call_selects_its_own_gpu) {
    fg_context *fg = open_context(FG_CONTEXT(.device = "cuda", .threads = 1));
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    driver cuda = {0};
    cr_assert(library);
    *(void **)&cuda.create = dlsym(library, "cuCtxCreate_v2");
    *(void **)&cuda.set_current = dlsym(library, "cuCtxSetCurrent");
    *(void **)&cuda.get_current = dlsym(library, "cuCtxGetCurrent");
    cr_assert(cuda.create && cuda.set_current && cuda.get_current && cuda.create(&cuda.other, 0, 0) == 0);
    learner disturbed = {.fg = fg, .between_calls = select_the_other, .user = &cuda};
    train(&disturbed);
    cr_expect_geq(cuda.returns, 36); /* three times in each of 8 steps, and in each of 4 calls of the function */
    const fg_tensor alone = trained_alone(fg, 0);
    select_the_other(&cuda);
    expect_same(disturbed.logits, alone);
    close_context(alone.context);
    select_the_other(&cuda);
    close_context(fg);
}
