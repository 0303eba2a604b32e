/* What the transposed kernels share. They are for a 1x1 convolution with many channels on one side and few on the
 * other, such as those of an inverted residual, whose time goes into the work on each value of the large array.
 *
 * So that array is taken as [channels, rows], with the channels along M of every product. A thread then has just two
 * channels, whose coefficients and sums take few registers, and it works on the products where they lie. Each warpgroup
 * has 64 channels. All of them share the small array, which is transformed in place in its stage.
 *
 * Everything in shared memory is a box [64, 64], swizzled. TMA fills what lies outside an array with zeros, and does
 * not store it. A tile is 64 rows of one image, and a block takes adjacent tiles. Without a gate, there is one image.
 */
#ifndef FGI_CUDA_HOPPER_TRANSPOSED_CUH
#define FGI_CUDA_HOPPER_TRANSPOSED_CUH

#include "cuda/common/across.cuh"
#include "cuda/common/tma.cuh"
#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/fused/norm.cuh"
#include "cuda/conv/methods.h"

namespace fgi::transposed {

using fused::Floats;
using fused::ScaleShift;

constexpr int side = FGI_TRANSPOSED_ROWS;
using Box = Tile<side, side>;
using Sums = Accumulator<side>;

/* The blocks that the GPU holds at once, with as many stages as cost none of them */
struct Wave {
    int blocks, stages;
    size_t shared_bytes;
};

/* The plan's shared memory includes the fewest stages. */
template <class Kernel>
Wave wave_of(fgi_device *device, Kernel kernel, int threads, const fgi_conv_kernel &planned, int fewest, int most) {
    Wave wave = {greater(resident_blocks(device, kernel, threads, planned.shared_bytes), 1), fewest,
                 planned.shared_bytes};
    for (; wave.stages < most; wave.stages++, wave.shared_bytes += planned.stage_bytes) {
        const size_t more = wave.shared_bytes + planned.stage_bytes;
        if (more > fgi_cuda_of(device)->max_shared_bytes ||
            resident_blocks(device, kernel, threads, more) < wave.blocks)
            break;
    }
    return wave;
}

struct Schedule {
    int images, pixels, tiles, turns;
    Divisor<int> tiles_of_image;
    int groups, panels; /* the boxes of a tile of the large array, and of the small one */
    int stages, stages_at, stage_bytes, table_at;

    template <class Kernel>
    Grid make(fgi_device *device, Kernel kernel, const fgi_conv_args &args, const fgi_conv_kernel &planned,
              int64_t many_channels) {
        const int rows = (int)fgi_pixels_out(&args.window);
        pixels = args.gate.values ? (int)args.gate.pixels : rows;
        images = rows / pixels;
        tiles_of_image = Divisor<int>(ceil_div(pixels, side));
        tiles = images * tiles_of_image.value;
        groups = planned.slice / side, panels = planned.width / side, stage_bytes = planned.stage_bytes;
        const int slices = (int)ceil_div(many_channels, planned.slice), threads = 128 * groups;
        const Wave wave =
            wave_of(device, kernel, threads, planned, FGI_TRANSPOSED_MIN_STAGES, FGI_TRANSPOSED_MAX_STAGES);
        turns = ceil_div(tiles, greater(wave.blocks / slices, 1));
        stages = wave.stages;
        table_at = int(wave.shared_bytes / Box::bytes * Box::bytes);
        stages_at = table_at - stages * stage_bytes;
        return {dim3(slices, ceil_div(tiles, turns)), dim3(threads), wave.shared_bytes};
    }
};

/* Where a tile starts, and the rows that it has */
struct Place {
    int image, pixel, count;
};

/* A block's way through its tiles, and a thread's place in the block */
struct Block {
    const Schedule &s;
    char *const shared;
    const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
    const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), first_channel = blockIdx.x * s.groups * side;
    const int first_tile = blockIdx.y * s.turns, end_tile = min(first_tile + s.turns, s.tiles);
    int tile = first_tile, stage = 0, lap = 0;

    /* The thread's two channels. Value i of a fragment or of Sums is of channel(i / 2 % 2). */
    FGI_DEVICE int channel(int which) const { return first_channel + group * side + Sums::row(which); }
    /* In a box, the thread's address for the transposed fragment of rows 0 to 15 */
    static FGI_DEVICE uint32_t own_fragment() { return fragment_address<MN_MAJOR>(0, threadIdx.x / 32 % 4 * 16); }

    /* One thread drives TMA. It is of the last warp, which has the least of the small array to transform. */
    FGI_DEVICE bool moves_tiles() const { return threadIdx.x == blockDim.x - 32; }
    FGI_DEVICE float *table() const { return (float *)(shared + s.table_at); }
    FGI_DEVICE Barrier arrival(int of_stage) const {
        return Barrier{base + s.table_at + s.panels * side * 8}[of_stage];
    }
    FGI_DEVICE uint32_t address(int of_stage) const { return base + s.stages_at + of_stage * s.stage_bytes; }
    FGI_DEVICE Place place(int of_tile) const {
        const int pixel = s.tiles_of_image.split(of_tile) * side;
        return {of_tile, pixel, min(s.pixels - pixel, side)};
    }
    FGI_DEVICE void advance() {
        tile++;
        lap += stage + 1 == s.stages;
        stage = stage + 1 == s.stages ? 0 : stage + 1;
    }

    /* Awaits the previous kernel, and has one thread call fetch(stage, tile) to fill the ring. */
    template <class Fetch>
    FGI_DEVICE void start(Fetch fetch) const {
        if (moves_tiles())
            for (int i = 0; i < s.stages; i++)
                arrival(i).init(1);
        await_previous_kernel();
        if (moves_tiles())
#pragma unroll 1
            for (int i = 0; i < s.stages; i++)
                fetch(i, first_tile + i);
    }

    /* Rounds the corner [outs, ins] of the f32 weights into `down` x `across` boxes at the start of shared memory, with
     * zeros elsewhere. The boxes that are one above the other lie together. */
    template <class T>
    FGI_DEVICE void load_weights(const float *from, int pitch, int outs, int ins, int down, int across) const {
        constexpr int batch = 8;
        const int packs = across * side / 4, step = blockDim.x / packs, height = down * side;
        const int own_row = threadIdx.x / packs, column = (threadIdx.x - own_row * packs) * 4;
        const uint32_t own = base + column / side * down * Box::bytes;
#pragma unroll 1
        for (int first = own_row < step ? own_row : height; first < height; first += batch * step) {
            Pack<float, 4> loaded[batch] = {};
#pragma unroll
            for (int i = 0; i < batch; i++)
                if (const int row = first + i * step; row < min(outs, height) && column < ins)
                    loaded[i] = load_pack<4>(from + (int64_t)row * pitch + column);
#pragma unroll
            for (int i = 0; i < batch; i++)
                if (const int row = first + i * step; row < height)
                    store_shared(own + swizzle(row * 128 + column % side * 2), narrow<T>(loaded[i]));
        }
    }

    /* Fills the table with the Pack {scale, shift} that of(channel) gives for each channel of the small array. */
    template <class Of>
    FGI_DEVICE void tabulate(int channels, Of of) const {
#pragma unroll 1
        for (int i = blockDim.x - 1 - threadIdx.x; i < channels; i += blockDim.x) {
            const Pack<float, 2> line = of(i);
            table()[i] = line[0];
            table()[s.panels * side + i] = line[1];
        }
    }
};

/* A thread's packs of a tile of the small array, which are all of the same 8 channels */
struct SmallShare {
    int step, row, column;

    FGI_DEVICE explicit SmallShare(int channels)
        : step(blockDim.x / (channels / 8)), row(threadIdx.x / (channels / 8)) {
        column = threadIdx.x * 8 - row * channels;
        row = row < step ? row : side;
    }

    /* Calls change(address, row, coefficients) for those in the first `count` rows. */
    template <class Change>
    FGI_DEVICE void each_pack(const Block &block, uint32_t boxes, int count, Change change) const {
        if (row >= count)
            return;
        const ScaleShift lines = ScaleShift::of(block.table(), block.s.panels * side, column);
#pragma unroll 1
        for (int i = row; i < count; i += step)
            change(boxes + Box::offset(i, column), i, lines);
    }
};

} // namespace fgi::transposed
#endif
