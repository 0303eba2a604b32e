/* All that concerns the moments of e = a W^T, from passes over the narrow a = norm(x) alone. With m the mean of a over
 * its n rows, and C the sum of (a - m)^T (a - m), row w of W gives
 *
 *     mean = w . m        variance = w C w^T / n
 *
 * In backward, h is the gradient of u = (e - mean) * scale + bias. Per channel, the sums of kernels/norm.h are
 * s1 = sum(h) and s2 = w . (h^T a - s1 m), and they give the slope of e's total gradient. With S their diagonal matrix,
 *
 *     d_weight      = scale (h^T a - s1 m) + S W C
 *     gradient of a = h (scale W) + (a - m) (W^T S W) - s1 (scale W) / n
 *
 * as in hopper/gram.cu. backward.cu has stored h (scale W), and a last pass adds the rest. */
#include "expansion.cuh"

namespace fgi::expansion {
namespace {

constexpr int threads = 256, warps = threads / 32;

FGI_DEVICE float sum_over_lanes(float value, int least_distance = 1) {
#pragma unroll
    for (int distance = least_distance; distance < 32; distance *= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

struct Narrow {
    const T *x;
    int rows, in, out, depth; /* depth is 16 K */
    fgi_norm norm;
    Clamp clamp;
    const float *weight;
    /* [depth, depth + 1] has the sums of (a - p)^T (a - p), and beside them those of a - p. Then comes the pivot p,
     * which is near m, so that a large mean cancels nothing. */
    float *stash;

    FGI_DEVICE float sum(int i) const { return stash[i * (depth + 1) + depth]; }
    FGI_DEVICE float mean(int i) const { return stash[depth * (depth + 1) + i] + sum(i) / rows; }
    FGI_DEVICE float spread(int i, int j) const { return stash[i * (depth + 1) + j] - sum(i) / rows * sum(j); }
    FGI_DEVICE float rounded_weight(int o, int i) const { return i < in ? rounded(weight[o * in + i]) : 0; }
};

Narrow narrow_side(const fgi_conv_args &expand) {
    const int in = (int)expand.window.channels;
    return {(const T *)expand.x,
            (int)fgi_pixels_in(&expand.window),
            in,
            (int)expand.out_channels,
            ceil_div(in, 16) * 16,
            expand.norm,
            activation_of(expand.norm).clamp,
            (const float *)expand.weight,
            (float *)expand.stash};
}

/* ---- A warp reads 16 rows straight into fragments. Of each 16 channels, a thread has four adjacent ones. ---- */

using Quad = Pack<T, 4>;

/* The channel at a place along a fragment's K */
FGI_DEVICE int channel_at(int place) {
    return place / 16 * 16 + place % 8 / 2 * 4 + place % 16 / 8 * 2 + place % 2;
}

FGI_DEVICE uint4 fragment_of(Quad upper, Quad lower) {
    const uint2 first = bit_cast<uint2>(upper), second = bit_cast<uint2>(lower);
    return {first.x, second.x, first.y, second.y};
}

template <int K>
struct RowReader {
    static constexpr int tiles = 4 / K, height = 16 * tiles; /* that a warp loads at once */
    const Narrow &p;
    const int column = threadIdx.x % 4 * 4;
    float scale[K][4], shift[K][4];

    FGI_DEVICE explicit RowReader(const Narrow &p) : p(p) {
#pragma unroll
        for (int i = 0; i < 4 * K; i++) {
            const auto affine = Affine<float>::of(p.norm, min(i / 4 * 16 + column + i % 4, p.in - 1));
            scale[i / 4][i % 4] = affine.scale, shift[i / 4][i % 4] = affine.shift();
        }
    }
    FGI_DEVICE int first_row() const {
        return (blockIdx.x * warps + threadIdx.x / 32) * height;
    }
    FGI_DEVICE bool has(int row, int k) const {
        return row < p.rows && 16 * k + column < p.in;
    }
    FGI_DEVICE int offset(int row, int k) const {
        return row * p.in + 16 * k + column;
    }
    FGI_DEVICE Quad load(const T *array, int row, int k) const {
        return has(row, k) ? load_pack<4>(array + offset(row, k)) : Quad{};
    }
    FGI_DEVICE float normed(Quad x, int k, int i) const {
        return fmaf(widen(x)[i], scale[k][i], shift[k][i]);
    }
    FGI_DEVICE Quad activate(Quad x, int k) const {
        Pack<float, 4> a;
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = p.clamp(normed(x, k, i));
        return p.norm.mean ? narrow<T>(a) : x;
    }
};

/* ---- Forward ---- */

FGI_DEVICE uint32_t transposed(uint32_t matrix) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

/* Over the lanes with the same channel, to 6 bits of the largest. Finer bits would be rounded off a - p, and always the
 * same way. */
FGI_DEVICE float coarse_mean(float value) {
    float largest = fabsf(value);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    const float lever = 0x1.8p18f * __int_as_float(__float_as_int(largest) & 0x7f800000);
    return __fadd_rn(sum_over_lanes(value, 4) / 8, lever) - lever;
}

/* The stash's sums, in parts [gridDim.x, 16 K, 16 K + 1], and its pivot: the mean of eight rows from all over x */
template <int K>
__global__ void __launch_bounds__(threads) add_up_products(const __grid_constant__ Narrow p, float *parts) {
#if FGI_WGMMA
    using Reader = RowReader<K>;
    constexpr int depth = 16 * K, count = depth * (depth + 1);
    __shared__ float table[warps][depth][depth + 1];
    const int lane = threadIdx.x % 32;
    await_previous_kernel();
    const Reader reader(p);
    Pack<float, 4> pivot[K];
#pragma unroll
    for (int k = 0; k < K; k++) {
        const int row = (int)((int64_t)p.rows * (40503 * (lane / 4 + 1) % 65536) / 65536); /* by the golden ratio */
        const auto a = widen(reader.activate(reader.load(p.x, row, k), k));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            pivot[k][i] = coarse_mean(a[i]);
            if (blockIdx.x == 0 && threadIdx.x < 4)
                p.stash[count + 16 * k + reader.column + i] = pivot[k][i];
        }
    }

    float sums[K][2 * K + 1][4] = {};
#pragma unroll 1
    for (int first = reader.first_row(); first < p.rows; first += gridDim.x * warps * Reader::height) {
        Quad x[2 * Reader::tiles][K];
#pragma unroll
        for (int n = 0; n < 2 * Reader::tiles * K; n++)
            x[n / K][n % K] = reader.load(p.x, first + n / K * 8 + lane / 4, n % K);
#pragma unroll
        for (int tile = 0; tile < Reader::tiles; tile++) {
            uint4 columns[K]; /* (a - p)^T */
#pragma unroll
            for (int k = 0; k < K; k++) {
                const auto centred = [&](int half) {
                    auto a = widen(reader.activate(x[2 * tile + half][k], k));
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        a[i] -= pivot[k][i];
                    return reader.has(first + 16 * tile + 8 * half + lane / 4, k) ? narrow<T>(a) : Quad{};
                };
                const uint4 rows = fragment_of(centred(0), centred(1));
                columns[k] = {transposed(rows.x), transposed(rows.z), transposed(rows.y), transposed(rows.w)};
            }
#pragma unroll
            for (int k = 0; k < K; k++) {
#pragma unroll
                for (int n = 0; n < K; n++) {
                    Group::mma(sums[k][2 * n], columns[k], columns[n].x, columns[n].z);
                    Group::mma(sums[k][2 * n + 1], columns[k], columns[n].y, columns[n].w);
                }
                Group::mma(sums[k][2 * K], columns[k], two_ones, two_ones);
            }
        }
    }

#pragma unroll
    for (int k = 0; k < K; k++)
#pragma unroll
        for (int n = 0; n < 4 * (2 * K + 1); n++)
            if (const int place = n / 4 * 8 + lane % 4 * 2 + n % 2; place <= depth)
                table[threadIdx.x / 32][channel_at(16 * k + n / 2 % 2 * 8 + lane / 4)][channel_at(place)] =
                    sums[k][n / 4][n % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += threads) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < warps; warp++)
            total += (&table[warp][0][0])[i];
        parts[blockIdx.x * count + i] = total;
    }
#endif
}

/* A warp takes a channel of e, and its lanes those of a. */
__global__ void __launch_bounds__(threads)
    moments_of_e(const __grid_constant__ Narrow p, const __grid_constant__ fgi_moments moments,
                 const fgi_fault *fault) {
    const int o = blockIdx.x * warps + threadIdx.x / 32, lane = threadIdx.x % 32, i = min(lane, p.in - 1);
    await_previous_kernel();
    const float w = p.rounded_weight(o, lane);
    float product = 0;
#pragma unroll
    for (int j = 0; j < most_ins; j++)
        product += __shfl_sync(~0u, w, j) * p.spread(min(j, p.in - 1), i);
    const float mean = sum_over_lanes(w * p.mean(i)), spread = sum_over_lanes(w * product) / p.rows;
    const float variance = spread < 0 ? 0 : spread;
    if (lane > 0)
        return;
    ((float *)moments.mean)[o] = mean;
    ((float *)moments.variance)[o] = variance;
    if (moments.running_mean && fault->kind == FGI_NO_FAULT)
        fgi_update_running(&moments, FG_F32, o, fgi_load_running(&moments, FG_F32, o), mean, variance,
                           p.rows / (p.rows - 1.0));
}

/* ---- Backward ---- */

/* What the last pass adds to value i of a row's gradient is a . matrix[i] + constant[i]. */
struct Correction {
    alignas(16) T matrix[most_ins][most_ins];
    float constant[most_ins];
};

/* Block i has column i of d_weight, and row i of the correction. Its warps take the channels of e, and their lanes
 * those of a. The constant uses the two matrices as they are rounded, so that it cancels the sums of their products. */
__global__ void __launch_bounds__(32 * 32)
    small_gradients(const __grid_constant__ Narrow p, const __grid_constant__ fgi_norm norm, const float *sums,
                    float *d_weight, Correction *correction) {
    __shared__ float table[32][most_ins + 1];
    const int i = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, j = min(lane, p.in - 1);
    await_previous_kernel();
    const float mean = p.mean(j), spread = p.spread(i, j);
    float matrix = 0, constant = 0;
#pragma unroll
    for (int round = 0; round < ceil_div(most_outs, 32); round++) {
        const int o = min(32 * round + warp, p.out - 1);
        const float *const row = sums + o * (p.depth + 1);
        const float w = p.rounded_weight(o, lane), own_w = __shfl_sync(~0u, w, i);
        const float r = rsqrt(((const float *)norm.variance)[o] + (float)norm.epsilon);
        const float scale = Affine<float>::of(norm, o).scale, s1 = row[p.depth], centred = row[j] - s1 * mean;
        const float s2 = sum_over_lanes(w * centred), slope = -s2 * scale * r * r / p.rows;
        const float gradient = scale * centred + slope * sum_over_lanes(w * spread);
        if (32 * round + warp >= p.out)
            continue;
        matrix += slope * own_w * w;
        constant -= s1 * rounded(scale * own_w) / p.rows;
        if (lane == i)
            d_weight[o * p.in + i] = gradient;
        if (lane == 0 && i == 0)
            ((float *)norm.d_weight)[o] = s2 * r, ((float *)norm.d_bias)[o] = s1;
    }
    table[warp][lane] = matrix;
    if (lane == 0)
        table[warp][most_ins] = constant;
    __syncthreads();
    if (warp > 0)
        return;
    matrix = 0;
#pragma unroll
    for (int other = 0; other < 32; other++)
        matrix += table[other][lane];
    constant = sum_over_lanes(table[lane][most_ins] - rounded(matrix) * mean);
    correction->matrix[i][lane] = T(matrix);
    if (lane == 0)
        correction->constant[i] = constant;
}

/* Adds the correction to dx, and takes that back through the norm of x, whose sums go to parts [gridDim.x, in]. */
template <int K>
__global__ void __launch_bounds__(threads)
    correct_dx(const __grid_constant__ Narrow p, const Correction *correction, T *dx, NormSums<float> *parts) {
#if FGI_WGMMA
    using Reader = RowReader<K>;
    __shared__ float table[warps][16 * K][2];
    const int lane = threadIdx.x % 32;
    await_previous_kernel();
    const Reader reader(p);
    uint2 matrix[2 * K][K];
    float constant[K][4], h_sums[K][4][2] = {};
#pragma unroll
    for (int n = 0; n < 2 * K * K; n++)
        matrix[n / K][n % K] = bit_cast<uint2>(load_pack<4>(
            &correction->matrix[min(channel_at(n / K * 8 + lane / 4), p.in - 1)][n % K * 16 + reader.column]));
#pragma unroll
    for (int i = 0; i < 4 * K; i++)
        constant[i / 4][i % 4] = correction->constant[min(i / 4 * 16 + reader.column + i % 4, p.in - 1)];

#pragma unroll 1
    for (int first = reader.first_row(); first < p.rows; first += gridDim.x * warps * Reader::height) {
        Quad x[2 * Reader::tiles][K], given[2 * Reader::tiles][K];
#pragma unroll
        for (int n = 0; n < 2 * Reader::tiles * K; n++) {
            x[n / K][n % K] = reader.load(p.x, first + n / K * 8 + lane / 4, n % K);
            given[n / K][n % K] = reader.load(dx, first + n / K * 8 + lane / 4, n % K);
        }
#pragma unroll
        for (int tile = 0; tile < Reader::tiles; tile++) {
            float terms[2 * K][4] = {};
#pragma unroll
            for (int k = 0; k < K; k++) {
                const uint4 a = fragment_of(reader.activate(x[2 * tile][k], k), reader.activate(x[2 * tile + 1][k], k));
#pragma unroll
                for (int n = 0; n < 2 * K; n++)
                    Group::mma(terms[n], a, matrix[n][k].x, matrix[n][k].y);
            }
#pragma unroll
            for (int n = 0; n < 2 * K; n++) {
                const int half = n / K, k = n % K, row = first + 16 * tile + 8 * half + lane / 4;
                const Quad own_x = x[2 * tile + half][k];
                auto h = widen(given[2 * tile + half][k]);
                if (!reader.has(row, k))
                    continue;
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    h[i] += terms[2 * k + i / 2][2 * half + i % 2] + constant[k][i];
                    h[i] = p.clamp.gradient(reader.normed(own_x, k, i), h[i]);
                    h_sums[k][i][0] += h[i];
                    h_sums[k][i][1] += h[i] * widen(own_x)[i];
                    h[i] *= reader.scale[k][i];
                }
                store_pack(dx + reader.offset(row, k), narrow_dithered<T>(h, row));
            }
        }
    }

    if (!parts)
        return;
#pragma unroll
    for (int n = 0; n < 8 * K; n++)
        if (const float sum = sum_over_lanes(h_sums[n / 8][n / 2 % 4][n % 2], 4); lane < 4)
            table[threadIdx.x / 32][n / 8 * 16 + reader.column + n / 2 % 4][n % 2] = sum;
    __syncthreads();
    if (threadIdx.x >= p.in)
        return;
    float h = 0, h_times_x = 0;
#pragma unroll
    for (int warp = 0; warp < warps; warp++)
        h += table[warp][threadIdx.x][0], h_times_x += table[warp][threadIdx.x][1];
    parts[blockIdx.x * p.in + threadIdx.x] =
        fused::ThreadNormSums::centred(h, h_times_x, ((const float *)p.norm.mean)[threadIdx.x]);
#endif
}

template <int K, class Kernel>
int blocks_for(fgi_device *device, Kernel kernel, int rows) {
    const int turns = ceil_div(rows, warps * RowReader<K>::height);
    return ceil_div(turns, ceil_div(turns, resident_blocks(device, kernel, threads)));
}

} // namespace

void measure(fgi_device *device, const fgi_conv_args &expand) {
    const Narrow p = narrow_side(expand);
    with_depth(p.in, [&](auto k) {
        const int blocks = blocks_for<k>(device, add_up_products<k>, p.rows);
        Partials<float> partials(device);
        launch(device, add_up_products<k>, {dim3(blocks), threads}, p,
               partials.sums(blocks, p.depth * (p.depth + 1), p.stash));
        partials.finish();
    });
    launch(device, moments_of_e, {dim3(p.out / warps), threads}, p, expand.moments, &device->words->fault);
}

void finish_gradients(fgi_device *device, const fgi_conv_args &expand, const fgi_norm &norm, const float *sums) {
    const Narrow p = narrow_side(expand);
    Correction *const correction = scratch<Correction>(device, 1);
    launch(device, small_gradients, {dim3(p.in), 32 * 32}, p, norm, sums, (float *)expand.d_weight, correction);
    if (expand.dx)
        with_depth(p.in, [&](auto k) {
            const int blocks = blocks_for<k>(device, correct_dx<k>, p.rows);
            Partials<float> partials(device);
            launch(device, correct_dx<k>, {dim3(blocks), threads}, p, correction, (T *)expand.dx,
                   partials.norm_gradients(blocks, p.in, expand.norm));
            partials.finish();
        });
}

} // namespace fgi::expansion
