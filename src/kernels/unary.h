/* Functions of one element. The table is their one definition, for both back ends. */
#ifndef FGI_KERNELS_UNARY_H
#define FGI_KERNELS_UNARY_H

#include "kernel.h"

FGI_BEGIN_DECLS

/* ROW(name, f(x), g * f'(x)), in terms of x, the incoming gradient g and the constants p and q, all of the
 * wide type `real`; the includer supplies that type, and maths functions that follow it (<tgmath.h> in C).
 * Comparisons are written so that NaN goes through as it does in PyTorch. */
// clang-format off
#define FGI_SIGMOID_OF(x) (1 / (1 + exp(-(x))))
#define FGI_CLAMPED(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
#define FGI_NORMAL_CDF(x) ((1 + erf((x) * (real)0.7071067811865476)) / 2)
#define FGI_NORMAL_PDF(x) (exp(-(x) * (x) / 2) * (real)0.3989422804014327)
#define FGI_UNARY_TABLE(ROW)                                                                                  \
    ROW(SCALE,        x * p,                                 g * p)                                           \
    ROW(ADD_SCALAR,   x + p,                                 g)                                               \
    ROW(ABS,          fabs(x),                               g * (real)((x > 0) - (x < 0)))                   \
    ROW(EXP,          exp(x),                                g * exp(x))                                      \
    ROW(LOG,          log(x),                                g / x)                                           \
    ROW(SQRT,         sqrt(x),                               g / (2 * sqrt(x)))                               \
    ROW(POW,          p == 2 ? x * x : pow(x, p),            p == 0 ? 0 : g * p * (p == 2 ? x : pow(x, p - 1))) \
    ROW(CLAMP,        FGI_CLAMPED(x, p, q),                  x >= p && x <= q ? g : 0)                        \
    ROW(RELU,         x < 0 ? 0 : x,                         x <= 0 ? 0 : g)                                  \
    ROW(RELU6,        FGI_CLAMPED(x, 0, 6),                  x <= 0 || x >= 6 ? 0 : g)                        \
    ROW(LEAKY_RELU,   x > 0 ? x : x * p,                     x > 0 ? g : g * p)                               \
    ROW(SIGMOID,      FGI_SIGMOID_OF(x),                     g * FGI_SIGMOID_OF(x) * FGI_SIGMOID_OF(-x))      \
    ROW(TANH,         tanh(x),                               g * (1 - tanh(x) * tanh(x)))                     \
    ROW(SILU,         x * FGI_SIGMOID_OF(x),                 g * FGI_SIGMOID_OF(x) * (1 + x * FGI_SIGMOID_OF(-x))) \
    ROW(GELU,         x * FGI_NORMAL_CDF(x),                 g * (FGI_NORMAL_CDF(x) + x * FGI_NORMAL_PDF(x))) \
    ROW(HARD_SIGMOID, FGI_CLAMPED(x + 3, 0, 6) / 6,          x > -3 && x < 3 ? g / 6 : 0)                     \
    ROW(HARD_SWISH,   x * FGI_CLAMPED(x + 3, 0, 6) / 6,      x <= -3 ? 0 : x >= 3 ? g : g * (2 * x + 3) / 6)  \
    ROW(SOFTPLUS,     (x < 0 ? 0 : x) + log1p(exp(-fabs(x))), g * FGI_SIGMOID_OF(x))                          \
    ROW(FLOORED_LOG,  log(x) < p ? p : log(x),               g / (x < q ? q : x))                             \
    ROW(THRESHOLD,    x < p ? 0 : q,                         0)
// clang-format on

#define FGI_UNARY_NAME(name, value, gradient) FGI_##name,
typedef enum { FGI_UNARY_TABLE(FGI_UNARY_NAME) FGI_UNARY_COUNT } fgi_unary_op;

/* y[i] = f(x[i]) where g is NULL, else g[i] * f'(x[i]) */
typedef struct {
    fgi_unary_op op;
    fg_dtype dtype;
    int64_t count;
    double p, q;
    const void *x, *g;
    void *y;
} fgi_unary_args;

FGI_KERNEL(unary, fgi_unary_args);

FGI_END_DECLS
#endif
