/* How tiles of rows travel between global memory and a block of the fused kernels. */
#ifndef FGI_CUDA_POINTWISE_ROWS_CUH
#define FGI_CUDA_POINTWISE_ROWS_CUH

#include "bulk_copy.cuh"
#include "conv_plain.h"
#include "staging.cuh"
#include "warpgroup.cuh"

namespace fgi::pointwise {

constexpr int threads = 256, max_stages = 4, max_box = 256;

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

/* The rows of a tile, of which the last may have fewer */
struct Span {
    int first, count;
};

/* A thread's share of a tile: `count` packs of 8 values, `step` rows apart */
template <class T, int rows, int width>
struct Share {
    static constexpr int step = threads * 8 / width, count = rows / step, stage_bytes = rows * width * 2;
    static constexpr int box = lesser(width, max_box); /* a stage holds dense boxes of this width */
    using Packs = Pack<Pack<T, 8>, count>;
    int column, row;
    int in_stage, in_tile, in_matrix; /* offsets of the first pack */
    int columns, first_row;           /* of the matrix from there on; the row is past the tile if there are none */

    /* Of the columns from first_column on, in matrices of this pitch */
    FGI_DEVICE Share(int pitch, int first_column)
        : column(kept(threadIdx.x * 8 % width)), row(threadIdx.x * 8 / width),
          in_stage(kept(((column / box * rows + row) * box + column % box) * 2)),
          in_tile(kept(Tile<rows, width>::offset(row, column))), in_matrix(kept(row * pitch + first_column + column)),
          columns(pitch - first_column - column), first_row(kept(columns > 0 ? row : rows)) {}

    /* Where pack i waits in a stage, and where it goes in a tile */
    FGI_DEVICE uint32_t slot(uint32_t stage, int i) const { return stage + in_stage + i * step * box * 2; }
    FGI_DEVICE uint32_t place(Tile<rows, width> tile, int i) const { return tile.at(in_tile, i * step); }
    FGI_DEVICE Pack<T, 8> fetched(uint32_t stage, int i) const { return load_shared<Pack<T, 8>>(slot(stage, i)); }
    FGI_DEVICE bool is_inside(Span span, int i) const { return first_row < span.count - i * step; }
    FGI_DEVICE uint16_t *address(const Matrix &matrix, Span span, int i) const {
        return matrix.data + (uint64_t)(unsigned)(span.first + i * step) * (unsigned)matrix.width + (unsigned)in_matrix;
    }

    /* Starts to copy the packs to their slots, with zeros for what lies outside the matrix. */
    FGI_DEVICE void fetch(uint32_t stage, const Matrix &matrix, Span span) const {
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const int wanted = is_inside(span, i) ? columns : 0;
            const uint16_t *const from = address(matrix, span, i);
            auto *const to = (uint16_t *)__cvta_shared_to_generic(slot(stage, i));
            if (matrix.unit == 16) {
                fgi::stage<16>(to, from, wanted > 0);
                continue;
            }
#pragma unroll 1
            for (int k = 0; k < 8; k += matrix.unit / 2)
                if (matrix.unit == 8)
                    fgi::stage<8>(to + k, from + k, k < wanted);
                else if (matrix.unit == 4)
                    fgi::stage<4>(to + k, from + k, k < wanted);
                else
                    fgi::stage<2>(to + k, from + k, k < wanted);
        }
    }

    /* The same for the whole block, by one thread */
    static FGI_DEVICE void fetch(uint32_t stage, const BoxedMatrix &matrix, Span span, int first_column,
                                 Barrier arrival) {
#pragma unroll
        for (int k = 0; k < width; k += box)
            matrix.fetch(stage + k * rows * 2, span.first, first_column + k, arrival);
    }

    /* Stores as much of the packs as lies in the matrix. They are also at their places in the tile. */
    FGI_DEVICE void store(const Matrix &matrix, Span span, const Packs &packs, Tile<rows, width> tile) const {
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

/* How a launch goes through the rows */
struct Schedule {
    int rows, tiles;
    int stages, stages_at, stage_bytes;
    bool in_bulk; /* the copy engine fetches the tiles */
};

/* A block's tiles, each fetched to a ring of stages some turns ahead. The barriers lie just before the ring. */
template <bool hopper, int tile_rows>
struct Stream {
    static constexpr int barrier_bytes = 128;
    const Schedule &schedule;
    const uint32_t ring;
    int tile = blockIdx.y, stage = 0, lap = 0;

    FGI_DEVICE Stream(const Schedule &schedule, uint32_t base) : schedule(schedule), ring(base + schedule.stages_at) {
        if constexpr (hopper)
            if (threadIdx.x == 0)
                for (int i = 0; i < max_stages; i++)
                    arrival(i).set_up(1);
    }
    FGI_DEVICE Barrier arrival(int i) const { return Barrier{ring - barrier_bytes}[i]; }
    FGI_DEVICE uint32_t address(int i) const { return ring + i * schedule.stage_bytes; }
    FGI_DEVICE Span span(int turns_ahead = 0) const {
        const int first = (tile + turns_ahead * gridDim.y) * tile_rows;
        return {first, min(schedule.rows - first, tile_rows)};
    }
    FGI_DEVICE bool has_more() const { return tile < schedule.tiles; }

    /* Calls in_bulk(address, span, barrier) in one thread, or else by_threads(address, span) in all. */
    template <class InBulk, class ByThreads>
    FGI_DEVICE void fetch(int to_stage, int turns_ahead, InBulk in_bulk, ByThreads by_threads) const {
        const Span next = span(turns_ahead);
        if constexpr (hopper)
            if (schedule.in_bulk) {
                if (threadIdx.x == 0 && next.count > 0)
                    in_bulk(address(to_stage), next, arrival(to_stage));
                return;
            }
        if (next.count > 0)
            by_threads(address(to_stage), next);
        end_stage();
    }

    /* Returns the stage of this turn's tile. */
    FGI_DEVICE uint32_t await() const {
        if constexpr (hopper)
            if (schedule.in_bulk)
                return arrival(stage).await(lap), address(stage);
        switch (schedule.stages) {
        case 1: await_stages<0>(); break;
        case 2: await_stages<1>(); break;
        case 3: await_stages<2>(); break;
        default: await_stages<max_stages - 1>();
        }
        return address(stage);
    }

    FGI_DEVICE void advance() {
        tile += gridDim.y;
        lap += stage + 1 == schedule.stages;
        stage = stage + 1 == schedule.stages ? 0 : stage + 1;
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

/* im2col of a few channels, straight into a tile. Bit k of a mask stands for row k of a window, and bit 16 + k for
 * its column k. */
struct Gather {
    struct alignas(8) Tap {
        int offset; /* from the window's corner */
        unsigned mask;
    };
    static constexpr int max_extent = 15;
    bool is_needed;
    fgi_window window;
    Divisor<int> out_width, out_height;
    uint64_t pace; /* values of x for every 2^16 rows */

    Gather() = default;
    explicit Gather(const fgi_window &window)
        : is_needed(!fgi_is_pointwise(&window)), window(window), out_width(window.w.out), out_height(window.h.out),
          pace((uint64_t)(0x1p16 * fgi_pixels_in(&window) * window.channels / fgi_pixels_out(&window))) {}

    static bool suits(const fgi_window &window) {
        const auto is_compact = [](const fgi_axis &axis) {
            return (axis.kernel - 1) * (int64_t)axis.dilation < max_extent && axis.in + axis.padding < 1 << 24;
        };
        return window.channels < 8 && is_compact(window.h) && is_compact(window.w);
    }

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

    /* Brings to L2 the part of x that lies as far along as these rows, which is about what they will read. */
    FGI_DEVICE void prefetch(const uint16_t *image, Span span) const {
        if ((int)threadIdx.x < span.count)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(image + ((span.first + threadIdx.x) * pace >> 16)));
    }

    /* Neighbouring threads take neighbouring pixels, which share cache lines. */
    template <int rows, int tile_width>
    FGI_DEVICE void operator()(Tile<rows, tile_width> tile, int columns, const Tap *taps, const uint16_t *image,
                               Span span) const {
        const int row = threadIdx.x % rows, height = (int)window.h.in, width = (int)window.w.in;
        int index = span.first + row;
        const int x = out_width.split(index) * window.w.stride - window.w.padding;
        const int y = out_height.split(index) * window.h.stride - window.h.padding;
        const unsigned outside = row < span.count ? ~(inside(y, height) | inside(x, width) << 16) : ~0u;
        const uint16_t *const corner = image + (((int64_t)index * height + y) * width + x) * (int)window.channels;
#pragma unroll 2
        for (int column = threadIdx.x / rows * 8; column < columns; column += threads / rows * 8) {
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

} // namespace fgi::pointwise
#endif
