/* An fgi_window for threads that each take one pack of channels at one pixel. */
#ifndef FGI_CUDA_WINDOW_CUH
#define FGI_CUDA_WINDOW_CUH

#include "each.cuh"
#include "kernels/kernel.h"

namespace fgi {

template <class Index>
struct WindowAxis {
    Divisor<Index> in, out, kernel, stride, dilation;
    Index padding;

    explicit WindowAxis(const fgi_axis &axis)
        : in(axis.in), out(axis.out), kernel(greater(axis.kernel, 1)), stride(greater(axis.stride, 1)),
          dilation(greater(axis.dilation, 1)), padding(axis.padding) {}

    FGI_DEVICE Index input(Index output, Index tap) const {
        return output * stride.value - padding + tap * dilation.value;
    }
    FGI_DEVICE bool inside(Index input) const {
        return (std::make_unsigned_t<Index>)input < (std::make_unsigned_t<Index>)in.value;
    }

    /* The outputs whose windows span an input */
    FGI_DEVICE Index first_output(Index input) const {
        return stride.quotient(greater(input + padding - (kernel.value - 1) * dilation.value + stride.value - 1, 0));
    }
    FGI_DEVICE Index last_output(Index input) const { return lesser(stride.quotient(input + padding), out.value - 1); }
    /* Which tap of such an output reads the input; -1 if it lies between two. */
    FGI_DEVICE Index tap(Index input, Index output) const {
        Index distance = input + padding - output * stride.value;
        return dilation.value == 1 || dilation.split(distance) == 0 ? distance : -1;
    }
};

template <class Index>
struct Pixel {
    Index image, row, column, pack;
};

/* Offsets count packs. */
template <class Index>
struct Window {
    Index inputs, outputs;
    Divisor<Index> packs;
    WindowAxis<Index> h, w;

    Window(const fgi_window &window, int64_t pack_size)
        : inputs((Index)(window.batch * window.h.in * window.w.in * (window.channels / pack_size))),
          outputs((Index)(window.batch * window.h.out * window.w.out * (window.channels / pack_size))),
          packs(window.channels / pack_size), h(window.h), w(window.w) {}

    FGI_DEVICE Pixel<Index> pixel(Index i, const Divisor<Index> &height, const Divisor<Index> &width) const {
        const Index pack = packs.split(i), column = width.split(i), row = height.split(i);
        return {i, row, column, pack};
    }
    FGI_DEVICE Pixel<Index> input_pixel(Index i) const { return pixel(i, h.in, w.in); }
    FGI_DEVICE Pixel<Index> output_pixel(Index i) const { return pixel(i, h.out, w.out); }
    FGI_DEVICE Index input_at(const Pixel<Index> &own, Index row, Index column) const {
        return ((own.image * h.in.value + row) * w.in.value + column) * packs.value + own.pack;
    }

    /* use(load(output, tap), tap) for each window that reads an input pixel, where output counts pixels over the whole
     * batch. The loads of `rows` by `columns` windows are in flight together. */
    template <int rows, int columns, class Load, class Use>
    FGI_DEVICE void each_reader(const Pixel<Index> &own, Load load, Use use) const {
        const Index last_row = h.last_output(own.row), last_column = w.last_output(own.column);
#pragma unroll 1
        for (Index row = h.first_output(own.row); row <= last_row; row += rows)
#pragma unroll 1
            for (Index column = w.first_output(own.column); column <= last_column; column += columns) {
                decltype(load(row, row)) loaded[rows * columns];
                Index taps[rows * columns];
#pragma unroll
                for (int k = 0; k < rows * columns; k++) {
                    const Index y = row + k / columns, x = column + k % columns;
                    const Index tap_y = y <= last_row ? h.tap(own.row, y) : -1;
                    const Index tap_x = x <= last_column ? w.tap(own.column, x) : -1;
                    taps[k] = (tap_y | tap_x) < 0 ? -1 : tap_y * w.kernel.value + tap_x;
                    if (taps[k] >= 0)
                        loaded[k] = load((own.image * h.out.value + y) * w.out.value + x, taps[k]);
                }
#pragma unroll
                for (int k = 0; k < rows * columns; k++)
                    if (taps[k] >= 0)
                        use(loaded[k], taps[k]);
            }
    }
};

/* Can a Window<int> count the packs of the input, and of the output with this many copies of each channel? */
inline bool fits_int(const fgi_window &window, int64_t copies) {
    const auto reach = [](const fgi_axis &axis) {
        return axis.in + 2 * (int64_t)axis.padding + 4 * (int64_t)axis.stride;
    };
    const int64_t planes = window.batch * window.channels;
    return fits_int(planes * window.h.in * window.w.in) && fits_int(planes * window.h.out * window.w.out * copies) &&
           greater(reach(window.h), reach(window.w)) < INT32_MAX / 2;
}

} // namespace fgi
#endif
