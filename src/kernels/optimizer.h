/* One optimizer step over many tensors. In order:
 * 1. If the device has a fault, nothing happens.
 * 2. With max_norm or a loss scale, norm is the joint 2-norm of all gradients, summed in f64.
 *    With a loss scale, fgi_update_loss_scale follows, and a norm that is not finite ends the step there.
 *    With max_norm, every gradient g is taken as g * min(1, max_norm / (norm + 1e-6)).
 * 3. With rate = fgi_scheduled_rate(...) * rate_scale, each element of each tensor does, as in PyTorch:
 *    SGD:    g += decay * p;  m = momentum * m + g;  p -= rate * (nesterov ? g + momentum * m : m)
 *            (first is NULL without momentum: p -= rate * g)
 *    AdamW:  t = *steps + 1;  m += (1 - beta1) * (g - m);  v = beta2 * v + (1 - beta2) * g^2
 *            p = p * (1 - rate * decay) - rate / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + epsilon)
 * 4. *step goes up by one, and so does each tensor's *steps. */
#ifndef FGI_KERNELS_OPTIMIZER_H
#define FGI_KERNELS_OPTIMIZER_H

#include "kernel.h"
#include <fusegrad/optimizer.h>
#include <math.h>

FGI_BEGIN_DECLS

typedef struct {
    fg_dtype dtype; /* of the parameter and its gradient; may differ between tensors */
    int64_t count;
    void *parameter;
    const void *gradient;
    void *first, *second; /* m and v, wide */
    int64_t *steps;       /* AdamW only */
    double weight_decay, rate_scale;
} fgi_update;

typedef struct {
    fg_decay decay;
    int64_t steps, warmup_steps;
    double factor;
} fgi_schedule;

typedef struct {
    bool adamw, nesterov;
    double momentum, beta1, beta2, epsilon, max_norm;
    fgi_schedule schedule;
    const double *learning_rate;
    int64_t *step;
    float *loss_scale; /* NULL, or two values: the scale, and the steps since it changed */
    int64_t count;
    const fgi_update *host_updates;
} fgi_optimizer_args;

FGI_KERNEL(optimizer_step, fgi_optimizer_args);

FGI_INLINE double fgi_scheduled_rate(double rate, const fgi_schedule *schedule, int64_t step) {
    if (step + 1 < schedule->warmup_steps)
        rate *= (double)(step + 1) / (double)schedule->warmup_steps;
    if (schedule->decay == FG_CONSTANT)
        return rate;
    const double periods = (double)step / (double)schedule->steps;
    if (schedule->decay == FG_STEP_DECAY)
        return rate * pow(schedule->factor, floor(periods));
    const double done = fmin(periods, 1.0);
    const double left = schedule->decay == FG_COSINE ? (1 + cos(3.141592653589793 * done)) / 2 : 1 - done;
    return rate * (schedule->factor + (1 - schedule->factor) * left);
}

/* As PyTorch's GradScaler: halve on overflow, double after 2,000 steps without one. */
FGI_INLINE void fgi_update_loss_scale(float loss_scale[2], bool overflowed) {
    loss_scale[1] += 1;
    if (overflowed || loss_scale[1] >= 2000) {
        loss_scale[0] = fminf(fmaxf(loss_scale[0] * (overflowed ? 0.5f : 2.0f), 0x1p-14f), 0x1p30f);
        loss_scale[1] = 0;
    }
}

FGI_END_DECLS
#endif
