/* Runs cases of the table on a device, and compares every output and gradient with the CPU's in f64. */
#ifndef TESTS_OPS_COMPARE_H
#define TESTS_OPS_COMPARE_H

#include "cases.h"

/* The lists are separated by commas. */
typedef struct {
    /* "cuda", "cpu" for the best kernels, or values of FG_CPU_ISA: "baseline,amx". The reference is
     * FG_CPU_ISA=reference, but "cuda" is compared with the best vector set, which is much faster. */
    const char *subjects;
    const char *types; /* of f64, f32, tf32, bf16 and f16 */
    /* Of small, layers, large, random:N, medium:N, general:N and odd:N. NULL: the filter is the one case to run. */
    const char *sets;
    /* Words of which a case must have one: its op, its family (elementwise, reduce, shape, product, loss, conv,
     * involution, columns, pool, norm), or for a convolution depthwise, pointwise or dense. NULL: all. */
    const char *filter;
    /* Also compare: "twice" (the same bits), "unfused" and "recorded" (a differentiable backward pass). */
    const char *extras;
    int jobs, threads; /* cases at a time (default: one a core on a GPU, else 1), and threads of a CPU subject */
    bool verbose;      /* print each case before it runs */
} comparison;

typedef struct {
    size_t cases, comparisons, failures; /* the last two count tensors */
    double worst;                        /* error, as a share of the tolerance */
    bool absent;                         /* a subject is not there, and nothing ran */
} comparison_result;

/* Prints each failure on stderr, and goes on. */
comparison_result compare_cases(const comparison *what);

#endif
