/* All gradients of a 1x1 convolution that widens a few channels, without reading z. With a = norm(x) and z = a W^T, the
 * total gradient is g = dz + z S + t, where S is the diagonal matrix of the moments' slopes and t their shifts. So
 *
 *     da       = g W   = dz W + a (W^T S W) + t W
 *     d_weight = g^T a = dz^T a + S W (a^T a) + t^T sum(a)
 *
 * The matrices in brackets are only [in, in]; the second is the Gram matrix. dz goes from TMA to the tensor cores
 * untouched, and g is never rounded. Where the mean of a is large, the last two terms nearly cancel, so each small
 * matrix is kept as the sum of two 16-bit ones.
 *
 * If g has a factor for each output channel, that goes into the W that multiplies g, and into the rows of d_weight.
 *
 * The first warpgroup has everything of the narrow side: the norm, dx and the Gram matrix. The others have d_weight. */
#include "gram.h"
#include "roles.cuh"
#include "transposed.cuh"

namespace fgi::transposed {
namespace {

using T = bf16;
using Group = Warpgroup<T, true>;
constexpr int group_panels = FGI_GRAM_GROUP_PANELS, max_outs = FGI_GRAM_MAX_OUTS;

struct Problem {
    TmaMatrix x, dz;
    int rows, in, out, panels, tiles;
    int stages, stage_bytes; /* a stage holds x, which becomes a, and then the panels of dz */
    const float *weight;
    fgi_norm norm;
    Clamp clamp;
    fgi_moments moments;
    float inverse_rows;
    T *dx;
    bool adds;
    NormSums<float> *norm_sums;
    float *d_weight;
};

struct Tables {
    float slope[max_outs], shift[max_outs]; /* S and t, with the factor */
    float of_input[FGI_GRAM_MAX_INS];       /* t W, and in the end sum(a) */
    uint64_t barriers[FGI_GRAM_MAX_STAGES];
};
static_assert(sizeof(Tables) == FGI_GRAM_TABLE_BYTES && FGI_GRAM_ROWS == side);

FGI_DEVICE void publish_tiles() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_block();
}

/* For up to N input channels. A block takes every gridDim.x-th tile. */
template <int N>
struct Gram {
    using Part = Accumulator<N>;
    static constexpr int across = N / 8; /* the packs of a row of x */
    const Problem &p;
    char *const shared;
    /* Shared memory, in order. `small` is W^T S W, and in the end the Gram matrix: N rows, and N of what they lack. */
    const Tile<2 * N, side> small = {(uint32_t)__cvta_generic_to_shared(shared)};
    const Box dx_box = {small.base + small.bytes};
    const uint32_t weight = dx_box.base + Box::bytes, ring = weight + p.panels * Box::bytes;
    Tables &tables = *(Tables *)(shared + (ring - small.base) + p.stages * p.stage_bytes);
    const int column = threadIdx.x % across * 8; /* of the thread's packs */
    int tile = blockIdx.x, stage = 0, lap = 0;

    FGI_DEVICE bool moves_tiles() const { return threadIdx.x == blockDim.x - 32; }
    FGI_DEVICE Barrier arrival(int i) const { return {(uint32_t)__cvta_generic_to_shared(tables.barriers + i)}; }
    FGI_DEVICE uint32_t x_of(int i) const { return ring + i * p.stage_bytes; }
    FGI_DEVICE uint32_t dz_of(int i) const { return x_of(i) + Box::bytes; }
    FGI_DEVICE void advance() {
        tile += gridDim.x;
        lap += stage + 1 == p.stages;
        stage = stage + 1 == p.stages ? 0 : stage + 1;
    }
    FGI_DEVICE void fetch(int to_stage, int turns_ahead) const {
        const int its_tile = tile + turns_ahead * gridDim.x;
        if (moves_tiles() && its_tile < p.tiles) {
            arrival(to_stage).expect_bytes(p.stage_bytes);
            p.x.fetch(x_of(to_stage), its_tile * side, 0, arrival(to_stage));
            for (int i = 0; i < p.panels; i++)
                p.dz.fetch(dz_of(to_stage) + i * Box::bytes, its_tile * side, i * side, arrival(to_stage));
        }
        __syncwarp();
    }

    /* Sums over the threads that have the same pack of channels go through a table [warps, N] in dx_box, which has room
     * for several. A barrier lies between put_sums and total. */
    FGI_DEVICE float *sums_table(int which) const { return (float *)(shared + small.bytes) + which * 4 * N; }
    FGI_DEVICE void put_sums(int which, Floats sums) const {
#pragma unroll
        for (int distance = across; distance < 32; distance *= 2)
#pragma unroll
            for (int k = 0; k < 8; k++)
                sums[k] += __shfl_xor_sync(~0u, sums[k], distance);
        if (threadIdx.x % 32 < across)
            store_pack(sums_table(which) + threadIdx.x / 32 * N + column, sums);
    }
    FGI_DEVICE float total(int which, int warps) const {
        float sum = 0;
        for (int warp = 0; warp < warps; warp++)
            sum += sums_table(which)[warp * N + threadIdx.x];
        return sum;
    }

    FGI_DEVICE void store_small(const Part &sums) const {
        if (Part::row(0) >= N)
            return;
#pragma unroll
        for (int i = 0; i < Part::pairs; i++) {
            const Pack<float, 2> exact = sums.pair(i), high = widen(narrow<T>(exact));
            const uint32_t at = small.at(small.offset(Part::row(i), Part::column(i)));
            store_shared(at, narrow<T>(high));
            store_shared(at + N * 128, narrow<T, 2>({exact[0] - high[0], exact[1] - high[1]}));
        }
    }
    /* Starts sums += box [64, N] * small. */
    FGI_DEVICE void times_small(Part &sums, uint32_t box) const {
        Group::multiply<K_MAJOR, MN_MAJOR, N>(sums, box, small.corner(0, 0));
        Group::multiply<K_MAJOR, MN_MAJOR, N>(sums, box, small.corner(N, 0));
    }

    FGI_DEVICE float factor(int output) const {
        return p.moments.factor && output < p.out ? ((const float *)p.moments.factor)[output] : 1;
    }

    /* Rounds W into its panels and S W into `scaled`, and returns the thread's terms of t W. With t = offset - mean *
     * slope, those use S W as it was rounded, so that they cancel the mean of a (W^T S W). */
    FGI_DEVICE Floats load_weights(uint32_t scaled) const {
        constexpr int batch = 4;
        const int step = blockDim.x / across, height = p.panels * side;
        Floats terms = {};
#pragma unroll 1
        for (int first = threadIdx.x / across; first < height; first += batch * step) {
            Floats loaded[batch] = {};
            TotalGradient<float> totals[batch] = {};
#pragma unroll
            for (int i = 0; i < batch; i++)
                if (const int row = first + i * step; row < p.out && column < p.in) {
                    loaded[i] = load_pack<8>(p.weight + row * p.in + column);
                    totals[i] = TotalGradient<float>::of(p.moments, row, p.inverse_rows);
                    totals[i].slope *= factor(row), totals[i].offset *= factor(row);
                }
#pragma unroll
            for (int i = 0; i < batch; i++) {
                const int row = first + i * step;
                if (row >= height)
                    break;
                const Floats w = widen(narrow<T>(loaded[i]));
                Floats product;
#pragma unroll
                for (int k = 0; k < 8; k++)
                    product[k] = w[k] * totals[i].slope;
                product = widen(narrow<T>(product));
#pragma unroll
                for (int k = 0; k < 8; k++)
                    terms[k] += totals[i].offset * w[k] - totals[i].mean * product[k];
                store_shared(weight + swizzle(row * 128 + column * 2), narrow<T>(w));
                store_shared(scaled + swizzle(row * 128 + column * 2), narrow<T>(product));
                if (column == 0)
                    tables.slope[row] = totals[i].slope, tables.shift[row] = totals[i].shift();
            }
        }
        return terms;
    }

    /* Only dz W needs the factor in W itself. So the warpgroups of d_weight put it in for the tiles, and take it out
     * after. */
    FGI_DEVICE void reload_weights(bool with_factor) const {
#pragma unroll 2
        for (int row = (threadIdx.x - 128) / across; row < p.out && column < p.in; row += (blockDim.x - 128) / across) {
            Floats w = load_pack<8>(p.weight + row * p.in + column);
            const float scale = with_factor ? factor(row) : 1;
#pragma unroll
            for (int k = 0; k < 8; k++)
                w[k] *= scale;
            store_shared(weight + swizzle(row * 128 + column * 2), narrow<T>(w));
        }
    }

    /* The last stage lends its memory to S W, and is filled afterwards. For N = 32 the panels' right halves are never
     * written, and give only rows of the product that are not stored. */
    FGI_DEVICE void start(int group) const {
        const int last = p.stages - 1;
        if (moves_tiles())
            for (int i = 0; i < p.stages; i++)
                arrival(i).init(1);
        await_previous_kernel();
#pragma unroll 1
        for (int i = 0; i < last; i++)
            fetch(i, i);
        put_sums(0, load_weights(dz_of(last)));
        publish_tiles();
        if (group == 0) {
            Part product[1] = {};
            fence_registers(product);
#pragma unroll 1
            for (int i = 0; i < p.panels; i++)
                Group::multiply<MN_MAJOR, MN_MAJOR, side>(product[0], weight + i * Box::bytes,
                                                          dz_of(last) + i * Box::bytes);
            Group::await();
            fence_registers(product);
            store_small(product[0]);
            if (threadIdx.x < N)
                tables.of_input[threadIdx.x] = total(0, blockDim.x / 32);
        }
        publish_tiles();
        fetch(last, last);
        if (!p.moments.factor)
            return;
        if (group > 0)
            reload_weights(true);
        publish_tiles();
    }

    /* A thread has packs of its own warp's 16 rows, so dx reaches it with no barrier of the block. */
    FGI_DEVICE void run_narrow_side() {
        constexpr int count = N / 16, step = 32 / across;
        const int first_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / across;
        const ScaleShift norm = ScaleShift::of(p.norm, min(column, p.in - 8));
        const auto place = [&](int i) { return Box::offset(first_row + i * step, column); };
        Part gram[1] = {};
        Floats a_sums = {};
        fused::ThreadNormSums norm_sums = {};
        for (; tile < p.tiles; advance()) {
            const int rows_left = column < p.in ? p.rows - tile * side - first_row : 0;
            const uint32_t a = x_of(stage);

            /* 1. Await the stage, and turn x into a. Outside the matrix it stays zero. */
            arrival(stage).await(lap);
            Pack<T, 8> x[count];
#pragma unroll
            for (int i = 0; i < count; i++)
                x[i] = load_shared<Pack<T, 8>>(a + place(i));
#pragma unroll
            for (int i = 0; i < count; i++) {
                Pack<T, 8> value = x[i];
                if (p.norm.mean && i * step < rows_left)
                    store_shared(a + place(i), value = norm.activate(value, p.clamp));
#pragma unroll
                for (int k = 0; k < 8; k++)
                    a_sums[k] += widen(value)[k];
            }
            if (p.norm.mean)
                publish_tiles();

            /* 2. Multiply. */
            Part da[1];
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                da[0].values[i] = tables.of_input[Part::column(i / 2) + i % 2];
            fence_registers(da);
            fence_registers(gram);
            times_small(da[0], a);
            Group::multiply<MN_MAJOR, MN_MAJOR, side>(gram[0], a, a);
#pragma unroll 1
            for (int k = 0; k < p.out; k += 32)
                Group::multiply<K_MAJOR, MN_MAJOR, 32>(da[0], dz_of(stage) + Box::plain_offset(0, k), weight + k * 128);
            Group::await();
            fence_registers(da);
            fence_registers(gram);
            sync_block();

            /* 3. Pass da through its box, take it back through the norm, and store it. */
#pragma unroll
            for (int i = 0; i < Part::pairs; i++)
                store_shared(dx_box.at(Box::offset(Part::row(i), Part::column(i))), narrow<T>(da[0].pair(i)));
            __syncwarp();
            T *const to = p.dx + (int64_t)(tile * side + first_row) * p.in + column;
#pragma unroll
            for (int i = 0; i < count; i++) {
                auto dx = load_shared<Pack<T, 8>>(dx_box.at(place(i)));
                if (p.norm.mean && i * step < rows_left)
                    dx = norm_sums.add(dx, x[i], norm, p.clamp);
                if (p.adds)
                    fused::add_if(i * step < rows_left, to + i * step * p.in, dx);
                else
                    fused::store_if(i * step < rows_left, to + i * step * p.in, dx);
            }
        }

        /* Hand the Gram matrix and sum(a) to the other warpgroups. */
        sync_block();
        store_small(gram[0]);
        put_sums(0, a_sums);
        put_sums(1, norm_sums.h);
        put_sums(2, norm_sums.hx);
        sync_block();
        if (threadIdx.x < N)
            tables.of_input[threadIdx.x] = total(0, 4);
        publish_tiles();
        if (p.norm_sums && threadIdx.x < p.in)
            p.norm_sums[(int64_t)blockIdx.x * p.in + threadIdx.x] =
                norm_sums.centred(total(1, 4), total(2, 4), ((const float *)p.norm.mean)[threadIdx.x]);
    }

    FGI_DEVICE void run_weight_side(int first_panel) {
        const int panels = p.panels - first_panel;
        Part d_weight[group_panels] = {};
        for (; tile < p.tiles; advance()) {
            arrival(stage).await(lap);
            if (p.norm.mean)
                sync_block();
            fence_registers(d_weight);
#pragma unroll
            for (int i = 0; i < group_panels; i++)
                if (i == 0 || i < panels)
                    Group::multiply<MN_MAJOR, MN_MAJOR, side>(
                        d_weight[i], dz_of(stage) + (first_panel + i) * Box::bytes, x_of(stage));
            Group::await();
            fence_registers(d_weight);
            sync_block();
            fetch(stage, p.stages);
        }

        /* Once the first warpgroup has taken its three steps, add the moments' terms to the block's part. */
        if (p.moments.factor)
            reload_weights(false);
        for (int i = 0; i < 3; i++)
            publish_tiles();
#pragma unroll
        for (int i = 0; i < group_panels; i++) {
            if (i >= panels)
                break;
            Part product[1] = {};
            fence_registers(product);
            times_small(product[0], weight + (first_panel + i) * Box::bytes);
            const int first_out = (first_panel + i) * side;
            const float factors[] = {factor(first_out + Part::row(0)), factor(first_out + Part::row(1))};
            Group::await();
            fence_registers(product);
#pragma unroll
            for (int j = 0; j < Part::pairs; j++) {
                const int out = first_out + Part::row(j), in = Part::column(j);
                Pack<float, 2> sum = d_weight[i].pair(j);
#pragma unroll
                for (int k = 0; k < 2; k++)
                    sum[k] = sum[k] * factors[j % 2] + tables.slope[out] * product[0].pair(j)[k] +
                             tables.shift[out] * tables.of_input[in + k];
                if (out < p.out && in < p.in)
                    store_pack(p.d_weight + ((int64_t)blockIdx.x * p.out + out) * p.in + in, sum);
            }
        }
    }
};

/* The narrower version keeps to 128 registers, so that two blocks of two warpgroups fit a multiprocessor. */
template <int N>
__global__ void __launch_bounds__(N < FGI_GRAM_MAX_INS ? 512 : 384, 1) gram_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
    Gram<N> block = {p, shared};
    block.start(group);
    if (group == 0)
        block.run_narrow_side();
    else
        block.run_weight_side((group - 1) * group_panels);
#endif
}

} // namespace
} // namespace fgi::transposed

using namespace fgi;
using namespace fgi::transposed;

void fgi_gram_backward(fgi_device *device, const fgi_conv_args *args, const fgi_conv_kernel *planned) {
    const auto kernel =
        planned->width < FGI_GRAM_MAX_INS ? gram_kernel<FGI_GRAM_MAX_INS / 2> : gram_kernel<FGI_GRAM_MAX_INS>;
    Problem p = {};
    p.rows = (int)fgi_pixels_out(&args->window);
    p.in = (int)args->window.channels;
    p.out = (int)args->out_channels;
    p.panels = ceil_div(p.out, side);
    p.tiles = ceil_div(p.rows, side);
    p.x.describe(device, args->x, p.rows, p.in, side, side, true);
    p.dz.describe(device, args->dz, p.rows, p.out, side, side, true);
    p.weight = (const float *)args->weight;
    p.norm = args->norm;
    p.clamp = activation_of(args->norm).clamp;
    p.moments = args->moments;
    p.inverse_rows = 1 / (float)p.rows;
    p.dx = (T *)args->dx;
    p.adds = planned->adds;
    p.stage_bytes = planned->stage_bytes;
    const int threads = 128 * (1 + ceil_div(p.panels, group_panels));
    const Wave wave = wave_of(device, kernel, threads, *planned, FGI_GRAM_MIN_STAGES, FGI_GRAM_MAX_STAGES);
    const int blocks = ceil_div(p.tiles, ceil_div(p.tiles, wave.blocks));
    p.stages = wave.stages;
    Partials<float> partials(device);
    p.norm_sums = partials.norm_gradients(blocks, p.in, args->norm);
    p.d_weight = partials.sums(blocks, (int64_t)p.out * p.in, args->d_weight);
    launch(device, kernel, {dim3(blocks), dim3(threads), wave.shared_bytes}, p);
    partials.finish();
}
