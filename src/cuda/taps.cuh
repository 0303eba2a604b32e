/* The taps of any window, in both directions, for kernels that put generality before speed. */
#ifndef FGI_CUDA_TAPS_CUH
#define FGI_CUDA_TAPS_CUH

#include "kernels/kernel.h"
#include "launch.cuh"

namespace fgi {

/* Along one axis, tap k of result r reads source (r * scale + offset + k * step) / divisor, if that is whole and
 * inside. Forward, the results are the outputs and the sources the inputs; backward it is the other way round. */
struct AxisTaps {
    Divisor<int64_t> results, divisor;
    int64_t sources;
    int count, scale, offset;
    int whole_step, step_rest; /* step = whole_step * divisor - step_rest */

    AxisTaps(const fgi_axis &axis, bool backward)
        : results(backward ? axis.in : axis.out), divisor(backward ? axis.stride : 1),
          sources(backward ? axis.out : axis.in), count(axis.kernel), scale(backward ? 1 : axis.stride),
          offset(backward ? axis.padding : -axis.padding),
          whole_step(backward ? -(axis.dilation / axis.stride) : axis.dilation),
          step_rest(backward ? axis.dilation % axis.stride : 0) {}

    /* visit(k, source) */
    template <class Visit>
    FGI_DEVICE void for_each(int64_t result, Visit visit) const {
        int64_t source = result * scale + offset;
        int rest = divisor.value == 1 ? 0 : (int)divisor.split(source);
#pragma unroll 1
        for (int k = 0; k < count; k++) {
            if (rest == 0 && (uint64_t)source < (uint64_t)sources)
                visit(k, source);
            rest -= step_rest;
            source += whole_step - (rest < 0);
            rest += rest < 0 ? (int)divisor.value : 0;
        }
    }
};

struct Taps {
    AxisTaps h, w;

    Taps(const fgi_window &window, bool backward) : h(window.h, backward), w(window.w, backward) {}
    FGI_HOST_DEVICE int64_t count() const { return (int64_t)h.count * w.count; }
    FGI_HOST_DEVICE int64_t result_pixels() const { return h.results.value * w.results.value; }
    FGI_HOST_DEVICE int64_t source_pixels() const { return h.sources * w.sources; }

    /* visit(tap, the source's pixel in its image) */
    template <class Visit>
    FGI_DEVICE void for_each(int64_t row, int64_t column, Visit visit) const {
        h.for_each(row, [&](int ky, int64_t y) {
            w.for_each(column, [&](int kx, int64_t x) { visit((int64_t)ky * w.count + kx, y * w.sources + x); });
        });
    }
};

} // namespace fgi
#endif
