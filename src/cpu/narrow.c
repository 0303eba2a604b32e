/* f16, and bf16 in a build without its sets: the costly kernels run in f32, on converted copies of their arrays. */
#include "kernels.h"

typedef struct {
    fgi_device *device;
    fg_dtype dtype;
    bool failed;
    int outputs;
    fgi_copy_args back[3];
} conversion;

static void *twin(conversion *c, const void *array, int64_t count) {
    void *wide = array && !c->failed ? fgi_scratch(c->device, (size_t)count * sizeof(float)) : NULL;
    c->failed |= array && !wide;
    return wide;
}

/* Both give NULL for NULL. */
static void *input(conversion *c, const void *array, int64_t count) {
    const fgi_copy_args copy = fgi_conversion(FG_F32, twin(c, array, count), c->dtype, array, count);
    if (copy.to)
        fgi_cpu_copy(c->device, &copy);
    return copy.to;
}

static void *output(conversion *c, void *array, int64_t count, bool is_added_to) {
    void *wide = is_added_to ? input(c, array, count) : twin(c, array, count);
    if (wide)
        c->back[c->outputs++] = fgi_conversion(c->dtype, array, FG_F32, wide, count);
    return wide;
}

static void write_back(const conversion *c) {
    for (int i = 0; i < c->outputs && fg_error(c->device->context) == FG_OK; i++)
        fgi_cpu_copy(c->device, &c->back[i]);
}

/* Defines the kernel `name`, whose statements point the arrays of a at their twins. */
#define NARROW(name, family, ...)                                                                                      \
    static void name(fgi_device *device, const fgi_##family##_args *args) {                                            \
        conversion c = {.device = device, .dtype = args->dtype};                                                       \
        fgi_##family##_args a = *args;                                                                                 \
        a.dtype = FG_F32;                                                                                              \
        __VA_ARGS__                                                                                                    \
        if (!c.failed)                                                                                                 \
            fgi_cpu_##name(device, &a);                                                                                \
        write_back(&c);                                                                                                \
    }
#define IN(field, count) a.field = input(&c, a.field, count);
#define OUT(field, count) a.field = output(&c, a.field, count, false);
#define DX(count) a.dx = output(&c, a.dx, count, a.norm.adds);

static int64_t matrix_extent(const fgi_matrix *matrix, int64_t batch, int64_t rows, int64_t columns) {
    const int64_t last =
        matrix->transposed ? (columns - 1) * matrix->leading + rows : (rows - 1) * matrix->leading + columns;
    return (batch - 1) * matrix->batch_stride + last;
}

#define ALL (a.rows * a.channels)
#define HALVES (a.split ? 2 * ALL : ALL)
#define GATE(all)                                                                                                      \
    if (a.gate.values) {                                                                                               \
        IN(gate.values, (all) / a.gate.pixels) OUT(gate.d_values, (all) / a.gate.pixels)                               \
    }
#define MEANS (a.images * a.channels)
#define FEATURES (a.rows * a.features)
#define IMAGE (fgi_pixels_in(&a.window) * a.window.channels)
#define OUTPUTS(each) (fgi_pixels_out(&a.window) * (each))
#define KERNELS OUTPUTS(a.groups *tap_count(&a.window))

// clang-format off
NARROW(moments_forward, moments, IN(z, ALL))
NARROW(affine_act_forward, affine_act, IN(x, ALL) IN(residual, ALL) GATE(ALL) OUT(y, HALVES))
NARROW(affine_act_backward, affine_act,
       IN(x, ALL) IN(residual, ALL) IN(y, ALL) IN(dy, HALVES) GATE(ALL) DX(ALL) OUT(d_residual, ALL))
NARROW(norm_mean_forward, norm_mean, IN(x, MEANS * a.pixels) OUT(y, MEANS))
NARROW(norm_mean_backward, norm_mean, IN(x, MEANS * a.pixels) IN(dy, MEANS) DX(MEANS * a.pixels))
NARROW(layer_norm_forward, layer_norm, IN(x, FEATURES) OUT(y, FEATURES))
NARROW(layer_norm_backward, layer_norm, IN(x, FEATURES) IN(dy, FEATURES) OUT(dx, FEATURES))
NARROW(conv_forward, conv, IN(x, IMAGE) GATE(IMAGE) OUT(z, OUTPUTS(a.out_channels)) a.moments = (fgi_moments){0};)
NARROW(conv_backward, conv,
       IN(x, IMAGE) GATE(IMAGE) IN(z, OUTPUTS(a.out_channels)) IN(dz, OUTPUTS(a.out_channels)) DX(IMAGE))
NARROW(involution_forward, involution, IN(x, IMAGE) IN(kernels, KERNELS) OUT(y, OUTPUTS(a.window.channels)))
NARROW(involution_backward, involution,
       IN(x, IMAGE) IN(kernels, KERNELS) IN(dy, OUTPUTS(a.window.channels)) OUT(dx, IMAGE) OUT(d_kernels, KERNELS))
NARROW(matmul, matmul,
       IN(a.data, matrix_extent(&a.a, a.batch, a.m, a.k)) IN(b.data, matrix_extent(&a.b, a.batch, a.k, a.n))
       OUT(c, a.batch * a.m * a.n))
NARROW(unary, unary, IN(x, a.count) IN(g, a.count) OUT(y, a.count))
// clang-format on

/* The moments are those of z as it is stored. */
static void measured_conv_forward(fgi_device *device, const fgi_conv_args *a) {
    conv_forward(device, a);
    if (a->moments.mean && fg_error(device->context) == FG_OK)
        moments_forward(device, &(fgi_moments_args){a->dtype, fgi_pixels_out(&a->window), a->out_channels, a->z,
                                                    .moments = a->moments});
}

const fgi_kernel_set fgi_narrow_set = {
    .conv_forward = measured_conv_forward,
    .conv_backward = conv_backward,
    .moments_forward = moments_forward,
    .affine_act_forward = affine_act_forward,
    .affine_act_backward = affine_act_backward,
    .norm_mean_forward = norm_mean_forward,
    .norm_mean_backward = norm_mean_backward,
    .layer_norm_forward = layer_norm_forward,
    .layer_norm_backward = layer_norm_backward,
    .involution_forward = involution_forward,
    .involution_backward = involution_backward,
    .matmul = matmul,
    .unary = unary,
};
