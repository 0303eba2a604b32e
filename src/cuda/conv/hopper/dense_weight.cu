/* The weight gradient of a dense 3x3 convolution on Hopper, with both halves of batch norm applied on the way:
 *     g = the total gradient of z      d_weight [o, kh, kw, c] = sum of g [n, y, x, o] * norm(x) [n, y+kh-1, x+kw-1, c]
 * A block keeps all nine taps of 64 x 64 channels in registers, a warpgroup for each kh.
 *
 * The images are taken 8 at a time, and cut into strips of 8 pixels' width. A block goes down such strips, a line in
 * each step. In shared memory a line is [pixel, image, channel], so a pixel is one group of 8 rows of a Tile, and the
 * operand of the next kw is the same line, one group further. A step multiplies its lines of g and x with each other,
 * and with those of the step before. So a line is loaded once for all nine taps, and needs no padding above or below.
 *
 *     fetch --filled--> transform (the fourth warpgroup) --ready--> multiply --emptied--> fetch
 *
 * Of NCReLU, a block takes one half. */
#include "cuda/common/tma.cuh"
#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/methods.h"
#include "dense_weight.h"
#include "roles.cuh"
#include "total_gradient.cuh"

namespace fgi::fused {
namespace {

constexpr int threads = 512, taps = 3, stages = 8;
constexpr int panel = FGI_DENSE_WEIGHT_CHANNELS, images = FGI_DENSE_WEIGHT_IMAGES, strip = FGI_DENSE_WEIGHT_PIXELS;

/* A stage holds a line each of x, dz and z. That of x has one more pixel at either end. It comes first,
 * since compute-sanitizer takes a product's three overlapping panels to lie side by side. */
constexpr int pixel_bytes = Tile<images, panel>::bytes;
constexpr int line_bytes = strip * pixel_bytes, dz_in_stage = line_bytes + (taps - 1) * pixel_bytes;
constexpr int z_in_stage = dz_in_stage + line_bytes, stage_bytes = z_in_stage + line_bytes;
constexpr int barriers_at = stages * stage_bytes, shared_bytes = barriers_at + 3 * stages * 8;
static_assert(shared_bytes == FGI_DENSE_WEIGHT_SHARED_BYTES);

/* Where a line starts */
struct Line {
    int image, y, column;
};

/* [N, H, W, C], in boxes of one line. Outside it lie zeros. */
struct TmaLines {
    CUtensorMap map;

    void describe(fgi_device *device, const void *data, const fgi_window &window, cuuint64_t channels,
                  cuuint32_t pixels) {
        const cuuint64_t batch = window.batch, height = window.h.in, width = window.w.in, pitch = 2 * channels;
        describe_array(device, map, data, {channels, batch, width, height},
                       {height * width * pitch, pitch, width * pitch}, {panel, images, pixels, 1}, true);
    }

    FGI_DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
    FGI_DEVICE void fetch(uint32_t to, Line line, int channel, Barrier arrival) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                     "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                     "l"(&map), "r"(channel), "r"(line.image), "r"(line.column), "r"(line.y), "r"(arrival.address)
                     : "memory");
    }
    /* Starts to store as much of a box as lies in the array. */
    FGI_DEVICE void store(uint32_t from, Line line, int channel) const {
        asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
                     "r"(channel), "r"(line.image), "r"(line.column), "r"(line.y), "r"(from)
                     : "memory");
    }
};

/* relu(norm(x)). The rounding does the clamping, and lets NaN through. */
template <class T>
FGI_DEVICE Pack<T, 8> rectify(const ScaleShift &norm, const Pack<T, 8> &x) {
    const Floats values = widen(x);
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
        const float low = norm(k, values[k]), high = norm(k + 1, values[k + 1]);
        if constexpr (std::is_same_v<T, f16>)
            asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pairs[k / 2]) : "f"(high), "f"(low));
        else
            asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[k / 2]) : "f"(high), "f"(low));
    }
    return bit_cast<Pack<T, 8>>(pairs);
}

struct Problem {
    TmaLines dz, z, x, total;
    Divisor<int> height, strips;
    int batch, width, lines;
    int in, out, halves; /* x has `in` channels, and d_weight halves * in */
    fgi_norm norm;
    Activation activation;
    fgi_moments moments;
    float inverse_rows;
    bool stores_total;
    float *d_weight;

    /* The lines are numbered [images, strips, y]. */
    FGI_DEVICE Line line(int index) const {
        const int y = height.split(index), column = strips.split(index) * strip;
        return {index * images, y, column};
    }
    FGI_DEVICE int first_line(int split) const { return (int)((int64_t)lines * split / gridDim.z); }
};

template <class T, bool rectifies>
struct Block {
    using Group = Warpgroup<T, true>;
    using Part = Accumulator<taps * panel>;
    const Problem &p;
    const uint32_t base;
    const Barrier filled = {base + barriers_at}, ready = filled[stages], emptied = ready[stages];
    const int thread = threadIdx.x % 128, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int half = blockIdx.y & (p.halves - 1), first_in = (blockIdx.y >> (p.halves - 1)) * panel;
    const int first_out = blockIdx.x * panel;
    const float sign = half ? -1 : 1; /* min(u, 0) = -relu(-u) */
    /* A block that starts inside a strip borrows the line above, in a step that multiplies nothing. */
    const unsigned borrowed = p.line(p.first_line(blockIdx.z)).y > 0, first = p.first_line(blockIdx.z) - borrowed;
    const unsigned steps = p.first_line(blockIdx.z + 1) - first;

    FGI_DEVICE uint32_t address(unsigned step) const { return base + step % stages * stage_bytes; }
    /* The step after the last one in this step's strip */
    FGI_DEVICE unsigned end_of_strip(unsigned step, Line line) const {
        return min(step + p.height.value - line.y, steps);
    }

    FGI_DEVICE void run() const {
        if (threadIdx.x < stages) {
            filled[threadIdx.x].init(1);
            ready[threadIdx.x].init(4);
            emptied[threadIdx.x].init(4 * taps);
        }
        if (threadIdx.x == 32) {
            p.dz.prefetch_descriptor();
            p.x.prefetch_descriptor();
            if (p.moments.d_mean)
                p.z.prefetch_descriptor();
        }
        __syncthreads();
        await_previous_kernel();
        if (warp / 4 < taps)
            multiply(warp / 4);
        else
            transform();
    }

    FGI_DEVICE void fetch(unsigned step) const {
        const Barrier arrival = filled[step % stages];
        const Line line = p.line(first + step);
        arrival.expect_bytes(p.moments.d_mean ? stage_bytes : stage_bytes - line_bytes);
        p.dz.fetch(address(step) + dz_in_stage, line, first_out, arrival);
        if (p.moments.d_mean)
            p.z.fetch(address(step) + z_in_stage, line, first_out, arrival);
        p.x.fetch(address(step), {line.image, line.y, line.column - 1}, first_in, arrival);
    }

    /* Turns dz into g and x into norm(x), in place. What lies outside the images stays zero. A thread has one pack of
     * channels of one image, in every other pixel. The products keep shared memory busy, so each half of the work
     * runs while the other's values are loaded. */
    FGI_DEVICE void transform() const {
        const int own_channel = thread % 8 * 8, own_image = thread / 8 % images, own_pixel = thread / 64;
        const uint32_t own_pack = swizzle(thread * 16);
        const TotalGradients total_gradient(p.moments, min(first_out + own_channel, p.out - 8), p.inverse_rows);
        ScaleShift norm = ScaleShift::of(p.norm, min(first_in + own_channel, p.in - 8));
#pragma unroll
        for (int k = 0; k < 8; k++)
            norm.scale[k] *= sign, norm.shift[k] *= sign;

        Pack<T, 8> dz[strip / 2], z[strip / 2], x[strip / 2 + 1];
        const auto load_gradients = [&](unsigned step) {
            filled[step % stages].await(step / stages);
            if (p.moments.d_mean)
#pragma unroll
                for (int i = 0; i < strip; i += 2) {
                    dz[i / 2] = load_shared<Pack<T, 8>>(address(step) + own_pack + i * pixel_bytes + dz_in_stage);
                    z[i / 2] = load_shared<Pack<T, 8>>(address(step) + own_pack + i * pixel_bytes + z_in_stage);
                }
        };
        load_gradients(0);
#pragma unroll 1
        for (unsigned step = 0; step < steps;) {
            const Line line = p.line(first + step);
            const int column = line.column + own_pixel;
            const int pixels_left = line.image + own_image < p.batch ? p.width - column : -1;
            const bool has_first_x = column > 0 && pixels_left >= 0;
#pragma unroll 1
            for (const unsigned end = end_of_strip(step, line); step < end; step++) {
                const uint32_t at = address(step) + own_pack, seed = (first + step) * strip * images + thread / 8;
                if (p.norm.mean)
#pragma unroll
                    for (int i = 0; i <= strip; i += 2)
                        x[i / 2] = load_shared<Pack<T, 8>>(at + i * pixel_bytes);
                if (p.moments.d_mean)
#pragma unroll
                    for (int i = 0; i < strip; i += 2)
                        store_shared_if(i < pixels_left, at + i * pixel_bytes + dz_in_stage,
                                        total_gradient(dz[i / 2], z[i / 2], seed + i * images));
                if (step + 1 < steps)
                    load_gradients(step + 1);
                const auto store_x = [&](auto normed) {
#pragma unroll
                    for (int i = 0; i <= strip; i += 2)
                        store_shared_if(i == 0 ? has_first_x : i <= pixels_left, at + i * pixel_bytes,
                                        normed(x[i / 2]));
                };
                if (p.norm.mean && rectifies)
                    store_x([&](auto pack) { return rectify(norm, pack); });
                else if (p.norm.mean)
                    p.activation.template with_any_function<T, true>(
                        [&](auto f) { store_x([&](auto pack) { return norm.activate(pack, f); }); });
                show_to_tma_and_products();
                ready[step % stages].arrive_as_warp();
            }
        }
    }

    /* For a step that is ready, once the warp's products of the steps before it are done. The first warp then stores g
     * if it is this block's turn among those that compute the same, and refills a stage. */
    FGI_DEVICE void pass_on(unsigned step, unsigned &turn) const {
        if (step >= 2)
            emptied[(step - 2) % stages].arrive_as_warp();
        if (warp != 0)
            return;
        if (step == turn) {
            if (is_elected())
                p.total.store(address(step) + dz_in_stage, p.line(first + step), first_out);
            turn += gridDim.y;
        }
        commit_stores();
        const unsigned old = step - 3;
        if (step >= 3 && old + stages < steps) {
            emptied[old % stages].await(old / stages);
            if (is_elected())
                fetch(old + stages);
        }
    }

    /* Multiplies the lines of one strip, which has this many pixels or more than `most`. Each width has a loop of its
     * own: with a branch among the products, the compiler would wait after every one. */
    template <int most>
    FGI_DEVICE void go_down(Part (&sums)[1], int kh, int pixels, unsigned step, unsigned end, unsigned &turn) const {
        if (pixels > most - 2) {
            fence_registers(sums);
#pragma unroll 1
            do {
                const uint32_t g = address(step - (kh == 2)) + dz_in_stage, x = address(step - (kh == 0));
                ready[step % stages].await(step / stages);
                Group::template multiply<most * images>(sums[0], g, x, pixel_bytes);
                Group::template await<1>();
                pass_on(step, turn);
            } while (++step < end);
            Group::await();
            fence_registers(sums);
        } else if constexpr (most > 2) {
            go_down<most - 2>(sums, kh, pixels, step, end, turn);
        }
    }

    /* sums [64 outs, kw, 64 ins] = g^T * norm(x) */
    FGI_DEVICE void multiply(int kh) const {
        if (warp == 0 && is_elected())
#pragma unroll 1
            for (unsigned step = 0; step < min(stages, steps); step++)
                fetch(step);

        /* 1. Sum over the lines. In a strip's first step, only the middle kh has both its operands. */
        Part sums[1] = {};
        fence_registers(sums);
        unsigned turn = p.stores_total ? borrowed + blockIdx.y : ~0u;
#pragma unroll 1
        for (unsigned step = 0, end; step < steps; step = end) {
            const Line line = p.line(first + step);
            end = end_of_strip(step, line);
            const bool skips = step < borrowed || kh != 1;
            if (skips) {
                ready[step % stages].await(step / stages);
                pass_on(step, turn);
            }
            if (step + skips < end)
                go_down<strip>(sums, kh, p.width - line.column, step + skips, end, turn);
        }
        fence_registers(sums);

        /* 2. Store the block's part. */
        const int in = first_in + Part::column(0), out = first_out + Part::row(0), pitch = p.halves * p.in;
        float *const to =
            p.d_weight + (((int64_t)blockIdx.z * p.out + out) * taps + kh) * taps * pitch + half * p.in + in;
#pragma unroll
        for (int i = 0; i < Part::pairs; i++) {
            const int down = i % 2 * 8, kw = i / 16, across = i % 16 / 2 * 8;
            const auto pair = sums[0].pair(i);
            if (out + down < p.out && in + across < p.in)
                store_pack<2>(to + (down * taps * taps + kw) * pitch + across, {sign * pair[0], sign * pair[1]});
        }
        if (warp == 0)
            await_stores();
    }
};

template <class T, bool rectifies>
__global__ void __launch_bounds__(threads, 1) dense_weight_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    Block<T, rectifies>{p, (uint32_t)__cvta_generic_to_shared(shared)}.run();
#endif
}

} // namespace
} // namespace fgi::fused

using namespace fgi;
using namespace fgi::fused;

void fgi_dense_weight_gradient(fgi_device *device, const fgi_conv_args *args, void *total) {
    const fgi_window &window = args->window;
    const fgi_dense_weight_grid grid = fgi_dense_weight_grid_of(args, fgi_cuda_of(device)->multiprocessors);
    Problem p = {};
    p.halves = fgi_conv_splits(args) ? 2 : 1;
    p.in = (int)window.channels / p.halves;
    p.out = (int)args->out_channels;
    p.dz.describe(device, args->dz, window, p.out, strip);
    p.x.describe(device, args->x, window, p.in, strip + taps - 1);
    if (args->moments.d_mean)
        p.z.describe(device, args->z, window, p.out, strip);
    if (total)
        p.total.describe(device, total, window, p.out, strip);
    p.height = Divisor<int>(window.h.in);
    p.strips = Divisor<int>(ceil_div(window.w.in, strip));
    p.batch = (int)window.batch;
    p.width = (int)window.w.in;
    p.lines = (int)grid.lines;
    p.norm = args->norm;
    p.activation = activation_of(args->norm);
    p.moments = args->moments;
    p.inverse_rows = 1 / (float)fgi_pixels_out(&window);
    p.stores_total = total != nullptr;
    Partials<float> partials(device);
    p.d_weight = partials.sums(grid.splits, p.out * fgi_conv_depth(args), args->d_weight);
    const bool rectifies = !args->norm.mean || p.activation.kind == FG_RELU || fgi_conv_splits(args);
    const auto for_relu = args->dtype == FG_F16 ? dense_weight_kernel<f16, true> : dense_weight_kernel<bf16, true>;
    const auto for_others = args->dtype == FG_F16 ? dense_weight_kernel<f16, false> : dense_weight_kernel<bf16, false>;
    launch(device, rectifies ? for_relu : for_others, {dim3(grid.outs, grid.ins, grid.splits), threads, shared_bytes},
           p);
    partials.finish();
}
