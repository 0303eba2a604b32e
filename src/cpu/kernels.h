/* The CPU's kernels come in sets: the reference loops, and a tuned set for each vector width and type. */
#ifndef FGI_CPU_KERNELS_H
#define FGI_CPU_KERNELS_H

#include "bf16/unit.h"
#include "kernels/conv.h"
#include "kernels/cross_entropy.h"
#include "kernels/im2col.h"
#include "kernels/involution.h"
#include "kernels/layer_norm.h"
#include "kernels/matmul.h"
#include "kernels/ncrelu.h"
#include "kernels/optimizer.h"
#include "kernels/pool.h"
#include "kernels/product.h"
#include "kernels/reduce.h"
#include "kernels/unary.h"
#include "threads.h"

/* One tensor's part of an optimizer step, with all that is the same for each element worked out. */
typedef struct {
    fg_dtype dtype;
    const fgi_optimizer_args *options;
    const fgi_update *tensor;
    double rate, clip;
    double first_correction, second_correction; /* AdamW's 1 - beta^t */
} fgi_update_args;

/* ROW(entry point, family): the kernels that every set has. Those of the second list are entered directly. */
#define FGI_CPU_KERNELS(ROW) ROW(conv_forward, conv) ROW(conv_backward, conv) FGI_CPU_DIRECT_KERNELS(ROW)
#define FGI_CPU_DIRECT_KERNELS(ROW)                                                                                    \
    ROW(moments_forward, moments)                                                                                      \
    ROW(moments_backward, moments)                                                                                     \
    ROW(affine_act_forward, affine_act)                                                                                \
    ROW(affine_act_backward, affine_act)                                                                               \
    ROW(norm_mean_forward, norm_mean)                                                                                  \
    ROW(norm_mean_backward, norm_mean)                                                                                 \
    ROW(layer_norm_forward, layer_norm)                                                                                \
    ROW(layer_norm_backward, layer_norm)                                                                               \
    ROW(involution_forward, involution)                                                                                \
    ROW(involution_backward, involution)                                                                               \
    ROW(im2col, im2col)                                                                                                \
    ROW(col2im, im2col)                                                                                                \
    ROW(pool, pool)                                                                                                    \
    ROW(unpool, pool)                                                                                                  \
    ROW(matmul, matmul)                                                                                                \
    ROW(dgmm_forward, dgmm)                                                                                            \
    ROW(dgmm_backward, dgmm)                                                                                           \
    ROW(hadamard_backward, hadamard)                                                                                   \
    ROW(ncrelu_split, ncrelu)                                                                                          \
    ROW(ncrelu_merge, ncrelu)                                                                                          \
    ROW(unary, unary)                                                                                                  \
    ROW(binary, binary)                                                                                                \
    ROW(reduce, reduce)                                                                                                \
    ROW(update, update)

#define FGI_DECLARE_REFERENCE(name, family) void fgi_reference_##name(fgi_device *device, const fgi_##family##_args *a);
FGI_CPU_KERNELS(FGI_DECLARE_REFERENCE)

#define FGI_KERNEL_FIELD(name, family) void (*name)(fgi_device * device, const fgi_##family##_args *a);
typedef struct {
    FGI_CPU_KERNELS(FGI_KERNEL_FIELD)
} fgi_kernel_set;

extern const fgi_kernel_set fgi_avx512_set, fgi_avx2_set, fgi_baseline_set; /* f32 */
extern const fgi_kernel_set fgi_avx512_bf16_set, fgi_avx2_bf16_set, fgi_baseline_bf16_set, fgi_f64_set;
/* For a 16-bit type that has no set of its own. It has only the kernels that are worth a conversion. */
extern const fgi_kernel_set fgi_narrow_set;

/* A CPU's device->state */
typedef struct {
    const fgi_kernel_set *kernels;      /* the f32 set that it runs; NULL for the reference */
    const fgi_kernel_set *bf16_kernels; /* NULL if the build has none */
    const fgi_bf16_unit *unit;
    bool unit_is_chosen;
    fgi_crowding crowding;
} fgi_cpu_state;

/* The unit that multiplies this device's bf16 values; NULL if they are converted to f32 for that. */
const fgi_bf16_unit *fgi_bf16_unit_of(const fgi_device *device);

void fgi_cpu_update(fgi_device *device, const fgi_update_args *args);
void fgi_cpu_binary(fgi_device *device, const fgi_binary_args *args);
void fgi_cpu_copy(fgi_device *device, const fgi_copy_args *args);

/* Stores channel c's moments and moves its running statistics; channel 0 also counts the batch. */
void fgi_store_moments(const fgi_device *device, const fgi_moments *moments, fg_dtype wide, int64_t rows, int64_t c,
                       double mean, double variance);
/* Stores the gradients of channel c's four vectors, if they are wanted, from the sums s1 and s2. */
void fgi_store_norm_gradients(const fgi_norm *norm, fg_dtype wide, int64_t c, double s1, double s2);

/* The input that a tap of an output reads, or -1 in the padding. */
static inline int64_t tap_input(const fgi_axis *axis, int64_t output, int64_t tap) {
    const int64_t input = output * axis->stride - axis->padding + tap * axis->dilation;
    return input >= 0 && input < axis->in ? input : -1;
}

static inline int64_t tap_count(const fgi_window *window) {
    return (int64_t)window->h.kernel * window->w.kernel;
}

/* The inputs that an output of an average pool covers along one axis, and that axis's share of the divisor. */
typedef struct {
    int64_t first, count, divisor;
} fgi_span;

static inline fgi_span averaged_span(fgi_pool_op op, const fgi_axis *axis, int64_t output) {
    if (op == FGI_POOL_ADAPTIVE) {
        const int64_t first = output * axis->in / axis->out, end = divide_up((output + 1) * axis->in, axis->out);
        return (fgi_span){first, end - first, end - first};
    }
    const int64_t start = output * axis->stride - axis->padding, first = greater(start, 0);
    const int64_t end = lesser(start + axis->kernel, axis->in + axis->padding);
    return (fgi_span){first, greater(lesser(end, axis->in) - first, 0), end - start};
}

/* Where each operand of a walk has its element i. */
static inline void walk_offsets(const fgi_walk *walk, int64_t i, int64_t offsets[3]) {
    offsets[0] = offsets[1] = offsets[2] = 0;
    for (int axis = walk->rank - 1; axis >= 0 && i; i /= walk->dims[axis--])
        for (int operand = 0; operand < 3; operand++)
            offsets[operand] += i % walk->dims[axis] * walk->strides[operand][axis];
}

#endif
