/* Max pooling from [N, H, W, C] to [N, H', W', C], and its adjoint, with batch norm's halves on either side. `choice`
 * is the tap that won. A thread keeps to one pack of channels. Unpooling gathers, so it needs no atomics. */
#include "cuda/common/dither.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/common/window.cuh"
#include "kernels/pool_passes.h"
#include "max_pool.cuh"
#include "moments.cuh"

namespace fgi {
namespace {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

/* ---- Pooling ---- */

/* The choices of a pack. They stay in words, since an array of bytes would take a register for each. */
template <int N>
struct Choices {
    Pack<uint32_t, N / 4> words;

    static FGI_DEVICE Choices load(const fgi_pool_args &args, int64_t pack) {
        return {load_pack<N / 4>((const uint32_t *)args.choice + pack * (N / 4))};
    }
    FGI_DEVICE bool is(int i, int tap) const { return ((words[i / 4] ^ tap * 0x01010101u) & 0xffu << i % 4 * 8) == 0; }
};

/* Only single elements come with choices of 64 bits. */
template <>
struct Choices<1> {
    int64_t choice;

    static FGI_DEVICE Choices load(const fgi_pool_args &args, int64_t i) {
        return {args.choice_type == FG_U8 ? ((const uint8_t *)args.choice)[i] : ((const int64_t *)args.choice)[i]};
    }
    FGI_DEVICE bool is(int, int64_t tap) const { return choice == tap; }
};

/* The greatest values so far, and their taps */
template <class T, int N>
struct Maxima {
    Pack<Wide<T>, N> values;
    Pack<IndexFor<N>, N> taps;

    FGI_DEVICE explicit Maxima(IndexFor<N> first_tap) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            values[i] = -INFINITY;
            taps[i] = first_tap;
        }
    }
    FGI_DEVICE void take(const Pack<T, N> &pack, IndexFor<N> tap) {
        const auto candidates = widen(pack);
#pragma unroll
        for (int i = 0; i < N; i++)
            if (candidates[i] > values[i] || isnan(candidates[i])) {
                values[i] = candidates[i];
                taps[i] = tap;
            }
    }
    FGI_DEVICE Pack<T, N> result() const {
        return narrow<T>(values);
    }
};

/* The 16-bit types compare two values at a time, or the arithmetic would take longer than the memory. */
template <class T>
struct Maxima<T, 8> {
    Pack<uint32_t, 4> value_pairs, tap_pairs;

    FGI_DEVICE explicit Maxima(int first_tap) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            value_pairs[i] = bit_cast<uint16_t>(T(-INFINITY)) * 0x10001u;
            tap_pairs[i] = first_tap * 0x10001u;
        }
    }
    FGI_DEVICE void take(const Pack<T, 8> &pack, int tap) {
        const auto candidates = bit_cast<Pack<uint32_t, 4>>(pack);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Pair<T> candidate = bit_cast<Pair<T>>(candidates[i]);
            const uint32_t wins =
                __hgt2_mask(candidate, bit_cast<Pair<T>>(value_pairs[i])) | __hneu2_mask(candidate, candidate);
            value_pairs[i] = (candidates[i] & wins) | (value_pairs[i] & ~wins);
            tap_pairs[i] = (tap * 0x10001u & wins) | (tap_pairs[i] & ~wins);
        }
    }
    FGI_DEVICE Pack<T, 8> result() const {
        return bit_cast<Pack<T, 8>>(value_pairs);
    }
};

template <class T, int N>
FGI_DEVICE void store_choices(const fgi_pool_args &args, int64_t pack, const Maxima<T, N> &maxima) {
    uint8_t *const bytes = (uint8_t *)args.choice + pack * N;
    if constexpr (N == 8) {
        const auto &pairs = maxima.tap_pairs;
        *(uint2 *)bytes = {__byte_perm(pairs[0], pairs[1], 0x6420), __byte_perm(pairs[2], pairs[3], 0x6420)};
    } else if (N == 1 && args.choice_type == FG_I64) {
        ((int64_t *)args.choice)[pack] = maxima.taps[0];
    } else {
        Pack<uint8_t, N> taps;
#pragma unroll
        for (int i = 0; i < N; i++)
            taps[i] = (uint8_t)maxima.taps[i];
        store_pack(bytes, taps);
    }
}

/* The taps of an output that lie inside the image: from first, and up to but without end */
template <class Index>
struct TapRange {
    Index first, end;

    FGI_DEVICE TapRange(const WindowAxis<Index> &axis, Index output) {
        const Index start = axis.input(output, 0), round_up = axis.dilation.value - 1;
        first = axis.dilation.quotient(greater(-start, 0) + round_up);
        end = lesser(axis.dilation.quotient(greater(axis.in.value - start, 0) + round_up), axis.kernel.value);
    }
};

/* How a kernel reads x: it compares key(x), and then stores value(the greatest key). */
template <class T, int N>
struct AsItIs {
    FGI_DEVICE AsItIs(const fgi_norm &, const Activation &, int64_t) {}
    FGI_DEVICE Pack<T, N> key(const Pack<T, N> &x) const { return x; }
    FGI_DEVICE Pack<T, N> value(const Pack<T, N> &key) const { return key; }
};

/* Affine::of for a pack of channels, in few loads */
template <class W, int N>
struct PackAffine {
    Pack<W, N> mean, scale, bias;

    FGI_DEVICE PackAffine(const fgi_norm &norm, int64_t channel)
        : mean(load_pack<N>((const W *)norm.mean + channel)), scale(load_pack<N>((const W *)norm.weight + channel)),
          bias(load_pack<N>((const W *)norm.bias + channel)) {
        const auto variance = load_pack<N>((const W *)norm.variance + channel);
#pragma unroll
        for (int i = 0; i < N; i++)
            scale[i] *= rsqrt(variance[i] + W(norm.epsilon));
    }
    template <bool smooth, class T>
    FGI_DEVICE Pack<T, N> activate(const Pack<T, N> &x, const Activation &activation) const {
        auto u = widen(x);
        activation.with_function<T, smooth>([&](auto f) {
#pragma unroll
            for (int i = 0; i < N; i++)
                u[i] = f(Affine<W>{mean[i], scale[i], bias[i]}(u[i]));
        });
        return narrow<T>(u);
    }
};

template <class T, int N>
struct ThroughSmooth {
    const PackAffine<Wide<T>, N> affine;
    const Activation &activation;

    FGI_DEVICE ThroughSmooth(const fgi_norm &norm, const Activation &activation, int64_t channel)
        : affine(norm, channel), activation(activation) {}
    FGI_DEVICE Pack<T, N> key(const Pack<T, N> &x) const { return affine.template activate<true>(x, activation); }
    FGI_DEVICE Pack<T, N> value(const Pack<T, N> &key) const { return key; }
};

/* A norm and a clamp keep the order of x, or reverse it where the weight is negative. So the key is x times the
 * weight's sign, and only the winner is normalised. Under a weight of 0 all taps tie, as their normalised values do. */
template <class T, int N>
struct ThroughClamp {
    using W = Wide<T>;
    const fgi_norm &norm;
    const Activation &activation;
    const int64_t channel;
    Pack<T, N> signs;

    FGI_DEVICE ThroughClamp(const fgi_norm &norm, const Activation &activation, int64_t channel)
        : norm(norm), activation(activation), channel(channel) {
        auto weight = load_pack<N>((const W *)norm.weight + channel);
#pragma unroll
        for (int i = 0; i < N; i++)
            weight[i] = weight[i] > 0 ? 1 : weight[i] < 0 ? -1 : weight[i];
        signs = narrow<T>(weight);
    }
    FGI_DEVICE Pack<T, N> key(const Pack<T, N> &x) const {
        using Word = std::conditional_t<sizeof(T) == 2, Pair<T>, T>;
        auto words = bit_cast<Pack<Word, 4>>(x);
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i] = words[i] * bit_cast<Pack<Word, 4>>(signs)[i];
        return bit_cast<Pack<T, N>>(words);
    }
    FGI_DEVICE Pack<T, N> value(const Pack<T, N> &greatest) const {
        return PackAffine<W, N>(norm, channel).template activate<false>(key(greatest), activation);
    }
};

template <class T, int N, template <class, int> class Reading>
__global__ void __launch_bounds__(each_threads)
    max_kernel(Window<IndexFor<N>> window, const __grid_constant__ fgi_pool_args args,
               const __grid_constant__ Activation activation) {
    using Index = IndexFor<N>;
    constexpr int loads_ahead = 3;
    await_previous_kernel();
    const Index i = thread_index<Index>();
    if (i >= window.outputs)
        return;
    const auto own = window.output_pixel(i);
    const Reading<T, N> reading(args.norm, activation, own.pack * N);
    const TapRange<Index> ys(window.h, own.row), xs(window.w, own.column);
    const Index kernel_w = window.w.kernel.value, step = window.w.dilation.value * window.packs.value;
    const bool has_taps = ys.first < ys.end && xs.first < xs.end;
    Maxima<T, N> maxima(has_taps ? ys.first * kernel_w + xs.first : 0);
#pragma unroll 1
    for (Index y = ys.first; y < ys.end; y++)
#pragma unroll 1
        for (Index x = xs.first; x < xs.end; x += loads_ahead) {
            const Index at = window.input_at(own, window.h.input(own.row, y), window.w.input(own.column, x));
            Pack<T, N> candidates[loads_ahead];
#pragma unroll
            for (int k = 0; k < loads_ahead; k++)
                if (x + k < xs.end)
                    candidates[k] = load_pack<N>((const T *)args.from + (int64_t)(at + k * step) * N);
#pragma unroll
            for (int k = 0; k < loads_ahead; k++)
                if (x + k < xs.end)
                    maxima.take(reading.key(candidates[k]), y * kernel_w + x + k);
        }
    store_pack((T *)args.to + (int64_t)i * N, has_taps ? reading.value(maxima.result()) : maxima.result());
    if (args.choice)
        store_choices(args, i, maxima);
}

/* Whole windows of 2x2, the usual ones before a norm */
bool has_four_taps(const fgi_window &window) {
    const auto has_two = [](const fgi_axis &axis) {
        return axis.kernel == 2 && axis.dilation == 1 && axis.padding == 0 &&
               (axis.out - 1) * axis.stride + 2 <= axis.in;
    };
    return has_two(window.h) && has_two(window.w);
}

/* Those, with each part's sums [parts, channels] over what it stores */
template <class T, int N>
__global__ void __launch_bounds__(column_threads, 2)
    measured_max_kernel(Columns<N> columns, Window<int> window, fgi_pool_args args, MomentSums<Wide<T>> *partials) {
    ColumnMoments<Wide<T>, N> moments;
    columns.template each_row<3>(
        true, [] {},
        [&](int64_t at) {
            const auto own = window.output_pixel(int(at / N));
            Pack<Pack<T, N>, 4> taps;
#pragma unroll
            for (int tap = 0; tap < 4; tap++) {
                const int pack = window.input_at(own, own.row * window.h.stride.value + tap / 2,
                                                 own.column * window.w.stride.value + tap % 2);
                taps[tap] = load_pack<N>((const T *)args.from + (int64_t)pack * N);
            }
            return taps;
        },
        [&](int64_t at, const Pack<Pack<T, N>, 4> &taps) {
            Maxima<T, N> maxima(0);
#pragma unroll
            for (int tap = 0; tap < 4; tap++)
                maxima.take(taps[tap], tap);
            store_pack((T *)args.to + at, maxima.result());
            if (args.choice)
                store_choices(args, at / N, maxima);
            moments.add(widen(maxima.result()));
        });
    moments.write(columns, partials);
}

/* The values at the taps that a max-pool chose. Only higher derivatives need this, so it takes single elements. */
template <class T>
__global__ void __launch_bounds__(each_threads) chosen_kernel(Window<int64_t> window, fgi_pool_args args) {
    await_previous_kernel();
    const int64_t i = thread_index<int64_t>();
    if (i >= window.outputs)
        return;
    const auto own = window.output_pixel(i);
    int64_t tap = Choices<1>::load(args, i).choice;
    const int64_t column = window.w.input(own.column, window.w.kernel.split(tap)), row = window.h.input(own.row, tap);
    const bool inside = window.h.inside(row) && window.w.inside(column);
    ((T *)args.to)[i] = inside ? ((const T *)args.from)[window.input_at(own, row, column)] : T(0.0f);
}

/* ---- Unpooling ---- */

/* A pack that waits in registers. If it were loaded on a condition as a Pack, each value would take one of its own. */
template <class T, int N>
struct Words {
    Bits<sizeof(T) * N> bits;

    static FGI_DEVICE Words load(const void *array, int64_t pack) { return {((const decltype(bits) *)array)[pack]}; }
    FGI_DEVICE Pack<Wide<T>, N> wide() const { return widen(bit_cast<Pack<T, N>>(bits)); }
};

template <class T, int N>
struct OutputGradient {
    Words<T, N> gradient;
    Choices<N> choices;

    static FGI_DEVICE OutputGradient load(const fgi_pool_args &args, int64_t pack) {
        return {Words<T, N>::load(args.from, pack), Choices<N>::load(args, pack)};
    }
    /* Makes that the total gradient of y, whose pack this is. */
    FGI_DEVICE void add_moments_term(const fgi_pool_args &args, int64_t pack, int64_t channel, Wide<T> inverse_rows) {
        using W = Wide<T>;
        const auto y = load_wide<N>((const T *)args.y + pack * N);
        const auto mean = load_pack<N>((const W *)args.moments.mean + channel);
        const auto d_mean = load_pack<N>((const W *)args.moments.d_mean + channel);
        const auto d_variance = load_pack<N>((const W *)args.moments.d_variance + channel);
        auto dy = gradient.wide();
#pragma unroll
        for (int i = 0; i < N; i++)
            dy[i] = TotalGradient<W>{mean[i], 2 * d_variance[i] * inverse_rows, d_mean[i] * inverse_rows}(dy[i], y[i]);
        gradient = bit_cast<Words<T, N>>(narrow_dithered<T>(dy, scramble(pack * N)));
    }
    /* Multiplies it by the slope of a clamp whose result is y. */
    FGI_DEVICE void go_through(const Clamp &clamp, const Words<T, N> &y) {
        auto words = bit_cast<Pack<uint32_t, 4>>(gradient);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t word = bit_cast<Pack<uint32_t, 4>>(y)[i];
            if constexpr (sizeof(T) == 2) {
                const auto both = [](float bound) { return bit_cast<Pair<T>>(narrow<T, 2>({bound, bound})); };
                words[i] &= ~(__hle2_mask(bit_cast<Pair<T>>(word), both(clamp.flat_low)) |
                              __hge2_mask(bit_cast<Pair<T>>(word), both(clamp.flat_high)));
            } else {
                words[i] = bit_cast<uint32_t>(clamp.gradient(bit_cast<float>(word), bit_cast<float>(words[i])));
            }
        }
        gradient = bit_cast<Words<T, N>>(words);
    }
    FGI_DEVICE void add_if_chosen(IndexFor<N> tap, Pack<Wide<T>, N> &sum) const {
        const auto terms = gradient.wide();
#pragma unroll
        for (int i = 0; i < N; i++)
            if (choices.is(i, tap))
                sum[i] += terms[i];
    }
};

/* An input pixel adds up the gradients of the outputs that chose it. */
template <class T, int N>
__global__ void __launch_bounds__(each_threads) unpool_max_kernel(Window<IndexFor<N>> window, fgi_pool_args args) {
    using Index = IndexFor<N>;
    await_previous_kernel();
    const Index i = thread_index<Index>();
    if (i >= window.inputs)
        return;
    const auto &h = window.h, &w = window.w;
    const auto own = window.input_pixel(i);
    T *const to = (T *)args.to + (int64_t)i * N;
    auto sum = args.norm.adds ? load_wide<N>(to) : Pack<Wide<T>, N>{};
#pragma unroll 1
    for (Index row = h.first_output(own.row); row <= h.last_output(own.row); row++)
#pragma unroll 1
        for (Index column = w.first_output(own.column); column <= w.last_output(own.column); column++) {
            const Index tap_y = h.tap(own.row, row), tap_x = w.tap(own.column, column);
            if ((tap_y | tap_x) >= 0)
                OutputGradient<T, N>::load(args, window.output_at(own, row, column))
                    .add_if_chosen(tap_y * w.kernel.value + tap_x, sum);
        }
    store_wide(to, sum);
}

/* Nearly every max-pool has stride 2 and up to 3 taps along an axis. Then a thread takes the 2x2 pixels at the start of
 * a window. Only that window can have chosen them, and if windows overlap, the one before it along each axis. */
bool halves(const fgi_axis &axis) {
    return axis.stride == 2 && axis.kernel <= 3 && axis.dilation == 1;
}

struct Squares {
    Window<int> window;
    Divisor<int> rows, columns;
    int count; /* of packs */

    Squares(const fgi_window &of, int pack_size)
        : window(of, pack_size), rows(ceil_div(of.h.in + of.h.padding, 2)),
          columns(ceil_div(of.w.in + of.w.padding, 2)),
          count(int(of.batch * rows.value * columns.value * window.packs.value)) {}
};

template <class T, int N, bool overlaps>
struct Square {
    static constexpr int reach = overlaps ? 2 : 1, no_tap = 255;
    OutputGradient<T, N> outputs[reach][reach]; /* so many up and to the left; zeros where there is none */
    int inputs[4];                              /* the pack of each pixel; negative outside the image */

    /* visit(output, its pack, its first channel, up, left) sees each output as it is loaded. */
    template <class Visit>
    static FGI_DEVICE Square load(const Squares &squares, const fgi_pool_args &args, int index, Visit visit) {
        const auto &h = squares.window.h, &w = squares.window.w;
        const auto own = squares.window.pixel(index, squares.rows, squares.columns);
        const auto has = [](const WindowAxis<int> &axis, int output, int back) {
            return (unsigned)(output - back) < (unsigned)axis.out.value && 2 * back < axis.kernel.value;
        };
        Square square = {};
#pragma unroll
        for (int pixel = 0; pixel < 4; pixel++) {
            const int row = 2 * own.row - h.padding + pixel / 2, column = 2 * own.column - w.padding + pixel % 2;
            square.inputs[pixel] = h.inside(row) && w.inside(column) ? squares.window.input_at(own, row, column) : -1;
        }
#pragma unroll
        for (int up = 0; up < reach; up++)
#pragma unroll
            for (int left = 0; left < reach; left++)
                if (has(h, own.row, up) && has(w, own.column, left)) {
                    const int pack = squares.window.output_at(own, own.row - up, own.column - left);
                    square.outputs[up][left] = OutputGradient<T, N>::load(args, pack);
                    visit(square.outputs[up][left], pack, own.pack * N, up, left);
                }
        return square;
    }
    /* Its pixels of an array like x; zeros outside the image, or if the array is NULL */
    FGI_DEVICE Pack<Words<T, N>, 4> pixels_of(const void *array) const {
        Pack<Words<T, N>, 4> pixels = {};
#pragma unroll
        for (int pixel = 0; pixel < 4; pixel++)
            if (array && inputs[pixel] >= 0)
                pixels[pixel] = Words<T, N>::load(array, inputs[pixel]);
        return pixels;
    }
    FGI_DEVICE void add_gradient(int pixel, int kernel_w, Pack<Wide<T>, N> &sum) const {
#pragma unroll
        for (int y = pixel / 2; y <= reach; y += 2)
#pragma unroll
            for (int x = pixel % 2; x <= reach; x += 2)
                outputs[y / 2][x / 2].add_if_chosen(x < kernel_w ? y * kernel_w + x : no_tap, sum);
    }
    FGI_DEVICE void store(int pixel, void *array, const Pack<Wide<T>, N> &values) const {
        if (inputs[pixel] >= 0)
            store_wide((T *)array + (int64_t)inputs[pixel] * N, values);
    }
};

/* With overlapping windows these two kernels have no registers for the moments' gradients, or for adding. */
template <class T, int N, bool overlaps>
__global__ void __launch_bounds__(each_threads)
    unpool_squares_kernel(Squares squares, fgi_pool_args args, Wide<T> inverse_rows) {
    await_previous_kernel();
    const int index = thread_index<int>();
    if (index >= squares.count)
        return;
    const auto square =
        Square<T, N, overlaps>::load(squares, args, index, [&](auto &output, int pack, int channel, int, int) {
            if (!overlaps && args.moments.d_mean)
                output.add_moments_term(args, pack, channel, inverse_rows);
        });
    const auto old = square.pixels_of(!overlaps && args.norm.adds ? args.to : nullptr);
#pragma unroll
    for (int pixel = 0; pixel < 4; pixel++) {
        auto sum = old[pixel].wide();
        square.add_gradient(pixel, squares.window.w.kernel.value, sum);
        square.store(pixel, args.to, sum);
    }
}

/* Where a clamp has a slope, y = u, so the winner's x - mean is (y - bias) / scale. But under a small weight the
 * rounding of y would swamp that. */
FGI_DEVICE bool y_tells_x(const fgi_norm &norm, int64_t channel) {
    const auto affine = Affine<float>::of(norm, channel);
    const float weight = fabsf(((const float *)norm.weight)[channel]);
    return weight > 0x1p-8f && fabsf(affine.bias) < 4 * weight && affine.scale != 0;
}

/* x - mean at a channel's winner in the window that starts at this pack's square */
template <class T, int N>
__device__ __noinline__ float centred_winner(const Squares &squares, const fgi_pool_args &args, int index, int i) {
    const Window<int> &window = squares.window;
    const auto own = window.pixel(index, squares.rows, squares.columns);
    int tap = ((const uint8_t *)args.choice)[(int64_t)window.output_at(own, own.row, own.column) * N + i];
    const int column = window.w.input(own.column, window.w.kernel.split(tap)), row = window.h.input(own.row, tap);
    return float(((const T *)args.x)[(int64_t)window.input_at(own, row, column) * N + i]) -
           ((const float *)args.norm.mean)[own.pack * N + i];
}

/* Unpools, and goes back through a clamp and a norm, with each part's sums [parts, channels]. A row of `columns` is a
 * square, which adds the terms of the window that starts at it. The slopes are told from y, a quarter the size of x. */
template <class T, int N, bool overlaps>
__global__ void __launch_bounds__(column_threads, 2)
    unpool_through_norm_kernel(Columns<N> columns, const __grid_constant__ Squares squares,
                               const __grid_constant__ fgi_pool_args args, Clamp clamp, NormSums<float> *partials) {
    using Own = Square<T, N, overlaps>;
    struct Inputs {
        Own square;
        Words<T, N> y[Own::reach][Own::reach];
        Pack<Words<T, N>, 4> old_dx;
    };
    struct Channel {
        float scale;
        int reads_x;
    } own[N];
    unsigned read_channels = 0;
    const auto prepare = [&] {
        columns.share(own, [&](int64_t channel) {
            return Channel{Affine<float>::of(args.norm, channel).scale, !y_tells_x(args.norm, channel)};
        });
#pragma unroll
        for (int i = 0; i < N; i++)
            read_channels |= own[i].reads_x << i;
    };
    Pack<float, N> sums[2] = {}; /* of h, and of h * y or else h * (x - mean) */
    columns.template each_row<1>(
        true, prepare,
        [&](int64_t at) {
            Inputs in = {};
            in.square = Own::load(squares, args, int(at / N), [&](auto &, int pack, int, int up, int left) {
                in.y[up][left] = Words<T, N>::load(args.y, pack);
            });
            in.old_dx = in.square.pixels_of(!overlaps && args.norm.adds ? args.to : nullptr);
            return in;
        },
        [&](int64_t at, const Inputs &in) {
            Own square = in.square;
#pragma unroll
            for (int k = 0; k < Own::reach * Own::reach; k++)
                square.outputs[k / 2][k % 2].go_through(clamp, in.y[k / 2][k % 2]);
#pragma unroll
            for (int pixel = 0; pixel < 4; pixel++) {
                Pack<float, N> h = {}, dx = in.old_dx[pixel].wide();
                square.add_gradient(pixel, squares.window.w.kernel.value, h);
#pragma unroll
                for (int i = 0; i < N; i++)
                    dx[i] += h[i] * own[i].scale;
                square.store(pixel, args.to, dx);
            }
            const auto h = square.outputs[0][0].gradient.wide(), y = in.y[0][0].wide();
#pragma unroll
            for (int i = 0; i < N; i++) {
                const bool reads_x = read_channels >> i & 1 && h[i] != 0;
                sums[0][i] += h[i];
                sums[1][i] += h[i] * (reads_x ? centred_winner<T, N>(squares, args, int(at / N), i) : y[i]);
            }
        });
    if (partials)
        columns.sum_over_block(sums, [&](int64_t channel, const float(&totals)[2]) {
            const auto affine = Affine<float>::of(args.norm, channel);
            partials[columns.part() * columns.channels + channel] = {
                totals[0],
                y_tells_x(args.norm, channel) ? (totals[1] - affine.bias * totals[0]) / affine.scale : totals[1]};
        });
}

/* ---- The choice of kernels. What none of them fuses is a pass of its own. ---- */

template <class Function>
void with_pool_packs(const fgi_pool_args &args, Function function) {
    const fgi_norm &norm = args.norm;
    const bool packs = aligned(args.from, args.to, args.choice, args.x, args.y) &&
                       aligned(norm.mean, norm.variance, norm.weight, norm.bias) &&
                       aligned(args.moments.mean, args.moments.d_mean, args.moments.d_variance) &&
                       fits_int(args.window, 1) && (int64_t)args.window.h.kernel * args.window.w.kernel <= 256;
    with_packs(args.dtype, args.window.channels, packs, function);
}

template <class T>
T *scratch_like_x(fgi_device *device, const fgi_pool_args &args) {
    return scratch<T>(device, fgi_pixels_in(&args.window) * args.window.channels);
}

template <class T, int N>
void pool(fgi_device *device, fgi_pool_args args) {
    const Window<IndexFor<N>> window(args.window, N);
    const fgi_moments_args measuring = fgi_pool_moments_pass(&args, args.to);
    auto kernel = max_kernel<T, N, AsItIs>;
    if constexpr (N > 1) {
        if (args.norm.mean) {
            const bool is_clamp = fgi_class_of(args.norm.activation.kind).is_clamp;
            kernel = is_clamp ? max_kernel<T, N, ThroughClamp> : max_kernel<T, N, ThroughSmooth>;
        } else if (args.moments.mean && has_four_taps(args.window)) {
            const auto columns =
                resident_columns<N>(device, measured_max_kernel<T, N>, measuring.rows, measuring.channels);
            Partials<Wide<T>> partials(device);
            launch(device, measured_max_kernel<T, N>, columns.grid(), columns, window, args,
                   partials.moments(columns.parts, measuring.channels, measuring.rows, args.moments));
            return partials.finish();
        }
    } else if (args.norm.mean) {
        fgi_affine_act_args pass = fgi_pool_norm_pass(&args, args.from);
        args.from = pass.y = scratch_like_x<T>(device, args);
        fgi_cuda_affine_act_forward(device, &pass);
    }
    launch(device, kernel, thread_for_each(window.outputs), window, args, activation_of(args.norm));
    if (args.moments.mean)
        fgi_cuda_moments_forward(device, &measuring);
}

template <class T, int N, bool overlaps>
void unpool_squares(fgi_device *device, const fgi_pool_args &args) {
    const Squares squares(args.window, N);
    if (!args.norm.mean)
        return launch(device, unpool_squares_kernel<T, N, overlaps>, thread_for_each(squares.count), squares, args,
                      Wide<T>(1 / (double)fgi_pixels_out(&args.window)));
    const auto kernel = unpool_through_norm_kernel<T, N, overlaps>;
    const Columns<N> columns(squares.count / squares.window.packs.value, args.window.channels,
                             resident_blocks(device, kernel, column_threads), 1);
    Partials<Wide<T>> partials(device);
    launch(device, kernel, columns.grid(), columns, squares, args, Activation(args.norm.activation).clamp,
           partials.norm_gradients(columns.parts, args.window.channels, args.norm));
    partials.finish();
}

template <class T, int N>
void unpool(fgi_device *device, fgi_pool_args args) {
    const fgi_axis h = args.window.h, w = args.window.w;
    const bool in_squares = N > 1 && halves(h) && halves(w), overlaps = h.kernel > 2 || w.kernel > 2;
    if (args.moments.d_mean && (!in_squares || overlaps || args.norm.mean)) {
        fgi_moments_args pass = fgi_pool_moments_pass(&args, args.y);
        pass.dz = args.from;
        args.from = pass.dx = scratch<T>(device, pass.rows * pass.channels);
        args.moments = {};
        fgi_cuda_moments_backward(device, &pass);
    }
    if constexpr (N > 1)
        if (in_squares && !(overlaps && args.norm.adds) && fgi_class_of(args.norm.activation.kind).is_clamp)
            return (overlaps ? unpool_squares<T, N, true> : unpool_squares<T, N, false>)(device, args);
    if (!args.norm.mean) {
        const Window<IndexFor<N>> window(args.window, N);
        return launch(device, unpool_max_kernel<T, N>, thread_for_each(window.inputs), window, args);
    }
    fgi_affine_act_args pass = fgi_pool_norm_pass(&args, args.x);
    pass.dx = args.to;
    pass.dy = args.to = args.norm.adds ? scratch_like_x<T>(device, args) : args.to;
    args.norm = {};
    unpool<T, N>(device, args);
    fgi_cuda_affine_act_backward(device, &pass);
}

} // namespace

void max_pool(fgi_device *device, const fgi_pool_args &args) {
    if (args.op == FGI_POOL_MAX)
        return with_pool_packs(args,
                               [&](auto pack) { pool<typename decltype(pack)::Element, pack.size>(device, args); });
    const Window<int64_t> window(args.window, 1);
    with_type(args.dtype, [&](auto zero) {
        launch(device, chosen_kernel<decltype(zero)>, thread_for_each(window.outputs), window, args);
    });
}

void max_unpool(fgi_device *device, const fgi_pool_args &args) {
    with_pool_packs(args, [&](auto pack) { unpool<typename decltype(pack)::Element, pack.size>(device, args); });
}

} // namespace fgi
