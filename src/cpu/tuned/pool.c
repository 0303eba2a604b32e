/* Pooling, im2col and their adjoints. */
#include "links.h"

static void maximum(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    const fgi_pool_args *a = args;
    const int64_t channels = a->window.channels;
    const stored *from = a->from;
    stored *to = (stored *)a->to + pixel * channels;
    uint8_t *choice = a->choice ? (uint8_t *)a->choice + pixel * channels : NULL;
    for (int64_t c = 0; c < channels; c += LANES) {
        vec best = splat(-INFINITY), taps = splat(count ? (real)links[0].tap : 0);
        for (int64_t i = 0; i < count; i++) {
            const vec value = load_some(from + links[i].pixel * channels + c, channels - c);
            const mask better = (value > best) | (value != value); // NOLINT(misc-redundant-expression): NaN
            best = choose(better, value, best);
            taps = choose(better, splat((real)links[i].tap), taps);
        }
        store_some(to + c, best, channels - c);
        if (choice)
            store_bytes(choice + c, __builtin_convertvector(taps, mask), channels - c);
    }
}

static void to_chosen(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    const fgi_pool_args *a = args;
    const int64_t channels = a->window.channels;
    const stored *from = a->from;
    const uint8_t *choice = a->choice;
    stored *to = (stored *)a->to + pixel * channels;
    for (int64_t c = 0; c < channels; c += LANES) {
        vec sum = a->norm.adds ? load_some(to + c, channels - c) : splat(0);
        for (int64_t i = 0; i < count; i++) {
            const int64_t at = links[i].pixel * channels + c;
            sum += zero_where(load_bytes(choice + at, channels - c) != (lane_bits)links[i].tap,
                              load_some(from + at, channels - c));
        }
        store_some(to + c, sum, channels - c);
    }
}

INLINE void average_pixel(const fgi_pool_args *a, int64_t pixel, const pixel_link *links, int64_t count, bool adjoint) {
    const int64_t channels = a->window.channels;
    const stored *from = a->from;
    stored *to = (stored *)a->to + pixel * channels;
    for (int64_t c = 0; c < channels; c += LANES) {
        vec sum = splat(0);
        for (int64_t i = 0; i < count; i++) {
            const vec value = load_some(from + links[i].pixel * channels + c, channels - c);
            sum += adjoint ? value / (real)links[i].divisor : value;
        }
        store_some(to + c, adjoint || !count ? sum : sum / (real)links[0].divisor, channels - c);
    }
}

static void average(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    average_pixel(args, pixel, links, count, false);
}

static void from_averages(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    average_pixel(args, pixel, links, count, true);
}

/* Windows of over 256 taps, and reading by choice (which only second derivatives do), are left to the reference. That
 * also splits off a norm's halves, and comes back here without them. */
static bool has_wide_choices(const fgi_pool_args *a) {
    return (a->op == FGI_POOL_MAX || a->op == FGI_POOL_CHOSEN) && a->choice && a->choice_type != FG_U8;
}

void TUNED(pool)(fgi_device *device, const fgi_pool_args *a) {
    if (a->op == FGI_POOL_CHOSEN || has_wide_choices(a) || a->norm.mean || a->moments.mean)
        fgi_reference_pool(device, a);
    else
        for_each_pixel(device, &a->window, a->op, false, a->op == FGI_POOL_MAX ? maximum : average, a);
}

void TUNED(unpool)(fgi_device *device, const fgi_pool_args *a) {
    if (has_wide_choices(a) || a->norm.mean || a->moments.d_mean)
        fgi_reference_unpool(device, a);
    else
        for_each_pixel(device, &a->window, a->op, true, a->op == FGI_POOL_CHOSEN ? to_chosen : from_averages, a);
}

static void to_columns(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    const fgi_im2col_args *a = args;
    const int64_t channels = a->window.channels, taps = tap_count(&a->window);
    const stored *from = a->from;
    stored *to = (stored *)a->to + pixel * taps * channels;
    if (count < taps)
        clear(to, taps * channels);
    for (int64_t i = 0; i < count; i++)
        for (int64_t c = 0; c < channels; c += LANES)
            store_some(to + links[i].tap * channels + c, load_some(from + links[i].pixel * channels + c, channels - c),
                       channels - c);
}

static void from_columns(const void *args, int64_t pixel, const pixel_link *links, int64_t count) {
    const fgi_im2col_args *a = args;
    const int64_t channels = a->window.channels, taps = tap_count(&a->window);
    const stored *from = a->from;
    stored *to = (stored *)a->to + pixel * channels;
    for (int64_t c = 0; c < channels; c += LANES) {
        vec sum = splat(0);
        for (int64_t i = 0; i < count; i++)
            sum += load_some(from + (links[i].pixel * taps + links[i].tap) * channels + c, channels - c);
        store_some(to + c, sum, channels - c);
    }
}

void TUNED(im2col)(fgi_device *device, const fgi_im2col_args *a) {
    for_each_pixel(device, &a->window, FGI_POOL_MAX, false, to_columns, a);
}

void TUNED(col2im)(fgi_device *device, const fgi_im2col_args *a) {
    for_each_pixel(device, &a->window, FGI_POOL_MAX, true, from_columns, a);
}
