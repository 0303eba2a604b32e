/* A whole training run for a classifier, with validation and checkpoints, on a replayed step. */
#ifndef FUSEGRAD_TRAIN_H
#define FUSEGRAD_TRAIN_H

#include "checkpoint.h"
#include <signal.h>

FG_BEGIN_DECLS

typedef enum {
    FG_RUN_BEGAN,   /* once, at the place where it starts or resumes */
    FG_STEPS_DONE,  /* after each step, or on a fast GPU about 20 times a second */
    FG_EPOCH_DONE,  /* evaluated and saved */
    FG_RUN_STOPPED, /* saved, because *stop was set */
} fg_train_event;

/* The library owns this, so a later release can add fields at the end. */
typedef struct {
    fg_train_event event;
    int epoch, epochs;               /* epoch counts from 1; past the last if a resumed run had finished */
    int64_t step, steps;             /* done in this epoch, and in all of it */
    double train_loss;               /* the mean over this epoch's images so far */
    double images_per_second;        /* in this epoch's steps */
    double seconds, seconds_left;    /* spent on this epoch; an estimate for the rest of the run */
    double test_loss, test_accuracy; /* at FG_EPOCH_DONE, if there is held-out data; else NaN */
    int best_epoch;                  /* the first with the highest accuracy; 0 if there is none */
    const char *note;                /* a line to tell the user, or NULL */
} fg_progress;

typedef enum { FG_USE_SGD, FG_USE_ADAMW } fg_optimizer_choice;

/* The rate rises over the first twentieth of the steps, and falls along a cosine to 0. SGD has Nesterov momentum
 * of 0.9. Only tensors of two or more dimensions decay. A last batch of one image is dropped. */
typedef struct {
    size_t size;
    int epochs, batch; /* defaults 3 and 128 */
    fg_optimizer_choice optimizer;
    double learning_rate; /* default 0.1, or 0.001 for AdamW */
    double weight_decay;  /* default 0.0005, or 0.05 for AdamW; FG_ZERO for none */
    double label_smoothing;
    bool no_shuffle;
    fg_augment augment;
    double min_crop_area; /* these two are the loader's */
    int workers;

    /* After each epoch "a/b.safetensors" gets the weights, "a/b.best.safetensors" the best so far on the held-out
     * data, if there is any, and "a/b.state" all that resume needs. Default: nothing is saved. */
    const char *save;
    const char *model;           /* a name for those files */
    const char *const *metadata; /* for them too: key, value, ..., NULL; a resumed run must give the same */
    const char *loaded_from;     /* the file that the network came from: only save itself may overwrite it */
    /* Goes on from the state, if there is one, to the bits of a run that never stopped. */
    bool resume;
    const char *log, *plot;            /* CSV and SVG, written anew after each epoch */
    const volatile sig_atomic_t *stop; /* once it is not 0, the run saves and returns FG_OK */

    /* Runs between backward and the update, inside the replayed step (step.h says what that allows). */
    void (*before_update)(fg_module *net, void *user);
    void (*on_progress)(const fg_progress *progress, void *user);
    void *user;
    char end_;
} fg_train_options;
#define FG_TRAIN(...) FG_OPTIONS(fg_train_options, __VA_ARGS__)

/* Minimises cross-entropy. held_out may be NULL; otherwise it is given the training set's preprocessing.
 * It is collective (ranks.h): all ranks start from the network of rank 0, split each batch, and stop when any is asked
 * to. Rank 0 alone reads and writes the run's files, and calls on_progress. */
fg_status fg_train(fg_module *net, fg_dataset *train, fg_dataset *held_out, const fg_train_options *options);

/* For photos or pretrained weights, where the defaults above suit less well: fills in the epochs, batch, rate,
 * augmentation and crop area that are still 0 from the size of the set, and lowers its image size where the
 * images are small. Give the set the weights' preprocessing first. */
fg_status fg_adapt_recipe(fg_train_options *options, fg_dataset *train, bool pretrained);

typedef struct {
    size_t size;
    int batch, workers;
    double *loss;                      /* gets the mean cross-entropy */
    int64_t *confusion;                /* gets counts: [label * classes + prediction], */
    int classes;                       /* where this is the number of the network's outputs */
    const volatile sig_atomic_t *stop; /* once it is not 0, the result is NaN, which is no error */
    char end_;
} fg_evaluate_options;
#define FG_EVALUATE(...) FG_OPTIONS(fg_evaluate_options, __VA_ARGS__)

/* The accuracy from 0 to 1, in evaluation mode; NaN on failure. The network is left as it was.
 * It is collective (ranks.h): the ranks take the buffers of rank 0, split each batch, and all get the whole result. */
double fg_evaluate(fg_module *net, fg_dataset *dataset, const fg_evaluate_options *options);

FG_END_DECLS
#endif
