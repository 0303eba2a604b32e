/* A few steps of examples/speedrun.c, on a GPU if there is one. */
#include "cli/command.h"

#define speedrun(words) finish_program(start_program("examples/speedrun data " words " width=32 batch=24 steps=12"))

/* The loss starts at 1.1. Muon brings it to 0.6, where the head and the biases alone reach only 0.88. */
static double expect_learning(const outcome *result) {
    expect_outcome(result, 0, "\"seconds\": ");
    cr_expect_lt(json_field(result->out, "last_loss"), 0.72, "%s", result->out);
    cr_expect_eq(json_field(result->out, "test_accuracy"), 1, "%s", result->out);
    return json_field(result->out, "last_loss");
}

Test(speedrun, learns_in_both_precisions_and_repeats_with_its_seed) {
    put_stripes("data", 50, 30); /* neither is a whole number of batches */
    const double loss = expect_learning(speedrun("1"));
    cr_expect_eq(expect_learning(speedrun("1")), loss);
    cr_expect_neq(expect_learning(speedrun("2")), loss);
    expect_learning(speedrun("1 bf16=0"));
}

/* The held-out images all have the wrong label, so a network that has seen only the others gets none of them right. */
Test(speedrun, holds_out_the_last_images_and_needs_no_test_part) {
    put_stripes("data", 60, 0);
    uint8_t labels[60];
    for (int i = 0; i < 60; i++)
        labels[i] = (uint8_t)((i + (i >= 48)) % 3);
    put_idx("data/train-labels-idx1-ubyte", FG_SHAPE(60), labels);
    const outcome *result = speedrun("1 held_out=12");
    cr_expect_lt(json_field(result->out, "last_loss"), 0.72, "%s%s", result->out, result->err);
    cr_expect_eq(json_field(result->out, "held_out_accuracy"), 0, "%s", result->out);
    cr_expect(isnan(json_field(result->out, "test_accuracy")));
    expect_outcome(speedrun("1"), 1, "has no held-out part");
    expect_outcome(speedrun("1 held_out=37"), 1, "fewer than batch=24 images are left");
    for (int i = 0; i < 60; i++)
        labels[i] = (uint8_t)(i / 20);
    put_idx("data/train-labels-idx1-ubyte", FG_SHAPE(60), labels);
    expect_outcome(speedrun("1 held_out=12"), 1, "sorted by class");
}

Test(speedrun, refuses_bad_arguments) {
    expect_outcome(speedrun("-1"), 2, "argument 2 is not a valid seed");
    expect_outcome(speedrun("1 step=3"), 2, "argument 3 is not a valid setting", "[steps=N]");
    expect_outcome(speedrun("1 bf16=0 steps=1.5"), 2, "argument 4");
    expect_outcome(speedrun("1 width=31"), 2, "argument 3");
    expect_outcome(speedrun("1 held_out="), 2, "argument 3");
    expect_outcome(speedrun("1 steps=4294967297"), 2, "argument 3");
}
