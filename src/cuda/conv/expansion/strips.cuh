/* What forward.cu and backward.cu share: how a block goes through the images, and makes e in its registers.
 *
 * z is cut into strips that are 7 pixels wide, and a block slides down four of them, a line of z in each step. A cell
 * is the 2x2 pixels of x under one pixel of z. Warp w has channels 16 w to 16 w + 15 of e. For one cell of each of the
 * four strips it multiplies
 *
 *     e^T [16 channels, 16 pixels] = W [16 channels, 16 K] * a^T [16 K, 16 pixels]
 *
 * with rows and columns in such an order that a thread gets two adjacent channels of its own strip's cell. So it keeps
 * its taps and its sums in registers, as in depthwise/slide.cuh.
 *
 * Those warps are short of registers and of issue slots. So a few more, the helpers, do all that concerns the
 * narrow tensors, a step ahead or behind. The block meets at a barrier before each step, and after a run's last. */
#ifndef FGI_CUDA_EXPANSION_STRIPS_CUH
#define FGI_CUDA_EXPANSION_STRIPS_CUH

#include "cuda/common/async_copy.cuh"
#include "cuda/conv/hopper/roles.cuh"
#include "expansion.cuh"

namespace fgi::expansion {

constexpr int strip_width = 7;

struct Problem {
    const T *x, *dz;
    T *z, *dx;
    int in, out, height, width; /* the last two are those of z */
    Divisor<int> across;        /* the strips of an image */
    int strips, steps, block_steps;
    int warps; /* but for the helpers */
    const float *weight, *taps;
    fgi_norm norm_of_x, norm;
    Clamp clamp_of_x;
    Activation activation;
    fgi_moments moments;
    float inverse_rows;
};

/* Some lines of four strips. A block's steps are adjacent, so they make few such runs. */
struct Run {
    int step, last_step, quad, begin, end;

    FGI_DEVICE explicit Run(const Problem &p)
        : step(blockIdx.x * p.block_steps), last_step(min(step + p.block_steps, p.steps)) {}
    FGI_DEVICE bool next(const Problem &p) {
        quad = step / p.height;
        begin = step - quad * p.height;
        end = min(p.height, begin + last_step - step);
        step += end - begin;
        return end > begin;
    }
};

/* One of a run's four strips */
struct Strip {
    int left, columns; /* of z: its first, and how many lie from there to the image's edge. 0 past the last strip. */
    int top;           /* the lines of z in the images before */

    FGI_DEVICE Strip(const Problem &p, const Run &run, int which) {
        int image = 4 * run.quad + which;
        const bool exists = image < p.strips;
        left = p.across.split(image) * strip_width;
        columns = exists ? p.width - left : 0;
        top = exists ? image * p.height : 0;
    }
    /* These count elements. The arrays are smaller than 2^31 of them. */
    FGI_DEVICE int in_z(const Problem &p, int line) const { return ((top + line) * p.width + left) * p.out; }
    FGI_DEVICE int in_x(const Problem &p, int line) const { return ((top + line) * 4 * p.width + 2 * left) * p.in; }
};

/* The 8x8 matrix of a transposed fragment whose rows this lane names to ldmatrix: the middle two change places. */
FGI_DEVICE int transposed_matrix() {
    return threadIdx.x / 8 % 2 * 2 + threadIdx.x / 16 % 2;
}

/* 16 channels of four cells, as ldmatrix takes them: matrix 2 i + n has 8 channels from 8 n on of line i, and its row
 * 2 s + j is column j of strip s. The rows are shuffled, so that the packs of one pixel lie in different banks. */
struct CellTile {
    Pack<T, 8> packs[32];

    FGI_DEVICE Pack<T, 8> &at(int matrix, int row) { return packs[8 * matrix + (row ^ 2 * matrix)]; }
    FGI_DEVICE uint32_t address(int matrix) { return (uint32_t)__cvta_generic_to_shared(&at(matrix, threadIdx.x % 8)); }
    /* The second operands of two products: one for each line, or transposed and one for each 8 channels */
    FGI_DEVICE uint4 by_lines() { return load_matrices<K_MAJOR>(address(threadIdx.x % 32 / 8)); }
    FGI_DEVICE uint4 by_channels() { return load_matrices<MN_MAJOR>(address(transposed_matrix())); }
};

/* a, for a few steps. Each has `cells` cells, the first `halo` of them left of the strip. */
template <int K, int halo>
struct Ring {
    static constexpr int stages = 4, cells = halo + strip_width;
    CellTile tiles[stages][cells][K];

    FGI_DEVICE auto &of_line(int line) { return tiles[line & (stages - 1)]; }
};

/* A helper that fills the ring. A thread copies one pack of each tile of x, and turns it into a. */
template <int K, int halo>
struct Loader {
    using Tiles = Ring<K, halo>;
    const Problem &p;
    Tiles &ring;
    const int row = threadIdx.x % 32 / 4, matrix = threadIdx.x % 4, channel = matrix % 2 * 8;
    fused::ScaleShift norm[K];
    const T *from;
    int end_cell, next_line;
    bool has_halo;

    FGI_DEVICE Loader(const Problem &p, Tiles &ring) : p(p), ring(ring) {
#pragma unroll
        for (int k = 0; k < K; k++)
            norm[k] = fused::ScaleShift::of(p.norm_of_x, min(16 * k + channel, p.in - 8));
    }

    FGI_DEVICE void start(const Run &run, int first) {
        /* The thread's pixel of a cell is in line matrix / 2 and column row % 2, and a line of x has 2 * width. */
        const Strip strip(p, run, row / 2);
        from = p.x + (strip.in_x(p, first) + (matrix / 2 * 2 * p.width + row % 2 - 2 * halo) * p.in + channel);
        next_line = first;
        has_halo = strip.left > 0;
        end_cell = strip.columns > 0 ? halo + strip.columns : 0;
#pragma unroll 1
        for (int i = 0; i < Tiles::stages - 1; i++)
            fetch(run);
    }

    /* Copies the next line, to a stage that no warp reads any more. */
    FGI_DEVICE void fetch(const Run &run) {
        if (next_line < run.end) {
#pragma unroll
            for (int n = 0; n < Tiles::cells * K; n++) {
                const int cell = n / K, k = n % K;
                copy_async<16>(&ring.of_line(next_line)[cell][k].at(matrix, row),
                               from + (int64_t)2 * cell * p.in + 16 * k,
                               (cell >= halo || has_halo) && cell < end_cell && 16 * k + channel < p.in);
            }
        }
        commit_copies();
        from += 4 * p.width * p.in;
        next_line++;
    }

    /* Makes a line ready for the next barrier. */
    FGI_DEVICE void finish(int line) const {
        await_copies<Tiles::stages - 2>();
        if (!p.norm_of_x.mean)
            return;
#pragma unroll
        for (int n = 0; n < Tiles::cells * K; n++) {
            T *const pack = ring.of_line(line)[n / K][n % K].at(matrix, row).values;
            store_pack(pack, norm[n % K].activate(load_pack<8>(pack), p.clamp_of_x));
        }
    }
};

/* A thread's values of one cell: [line, channel, column] */
using Cell = float[8];

/* All that is constant for a thread's two channels. Those past the last have zeros. */
template <int K>
struct Channels {
    const int first = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 * 2;
    uint4 weight[K]; /* a fragment, whose rows r and r + 8 are the two channels */
    float scale[2], shift[2], taps[2][9];

    FGI_DEVICE explicit Channels(const Problem &p) {
        const bool exist = first < p.out;
#pragma unroll
        for (int k = 0; k < K; k++) {
            const auto pair = [&](int c, int in) {
                in += 16 * k + threadIdx.x % 4 * 2;
                const float *const from = p.weight + (first + c) * p.in + in;
                return exist && in < p.in ? pair_of(from[0], from[1]) : 0;
            };
            weight[k] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
        }
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const auto affine = exist ? Affine<float>::of(p.norm, first + c) : Affine<float>{};
            scale[c] = affine.scale;
            shift[c] = affine.shift();
#pragma unroll
            for (int tap = 0; tap < 9; tap++)
                taps[c][tap] = exist ? p.taps[(first + c) * 9 + tap] : 0;
        }
    }

    /* u = norm(e), before the activation */
    FGI_DEVICE void expand(CellTile (&a)[K], Cell &u) const {
        float e[2][4] = {};
#pragma unroll
        for (int k = 0; k < K; k++) {
            const uint4 pixels = a[k].by_lines();
            Group::mma(e[0], weight[k], pixels.x, pixels.y);
            Group::mma(e[1], weight[k], pixels.z, pixels.w);
        }
#pragma unroll
        for (int n = 0; n < 8; n++)
            u[n] = fmaf(e[n / 4][n % 4], scale[n / 2 % 2], shift[n / 2 % 2]);
    }
};

/* Value n of the cell under z[y, x] has channel c, and reaches z[y + down, x + right] through one of the 3x3 taps:
 * visit(n, c, down, right, tap). The cell's first line and column reach only their own. */
template <class Visit>
FGI_DEVICE void for_each_tap(Visit visit) {
#pragma unroll
    for (int n = 0; n < 8; n++)
#pragma unroll
        for (int way = 0; way < 4; way++)
            if (const int line = n / 4, column = n % 2, down = way / 2, right = way % 2;
                down <= line && right <= column)
                visit(n, n / 2 % 2, down, right, 3 * (down ? 0 : 1 + line) + (right ? 0 : 1 + column));
}

/* One wave of blocks, which take equal numbers of steps. They get more than one helper only if that costs no room. */
template <class Kernel>
Grid schedule(fgi_device *device, const fgi_expansion_args &args, Kernel kernel, size_t shared_bytes, int most_helpers,
              Problem &p) {
    const fgi_conv_args &expand = args.expand, &depthwise = args.depthwise;
    p.x = (const T *)expand.x;
    p.dz = (const T *)depthwise.dz;
    p.z = (T *)depthwise.z;
    p.dx = (T *)expand.dx;
    p.in = (int)expand.window.channels;
    p.out = (int)expand.out_channels;
    p.height = (int)depthwise.window.h.out;
    p.width = (int)depthwise.window.w.out;
    p.across = Divisor<int>(ceil_div(p.width, strip_width));
    p.strips = (int)expand.window.batch * p.across.value;
    p.steps = ceil_div(p.strips, 4) * p.height;
    p.weight = (const float *)expand.weight;
    p.taps = (const float *)depthwise.weight;
    p.norm_of_x = expand.norm;
    p.norm = depthwise.norm;
    p.clamp_of_x = activation_of(expand.norm).clamp;
    p.activation = activation_of(depthwise.norm);
    p.moments = depthwise.moments;
    p.inverse_rows = 1 / (float)fgi_pixels_out(&depthwise.window);
    p.warps = ceil_div(p.out, 16);
    const auto blocks_with = [&](int helpers) {
        return resident_blocks(device, kernel, 32 * (p.warps + helpers), shared_bytes);
    };
    const int blocks = blocks_with(1);
    const int helpers = blocks_with(most_helpers) == blocks ? most_helpers : 1;
    p.block_steps = ceil_div(p.steps, blocks);
    return {dim3(ceil_div(p.steps, p.block_steps)), dim3(32 * (p.warps + helpers)), shared_bytes};
}

} // namespace fgi::expansion
#endif
