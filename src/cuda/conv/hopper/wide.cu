/* Wide 1x1 convolutions on Hopper, as one product c [rows, columns] = a [rows, depth] * b each way:
 *     forward   z = (norm(x) * gate) * weight^T + bias, and its moments
 *     backward  dx = dz * weight, taken back through the norm
 * These are bound by arithmetic, so all else runs beside it. A block has four warpgroups: one fetches, two multiply,
 * and one finishes the tile of c before. It takes 256 or 128 columns of every gridDim.y-th tile of 128 rows.
 *
 *     fetch --filled--> ring of stages --> multiply --c_filled--> c_tile --> finish_z or finish_dx
 *           <-emptied--                             <-c_emptied-
 *
 * A stage holds 64 of the depth: a [128, 64] and b [64, columns]. TMA fills what lies outside a matrix with zeros. So
 * past the depth b is zero, whatever the activation makes of a there. With a stage come the same 64 channels of the
 * gate, for the few images that the tile reaches into. */
#include "cuda/common/tma.cuh"
#include "cuda/common/warpgroup.cuh"
#include "cuda/conv/fused/norm.cuh"
#include "cuda/conv/methods.h"

namespace fgi::fused {
namespace {

constexpr int threads = 512, tile_rows = FGI_WIDE_ROWS, panel = 64, finishing_warps = 4;
constexpr int full_tile = FGI_WIDE_COLUMNS, half_tile = full_tile / 2; /* in columns */
constexpr int a_bytes = Tile<tile_rows, panel>::bytes, panel_bytes = Tile<panel, panel>::bytes;
constexpr int gate_bytes = FGI_WIDE_MAX_IMAGES * panel * 2;

struct Problem {
    TmaMatrix a, b, gate;
    int rows, columns, depth;
    bool has_gate;
    Divisor<int> pixels; /* of an image */
    const float *bias;
    void *c, *normed;
    const void *x;
    fgi_norm norm;
    Activation activation;
    MomentSums<float> *moments;
    NormSums<float> *norm_sums;
};

template <class T, bool backward, bool smooth, int tile_columns>
struct Block {
    static constexpr int panels = tile_columns / panel, stages = panels > 2 ? 3 : 5;
    /* A team of finishing threads takes whole rows of the tile, 8 columns each. */
    static constexpr int team_size = tile_columns / 8, teams = 32 * finishing_warps / team_size,
                         team_rows = tile_rows / teams;
    using CTile = Tile<tile_rows, tile_columns>;
    /* Offsets in shared memory, which starts with the stages */
    static constexpr int stage_bytes = a_bytes + panels * panel_bytes, c_at = stages * stage_bytes;
    static constexpr int table_at = c_at + CTile::bytes, gates_at = table_at + FGI_WIDE_MAX_NORMED * 8;
    static constexpr int barriers_at = gates_at + stages * gate_bytes;
    static_assert(barriers_at + (2 * stages + 2) * 8 <= FGI_WIDE_SHARED_BYTES);

    using Group = Warpgroup<T, true>;
    const Problem &p;
    char *const shared;
    const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
    const Barrier filled = {base + barriers_at}, emptied = filled[stages];
    const Barrier c_filled = emptied[stages], c_emptied = c_filled[1];
    const CTile c_tile = {base + c_at};
    const int first_column = blockIdx.x * tile_columns, first_row = blockIdx.y * tile_rows;
    const int row_step = gridDim.y * tile_rows, lane = threadIdx.x % 32;

    /* In forward: scale, scale, shift, shift for each pair of channels, which is how fragments of x need them */
    FGI_DEVICE Pack<float, 4> *table() const { return (Pack<float, 4> *)(shared + table_at); }

    FGI_DEVICE bool has_gate() const { return smooth && !backward && p.has_gate; }

    FGI_DEVICE void run() const {
        if (threadIdx.x == 0) {
            p.a.prefetch_descriptor();
            p.b.prefetch_descriptor();
            for (int stage = 0; stage < stages; stage++) {
                filled[stage].init(1);
                emptied[stage].init(8);
            }
            c_filled.init(8);
            c_emptied.init(finishing_warps);
        }
        await_previous_kernel();
        for (int k = threadIdx.x; !backward && k < ceil_div(p.depth, panel) * panel; k += threads) {
            const auto affine = k < p.depth ? Affine<float>::of(p.norm, k) : Affine<float>{};
            table()[k / 2][k % 2] = affine.scale;
            table()[k / 2][k % 2 + 2] = affine.shift();
        }
        __syncthreads();
        /* The roles share out the block's registers by their needs. The activation's row is picked once, around a
         * whole role, which keeps branches out of the run of products. */
        const int role = __shfl_sync(~0u, threadIdx.x / 128, 0);
        if (role < 2) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
            if constexpr (backward)
                multiply(Clamp{}); /* which it does not apply */
            else
                p.activation.template with_any_function<T, smooth>([&](auto f) { multiply(f); });
        } else if (role == 2) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 136;");
            if constexpr (backward)
                p.activation.template with_function<T, smooth>([&](auto f) { finish_dx(f); });
            else
                finish_z();
        } else {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
            if (threadIdx.x % 128 == 0)
                fetch();
        }
    }

    FGI_DEVICE void fetch() const {
        RingPosition<stages> position;
        for (int row = first_row; row < p.rows; row += row_step)
            for (int k = 0; k < p.depth; k += panel, position.advance()) {
                const uint32_t stage = base + position.stage * stage_bytes;
                emptied[position.stage].await(position.lap - 1);
                filled[position.stage].expect_bytes(stage_bytes + (has_gate() ? gate_bytes : 0));
                if (has_gate())
                    p.gate.fetch(base + gates_at + position.stage * gate_bytes, p.pixels.quotient(row), k,
                                 filled[position.stage]);
                p.a.fetch(stage, row, k, filled[position.stage]);
#pragma unroll
                for (int i = 0; i < panels; i++) {
                    const int column = first_column + i * panel;
                    p.b.fetch(stage + a_bytes + i * panel_bytes, backward ? k : column, backward ? column : k,
                              filled[position.stage]);
                }
            }
    }

    /* A fragment's first two pairs are of the same channels, and its last two lie 8 channels on. */
    FGI_DEVICE ScaleShift norm_at(int k) const {
        const Pack<float, 4> near = load_pack<4>(&table()[k / 2 + lane % 4][0]);
        const Pack<float, 4> far = load_pack<4>(&table()[k / 2 + lane % 4 + 4][0]);
        return {{near[0], near[1], near[0], near[1], far[0], far[1], far[0], far[1]},
                {near[2], near[3], near[2], near[3], far[2], far[3], far[2], far[3]}};
    }

    /* Starting a product holds a warp up, so in forward the loads for the next one start before it. */
    template <class Function>
    FGI_DEVICE void multiply(const Function &f) const {
        const int own_row = threadIdx.x / 32 * 16;
        RingPosition<stages> position;
        for (int row = first_row, tile = 0; row < p.rows; row += row_step, tile++) {
            /* 1. Sum over the depth. a goes through registers, where forward applies the norm. A stage is free once the
             * first product of the next has started and the one before that has ended. */
            Accumulator<panel> c[panels] = {};
            fence_registers(c);
            int previous = 0;
            /* For ldmatrix a lane names one row of a fragment. The gate's has the row of that one's image. */
            const int image = p.pixels.quotient(row + own_row + lane % 16) - p.pixels.quotient(row);
            const uint32_t own_gate = base + gates_at + image * panel * 2 + lane / 16 * 16;
#pragma unroll 1
            for (int k = 0; k < p.depth; k += panel, previous = position.stage, position.advance()) {
                const uint32_t stage = base + position.stage * stage_bytes;
                ScaleShift norm = backward ? ScaleShift{} : norm_at(k);
                filled[position.stage].await(position.lap);
                uint4 next = load_fragment<K_MAJOR>(stage, own_row);
#pragma unroll
                for (int step = 0; step < panel; step += 16) {
                    const uint4 gate = has_gate()
                                           ? load_matrices<K_MAJOR>(own_gate + position.stage * gate_bytes + step * 2)
                                           : uint4{};
                    uint4 a = backward ? next : norm.activate<T>(next, f);
                    if (has_gate())
                        a = bit_cast<uint4>(times(bit_cast<Pack<T, 8>>(a), bit_cast<Pack<T, 8>>(gate)));
                    const bool has_next = step + 16 < panel;
                    if (!backward && has_next) {
                        next = load_fragment<K_MAJOR>(stage + (step + 16) * 2, own_row);
                        norm = norm_at(k + step + 16);
                    }
                    Group::template multiply<backward ? MN_MAJOR : K_MAJOR>(
                        c, a, stage + a_bytes + step * (backward ? 128 : 2), panel_bytes);
                    Group::template await<1>();
                    if (backward && has_next)
                        next = load_fragment<K_MAJOR>(stage + (step + 16) * 2, own_row);
                    if (step == 0 && k > 0)
                        emptied[previous].arrive_as_warp();
                }
            }
            Group::await();
            fence_registers(c);
            emptied[previous].arrive_as_warp();

            /* 2. Round c into its tile, once the finishing warps have left the one before. */
            c_emptied.await(tile - 1);
            const uint32_t offset = c_tile.offset(own_row + lane % 16, lane / 16 * 8);
#pragma unroll
            for (int column = 0; column < tile_columns; column += 16) {
                const auto pair = [&](int i) {
                    return bit_cast<uint32_t>(narrow<T>(c[column / panel].pair(column % panel / 4 + i)));
                };
                const uint32_t to = c_tile.at(offset ^ column % panel * 2, column / panel * tile_rows);
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pair(0)),
                             "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                             : "memory");
            }
            c_filled.arrive_as_warp();
        }
    }

    FGI_DEVICE int own_team() const {
        return threadIdx.x / team_size % teams;
    }
    FGI_DEVICE int own_column() const {
        return first_column + lane % team_size * 8;
    }
    FGI_DEVICE int own_rows(int row) const {
        return own_column() < p.columns ? min(p.rows - row, team_rows) : 0;
    }
    /* Adds up the teams' of_column(k) for their 8 columns, in the memory of the last tile. That is the block's part. */
    template <class Sums, class OfColumn, class Merge>
    FGI_DEVICE void store_part(Sums *parts, OfColumn of_column, Merge merge) const {
        if (!parts)
            return;
        const auto all = (Sums(*)[tile_columns])(shared + c_at);
        const auto sync_teams = [] { asm volatile("bar.sync 1, %0;" ::"n"(32 * finishing_warps) : "memory"); };
        sync_teams();
#pragma unroll
        for (int k = 0; k < 8; k++)
            all[own_team()][k * team_size + lane % team_size] = of_column(k);
        sync_teams();
        for (int i = threadIdx.x % 128; i < tile_columns; i += 128) {
            Sums total = all[0][i];
#pragma unroll
            for (int team = 1; team < teams; team++)
                merge(total, all[team][i]);
            if (const int column = first_column + i % team_size * 8 + i / team_size; column < p.columns)
                parts[(int64_t)blockIdx.y * p.columns + column] = total;
        }
    }
    FGI_DEVICE Pack<T, 8> product(int row) const {
        return load_shared<Pack<T, 8>>(c_tile.at(c_tile.offset(own_team() * team_rows, lane % team_size * 8), row));
    }

    /* Adds the bias to the tile, stores it and measures it. The team's first row is the shift of its sums. */
    FGI_DEVICE void finish_z() const {
        ThreadMoments sums = {};
        int count = 0;
        Floats bias = {};
#pragma unroll
        for (int k = 0; k < 8; k++)
            if (p.bias && own_column() < p.columns)
                bias[k] = p.bias[own_column() + k];
        const auto biased = [&](const Pack<T, 8> &pack) {
            Floats values = widen(pack);
#pragma unroll
            for (int k = 0; k < 8; k++)
                values[k] += bias[k];
            return narrow<T>(values);
        };
        for (int row = first_row + own_team() * team_rows, tile = 0; first_row + tile * row_step < p.rows;
             row += row_step, tile++) {
            const int rows = own_rows(row);
            T *const z = (T *)p.c + (int64_t)row * p.columns + own_column();
            c_filled.await(tile);
            if (tile == 0)
                sums.shift = widen(biased(product(0)));
#pragma unroll 1
            for (int first = 0; first < rows; first += 8) {
                Pack<T, 8> packs[8];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    packs[i] = product(first + i);
                if (p.bias)
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        packs[i] = biased(packs[i]);
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    store_if(first + i < rows, z + (first + i) * p.columns, packs[i]);
                    sums.add(packs[i], first + i < rows);
                }
            }
            count += max(rows, 0);
            c_emptied.arrive_as_warp();
        }
        store_part(
            p.moments,
            [&](int k) {
                return MomentSums<float>{(float)count, sums.shift[k], sums.sum[k], sums.squares[k]};
            },
            [](auto &total, const auto &more) { total.merge(more); });
    }

    /* Takes the tile back through the activation and the norm. x comes straight from global memory, one batch of rows
     * ahead. */
    template <class Function>
    FGI_DEVICE void finish_dx(const Function &f) const {
        constexpr int batch = smooth ? 2 : 4;
        using Batch = Pack<Pack<T, 8>, batch>;
        const int channel = min(own_column(), p.columns - 8);
        const ScaleShift norm = ScaleShift::of(p.norm, channel);
        ThreadNormSums sums = {};
        for (int row = first_row + own_team() * team_rows, tile = 0; first_row + tile * row_step < p.rows;
             row += row_step, tile++) {
            const int rows = own_rows(row);
            const int64_t start = (int64_t)row * p.columns + own_column();
            const auto load_x = [&](int first) {
                Batch x;
#pragma unroll
                for (int i = 0; i < batch; i++)
                    x[i] = load_if(first + i < rows, (const T *)p.x + start + (first + i) * p.columns);
                return x;
            };
            /* Outside the matrix the products and x are zero, so only the stores need a test. */
            const auto finish = [&](int first, const Batch &x) {
                Batch dx;
#pragma unroll
                for (int i = 0; i < batch; i++)
                    dx[i] = product(first + i);
#pragma unroll
                for (int i = 0; i < batch; i++) {
                    T *const to = (T *)p.c + start + (first + i) * p.columns;
                    dx[i] = sums.add(dx[i], x[i], norm, f);
                    store_if(!p.norm.adds && first + i < rows, to, dx[i]);
                    add_if(p.norm.adds && first + i < rows, to, dx[i]);
                }
                if (!p.normed)
                    return;
#pragma unroll
                for (int i = 0; i < batch; i++)
                    store_if(first + i < rows, (T *)p.normed + start + (first + i) * p.columns, norm.activate(x[i], f));
            };
            for (int i = lane % 4; i < rows; i += 4)
                asm volatile("prefetch.global.L2 [%0];" ::"l"((const T *)p.x + start + i * p.columns));
            Batch even = load_x(0);
            c_filled.await(tile);
#pragma unroll 1
            for (int first = 0; first < rows; first += 2 * batch) {
                const Batch odd = load_x(first + batch);
                finish(first, even);
                even = load_x(first + 2 * batch);
                finish(first + batch, odd);
            }
            c_emptied.arrive_as_warp();
        }
        store_part(
            p.norm_sums,
            [&](int k) { return sums.centred(sums.h[k], sums.hx[k], ((const float *)p.norm.mean)[channel + k]); },
            [](auto &total, const auto &more) {
                total = {total.s1 + more.s1, total.s2 + more.s2};
            });
    }
};

template <class T, bool backward, bool smooth, int tile_columns>
__global__ void __launch_bounds__(threads, 1) wide_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    Block<T, backward, smooth, tile_columns>{p, shared}.run();
#endif
}

/* Forward takes half a tile only if the other half would be empty. Backward always does, as its time goes into
 * finishing dx, and smaller tiles share that out more evenly. To keep the build short, the smooth class has only the
 * full tile. */
int tile_columns_for(bool backward, bool smooth, int columns) {
    return !smooth && (backward || columns <= half_tile) ? half_tile : full_tile;
}

template <class T, bool backward>
auto kernel_for(bool smooth, int tile_columns) {
    if constexpr (!backward)
        if (!smooth && tile_columns == full_tile)
            return wide_kernel<T, false, false, full_tile>;
    return smooth ? wide_kernel<T, backward, true, full_tile> : wide_kernel<T, backward, false, half_tile>;
}

template <bool backward>
void run(fgi_device *device, const fgi_conv_args &args, const void *a, void *c, void *normed) {
    const int in = (int)args.window.channels, out = (int)args.out_channels;
    Problem p = {};
    p.rows = (int)fgi_pixels_out(&args.window);
    p.columns = backward ? in : out;
    p.depth = backward ? out : in;
    p.a.describe(device, a, p.rows, p.depth, tile_rows, panel, true);
    p.b.describe(device, args.weight, out, in, panel, panel, true);
    p.has_gate = args.gate.values;
    p.pixels = Divisor<int>(p.has_gate ? args.gate.pixels : 1);
    if (p.has_gate)
        p.gate.describe(device, args.gate.values, p.rows / args.gate.pixels, in, FGI_WIDE_MAX_IMAGES, panel, false);
    p.bias = (const float *)args.bias;
    p.c = c;
    p.normed = normed;
    p.x = args.x;
    p.norm = args.norm;
    p.activation = activation_of(args.norm);
    const bool smooth = fgi_needs_smooth_class(&args);
    const int tile_columns = tile_columns_for(backward, smooth, p.columns);
    const int slices = ceil_div(p.columns, tile_columns), tiles = ceil_div(p.rows, tile_rows);
    const int parts = ceil_div(tiles, ceil_div(tiles, greater(fgi_cuda_of(device)->multiprocessors / slices, 1)));
    Partials<float> partials(device);
    if (backward)
        p.norm_sums = partials.norm_gradients(parts, in, args.norm);
    else
        p.moments = partials.moments(parts, out, p.rows, args.moments);
    const auto kernel =
        (args.dtype == FG_F16 ? kernel_for<f16, backward> : kernel_for<bf16, backward>)(smooth, tile_columns);
    launch(device, kernel, {dim3(slices, parts), threads, FGI_WIDE_SHARED_BYTES}, p);
    partials.finish();
}

} // namespace
} // namespace fgi::fused

using namespace fgi;
using namespace fgi::fused;

void fgi_wide_forward(fgi_device *device, const fgi_conv_args *args) {
    run<false>(device, *args, args->x, args->z, nullptr);
}

void fgi_wide_input_gradient(fgi_device *device, const fgi_conv_args *args, void *normed) {
    run<true>(device, *args, args->dz, args->dx, normed);
}
