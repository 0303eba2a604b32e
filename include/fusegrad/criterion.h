/* Assertions for tests written with Criterion. fusegrad.h does not include this header.
 *
 *     fg_assert_gradients(f, 2, inputs, FG_GRADCHECK(.order = 2));
 *     fg_assert_close(fg_relu(x), expected, 1e-6); */
#ifndef FUSEGRAD_CRITERION_H
#define FUSEGRAD_CRITERION_H

#include "gradcheck.h"
#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Takes the arguments of fg_gradcheck, and fails with its message. */
#define fg_assert_gradients(f, count, ...)                                                                             \
    do {                                                                                                               \
        const char *fg_problem_ = fg_gradient_problem_(f, count, __VA_ARGS__);                                         \
        cr_assert(!fg_problem_, "%s", fg_problem_ ? fg_problem_ : "");                                                 \
    } while (0)

/* The two must have one shape, and differ by at most tolerance times the largest finite expected value. NaN equals
 * NaN. They may be of different types and contexts. */
#define fg_assert_close(actual, expected, tolerance)                                                                   \
    do {                                                                                                               \
        char fg_problem_[512];                                                                                         \
        const bool fg_close_ = fg_is_close_(actual, expected, tolerance, fg_problem_, sizeof fg_problem_);             \
        cr_assert(fg_close_, "%s is not close to %s: %s", #actual, #expected, fg_close_ ? "" : fg_problem_);           \
    } while (0)

static inline const char *fg_gradient_problem_(fg_function f, size_t count, const fg_tensor in[],
                                               const fg_gradcheck_options *options) {
    if (fg_gradcheck(f, count, in, options) == FG_OK)
        return NULL;
    for (size_t i = 0; i < count; i++)
        if (in[i].context)
            return fg_error_message(in[i].context);
    return "gradcheck: there are no inputs";
}

static inline bool fg_is_close_(fg_tensor actual, fg_tensor expected, double tolerance, char *problem, size_t room) {
    const fg_shape shape = fg_shape_of(actual), expected_shape = fg_shape_of(expected);
    bool close = shape.rank == expected_shape.rank;
    for (int axis = 0; close && axis < shape.rank; axis++)
        close = shape.dims[axis] == expected_shape.dims[axis];
    if (!close && shape.rank >= 0 && expected_shape.rank >= 0)
        return snprintf(problem, room, "their shapes differ"), false;

    const size_t count = close && shape.rank >= 0 ? (size_t)fg_numel(actual) : 0;
    double *got = (double *)calloc(2 * count + 1, sizeof(double)), largest = 0;
    if (!got)
        return snprintf(problem, room, "out of memory"), false;
    double *wanted = got + count;
    const bool read_actual = fg_read(actual, FG_F64, got, count * sizeof(double)) == FG_OK;
    close = read_actual && fg_read(expected, FG_F64, wanted, count * sizeof(double)) == FG_OK;
    if (!close)
        snprintf(problem, room, "%s", fg_error_message(read_actual ? expected.context : actual.context));
    for (size_t i = 0; i < count; i++)
        largest = isfinite(wanted[i]) && fabs(wanted[i]) > largest ? fabs(wanted[i]) : largest;
    for (size_t i = 0; close && i < count; i++) {
        close = got[i] == wanted[i] || (isnan(got[i]) && isnan(wanted[i])) ||
                fabs(got[i] - wanted[i]) <= tolerance * largest;
        snprintf(problem, close ? 0 : room, "element %zu is %.9g, not %.9g", i, got[i], wanted[i]);
    }
    free(got);
    return close;
}

#endif
