/* The values of a case's inputs and incoming gradients: a function of its text. */
#include "cases.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* SplitMix64 */
uint64_t case_random(uint64_t *state) {
    uint64_t z = (*state += 0x9e3779b97f4a7c15);
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

static uint64_t stream_of(const op_case *c, int number) {
    uint64_t state = (uint64_t)number;
    for (const char *letter = c->text; *letter; letter++)
        state = case_random(&state) + (unsigned char)*letter;
    return state;
}

static double round_to(double value, int bits) {
    if (bits >= 53)
        return value;
    if (fabs(value) < 0x1p-14) /* f16 would drop bits */
        return 0;
    const uint64_t unit = UINT64_C(1) << (53 - bits);
    uint64_t pattern;
    memcpy(&pattern, &value, sizeof value);
    pattern = (pattern + unit / 2) & ~(unit - 1);
    memcpy(&value, &pattern, sizeof value);
    return value;
}

static double draw(const case_input *input, int bits, uint64_t *stream) {
    const uint64_t random = case_random(stream);
    const double u = (double)(random >> 32) * 0x1p-32, v = (double)(random & UINT32_MAX) * 0x1p-32;
    const double centred = (u - v) * sqrt(6);
    double value = centred;
    switch (input->values) {
    case CASE_OFF_CENTRE: value = centred + 0.5; break;
    case CASE_OFF_KINKS: value = floor(3 * centred) + 0.1 + 0.8 * (3 * centred - floor(3 * centred)); break;
    case CASE_NONZERO: value = copysign(0.5 + 1.5 * u, v - 0.3); break;
    case CASE_POSITIVE: value = 0.5 + 1.5 * u; break;
    case CASE_PROBABILITY: value = 0.05 + 0.9 * u; break;
    case CASE_LABELS: return v < 0.1 ? -100 : floor(u * input->scale);
    case CASE_INDICES: return floor(u * input->scale);
    case CASE_MASK: return u < 0.5;
    case CASE_WHOLE: return floor(centred);
    default: break;
    }
    return round_to(value * input->scale, bits);
}

static void repeat_along_axis_0(case_array *array) {
    const size_t run = array->count && array->shape.rank ? array->count / (size_t)array->shape.dims[0] : array->count;
    for (size_t i = run; i < array->count; i++)
        array->values[i] = array->values[i - run];
}

static bool fill(const case_input *input, char layout, int bits, uint64_t stream, case_array *array) {
    *array = (case_array){.count = 1, .shape = input->shape};
    for (int axis = 0; axis < input->shape.rank; axis++)
        if (input->shape.dims[axis] < 0 || __builtin_mul_overflow(array->count, input->shape.dims[axis], &array->count))
            return false;
    if (!(array->values = calloc(array->count + 1, sizeof(double))))
        return false;
    for (size_t i = 0; i < array->count; i++)
        array->values[i] = draw(input, bits, &stream);
    if (input->values == CASE_LABELS && array->values[0] < 0) /* with no label at all the loss is NaN */
        array->values[0] = 0;
    if (layout == 'b')
        repeat_along_axis_0(array);
    return true;
}

static double element_or(const case_array *array, size_t index, double otherwise) {
    return array->values ? array->values[index] : otherwise;
}

/* A chain's gate, which broadcasts to [images, channels, 1, 1]; 1 if it has none before its activation */
static double gate_at(const op_case *c, const case_array *gate, size_t image, size_t channel) {
    if (!c->residual || !gate->values)
        return 1;
    const bool by_image = gate->shape.rank == c->x.rank && gate->shape.dims[0] > 1;
    const size_t channels = by_image ? gate->count / (size_t)gate->shape.dims[0] : gate->count;
    return gate->values[(by_image ? image * channels : 0) + channel % channels];
}

static double residual_at(const op_case *c, const case_array in[], size_t i, size_t channel) {
    if (!c->residual || !c->shortcut || c->bare)
        return c->residual ? in[CASE_Y].values[i] : 0;
    const double scale = in[CASE_MEAN].values[channel] / sqrt(sqrt(in[CASE_VARIANCE].values[channel]) + 1e-5);
    return (in[CASE_Y].values[i] - in[CASE_NORM_BIAS].values[channel]) * scale + in[CASE_NORM_WEIGHT].values[channel];
}

/* A channel's norm, as x * scale + shift */
typedef struct {
    double scale, shift;
} line;

static line norm_at(const op_case *c, const case_array in[], size_t channel) {
    const double scale = element_or(&in[CASE_NORM_WEIGHT], channel, 1) /
                         sqrt(in[CASE_VARIANCE].values[channel] + (c->p > 0 ? c->p : 1e-5));
    return (line){scale, element_or(&in[CASE_NORM_BIAS], channel, 0) - in[CASE_MEAN].values[channel] * scale};
}

/* Draws x again wherever a norm takes it so near a whole number, where activations have their kinks, that rounding
 * could pick the other side. A huge epsilon can leave no way out, so the attempts are counted. */
static void avoid_kinks(const op_case *c, case_data *data) {
    case_array *in = data->in, *x = &in[CASE_X];
    if (!x->count || x->shape.rank < 2)
        return;
    const size_t channels = (size_t)x->shape.dims[1], pixels = x->count / (size_t)x->shape.dims[0] / channels;
    uint64_t stream = stream_of(c, -1);
    for (size_t i = 0; i < x->count; i++) {
        const size_t channel = i / pixels % channels;
        const double gate = gate_at(c, &in[CASE_BIAS], i / pixels / channels, channel);
        const line norm = norm_at(c, in, channel);
        const double scale = gate * norm.scale, shift = gate * norm.shift + residual_at(c, in, i, channel);
        for (int attempt = 0; attempt < 100 && fabs(remainder(x->values[i] * scale + shift, 1)) < 0.1; attempt++)
            x->values[i] = draw(&c->in[CASE_X], data->bits, &stream);
    }
    if (c->layouts[CASE_X] == 'b')
        repeat_along_axis_0(x);
}

/* Of one plane of x: the winner of the max pool's window that starts at a pixel, if rounding could make another tap win
 * or take it over a kink. Below 0 a smooth activation need not keep the order. */
static double *doubtful_maximum(const op_case *c, line norm, double *plane, int64_t top, int64_t left) {
    const int64_t height = c->x.dims[2], width = c->x.dims[3];
    double *winner = NULL, best = -INFINITY, second = -INFINITY;
    const int64_t kernel_w = case_along(c->kernel, 1, 1);
    for (int64_t tap = 0; tap < case_along(c->kernel, 0, 1) * kernel_w; tap++) {
        const int64_t row = top + tap / kernel_w * case_along(c->dilation, 0, 1);
        const int64_t column = left + tap % kernel_w * case_along(c->dilation, 1, 1);
        if (row < 0 || row >= height || column < 0 || column >= width)
            continue;
        const double u = plane[row * width + column] * norm.scale + norm.shift;
        second = fmax(second, fmin(u, best));
        if (u > best)
            best = u, winner = &plane[row * width + column];
    }
    const bool keeps_order = c->activation == FG_IDENTITY || c->activation == FG_RELU || c->activation == FG_RELU6;
    const bool is_clear = best - second > 0.05 + 0.02 * fabs(best) && (keeps_order || best > 0.1) &&
                          (best > 7 || fabs(remainder(best, 1)) > 0.1);
    return is_clear ? NULL : winner;
}

/* Raises such winners, wherever a window may lie, until there are none. */
static void separate_maxima(const op_case *c, case_data *data) {
    const int64_t height = c->x.dims[2], width = c->x.dims[3];
    for (int64_t plane = 0; plane < c->x.dims[0] * c->x.dims[1]; plane++) {
        const line norm = norm_at(c, data->in, (size_t)(plane % c->x.dims[1]));
        double *const values = data->in[CASE_X].values + plane * height * width;
        for (int sweep = 0, raised = 1; raised && sweep < 100; sweep++) {
            raised = 0;
            for (int64_t top = -case_along(c->padding, 0, 0); top < height; top++)
                for (int64_t left = -case_along(c->padding, 1, 0); left < width; left++)
                    for (double *x; raised < INT16_MAX && (x = doubtful_maximum(c, norm, values, top, left)); raised++)
                        *x = round_to(*x + copysign(0.3 / fabs(norm.scale) + fabs(*x) / 64, norm.scale), data->bits);
        }
    }
}

bool case_fill_inputs(const op_case *c, case_data *data) {
    for (int place = 0; place < CASE_INPUTS; place++)
        if (c->in[place].values != CASE_ABSENT &&
            !fill(&c->in[place], c->layouts[place], data->bits, stream_of(c, place), &data->in[place]))
            return false;
    if (c->norm && data->in[CASE_MEAN].values && c->activation != FG_IDENTITY)
        avoid_kinks(c, data);
    if (c->maximum && c->norm && c->x.rank == 4)
        separate_maxima(c, data);
    return true;
}

bool case_fill_incoming(const op_case *c, int output, fg_shape shape, case_data *data) {
    /* A moment's gradient is shared out among the rows of z, so it must be large to count beside z's own. */
    const size_t rows = output > 0 && shape.dims[0] > 0 ? data->incoming[0].count / (size_t)shape.dims[0] : 0;
    const case_input input = {CASE_CENTRED, shape, .scale = fmin(1 + (double)rows / 8, 256)};
    return fill(&input, c->incoming[0], data->bits, stream_of(c, CASE_INPUTS + output), &data->incoming[output]);
}

static void free_arrays(case_array arrays[], int count) {
    for (int i = 0; i < count; i++) {
        free(arrays[i].values);
        arrays[i] = (case_array){0};
    }
}

void case_free_data(case_data *data) {
    free_arrays(data->in, CASE_INPUTS);
    free_arrays(data->incoming, CASE_OUTPUTS);
}

void case_free_results(case_results *results) {
    free_arrays(results->out, CASE_OUTPUTS);
    free_arrays(results->gradients, CASE_INPUTS);
}
