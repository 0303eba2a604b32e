/* Dense windows with no stride on Hopper, as an implicit product with the result's channels along M:
 *     forward   z^T [64, pixels]  = the sum over taps of weight [64, depth] * norm(x)^T + bias, and its moments
 *     backward  dx^T [64, pixels] = the same of the mirrored weight^T and dz^T, taken back through the norm
 *
 * For each chunk of the depth, TMA loads a tile's halo: all the pixels that its windows cover, with zeros outside the
 * image. A pixel is a row in shared memory. The norm is applied there once, and each tap's operand is the same halo
 * from another row on. halo.h has the shapes.
 *
 *     fetch --> ring of halos --> apply_norm --> multiply --> result tile --> TMA
 *           --> ring of weights --------------->
 *
 * Two warpgroups multiply. They take whole tiles in turns, so that one finishes its sums (halo_channels.cuh) while the
 * other has the tensor cores. Three warps, the workers, apply the norm in forward. One more fetches. */
#include "cuda/conv/methods.h"
#include "halo.h"
#include "halo_channels.cuh"
#include "pixels.cuh"
#include "roles.cuh"

namespace fgi::halo {
namespace {

using fused::Pair;
using fused::ScaleShift;

constexpr int threads = 384, first_worker = 256, workers = FGI_HALO_WORKERS, working_warps = workers / 32;
constexpr int fetching_warp = threads / 32 - 1;

struct Problem {
    TmaPixels source, result, x; /* the last only in backward */
    TmaImages weight;            /* [taps, outputs, channels of x]; NCReLU's halves count as taps */
    fgi_halo_tiling t;
    BoxOrder halo_order, tile_order;
    Divisor<int> strips, bands, halo_stages, weight_stages;
    int batch;
    bool splits; /* NCReLU */
    const float *bias;
    fgi_norm norm;
    Activation activation;
    MomentSums<float> *moments;
    NormSums<float> *norm_sums;
};

/* As RingPosition, for a number of stages that is not a constant */
struct Position {
    int stages, stage = 0, lap = 0;

    FGI_DEVICE void advance() {
        lap += stage + 1 == stages;
        stage = stage + 1 == stages ? 0 : stage + 1;
    }
    static FGI_DEVICE Position after(int steps, const Divisor<int> &stages) {
        const int stage = stages.split(steps);
        return {stages.value, stage, steps};
    }
};

/* max(u, 0), which the rounding itself can take, and min(u, 0) */
template <class T>
FGI_DEVICE Pack<Pack<T, 8>, 2> halves_of(const Pack<T, 8> &x, const ScaleShift &norm) {
    const Floats values = widen(x);
    Pack<Pack<uint32_t, 4>, 2> halves;
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const Pack<float, 2> u = {norm(2 * k, values[2 * k]), norm(2 * k + 1, values[2 * k + 1])};
        if constexpr (std::is_same_v<T, f16>)
            asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(halves[0][k]) : "f"(u[0]), "f"(u[1]));
        else
            asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(halves[0][k]) : "f"(u[0]), "f"(u[1]));
        halves[1][k] = bit_cast<uint32_t>(__hmin2_nan(bit_cast<Pair<T>>(narrow<T>(u)), bit_cast<Pair<T>>(0)));
    }
    return bit_cast<Pack<Pack<T, 8>, 2>>(halves);
}

template <class T, bool backward>
struct Block {
    using Group = Warpgroup<T, true>;
    const Problem &p;
    char *const shared;
    const fgi_halo_tiling &t = p.t;
    const uint32_t base = (uint32_t)__cvta_generic_to_shared(shared);
    const Barrier filled = {base + t.barriers_at}, normed = filled[FGI_HALO_MAX_STAGES];
    const Barrier emptied = normed[FGI_HALO_MAX_STAGES], weight_filled = emptied[FGI_HALO_MAX_STAGES];
    const Barrier weight_emptied = weight_filled[FGI_HALO_MAX_WEIGHT_STAGES];
    const Barrier may_multiply = weight_emptied[FGI_HALO_MAX_WEIGHT_STAGES], result_ready = may_multiply[2];
    const int first_channel = blockIdx.x * t.slice, lane = threadIdx.x % 32, worker = threadIdx.x - first_worker;

    FGI_DEVICE bool applies_norm() const { return !backward && p.norm.mean; }
    FGI_DEVICE int row_bytes() const { return t.chunk * 2; }
    FGI_DEVICE int weight_bytes() const { return 64 * row_bytes(); }
    FGI_DEVICE int taps() const { return t.h.kernel * t.w.kernel; }
    FGI_DEVICE bool weights_stay() const { return t.weight_stages == t.halos * taps(); }
    FGI_DEVICE uint32_t halo_at(int stage) const { return base + stage * t.halo_bytes; }
    FGI_DEVICE uint32_t weight_at(int stage) const { return base + t.weights_at + stage * weight_bytes(); }

    FGI_DEVICE bool has_turn(int turn) const { return int(blockIdx.y + turn * gridDim.y) < t.tiles; }
    FGI_DEVICE Place tile_corner(int turn) const {
        int index = blockIdx.y + turn * gridDim.y;
        const int strip = p.strips.split(index), band = p.bands.split(index);
        return {band * t.lines, index * t.images, strip * t.width};
    }
    FGI_DEVICE Place halo_corner(int turn) const {
        const Place tile = tile_corner(turn);
        return {tile.line - t.h.padding, tile.image, tile.column - t.w.padding};
    }
    FGI_DEVICE uint32_t result_at(int turn) const {
        return base + t.result_at + (turn & (t.results - 1)) * t.result_bytes;
    }

    /* Calls body(f) with the norm's activation. */
    template <class Body>
    FGI_DEVICE void with_activation(Body body) const {
        if (p.splits)
            body(Split{});
        else if (p.activation.kind == FG_RELU)
            body(Relu{});
        else
            p.activation.template with_any_function<T, true>(body);
    }

    /* The roles share out the block's registers by their needs. */
    FGI_DEVICE void run() const {
        prepare();
        __syncthreads();
        await_previous_kernel();
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        if (warp < first_worker / 32) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
            if (applies_norm())
                tabulate_norm();
            take_turns(warp / 4);
        } else {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
            if (warp == fetching_warp) {
                if (is_elected())
                    fetch();
            } else if constexpr (!backward) {
                if (!applies_norm())
                    return;
                tabulate_norm();
                with_activation([&](auto f) { apply_norm(f); });
            }
        }
    }

    FGI_DEVICE void prepare() const {
        const int i = threadIdx.x;
        if (i < t.halo_stages) {
            filled[i].init(1);
            normed[i].init(working_warps);
            emptied[i].init(4);
        } else if (i >= 32 && i - 32 < t.weight_stages) {
            weight_filled[i - 32].init(1);
            weight_emptied[i - 32].init(4);
        } else if (i == 96 || i == 97) {
            may_multiply[i - 96].init(4);
            result_ready[i - 96].init(1);
        } else if (i >= 160 && i < 163) {
            const CUtensorMap *map = i == 160 ? &p.source.map : i == 161 ? &p.weight.map : &p.result.map;
            asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
        }
        /* The padding that ends each halo, which TMA never writes */
        if (i * 16 < t.w.padding * row_bytes()) {
#pragma unroll 1
            for (int stage = 0; stage < t.halo_stages; stage++)
                store_shared(halo_at(stage) + t.halo_pixels * row_bytes() + i * 16, uint4{});
            show_to_tma_and_products();
        }
    }

    /* ---- Fetching ---- */

    /* The stage after one of NCReLU's halos is left for the workers to fill with the negative half. */
    FGI_DEVICE void fetch_halo(int stage, int turn, int i) const {
        const int splits = !backward && p.splits;
        filled[stage].expect_bytes(i & splits ? 0 : t.halo_pixels * row_bytes());
        if (!(i & splits))
            p.source.fetch(halo_at(stage), halo_corner(turn), (i >> splits) * t.chunk, filled[stage]);
    }

    /* Says that a turn's result tile is free. In backward it first gets x. */
    FGI_DEVICE void open_result(int turn) const {
        const bool needs_x = backward && p.norm.mean && has_turn(turn);
        result_ready[turn % 2].expect_bytes(needs_x ? t.lines * t.images * t.width * t.slice * 2 : 0);
        if (needs_x)
            p.x.fetch(result_at(turn), tile_corner(turn), first_channel, result_ready[turn % 2]);
    }

    /* One thread serves both rings, and has little time for each tap. So it waits only for the weights' stages: a
     * halo's is released just before that of its last tap. The first lap of weights goes before all halos but the
     * first. */
    FGI_DEVICE void fetch() const {
        const int splits = p.splits;
        Position halo = {t.halo_stages}, weight = {t.weight_stages};
        int halo_turn = 0, halo_of_turn = 0, taps_to_halo = t.weight_stages;
        const auto next_halo = [&] {
            emptied[halo.stage].await(halo.lap - 1);
            fetch_halo(halo.stage, halo_turn, halo_of_turn);
            halo.advance();
            if (++halo_of_turn == t.halos)
                halo_of_turn = 0, halo_turn++;
        };
        next_halo();
        for (int turn = 0; has_turn(turn) && !(turn > 0 && weights_stay()); turn++)
            for (int i = 0; i < t.halos; i++) {
                /* A stage is one tap's [64 outputs, chunk] in forward, and [chunk, 64 inputs] in backward. There NCReLU
                 * has a panel [chunk, 32] for each half. */
                const int output = backward ? i * t.chunk : first_channel;
                const int input = backward ? first_channel : (i >> splits) * t.chunk;
                int tap = backward ? (taps() - 1) << splits : i & splits;
#pragma unroll 1
                for (int left = taps(); left > 0; left--, tap += (backward ? -1 : 1) * (1 + splits)) {
                    weight_emptied[weight.stage].await(weight.lap - 1);
                    weight_filled[weight.stage].expect_bytes(weight_bytes());
                    p.weight.fetch(weight_at(weight.stage), tap, output, input, weight_filled[weight.stage]);
                    weight.advance();
                    if (--taps_to_halo > 0)
                        continue;
                    taps_to_halo = taps();
                    const bool is_first = weight.lap == 1 && weight.stage == 0;
#pragma unroll 1
                    for (int k = is_first ? t.halo_stages - 1 : 1; k > 0 && has_turn(halo_turn); k--)
                        next_halo();
#pragma unroll 1
                    for (int k = 0; is_first && k < t.results; k++)
                        open_result(k);
                }
            }
        while (has_turn(halo_turn))
            next_halo();
    }

    /* ---- Multiplying ---- */

    /* A stage is free once the next tap's products have started and its own have ended. All values here must stay
     * uniform in the compiler's eyes: moving descriptors from a thread's registers takes longer than a tap. */
    template <int columns, int chunk>
    FGI_DEVICE void multiply(Sums (&sums)[1], int turn) const {
        constexpr int row_bytes = chunk * 2;
        const Barrier ready = applies_norm() ? normed : filled;
        const int weight_row_bytes = backward ? t.slice * 2 : row_bytes;
        const int to_next_line = (t.images * t.pitch - t.w.kernel + 1) * row_bytes;
        const bool streams = !weights_stay();
        Position halo = Position::after(turn * t.halos, p.halo_stages);
        Position weight = Position::after(streams ? turn * t.halos * taps() : 0, p.weight_stages);
        int last_halo = -1, last_weight = -1;
        const auto release = [&] {
            emptied[last_halo].arrive_if(lane == 0 & last_halo >= 0);
            weight_emptied[last_weight].arrive_if(lane == 0 & last_weight >= 0);
        };
        fence_registers(sums);
        may_multiply[turn % 2].await((turn - 1) >> 1);
#pragma unroll 1
        for (int i = 0; i < t.halos; i++, last_halo = halo.stage, halo.advance()) {
            Operand pixels = {halo_at(halo.stage), row_bytes, t.group_step * row_bytes, 16};
            ready[halo.stage].await(halo.lap);
#pragma unroll 1
            for (int left = taps(), across = 0; left > 0; left--, weight.advance()) {
                const Operand weights = {base + t.weights_at + weight.stage * 64 * row_bytes, weight_row_bytes,
                                         8 * weight_row_bytes, backward ? chunk * 64 : 16};
                if (streams || turn == 0)
                    weight_filled[weight.stage].await(weight.lap);
                Group::template multiply<backward ? MN_MAJOR : K_MAJOR, chunk, columns>(sums[0], weights, pixels);
                across = across + 1 == t.w.kernel ? 0 : across + 1;
                pixels.corner += across ? row_bytes : to_next_line;
                if (streams || last_halo >= 0) {
                    Group::template await<1>();
                    release();
                }
                last_halo = -1, last_weight = weight.stage;
            }
        }
        may_multiply[1 - turn % 2].arrive_if(lane == 0);
        Group::await();
        fence_registers(sums);
        release();
    }

    FGI_DEVICE void take_turns(int group) const {
        const int warp = threadIdx.x / 32 % 4, own_channel = warp * 16 & (t.slice - 1);
        const int channel = first_channel + own_channel + lane / 4; /* and the one 8 further on */
        const bool has_channels = first_channel + own_channel < t.channels;
        const bool has_sums = backward ? p.norm.mean != nullptr : p.moments != nullptr;
        float bias[2] = {};
        std::conditional_t<backward, NormGradients<T>, Moments<T>> own = {};
        Place extent = {};
        Columns columns = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int nearest = min(channel + 8 * i, t.channels - 1);
            if constexpr (backward) {
                const auto affine = Affine<float>::of(p.norm, nearest);
                own.scale[i] = affine.scale, own.shift[i] = affine.shift();
            } else if (p.bias) {
                bias[i] = p.bias[nearest];
            }
        }
        for (int turn = group; has_turn(turn); turn += 2) {
            /* 1. Sum over the halos and their taps. */
            Sums sums[1];
#pragma unroll
            for (int i = 0; i < max_columns / 2; i++)
                sums[0].values[i] = bias[i / 2 % 2];
#define FGI_TRY_COLUMNS(n)                                                                                             \
    if (t.columns == n)                                                                                                \
        t.chunk == 64 ? multiply<n, 64>(sums, turn) : multiply<n, 32>(sums, turn);                                     \
    else
            FGI_HALO_EACH_COLUMNS(FGI_TRY_COLUMNS) __builtin_unreachable();
#undef FGI_TRY_COLUMNS

            /* 2. Put the result in its tile [columns, slice]. */
            const Place corner = tile_corner(turn);
            const uint32_t own_fragment = fragment_address<MN_MAJOR>(result_at(turn), own_channel);
            const int wanted = ceil_div(t.columns, 16);
            const auto z = backward ? Rounded<T>{} : rounded<T>(sums[0]);
            if (has_sums)
                find_columns(corner, extent, columns);
            result_ready[group].await(turn / 2);
            if constexpr (backward) {
                if (has_sums)
                    with_activation([&](auto f) {
                        if constexpr (std::is_same_v<decltype(f), Split>)
                            own.merge_to_dx(sums[0], result_at(turn), columns);
                        else if (has_channels)
                            own.to_dx(sums[0], own_fragment, wanted, columns, f);
                    });
                else if (has_channels)
                    store_fragments(rounded<T>(sums[0]), own_fragment, wanted);
            } else if (has_channels) {
                store_fragments(z, own_fragment, wanted);
            }

            /* 3. TMA stores it, and meanwhile z is measured. */
            const bool stores = threadIdx.x % 128 == 96;
            show_to_tma_and_products();
            sync_warpgroup();
            if (stores)
                p.result.store(result_at(turn), corner, first_channel, backward && p.norm.adds);
            if constexpr (!backward)
                if (has_sums && has_channels)
                    own.add(z, wanted, columns, turn == group);
            if (stores) {
                asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
                open_result(turn + t.results);
            }
            __syncwarp();
        }

        /* A warpgroup is one part of the sums. NCReLU's dx has two warps for each channel, and so twice the parts. */
        const int part = backward && p.splits ? 4 * blockIdx.y + 2 * group + warp / 2 : 2 * blockIdx.y + group;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const auto total = own.total(i);
            const bool writes = lane % 4 == 0 && channel + 8 * i < t.channels;
            const int at = part * t.channels + channel + 8 * i;
            if constexpr (backward) {
                if (writes && p.norm_sums)
                    p.norm_sums[at] = fused::ThreadNormSums::centred(total[0], total[1],
                                                                     ((const float *)p.norm.mean)[channel + 8 * i]);
            } else if (writes && p.moments) {
                p.moments[at] = total;
            }
        }
    }

    /* Most tiles have the same extent as the one before. */
    FGI_DEVICE void find_columns(Place corner, Place &extent, Columns &columns) const {
        const Place now = {min((int)t.h.out - corner.line, t.lines), min(p.batch - corner.image, t.images),
                           min((int)t.w.out - corner.column, t.width)};
        if (now.line == extent.line & now.image == extent.image & now.column == extent.column)
            return;
        extent = now;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const Place at = p.tile_order({}, 8 * lane + i);
            const uint32_t groups =
                __ballot_sync(~0u, at.line < now.line & at.image < now.image & at.column < now.column);
            if (lane % 4 == i / 2)
                (i % 2 ? columns.odd : columns.even) = groups;
        }
    }

    /* ---- The workers ---- */

    /* For each chunk, its scales and then its shifts */
    FGI_DEVICE float *table(int chunk) const {
        return (float *)(shared + t.table_at) + 2 * t.chunk * chunk;
    }
    /* All warps but the one that fetches share this. */
    FGI_DEVICE void tabulate_norm() const {
#pragma unroll 1
        for (int k = threadIdx.x; k < (t.halos >> p.splits) * t.chunk; k += 32 * fetching_warp) {
            const auto affine = k < t.depth ? Affine<float>::of(p.norm, k) : Affine<float>{};
            table(0)[2 * k - (k & (t.chunk - 1))] = affine.scale;
            table(0)[2 * k - (k & (t.chunk - 1)) + t.chunk] = affine.shift();
        }
        asm volatile("bar.sync 3, %0;" ::"n"(32 * fetching_warp) : "memory");
    }

    /* A bit for each of the worker's packs of a halo. Four adjacent lanes have the same pixels, and share the work. */
    FGI_DEVICE uint32_t packs_inside(Place corner, int pack_bits) const {
        uint32_t inside = 0;
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
            const int pixel = (worker + (i + lane % 4) * workers) >> pack_bits;
            const Place at = p.halo_order(corner, pixel);
            const bool is_inside =
                pixel < t.halo_pixels & (unsigned)at.line < (unsigned)t.h.in & (unsigned)at.column < (unsigned)t.w.in;
            inside |= is_inside << i;
        }
        return sum_across(inside << lane % 4, 4);
    }

    /* In place, and only to the pixels of the image, so that the padding stays zero. Past the depth the weights are
     * zero. A worker takes every 96th pack, and those are of the same channels. */
    template <class Function>
    FGI_DEVICE void apply_norm(const Function &f) const {
        constexpr bool splits = std::is_same_v<Function, Split>;
        constexpr int batch = splits || std::is_same_v<Function, Relu> ? 6 : 2, step = workers * 16;
        const int pack_bits = t.chunk == 64 ? 3 : 2, packs = t.halo_pixels << pack_bits;
        const uint32_t own[2] = {swizzled(worker * 16, row_bytes()), /* for even and odd steps */
                                 swizzled(worker * 16 + step, row_bytes()) - step};
        Position halo = {t.halo_stages};
        for (int turn = 0; has_turn(turn); turn++) {
            const uint32_t inside = packs_inside(halo_corner(turn), pack_bits);
#pragma unroll 1
            for (int chunk = 0; chunk < t.halos >> splits; chunk++, halo.advance()) {
                const ScaleShift norm = ScaleShift::of(table(chunk), t.chunk, worker * 8 & (t.chunk - 1));
                const int stage = halo.stage;
                filled[stage].await(halo.lap);
                if constexpr (splits) {
                    halo.advance();
                    filled[halo.stage].await(halo.lap);
                }
                uint32_t at = halo_at(stage), bits = inside;
#pragma unroll 1
                for (int pack = worker; pack < packs; pack += batch * workers, at += batch * step, bits >>= batch) {
                    Pack<T, 8> x[batch];
#pragma unroll
                    for (int i = 0; i < batch; i++)
                        x[i] = load_shared_if<T>(bits >> i & 1, at + own[i % 2] + i * step);
#pragma unroll
                    for (int i = 0; i < batch; i++) {
                        const bool is_inside = bits >> i & 1;
                        const uint32_t to = at + own[i % 2] + i * step;
                        if constexpr (splits || std::is_same_v<Function, Relu>) {
                            const auto halves = halves_of(x[i], norm);
                            store_shared_if(is_inside, to, halves[0]);
                            if constexpr (splits) {
                                const uint32_t other = to + (halo.stage - stage) * t.halo_bytes;
                                store_shared_if(is_inside, other, halves[1]);
                                store_shared_if(!is_inside & pack < packs - i * workers, other, Pack<T, 8>{});
                            }
                        } else {
                            store_shared_if(is_inside, to, norm.activate(x[i], f));
                        }
                    }
                }
                show_to_tma_and_products();
                normed[stage].arrive_as_warp();
                if constexpr (splits)
                    normed[halo.stage].arrive_as_warp();
            }
        }
    }
};

template <class T, bool backward>
__global__ void __launch_bounds__(threads, 1) halo_kernel(const __grid_constant__ Problem p) {
#if FGI_WGMMA
    extern __shared__ __align__(1024) char shared[];
    Block<T, backward>{p, shared}.run();
#endif
}

template <bool backward>
void run(fgi_device *device, const fgi_conv_args &args) {
    const fgi_cuda_state &card = *fgi_cuda_of(device);
    const fgi_halo_tiling t = fgi_halo_tiling_of(&args, backward, card.multiprocessors, card.max_shared_bytes);
    Problem p = {};
    p.t = t;
    p.batch = (int)args.window.batch;
    p.splits = fgi_conv_splits(&args);
    const Place tile = {t.lines, t.images, t.width}, halo = {t.lines + t.h.kernel - 1, t.images, t.pitch};
    p.source.describe(device, args.dtype, backward ? args.dz : args.x, p.batch, t.h.in, t.w.in, t.depth, halo, t.chunk);
    p.result.describe(device, args.dtype, backward ? args.dx : args.z, p.batch, t.h.out, t.w.out, t.channels, tile,
                      t.slice);
    if (backward && args.norm.mean)
        p.x.describe(device, args.dtype, args.x, p.batch, t.h.out, t.w.out, t.channels, tile, t.slice);
    const cuuint64_t in = backward ? t.channels : t.depth, out = args.out_channels;
    const cuuint64_t taps = t.h.kernel * t.w.kernel << p.splits;
    const cuuint32_t chunk = t.chunk, slice = t.slice;
    describe_array(device, p.weight.map, args.weight, {in, out, taps}, {2 * in * taps, 2 * in},
                   {backward ? slice : chunk, backward ? chunk : slice, 64 / slice}, true);
    p.halo_order = {Divisor<int>(t.pitch), Divisor<int>(t.images)};
    p.tile_order = {Divisor<int>(t.width), Divisor<int>(t.images)};
    p.strips = Divisor<int>(t.strips);
    p.bands = Divisor<int>(t.bands);
    p.halo_stages = Divisor<int>(t.halo_stages);
    p.weight_stages = Divisor<int>(t.weight_stages);
    p.bias = (const float *)args.bias;
    p.norm = args.norm;
    p.activation = activation_of(args.norm);
    Partials<float> partials(device);
    if (backward)
        p.norm_sums = partials.norm_gradients(t.parts * (p.splits ? 4 : 2), t.channels, args.norm);
    else
        p.moments = partials.moments(t.parts * 2, t.channels, fgi_pixels_out(&args.window), args.moments);
    launch(device, args.dtype == FG_F16 ? halo_kernel<f16, backward> : halo_kernel<bf16, backward>,
           {dim3(t.slices, t.parts), threads, (size_t)t.shared_bytes}, p);
    partials.finish();
}

} // namespace
} // namespace fgi::halo

void fgi_halo_forward(fgi_device *device, const fgi_conv_args *args) {
    fgi::halo::run<false>(device, *args);
}

void fgi_halo_input_gradient(fgi_device *device, const fgi_conv_args *args) {
    fgi::halo::run<true>(device, *args);
}
