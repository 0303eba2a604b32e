/* What the fused kernels share. A convolution is taken as z [rows, out] = x [rows, in] * weight^T.
 *
 * A block keeps one slice of the weights in shared memory, and streams every gridDim.y-th tile of 64 rows past it.
 * Tiles are fetched some stages ahead, each thread to slots of its own, so only the products need barriers.
 * A thread always handles the same 8 channels, so their coefficients and sums stay in its registers. */
#ifndef FGI_CUDA_POINTWISE_CUH
#define FGI_CUDA_POINTWISE_CUH

#include "conv_plain.h"
#include "fgi_config.h"
#include "pointwise_norm.cuh"
#include "warpgroup.cuh"

namespace fgi::pointwise {

constexpr int threads = 256, tile_rows = 64, max_stages = 4, max_slice = 128;
constexpr int max_width = 512; /* of the operand that is not sliced */
constexpr int max_extent = 15; /* of a gathered window */

/* [rows, width] in global memory, in which every pack of 8 starts at a multiple of `unit` bytes */
struct Matrix {
    uint16_t *data;
    int width, unit;

    Matrix() = default;
    Matrix(const void *data, int64_t width) : data((uint16_t *)data), width((int)width) {
        const uintptr_t bits = (uintptr_t)data | width * 2 | 16;
        unit = (int)(bits & -bits);
    }
};

/* Hides where a value came from, so that it stays in a register and is not computed again for every tile. */
FGI_DEVICE int kept(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

/* The rows of a tile, of which the last has fewer than 64 */
struct Span {
    int first, count;

    FGI_DEVICE Span(int tile, int rows) : first(tile * tile_rows), count(min(rows - first, tile_rows)) {}
};

/* A thread's share of a tile: `count` packs of 8 values, `step` rows apart */
template <class T, int width>
struct Share {
    static constexpr int count = width / 32, step = threads * 8 / width, stage_bytes = tile_rows * width * 2;
    using Packs = Pack<Pack<T, 8>, count>;
    int column, row;
    int in_stage, in_tile, in_matrix; /* offsets of the first pack */
    int columns, first_row;           /* of the matrix from there on; the row is past the tile if there are none */

    /* Of the columns from first_column on, in matrices of this pitch */
    FGI_DEVICE Share(int pitch, int first_column)
        : column(kept(threadIdx.x * 8 % width)), row(threadIdx.x * 8 / width), in_stage(kept(threadIdx.x * 16)),
          in_tile(kept(Tile<tile_rows, width>::offset(row, column))),
          in_matrix(kept(row * pitch + first_column + column)), columns(pitch - first_column - column),
          first_row(kept(columns > 0 ? row : tile_rows)) {}

    /* Where pack i waits in a stage, and where it goes in a tile */
    FGI_DEVICE uint32_t slot(uint32_t stage, int i) const { return stage + in_stage + i * threads * 16; }
    FGI_DEVICE uint32_t place(Tile<tile_rows, width> tile, int i) const { return tile.at(in_tile, i * step); }
    FGI_DEVICE Pack<T, 8> fetched(uint32_t stage, int i) const { return load_shared<Pack<T, 8>>(slot(stage, i)); }
    FGI_DEVICE bool is_inside(Span span, int i) const { return first_row < span.count - i * step; }
    FGI_DEVICE uint16_t *address(const Matrix &matrix, Span span, int i) const {
        return matrix.data + (uint64_t)(unsigned)(span.first + i * step) * (unsigned)matrix.width + (unsigned)in_matrix;
    }

    /* Starts to copy the packs to their slots, with zeros for what lies outside the matrix. */
    FGI_DEVICE void fetch(uint32_t stage, const Matrix &matrix, Span span) const {
        if (matrix.unit == 16) {
#pragma unroll
            for (int i = 0; i < count; i++)
                copy_async<16>(slot(stage, i), address(matrix, span, i), is_inside(span, i));
            return;
        }
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const int wanted = is_inside(span, i) ? columns : 0;
#pragma unroll 1
            for (int k = 0; k < 8; k += max(matrix.unit / 2, 2)) {
                const uint16_t *const from = address(matrix, span, i) + k;
                const uint32_t to = slot(stage, i) + 2 * k;
                if (matrix.unit == 8)
                    copy_async<8>(to, from, k < wanted);
                else if (matrix.unit == 4)
                    copy_async<4>(to, from, k < wanted);
                else
                    store_shared(to, (k < wanted ? from[0] : 0u) | (k + 1 < wanted ? from[1] : 0u) << 16);
            }
        }
    }

    /* Stores as much of the packs as lies in the matrix. They are also at their places in the tile. */
    FGI_DEVICE void store(const Matrix &matrix, Span span, const Packs &packs, Tile<tile_rows, width> tile) const {
        if (matrix.unit == 16) {
#pragma unroll
            for (int i = 0; i < count; i++)
                if (is_inside(span, i))
                    store_pack((T *)address(matrix, span, i), packs[i]);
            return;
        }
#pragma unroll 1
        for (int i = 0; is_inside(span, i); i++) {
            const auto *const from = (const uint16_t *)__cvta_shared_to_generic(place(tile, i));
#pragma unroll 1
            for (int k = 0; k < min(columns, 8); k += matrix.unit / 2)
                if (matrix.unit == 8)
                    store_pack(address(matrix, span, i) + k, load_pack<4>(from + k));
                else if (matrix.unit == 4)
                    store_pack(address(matrix, span, i) + k, load_pack<2>(from + k));
                else
                    address(matrix, span, i)[k] = from[k];
        }
    }
};

/* use(i, load(i)) for each i, with a few loads ahead of their uses */
template <int count, class Load, class Use>
FGI_DEVICE void in_batches(Load load, Use use) {
    constexpr int batch = lesser(count, 4);
#pragma unroll 1
    for (int first = 0; first < count; first += batch) {
        decltype(load(0)) values[batch];
#pragma unroll
        for (int i = 0; i < batch; i++)
            values[i] = load(first + i);
#pragma unroll
        for (int i = 0; i < batch; i++)
            use(first + i, values[i]);
    }
}

/* Rounds the corner [rows, columns] of an f32 matrix into a tile, which is zero elsewhere. `meanwhile` runs once,
 * while the first loads are on their way. */
template <class T, int height, int width, class Function>
FGI_DEVICE void load_weights(Tile<height, width> tile, const float *from, int pitch, int rows, int columns,
                             Function meanwhile) {
    constexpr int step = threads * 4 / width, batch = lesser(height / step, 16);
    static_assert(step >= 2);
    const int column = threadIdx.x * 4 % width, own_row = threadIdx.x * 4 / width;
    const bool packed = pitch % 4 == 0 && (uintptr_t)from % 16 == 0;
    const int own_rows = packed && column < columns ? rows - own_row : 0;
    const float *const own = from + (int64_t)own_row * pitch + column;
#pragma unroll 1
    for (int first = 0; first < height; first += batch * step) {
        Pack<float, 4> packs[batch] = {};
#pragma unroll
        for (int i = 0; i < batch; i++)
            if (first + i * step < own_rows)
                packs[i] = load_pack<4>(own + (int64_t)pitch * (first + i * step));
        if (first == 0)
            meanwhile();
#pragma unroll
        for (int i = 0; i < batch; i++)
            store_shared(tile.at(tile.offset(own_row, column), i * step) + first * 128, narrow<T>(packs[i]));
    }
    if (packed)
        return;
    __syncthreads();
#pragma unroll 2
    for (unsigned i = threadIdx.x; i < rows * width; i += threads)
        if (i % width < columns)
            *(T *)__cvta_shared_to_generic(tile.at(tile.offset(i / width, i % width))) =
                T(from[i / width * pitch + i % width]);
}

/* im2col of a few channels, straight into a tile. Bit k of a mask stands for row k of a window, and bit 16 + k for
 * its column k. */
struct Gather {
    struct alignas(8) Tap {
        int offset; /* from the window's corner */
        unsigned mask;
    };
    bool is_needed;
    fgi_window window;
    Divisor<int> out_width, out_height;

    Gather() = default;
    explicit Gather(const fgi_window &window)
        : is_needed(!fgi_is_pointwise(&window)), window(window), out_width(window.w.out), out_height(window.h.out) {}

    FGI_DEVICE void tabulate(Tap *taps, int width, int first) const {
        const int channels = (int)window.channels;
#pragma unroll 1
        for (int i = threadIdx.x; i < width; i += threads) {
            const int tap = (first + i) / channels, row = tap / window.w.kernel;
            const int y = row * window.h.dilation, x = tap % window.w.kernel * window.w.dilation;
            taps[i] = row < window.h.kernel
                          ? Tap{(y * (int)window.w.in + x) * channels + (first + i) % channels, 1u << y | 0x10000u << x}
                          : Tap{0, ~0u};
        }
    }

    static FGI_DEVICE unsigned inside(int start, int size) {
        const int low = min(max(-start, 0), max_extent), high = min(max(size - start, 0), max_extent);
        return ((1u << high) - 1) >> low << low;
    }

    /* Neighbouring threads take neighbouring pixels, which share cache lines. */
    template <class AnyTile>
    FGI_DEVICE void operator()(AnyTile tile, int columns, const Tap *taps, const uint16_t *image, Span span) const {
        const int row = threadIdx.x % tile_rows, height = (int)window.h.in, width = (int)window.w.in;
        int index = span.first + row;
        const int x = out_width.split(index) * window.w.stride - window.w.padding;
        const int y = out_height.split(index) * window.h.stride - window.h.padding;
        const unsigned outside = row < span.count ? ~(inside(y, height) | inside(x, width) << 16) : ~0u;
        const uint16_t *const corner = image + (((int64_t)index * height + y) * width + x) * (int)window.channels;
#pragma unroll 1
        for (int column = threadIdx.x / tile_rows * 8; column < columns; column += threads / tile_rows * 8) {
            const Pack<Tap, 8> own = load_pack<8>(taps + column);
            Pack<uint32_t, 8> values = {};
#pragma unroll
            for (int k = 0; k < 8; k++)
                asm volatile("{ .reg .pred p; .reg .b64 a; setp.eq.b32 p, %1, 0; mad.wide.u32 a, %2, 2, %3;"
                             "@p ld.global.u16 %0, [a]; }"
                             : "+r"(values[k])
                             : "r"(own[k].mask & outside), "r"(own[k].offset), "l"(corner));
            const auto pair = [&](int k) { return __byte_perm(values[k], values[k + 1], 0x5410); };
            store_shared(tile.at(tile.offset(row, column)), uint4{pair(0), pair(2), pair(4), pair(6)});
        }
    }
};

/* Each of a block's two warpgroups computes half of the slice's columns. */
template <int slice>
struct Half {
    int column;  /* the first; the shuffle shows the compiler that a warp's threads agree on it */
    int in_tile; /* the offset of the thread's first sums */

    FGI_DEVICE Half()
        : column(__shfl_sync(~0u, threadIdx.x / 128, 0) * (slice / 2)),
          in_tile(kept(Tile<tile_rows, slice>::offset(Sums<slice / 2>::row(0), column + Sums<slice / 2>::column(0)))) {}

    template <class T>
    FGI_DEVICE void store(Tile<tile_rows, slice> tile, const Sums<slice / 2> &sums) const {
#pragma unroll
        for (int i = 0; i < sums.pairs; i++)
            store_shared(tile.at(in_tile ^ i / 2 * 16, i % 2 * 8), narrow<T>(sums.pair(i)));
    }
};

/* Adds up the threads' two sums of each channel, in 16 KB of shared memory. Thread c < slice gets channel c's. */
template <int slice>
FGI_DEVICE Pack<float, 2> add_up(void *shared, const Floats &first, const Floats &second) {
    float *const table = (float *)shared;
    __syncthreads();
    store_pack(table + threadIdx.x * 8, first);
    store_pack(table + (threads + threadIdx.x) * 8, second);
    __syncthreads();
    Pack<float, 2> total = {};
    if (threadIdx.x < slice)
#pragma unroll 16
        for (int i = 0; i < threads * 8; i += slice) {
            total[0] += table[i + threadIdx.x];
            total[1] += table[threads * 8 + i + threadIdx.x];
        }
    return total;
}

template <class Kernel, class Problem>
__global__ void __launch_bounds__(threads, Kernel::blocks) kernel_of(const __grid_constant__ Problem problem) {
    extern __shared__ __align__(1024) char shared[];
    if constexpr (Kernel::Group::is_usable)
        Kernel::run(problem, shared);
}

/* Can the kernels do this convolution at all, given room? */
inline bool is_supported(const fgi_device *device, const fgi_conv_args &args) {
    const fgi_window &window = args.window;
    const auto is_compact = [](const fgi_axis &axis) {
        return (axis.kernel - 1) * (int64_t)axis.dilation < max_extent && axis.in + axis.padding < 1 << 24;
    };
    const bool can_gather = window.channels < 8 && !args.norm.mean && is_compact(window.h) && is_compact(window.w);
    return fgi_cuda_of(device)->arch >= 80 && fg_dtype_size(args.dtype) == 2 && args.groups == 1 &&
           greater(window.channels, args.out_channels) < 1 << 20 && fgi_pixels_out(&window) < 1 << 30 &&
           (fgi_is_pointwise(&window) || can_gather);
}

/* A kernel for one convolution, and the shared memory that it needs */
template <class Problem>
struct Plan {
    void (*kernel)(Problem);
    int fixed_bytes, stage_bytes, slices;

    /* Evens out the tiles of the blocks, and takes as many stages as cost no resident block. */
    Grid schedule(fgi_device *device, int tiles, int &stages) const {
        size_t bytes = fixed_bytes + stage_bytes;
        const int resident = resident_blocks(device, kernel, threads, bytes);
        const int turns = ceil_div(tiles, greater(resident / slices, 1));
        for (stages = 1; stages < lesser(turns, max_stages); stages++, bytes += stage_bytes)
            if (bytes + stage_bytes > fgi_cuda_of(device)->max_shared_bytes ||
                resident_blocks(device, kernel, threads, bytes + stage_bytes) < resident)
                break;
        return {dim3(slices, ceil_div(tiles, turns)), threads, bytes};
    }
};

/* The plan of the narrowest Kernel with at least these sizes, if that is compiled: only Hopper has the shared memory
 * for the largest, and a choice of slices. */
template <template <class, bool, int, int> class Kernel, class Problem, bool hopper, int width = 32, int slice = 32>
Plan<Problem> plan_of(const fgi_conv_args &args, int64_t least_width, int least_slice) {
    if constexpr (width < max_width)
        if (width < least_width)
            return plan_of<Kernel, Problem, hopper, 2 * width, slice>(args, least_width, least_slice);
    if constexpr (slice < max_slice)
        if (slice < least_slice)
            return plan_of<Kernel, Problem, hopper, width, 2 * slice>(args, least_width, least_slice);
    if constexpr (hopper ? FGI_WITH_SM90A && width * slice <= 256 * 128 : slice == 64 && width <= 256)
        return args.dtype == FG_F16 ? Kernel<f16, hopper, width, slice>::plan(args)
                                    : Kernel<bf16, hopper, width, slice>::plan(args);
    return {};
}

/* Takes the widest slice of `sliced` channels that fits and leaves few multiprocessors idle. Each slice reads and
 * transforms all `other` channels again, which on a large layer soon costs more than passes around cuBLAS: then the
 * plan has no kernel. */
template <template <class, bool, int, int> class Kernel, class Problem>
Plan<Problem> choose_plan(const fgi_device *device, const fgi_conv_args &args, int64_t sliced, int64_t other) {
    if (!is_supported(device, args) || other > max_width)
        return {};
    const fgi_cuda_state &cuda = *fgi_cuda_of(device);
    const int64_t tiles = ceil_div(fgi_pixels_out(&args.window), tile_rows);
    Plan<Problem> best = {};
    for (int slice = max_slice; slice >= 32; slice /= 2) {
        Plan<Problem> plan = cuda.hopper ? plan_of<Kernel, Problem, true>(args, other, slice)
                                         : plan_of<Kernel, Problem, false>(args, other, slice);
        plan.slices = (int)ceil_div(sliced, slice);
        if (plan.kernel && (size_t)(plan.fixed_bytes + plan.stage_bytes) <= cuda.max_shared_bytes &&
            (!best.kernel || plan.slices == 1 || tiles * best.slices < cuda.multiprocessors * 3 / 4))
            best = plan;
    }
    const bool is_small = tiles * best.slices <= 4 * cuda.multiprocessors;
    return is_small || other * (best.slices - 1) <= 2 * sliced ? best : Plan<Problem>{};
}

} // namespace fgi::pointwise
#endif
