/* Batch norm's two halves, as pieces for the convolutions and for norm.c. */
#include "fusion.h"
#include "strips.h"

enum { READ_PIXELS = 2, MEASURED_PIXELS = 64 };

static source plain_source(const stored *x, int64_t channels) {
    return (source){.x = x, .channels = channels, .low = NAN, .high = NAN, .lead = round_up(LEAD, TOGETHER * channels)};
}

bool normed_source(fgi_device *device, source *s, const void *x, int64_t channels, const fgi_norm *norm) {
    *s = plain_source(x, channels);
    if (!norm->mean)
        return true;
    real *scale = new_parts(device, 1, channels).data;
    const real *weight = norm->weight, *variance = norm->variance;
    for (int64_t c = 0; scale && c < channels; c++)
        scale[c] = (real)(weight[c] / sqrt(variance[c] + norm->epsilon));
    const fgi_activation_class activation = fgi_class_of(norm->activation.kind);
    s->centre = norm->mean, s->scale = scale, s->shift = norm->bias;
    s->low = activation.low, s->high = activation.high;
    s->smooth = activation.is_clamp ? FG_IDENTITY : norm->activation.kind;
    s->p = (real)norm->activation.p;
    return scale != NULL;
}

bool total_gradient_source(fgi_device *device, source *s, const fgi_moments_args *a) {
    *s = plain_source(a->dz, a->channels);
    if (!a->moments.d_mean)
        return true;
    const parts vectors = new_parts(device, 2, a->channels);
    if (!vectors.data)
        return false;
    real *scale = part(vectors, 0), *shift = part(vectors, 1);
    for (int64_t c = 0; c < a->channels; c++) {
        scale[c] = 2 * ((const real *)a->moments.d_variance)[c] / (real)a->rows;
        shift[c] = ((const real *)a->moments.d_mean)[c] / (real)a->rows;
    }
    s->x = a->z, s->addend = a->dz, s->factor = a->moments.factor;
    s->centre = a->moments.mean, s->scale = scale, s->shift = shift;
    return true;
}

/* The first goes to a workspace of `real`, and the others to an array of `stored`. */
typedef enum { WHOLE_VECTORS, EXACT, HALVES } output;

INLINE void *advanced(void *to, int64_t count, output kind) {
    return kind == WHOLE_VECTORS ? (void *)((real *)to + count) : (void *)((stored *)to + count);
}

typedef enum { PLAIN, SCALED, ADDED, FACTORED } input;

/* One vector of channels from c on, count of them real, for `pixels` pixels. Element i of the source goes to `to`. */
INLINE void read_vector(const source *s, int64_t i, int64_t step, int pixels, void *to, int64_t pitch, input from,
                        output kind, int64_t c, int64_t count) {
    const affine f = from == PLAIN ? (affine){0} : affine_at(s, c, count);
    UNROLLED (p, pixels) {
        vec value = load_some(s->x + i + p * step, count);
        if (from == FACTORED)
            value = (apply(f, value) + load_some(s->addend + i + p * step, count)) * load_some(s->factor + c, count);
        else if (from == ADDED)
            value = clamped(s, apply(f, value) + load_some(s->addend + i + p * step, count));
        else if (from == SCALED)
            value = clamped(s, apply(f, value));
        if (kind == WHOLE_VECTORS)
            store((real *)to + p * pitch, value);
        else
            store_some((stored *)to + p * pitch, kind == HALVES ? zero_where(value < 0, value) : value, count);
        if (kind == HALVES)
            store_some((stored *)to + p * pitch + s->channels, zero_where(value >= 0, value), count);
    }
}

INLINE void read_across(const source *s, int64_t i, int64_t step, int pixels, slice channels, void *to, int64_t pitch,
                        input from, output kind) {
    int64_t c = 0;
    for (; c + LINE <= channels.count; c += LINE) {
        UNROLLED (p, pixels) {
            prefetch(s->x + i + c + p * step, s->lead);
            if (from >= ADDED)
                prefetch(s->addend + i + c + p * step, s->lead);
        }
        UNROLLED (v, LINE / LANES)
            read_vector(s, i + c + v * LANES, step, pixels, advanced(to, c + v * LANES, kind), pitch, from, kind,
                        channels.first + c + v * LANES, LANES);
    }
    for (; c < channels.count; c += LANES)
        read_vector(s, i + c, step, pixels, advanced(to, c, kind), pitch, from, kind, channels.first + c,
                    channels.count - c);
}

/* s comes by value, so that the stores cannot change it. */
INLINE void read_from(source s, run pixels, slice channels, void *to, int64_t pitch, input from, output kind) {
    const int64_t step = pixels.step * s.channels;
    int64_t p = 0, i = pixels.first * s.channels + channels.first;
    /* A whole array streams faster in the order of memory, so only a workspace takes two pixels at a time. */
    for (; kind == WHOLE_VECTORS && p + READ_PIXELS <= pixels.count; p += READ_PIXELS, i += READ_PIXELS * step)
        read_across(&s, i, step, READ_PIXELS, channels, advanced(to, p * pitch, kind), pitch, from, kind);
    for (; p < pixels.count; p++, i += step)
        read_across(&s, i, step, 1, channels, advanced(to, p * pitch, kind), pitch, from, kind);
}

INLINE void read_rows(const source *s, run pixels, slice channels, void *to, int64_t pitch, output kind) {
    if (s->smooth && kind == WHOLE_VECTORS)
        read_smooth(s, pixels, channels, to, pitch, NO_SLOPES);
    else if (s->smooth)
        write_smooth(s, pixels, channels, to, pitch, NO_SLOPES);
    else if (s->factor)
        read_from(*s, pixels, channels, to, pitch, FACTORED, kind);
    else if (s->addend)
        read_from(*s, pixels, channels, to, pitch, ADDED, kind);
    else if (s->scale)
        read_from(*s, pixels, channels, to, pitch, SCALED, kind);
    else
        read_from(*s, pixels, channels, to, pitch, PLAIN, kind);
}

void read_pixels(const source *s, run pixels, slice channels, real *to, int64_t pitch) {
    read_rows(s, pixels, channels, to, pitch, WHOLE_VECTORS);
}

void write_pixels(const source *s, run pixels, stored *array, bool split) {
    const slice all = {0, s->channels};
    if (split)
        read_rows(s, pixels, all, array + 2 * pixels.first * all.count, 2 * all.count, HALVES);
    else
        read_rows(s, pixels, all, array + pixels.first * all.count, all.count, EXACT);
}

#ifdef FGI_BF16
/* A value goes up if the bits that bf16 drops, as a fraction, and its pixel's own fraction add up to 1 or more. Those
 * of adjacent pixels step by the golden ratio, which spreads them evenly. */
static void dither(source s, run pixels, slice channels, stored *to, int64_t pitch) {
    for (int64_t p = 0, pixel = pixels.first; p < pixels.count; p++, pixel += pixels.step, to += pitch) {
        const vec_bits fraction = ((uint32_t)pixel * 0x9E3779B9u >> 16) + (vec_bits){0};
        for (int64_t c = 0; c < channels.count; c += LANES) {
            const int64_t i = pixel * s.channels + channels.first + c, count = channels.count - c;
            prefetch(s.x + i, s.lead);
            prefetch(s.addend + i, s.lead);
            vec sum = apply(affine_at(&s, channels.first + c, count), load_some(s.x + i, count));
            sum += load_some(s.addend + i, count);
            if (s.factor)
                sum *= load_some(s.factor + channels.first + c, count);
            store_upper_halves(to + c, carried(sum, fraction), count);
        }
    }
}

void round_pixels(const source *s, run pixels, slice channels, stored *to, int64_t pitch) {
    if (s->addend)
        dither(*s, pixels, channels, to, pitch);
    else if (s->scale)
        read_rows(s, pixels, channels, to, pitch, EXACT);
    else
        for (int64_t p = 0; p < pixels.count; p++)
            memmove(to + p * pitch, s->x + (pixels.first + p * pixels.step) * s->channels + channels.first,
                    (size_t)channels.count * sizeof *to);
}
#endif

/* ---- Sums by channel ---- */

bool new_tally(fgi_device *device, tally *t, bool wanted, int64_t ranges, int64_t channels) {
    const size_t bytes = (size_t)(ranges * TALLY_ROWS * round_up(channels, 8)) * sizeof(double);
    *t = (tally){wanted ? fgi_scratch(device, bytes) : NULL, channels, ranges};
    if (t->data)
        memset(t->data, 0, bytes);
    return t->data || !wanted;
}

/* Joins two sets' counts, means and sums of squared deviations (Chan, Golub and LeVeque, 1979). */
INLINE void join_moments(double *restrict count, double *restrict mean, double *restrict squares, double other_count,
                         double other_mean, double other_squares) {
    const double gap = other_mean - *mean, share = other_count / (*count + other_count);
    *squares += other_squares + gap * *count * gap * share;
    *mean += gap * share;
    *count += other_count;
}

/* Sums are taken about the first pixel, so that a large mean does not cancel the variance. */
INLINE void measure_strip(const tally *t, int64_t range, const stored *z, int64_t pixels, strip in) {
    vec origin[STRIP], sum[STRIP] = {0}, squares[STRIP] = {0};
    UNROLLED (v, in.vectors)
        origin[v] = load_some(z + in.c + v * LANES, in.count);
    for (int64_t p = 0; p < pixels; p++)
        UNROLLED (v, in.vectors) {
            const vec value = load_some(z + p * t->channels + in.c + v * LANES, in.count) - origin[v];
            sum[v] += value;
            squares[v] += value * value;
        }
    real origins[STRIP * LANES], sums[STRIP * LANES], all_squares[STRIP * LANES];
    UNROLLED (v, in.vectors) {
        store(origins + v * LANES, origin[v]);
        store(sums + v * LANES, sum[v]);
        store(all_squares + v * LANES, squares[v]);
    }
    double *to[] = {tally_row(t, range, COUNT) + in.c, tally_row(t, range, MEAN) + in.c,
                    tally_row(t, range, SQUARES) + in.c};
    const double n = (double)pixels, inverse = 1 / n;
    const int64_t lanes = in.vectors * lesser(in.count, LANES);
#pragma omp simd
    for (int64_t i = 0; i < lanes; i++) {
        const double offset = sums[i] * inverse;
        join_moments(to[COUNT] + i, to[MEAN] + i, to[SQUARES] + i, n, origins[i] + offset,
                     all_squares[i] - offset * sums[i]);
    }
}

void measure(const tally *t, const cell *at, const stored *z, int64_t first, int64_t count) {
    for (int64_t p = first, pixels; t->data && p < first + count; p += pixels) {
        pixels = even_share(first + count - p, MEASURED_PIXELS);
        FOR_STRIPS(at->channels, measure_strip, t, at->range, z + p * t->channels, pixels)
    }
}

void finish_moments(const fgi_device *device, const tally *t, const fgi_moments *moments) {
    if (!t->data)
        return;
    double *count = tally_row(t, 0, COUNT), *mean = tally_row(t, 0, MEAN), *squares = tally_row(t, 0, SQUARES);
    for (int64_t range = 1; range < t->ranges; range++) {
        const double *other[] = {tally_row(t, range, COUNT), tally_row(t, range, MEAN), tally_row(t, range, SQUARES)};
#pragma omp simd
        for (int64_t c = 0; c < t->channels; c++)
            join_moments(count + c, mean + c, squares + c, other[COUNT][c], other[MEAN][c], other[SQUARES][c]);
    }
    for (int64_t c = 0; c < t->channels; c++)
        fgi_store_moments(device, moments, REAL_TYPE, (int64_t)count[c], c, mean[c],
                          squares[c] < 0 ? 0 : squares[c] / count[c]);
}

/* ---- A norm's backward ---- */

/* h times a clamp's slope, which its input or its result tells */
INLINE vec through_clamp(const source *s, vec u, vec h) {
    return zero_where((u <= splat(s->low)) | (u >= splat(s->high)), h);
}

/* In cache. `known` has a smooth activation's slopes; without them the activation is a clamp. */
INLINE void through_norm_strip(const tally *t, const cell *at, source s, slopes known, patch from, stored *dx,
                               run pixels, strip in) {
    const int64_t first = at->channels.first;
    affine f[STRIP];
    vec s1[STRIP] = {0}, s2[STRIP] = {0};
    UNROLLED (v, in.vectors)
        f[v] = affine_at(&s, in.c + v * LANES, in.count);
    for (int64_t p = 0; p < pixels.count; p++)
        UNROLLED (v, in.vectors) {
            const int64_t c = in.c + v * LANES, i = (pixels.first + p) * s.channels + c;
            const vec x = load_some(s.x + i, in.count);
            const vec dy = load_some(from.data + p * from.pitch + c - first, in.count);
            const vec h = known.data ? dy * load(known.data + p * known.pitch + c - first)
                                     : through_clamp(&s, apply(f[v], x), dy);
            s1[v] += h;
            s2[v] = madd(h, x - f[v].centre, s2[v]);
            store_some(dx + i, h * f[v].scale, in.count);
        }
    if (!t->data)
        return;
    add_strip(tally_row(t, at->range, S1), s1, in);
    add_strip(tally_row(t, at->range, S2), s2, in);
}

void through_norm(const tally *t, const cell *at, const source *s, slopes kept, patch dy, stored *dx, run all) {
    for (run pixels = all; pixels.first < all.first + all.count; pixels.first += pixels.count) {
        pixels.count = even_share(all.first + all.count - pixels.first, SUMMED_PIXELS);
        const slopes known = slopes_after(kept, pixels.first - all.first);
        const patch from = rows_after(dy, pixels.first - all.first);
        if (known.data) {
            FOR_STRIPS(at->channels, through_norm_strip, t, at, *s, known, from, dx, pixels)
        } else if (s->smooth) {
            if (ROUNDS)
                store_rows(dx + pixels.first * s->channels + at->channels.first, s->channels, from, pixels.count,
                           at->channels.count, false);
            norm_backward(t, at, s, &(gradients){.dy = dx, .dy_pitch = s->channels, .dx = dx}, pixels);
        } else {
            FOR_STRIPS(at->channels, through_norm_strip, t, at, *s, NO_SLOPES, from, dx, pixels)
        }
    }
}

/* Up to five arrays stream through here, which is nearly twice as fast in the order of memory as by strips. So the sums
 * wait in s1 and s2, by channel of the slice. s and g come by value, so that the stores cannot change them. */
INLINE void backward_rows(source s, gradients g, run pixels, slice channels, slopes known, real *s1, real *s2) {
    for (int64_t p = 0; p < pixels.count; p++) {
        const stored *dy = g.dy + (pixels.first + p) * g.dy_pitch + channels.first;
        for (int64_t c = 0; c < channels.count; c += LANES) {
            const int64_t i = (pixels.first + p) * s.channels + channels.first + c, count = channels.count - c;
            const affine f = affine_at(&s, channels.first + c, count);
            const vec x = load_some(s.x + i, count), u = g.y ? load_some(g.y + i, count) : apply(f, x);
            vec h = load_some(dy + c, count);
            if (known.data)
                h *= load(known.data + p * known.pitch + c);
            else if (g.split)
                h = zero_where(u < 0, h) + zero_where(u >= 0, load_some(dy + s.channels + c, count));
            else
                h = through_clamp(&s, u, h);
            store(s1 + c, load(s1 + c) + h);
            store(s2 + c, madd(h, x - f.centre, load(s2 + c)));
            if (g.dx)
                store_some(g.dx + i, g.adds ? madd(h, f.scale, load_some(g.dx + i, count)) : h * f.scale, count);
            if (g.d_residual)
                store_some(g.d_residual + i, h, count);
        }
    }
}

/* Takes as many channels at a time as fit the stack, with their sums and a smooth activation's slopes. */
void norm_backward(const tally *t, const cell *at, const source *s, const gradients *g, run pixels) {
    enum { ROOM = SUMMED_PIXELS * 12 * LINE, WIDEST = ROOM / TOGETHER };
    _Alignas(vec) real room[ROOM], sums[2][WIDEST];
    const int64_t end = at->channels.first + at->channels.count;
    const int64_t width = s->smooth ? lesser(ROOM / pixels.count / LINE * LINE, WIDEST) : WIDEST;
    for (int64_t first = at->channels.first; first < end; first += width) {
        const slice piece = {first, lesser(width, end - first)};
        const slopes known = {room, round_up(piece.count, LANES)};
        clear(sums[S1], known.pitch);
        clear(sums[S2], known.pitch);
        if (s->smooth) {
            source with_dx = *s;
            with_dx.next = g->dx;
            read_smooth(&with_dx, pixels, piece, NULL, 0, known);
            backward_rows(*s, *g, pixels, piece, known, sums[S1], sums[S2]);
        } else {
            backward_rows(*s, *g, pixels, piece, NO_SLOPES, sums[S1], sums[S2]);
        }
        for (int row = S1; t->data && row <= S2; row++) {
            double *total = tally_row(t, at->range, row) + first;
            for (int64_t c = 0; c < piece.count; c++)
                total[c] += sums[row][c];
        }
    }
}

void finish_norm_gradients(const tally *t, const fgi_norm *norm) {
    if (!t->data)
        return;
    for (int64_t range = 1; range < t->ranges; range++)
        for (int row = S1; row <= S2; row++) {
            double *total = tally_row(t, 0, row);
            const double *other = tally_row(t, range, row);
            for (int64_t c = 0; c < t->channels; c++)
                total[c] += other[c];
        }
    for (int64_t c = 0; c < t->channels; c++)
        fgi_store_norm_gradients(norm, REAL_TYPE, c, tally_row(t, 0, S1)[c], tally_row(t, 0, S2)[c]);
}
