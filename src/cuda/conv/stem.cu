/* z or d_weight of a window over a few channels, such as a network's first convolution over RGB.
 *
 * A block is one warpgroup. It keeps to one strip of z, 8 pixels wide, of which it takes every gridDim.y-th tile of 16
 * lines, and to one slice of the output channels. The patch of x that a tile reads
 * is copied to shared memory as it lies. There each line is spread out into the runs of the tile's 8 columns: im2col
 * along the width alone, which also applies the padding.
 *
 *     runs [line of the patch, pack of the run, column of the tile] of 8 values
 *
 * The windows of a line of z are then adjacent packs, and those of the next line start `stride` lines further on. That
 * is a matrix whose rows overlap, and the tensor cores read it where it lies. */
#include "cuda/common/async_copy.cuh"
#include "cuda/common/dither.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/partials.cuh"
#include "cuda/common/warpgroup.cuh"
#include "fused/norm.cuh"
#include "methods.h"
#include "stem.h"

namespace fgi::stem {
namespace {

constexpr int threads = 128, tile_width = FGI_STEM_TILE_WIDTH, tile_height = FGI_STEM_TILE_HEIGHT;
constexpr int stages = FGI_STEM_STAGES, core_packs = 8;

struct Problem {
    fgi_conv_args args;
    fgi_stem_layout layout;
    int out, run, depth; /* the values of a pixel of z, of a run and of a window */
    int pitch;           /* the values of a line of x */
    uint32_t last_pack;  /* where the whole packs of x end, */
    int last_values;     /* and how many values follow */
    int used_height;     /* the lines of an image that some window reads */
    int tiles;           /* of a strip, in all images */
    uint32_t z_pitch;    /* the values of a line of z */
    uint32_t line_step;  /* the packs of the runs from one line of z to the next */
    Divisor<int> tiles_of_image, run_packs;
    float inverse_rows;
    MomentSums<float> *moments;
    float *d_weight;
};

/* An operand with no swizzle, made of "core matrices" (PTX ISA, "Shared Memory Matrix Layout"): 8 adjacent packs. The
 * steps lead from one core matrix to the next. All three are counted in packs. */
struct Operand {
    uint32_t address, k_step, mn_step;

    FGI_DEVICE uint64_t descriptor() const { return uint64_t(mn_step) << 32 | (address + k_step * 0x10000); }
    template <Major major>
    FGI_DEVICE uint4 fragment(int first) const {
        const int lane = threadIdx.x % 32;
        return load_matrices<major>(16 * (address + (first + lane % 16) / 8 * mn_step + lane / 16 * k_step + lane % 8));
    }
};

/* sums += a [64, 16] * b [16, N] */
template <class T, bool hopper, Major major, int N>
FGI_DEVICE void multiply(Accumulator<N> &sums, Operand of_a, Operand of_b) {
    float *const d = sums.values;
    if constexpr (hopper) {
        const uint64_t a = of_a.descriptor(), b = of_b.descriptor();
        constexpr Major a_major = major, b_major = major;
        if constexpr (N == 16) {
            FGI_WGMMA_OF(16, FGI_FIRST_8 "}, %8, %9, 1, 1, 1, %10, %11;" : FGI_SUMS_8(0) : FGI_TILES);
        } else if constexpr (N == 32) {
            FGI_WGMMA_OF(32, FGI_FIRST_16 "}, %16, %17, 1, 1, 1, %18, %19;" : FGI_SUMS_16(0) : FGI_TILES);
        } else {
            FGI_WGMMA_OF(64, FGI_FIRST_32 "}, %32, %33, 1, 1, 1, %34, %35;" : FGI_SUMS_32 : FGI_TILES);
        }
    } else {
        const uint4 a = of_a.fragment<major>(threadIdx.x / 32 * 16);
#pragma unroll
        for (int n = 0; n < N; n += 16) {
            const uint4 b = of_b.fragment<major>(n);
            Warpgroup<T, false>::mma(d + n / 2, a, b.x, b.z);
            Warpgroup<T, false>::mma(d + n / 2 + 4, a, b.y, b.w);
        }
    }
}

/* Starts product(0) to product(count - 1), which call multiply. Warpgroup::await waits for them. */
template <bool hopper, int count, class Product>
FGI_DEVICE void start_products(Product product) {
    if constexpr (hopper)
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < count; i++)
        product(i);
    if constexpr (hopper)
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* in_register, which ptxas cannot see through either */
FGI_DEVICE int opaque(int value) {
    return __shfl_sync(~0u, value, threadIdx.x);
}

/* Where a tile of the block's strip is */
struct Place {
    int image, y; /* in z */

    FGI_DEVICE Place(const Problem &p, int tile) : image(tile), y(p.tiles_of_image.split(image) * tile_height) {}
    FGI_DEVICE int lines_left(const Problem &p) const { return (int)p.args.window.h.out - y; }
    FGI_DEVICE int first_pixel(const Problem &p) const {
        return (image * (int)p.args.window.h.out + y) * (int)p.args.window.w.out + blockIdx.x * tile_width;
    }
    /* Of its patch: the first line in the image, the first value in a line, and the first value in all of x */
    FGI_DEVICE int top(const Problem &p) const { return y * p.args.window.h.stride - p.args.window.h.padding; }
    static FGI_DEVICE int left(const Problem &p) {
        const fgi_window &window = p.args.window;
        return ((int)blockIdx.x * tile_width * window.w.stride - window.w.padding) * (int)window.channels;
    }
    FGI_DEVICE int start(const Problem &p) const {
        return (image * (int)p.args.window.h.in + top(p)) * p.pitch + left(p);
    }
};

FGI_DEVICE bool is_in_z(const Problem &p, int column) {
    return (int)blockIdx.x * tile_width + column < (int)p.args.window.w.out;
}

FGI_DEVICE int64_t own_part() {
    return blockIdx.y * gridDim.x + blockIdx.x;
}

/* A thread keeps to one place in the lines, and takes every step-th line. The few threads left over take none. */
struct LineShare {
    int place, first, step;

    FGI_DEVICE LineShare(int thread, int all, int places, int lines)
        : place(thread % places), first(thread / places), step(all / places) {
        first = first < step ? first : lines;
    }
};

/* Brings the patches of a block's tiles through a ring of stages, and makes their runs. */
struct Windows {
    const Problem &p;
    char *const shared;
    const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
    const LineShare fetched = {(int)threadIdx.x, threads, p.layout.line_packs, p.layout.lines};
    const LineShare spread = {(int)threadIdx.x / tile_width, threads / tile_width, p.layout.run_packs, p.layout.lines};
    int across;              /* the thread's pack of the runs, from the left of the patch */
    Pack<uint32_t, 4> masks; /* of those of its values that lie both in the run and in the image */
    unsigned stage = 0;

    FGI_DEVICE Windows(const Problem &p, char *shared) : p(p), shared(shared) {
        const int column = threadIdx.x % tile_width;
        across = column * p.args.window.w.stride * (int)p.args.window.channels + spread.place * 8;
        masks = {};
#pragma unroll
        for (int k = 0; k < 8; k++)
            if (is_in_z(p, column) && spread.place * 8 + k < p.run &&
                unsigned(Place::left(p) + across + k) < (unsigned)p.pitch)
                masks[k / 2] |= 0xffffu << k % 2 * 16;
#pragma unroll
        for (uint32_t &mask : masks.values)
            mask = opaque(mask);
        across = opaque(across);
    }

    /* Where a line of the patch starts in shared memory, if the first starts here in x */
    FGI_DEVICE uint32_t line_at(int start, int line) const {
        return p.layout.stages_at + stage * p.layout.stage_bytes + 2 * ((start & 7) + line * p.layout.line_pitch);
    }

    /* Starts to fill the current stage, and goes on to the next. Lines outside the image become zeros. */
    FGI_DEVICE void fetch(int tile) {
        if (tile < p.tiles) {
            const Place place(p, tile);
            const int top = place.top(p), start = place.start(p);
            int from = start + fetched.first * p.pitch + fetched.place * 8;
            uint32_t to = line_at(start, fetched.first) + fetched.place * 16;
#pragma unroll 1
            for (int y = top + fetched.first; y < top + p.layout.lines; y += fetched.step) {
                const uint32_t at = from & ~7;
                const bool is_inside = (unsigned)y < (unsigned)p.used_height;
                const uint16_t *const pack = (const uint16_t *)p.args.x + at;
                if (at != p.last_pack)
                    copy_async<16>(shared + (to & ~15), pack, is_inside && at < p.last_pack);
                else
#pragma unroll 1
                    for (int k = 0; k < 8; k++)
                        ((uint16_t *)(shared + (to & ~15)))[k] = is_inside && k < p.last_values ? pack[k] : 0;
                from += fetched.step * p.pitch;
                to += fetched.step * p.layout.line_pitch * 2;
            }
        }
        commit_copies();
        stage = (stage + 1) % stages;
    }

    FGI_DEVICE void fetch_first() {
#pragma unroll 1
        for (int i = 0; i < stages; i++)
            fetch(blockIdx.y + i * gridDim.y);
    }

    /* Its barrier also keeps the block from overwriting the operands of the tile before. */
    FGI_DEVICE void make_runs(const Place &place) const {
        uint32_t from = line_at(place.start(p), spread.first) + 2 * across, to = base + threadIdx.x * 16;
        await_copies<stages - 1>();
        __syncthreads();
#pragma unroll 1
        for (int line = spread.first; line < p.layout.lines; line += spread.step) {
            const uint32_t *const words = (const uint32_t *)(shared + (from & ~3));
            Pack<uint32_t, 4> pack;
#pragma unroll
            for (int i = 0; i < 4; i++)
                pack[i] = __funnelshift_r(words[i], words[i + 1], from * 8) & masks[i];
            store_shared(to, pack);
            from += spread.step * p.layout.line_pitch * 2;
            to += spread.step * p.layout.run_packs * core_packs * 16;
        }
    }
};

/* z [pixels, N] = windows * weight^T. The channels are so ordered in the product that a lane's are adjacent in z. */
template <class T, bool hopper, int N>
struct Forward {
    static constexpr int own = N / 4, adjacent = lesser(own, 8);
    static constexpr int products = N == 64 ? 1 : 2;             /* of 8 lines each, at a time */
    static constexpr int blocks = N == 64 ? 4 : N == 32 ? 5 : 8; /* on a multiprocessor */

    /* Of the k-th value that a lane has of a pixel */
    static FGI_DEVICE int channel_of(int lane, int k) {
        return k / adjacent * 4 * adjacent + lane % 4 * adjacent + k % adjacent;
    }

    /* weights [pack of the window, N] of 8 values, after a pack of zeros if that makes their number even */
    static FGI_DEVICE void load_weights(const Problem &p, Pack<T, 8> *weights, float *bias) {
        const int first_out = blockIdx.z * N, n = threadIdx.x % N, odd = p.layout.window_packs % 2;
        const int channel = first_out + channel_of(n / 2, n / 8 * 2 + n % 2);
#pragma unroll 4
        for (int pack = (int)threadIdx.x / N - odd; pack < p.layout.window_packs; pack += threads / N) {
            int line = max(pack, 0);
            const int in_run = p.run_packs.split(line) * 8;
            const int count = channel < p.out && pack >= 0 ? p.run - in_run : 0;
            Pack<float, 8> values = {};
#pragma unroll
            for (int k = 0; k < 8; k++)
                if (k < count)
                    values[k] = ((const float *)p.args.weight)[channel * p.depth + line * p.run + in_run + k];
            weights[(pack + odd) * N + n] = narrow<T>(values);
        }
        if (threadIdx.x < N)
            bias[n] = p.args.bias && first_out + n < p.out ? ((const float *)p.args.bias)[first_out + n] : 0;
    }

    static FGI_DEVICE void run(const Problem &p, char *shared) {
        Windows windows(p, shared);
        const int first_out = blockIdx.z * N, column = threadIdx.x % 32 / 4, packs = p.layout.window_packs;
        Pack<T, 8> *const weights = (Pack<T, 8> *)(shared + p.layout.operand_at);
        float *const bias = (float *)(weights + (packs + 1) * N);
        await_previous_kernel();
        windows.fetch_first();
        load_weights(p, weights, bias);

        /* A lane has two adjacent lines of each product, in one column. */
        const int own_line = threadIdx.x / 32 * 2, own_channel = first_out + channel_of(threadIdx.x, 0);
        const int own_height = opaque(is_in_z(p, column) ? (int)p.args.window.h.out - own_line : 0);
        const int own_outs = opaque(p.out - own_channel);
        const uint32_t own_offset = opaque(own_line * p.z_pitch + column * p.out + own_channel);
        Pack<float, own> shift = {}, sum = {}, squares = {};
        int count = 0;
#pragma unroll 1
        for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
            const Place place(p, tile);
            windows.make_runs(place);
            Warpgroup<T, hopper>::sync_tiles();
            windows.fetch(tile + stages * gridDim.y);

#pragma unroll 1
            for (int first = 0; first < tile_height; first += 8 * products) {
                /* 1. Multiply. The pack of zeros meets the window's first, since any other might not be finite. */
                Accumulator<N> z[products] = {};
                fence_registers(z);
                Operand a = {windows.base / 16 + first * p.line_step, packs % 2 ? 0u : core_packs, p.line_step};
                Operand b = {(windows.base + p.layout.operand_at) / 16, N, core_packs};
                int left = packs;
#pragma unroll 1
                do { /* ptxas would serialise the products of a loop that may not run */
                    start_products<hopper, products>([&](int i) {
                        multiply<T, hopper, K_MAJOR>(z[i], {a.address + 8 * i * p.line_step, a.k_step, a.mn_step}, b);
                    });
                    a = {a.address + a.k_step + core_packs, core_packs, a.mn_step};
                    b.address += 2 * N;
                } while ((left -= 2) > 0);
                Warpgroup<T, hopper>::await();
                fence_registers(z);
                const auto value = [&](int j, int k) -> float & {
                    return z[j / 2].values[k / 2 * 4 + j % 2 * 2 + k % 2];
                };
                if (p.args.bias)
#pragma unroll
                    for (int i = 0; i < 2 * products * own; i++)
                        value(i / own, i % own) += bias[channel_of(threadIdx.x, i % own)];

                /* 2. Store z, and measure it as it is stored. The lane's first pixel is the shift of its sums. */
                T *const to = (T *)p.args.z + (int64_t)place.first_pixel(p) * p.out + (own_offset + first * p.z_pitch);
#pragma unroll
                for (int j = 0; j < 2 * products; j++) {
                    const uint32_t down = j / 2 * 8 + j % 2;
                    if (place.y + first + (int)down >= own_height)
                        break;
#pragma unroll
                    for (int at = 0; at < own; at += adjacent) {
                        Pack<float, adjacent> values;
#pragma unroll
                        for (int k = 0; k < adjacent; k++)
                            values[k] = value(j, at + k);
                        const auto rounded = narrow<T>(values);
                        if constexpr (adjacent == 8) /* the compiler would split a plain store into words */
                            fused::store_if(4 * at < own_outs, to + down * p.z_pitch + 4 * at, rounded);
                        else if (own_outs > 0)
                            store_pack(to + down * p.z_pitch, rounded);
                        values = widen(rounded);
#pragma unroll
                        for (int k = 0; k < adjacent; k++) {
                            if (j == 0 && count == 0)
                                shift[at + k] = values[k];
                            const float gap = values[k] - shift[at + k];
                            sum[at + k] += gap;
                            squares[at + k] = fmaf(gap, gap, squares[at + k]);
                        }
                    }
                    count++;
                }
            }
        }

        if (!p.moments)
            return;
        const auto of_quads = (MomentSums<float>(*)[N])shared;
        __syncthreads();
#pragma unroll
        for (int k = 0; k < own; k++)
            of_quads[threadIdx.x / 4][channel_of(threadIdx.x, k)] = {(float)count, shift[k], sum[k], squares[k]};
        __syncthreads();
        if (threadIdx.x >= min(p.out - first_out, N))
            return;
        MomentSums<float> total = {};
#pragma unroll 8
        for (int i = 0; i < threads / 4; i++)
            total.merge(of_quads[i][threadIdx.x]);
        p.moments[own_part() * p.out + first_out + threadIdx.x] = total;
    }
};

/* d_weight^T [window, N] = windows^T * g, where g is the total gradient of z. It goes through registers, one tile
 * ahead, to g [pack of channels, pixel of the tile] of 8 values. */
template <class T, bool hopper, int N>
struct Backward {
    static constexpr int packs = N / 8, parts = FGI_STEM_MAX_WINDOW_PACKS / 8, lines_apart = tile_height / packs;
    static constexpr int pack_step = tile_height * core_packs + core_packs / packs; /* padded to spread the banks */
    static constexpr int blocks = N == 64 ? 2 : N == 32 ? 3 : 5;

    static FGI_DEVICE void run(const Problem &p, char *shared) {
        Windows windows(p, shared);
        const int first_out = blockIdx.z * N, channel = first_out + threadIdx.x % packs * 8;
        const int column = threadIdx.x / packs % tile_width, first_line = threadIdx.x / packs / tile_width;
        const int own_pixel = first_line * (int)p.args.window.w.out + column;
        const int pixels_apart = lines_apart * (int)p.args.window.w.out;
        const uint32_t g = windows.base + p.layout.operand_at;
        const bool has_term = p.args.moments.d_mean;
        const auto own_lines = [&](const Place &place) {
            return channel < p.out && is_in_z(p, column) ? place.lines_left(p) - first_line : 0;
        };

        Pack<T, 8> dz[packs] = {}, z[packs] = {};
        const auto load = [&](int tile) {
            const Place place(p, tile);
            const int lines = tile < p.tiles ? own_lines(place) : 0;
            int64_t at = (int64_t)(place.first_pixel(p) + own_pixel) * p.out + channel;
#pragma unroll
            for (int i = 0; i < packs; i++, at += (int64_t)pixels_apart * p.out) {
                if (i * lines_apart < lines)
                    dz[i] = load_pack<8>((const T *)p.args.dz + at);
                if (i * lines_apart < lines && has_term)
                    z[i] = load_pack<8>((const T *)p.args.z + at);
            }
        };
        await_previous_kernel();
        windows.fetch_first();
        load(blockIdx.y);
        Pack<float, 8> slope, shift;
#pragma unroll
        for (int k = 0; k < 8; k++) {
            const auto total = TotalGradient<float>::of(p.args.moments, min(channel + k, p.out - 1), p.inverse_rows);
            slope[k] = total.slope, shift[k] = total.shift();
        }

        Accumulator<N> sums[parts] = {};
#pragma unroll 1
        for (int tile = blockIdx.y; tile < p.tiles; tile += gridDim.y) {
            const Place place(p, tile);
            windows.make_runs(place);
#pragma unroll
            for (int i = 0; i < packs; i++) {
                auto total = widen(dz[i]);
                const auto values = widen(z[i]);
#pragma unroll
                for (int k = 0; k < 8; k++)
                    total[k] += fmaf(values[k], slope[k], shift[k]);
                const int pixel = place.first_pixel(p) + own_pixel + i * pixels_apart;
                const uint4 rounded = bit_cast<uint4>(narrow_dithered<T>(total, pixel));
                store_shared(
                    g + 16 * (threadIdx.x % packs * pack_step + threadIdx.x / packs + i * lines_apart * core_packs),
                    i * lines_apart < own_lines(place) ? rounded : uint4{});
            }
            Warpgroup<T, hopper>::sync_tiles();
            load(tile + gridDim.y);
            windows.fetch(tile + stages * gridDim.y);

            fence_registers(sums);
#pragma unroll
            for (int part = 0; part < parts; part++)
                if (part * 8 < p.layout.window_packs)
                    start_products<hopper, tile_height / 2>([&](int i) {
                        const uint32_t runs = windows.base / 16 + 2 * i * p.line_step + part * 8 * core_packs;
                        multiply<T, hopper, MN_MAJOR>(sums[part], {runs, p.line_step, core_packs},
                                                      {g / 16 + 2 * i * core_packs, core_packs, pack_step});
                    });
            Warpgroup<T, hopper>::await();
            fence_registers(sums);
        }

        /* The block's part. Rows that are no taps of the window are dropped. */
        float *const d_weight = p.d_weight + (own_part() * p.out + first_out) * p.depth;
#pragma unroll
        for (int part = 0; part < parts; part++)
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const int row = part * 64 + Accumulator<N>::row(j);
                int line = row / 8;
                const int in_run = p.run_packs.split(line) * 8 + row % 8;
                const int outs = line < p.args.window.h.kernel && in_run < p.run ? p.out - first_out : 0;
#pragma unroll
                for (int k = 0; k < N / 4; k++)
                    if (const int n = Accumulator<N>::column(k / 2 * 2) + k % 2; n < outs)
                        d_weight[n * p.depth + line * p.run + in_run] = sums[part].values[k / 2 * 4 + 2 * j + k % 2];
            }
    }
};

template <template <class, bool, int> class Pass, class T, bool hopper, int N>
__global__ void __launch_bounds__(threads, Pass<T, hopper, N>::blocks) stem_kernel(const __grid_constant__ Problem p) {
    extern __shared__ __align__(128) char shared[];
    if constexpr (Warpgroup<T, hopper>::is_usable)
        Pass<T, hopper, N>::run(p, shared);
}

template <template <class, bool, int> class Pass, class T, bool hopper>
auto kernel_of_slice(int slice) {
    return slice == 16   ? stem_kernel<Pass, T, hopper, 16>
           : slice == 32 ? stem_kernel<Pass, T, hopper, 32>
                         : stem_kernel<Pass, T, hopper, 64>;
}

template <class T, bool hopper>
auto kernel_for(bool backward, int slice) {
    return backward ? kernel_of_slice<Backward, T, hopper>(slice) : kernel_of_slice<Forward, T, hopper>(slice);
}

} // namespace
} // namespace fgi::stem

using namespace fgi;
using namespace fgi::stem;

void fgi_stem_conv(fgi_device *device, const fgi_conv_args *args) {
    const fgi_window &window = args->window;
    const bool backward = args->dz, hopper = fgi_cuda_of(device)->hopper;
    const int64_t pixels = fgi_pixels_out(&window);
    Problem p = {};
    p.args = *args;
    p.layout = fgi_stem_layout_of(args, backward);
    p.out = (int)args->out_channels;
    p.run = int(window.w.kernel * window.channels);
    p.depth = (int)fgi_conv_depth(args);
    p.pitch = int(window.w.in * window.channels);
    p.last_values = int(fgi_pixels_in(&window) * window.channels % 8);
    p.last_pack = uint32_t(fgi_pixels_in(&window) * window.channels - p.last_values);
    p.used_height =
        (int)lesser(window.h.in, greater((window.h.out - 1) * window.h.stride + window.h.kernel - window.h.padding, 0));
    p.tiles_of_image = Divisor<int>(ceil_div(window.h.out, tile_height));
    p.tiles = int(window.batch * p.tiles_of_image.value);
    p.z_pitch = uint32_t(window.w.out * p.out);
    p.line_step = window.h.stride * p.layout.run_packs * core_packs;
    p.run_packs = Divisor<int>(p.layout.run_packs);
    p.inverse_rows = 1 / (float)pixels;

    const auto for_f16 = hopper ? kernel_for<f16, true> : kernel_for<f16, false>;
    const auto for_bf16 = hopper ? kernel_for<bf16, true> : kernel_for<bf16, false>;
    const auto kernel = (args->dtype == FG_F16 ? for_f16 : for_bf16)(backward, p.layout.slice);
    const int strips = (int)ceil_div(window.w.out, tile_width), slices = ceil_div(p.out, p.layout.slice);
    const int room = greater(resident_blocks(device, kernel, threads, p.layout.bytes) / (strips * slices), 1);
    const int of_strip = ceil_div(p.tiles, ceil_div(p.tiles, room)), blocks = strips * of_strip;
    Partials<float> partials(device);
    if (backward)
        p.d_weight = partials.sums(blocks, p.out * p.depth, args->d_weight);
    else
        p.moments = partials.moments(blocks, p.out, pixels, args->moments);
    launch(device, kernel, {dim3(strips, of_strip, slices), threads, (size_t)p.layout.bytes}, p);
    partials.finish();
}
