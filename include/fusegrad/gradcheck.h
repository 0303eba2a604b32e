/* Gradient checks: backward against finite differences. */
#ifndef FUSEGRAD_GRADCHECK_H
#define FUSEGRAD_GRADCHECK_H

#include "tensor.h"

FG_BEGIN_DECLS

typedef fg_tensor (*fg_function)(const fg_tensor in[], void *user);

typedef struct {
    size_t size;
    void *user;
    int order; /* 1 (default) or 2 */
    double step, tolerance;
    char end_;
} fg_gradcheck_options;
#define FG_GRADCHECK(...) FG_OPTIONS(fg_gradcheck_options, __VA_ARGS__)

/* Runs f on f64 copies of all floating-point inputs, and compares backward with central differences for
 * those that require a gradient. Tensors that f reaches through user must be f64 already. Nothing to
 * check is an error. So is a mismatch: its message gives the input, the element and both values. */
fg_status fg_gradcheck(fg_function f, size_t count, const fg_tensor in[], const fg_gradcheck_options *options);

FG_END_DECLS
#endif
