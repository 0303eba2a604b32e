/* Choosing a part of a picture, and resizing it with Pillow's antialiasing filters. */
#include "kernels/crop.h"
#include "kernels/random.h"
#include "picture.h"
#include <stdlib.h>
#include <string.h>

#ifdef __clang__ /* GCC does not contract in ISO C. The sums must round as those of kernels/crop.h do. */
#pragma STDC FP_CONTRACT OFF
#endif

void *fgi_workspace_for(fgi_workspace *workspace, fgi_workspace_use use, size_t bytes) {
    if (bytes > workspace->bytes[use]) {
        free(workspace->memory[use]);
        workspace->memory[use] = malloc(bytes);
        workspace->bytes[use] = workspace->memory[use] ? bytes : 0;
    }
    return workspace->memory[use];
}

void fgi_workspace_free(fgi_workspace *workspace) {
    for (int use = 0; use < FGI_USES; use++)
        free(workspace->memory[use]);
    *workspace = (fgi_workspace){0};
}

/* ---- Framing, as torchvision's transforms do it, in the picture as a viewer shows it ---- */

fgi_framing fgi_centre_framing(const fg_preprocessing *preprocessing) {
    return (fgi_framing){.channels = preprocessing->channels,
                         .height = preprocessing->height,
                         .width = preprocessing->width,
                         .filter = preprocessing->filter,
                         .crop = preprocessing->crop,
                         .crop_fraction = preprocessing->crop_fraction};
}

typedef struct {
    double left, top, width, height;
    bool mirror;
    int border_rows, border_columns; /* of the result, on both sides together, which the picture does not fill */
} box;

/* The picture is resized to rows by columns, and then cut or padded to the result's size. */
static box centre_box(double height, double width, const fgi_framing *to) {
    double rows = fmax(floor(to->height / to->crop_fraction), 1);
    double columns = fmax(floor(to->width / to->crop_fraction), 1);
    if (to->crop == FG_CROP_CENTER && width * rows <= height * columns)
        rows = floor(columns * height / width);
    else if (to->crop == FG_CROP_CENTER)
        columns = floor(rows * width / height);
    const double kept_rows = fmin(rows, to->height), kept_columns = fmin(columns, to->width);
    return (box){.left = nearbyint((columns - kept_columns) / 2) * width / columns,
                 .top = nearbyint((rows - kept_rows) / 2) * height / rows,
                 .width = kept_columns * width / columns,
                 .height = kept_rows * height / rows,
                 .border_rows = to->height - (int)kept_rows,
                 .border_columns = to->width - (int)kept_columns};
}

double fgi_share_kept(double height, double width, const fgi_framing *framing) {
    const box part = centre_box(height, width, framing);
    return part.height * part.width / (height * width);
}

static box random_box(double height, double width, const fgi_framing *to) {
    enum { TRIES = 10 };
    const double aspect = (double)to->width / to->height, stretch = 4.0 / 3, unit = 0x1p-32;
    uint32_t bits[4];
    fgi_philox(to->key, to->position * (TRIES + 1) + TRIES, bits);
    const bool mirror = (bits[0] & 1) && !to->no_mirror;
    for (uint64_t attempt = 0; attempt < TRIES; attempt++) {
        fgi_philox(to->key, to->position * (TRIES + 1) + attempt, bits);
        const double area = height * width * (to->min_crop_area + (1 - to->min_crop_area) * bits[0] * unit);
        const double ratio = aspect * pow(stretch, 2 * unit * bits[1] - 1);
        const double w = round(sqrt(area * ratio)), h = round(sqrt(area / ratio));
        if (w >= 1 && w <= width && h >= 1 && h <= height)
            return (box){floor((width - w + 1) * bits[2] * unit), floor((height - h + 1) * bits[3] * unit), w, h,
                         .mirror = mirror};
    }
    const double w = fmin(width, height * aspect * stretch), h = fmin(height, width / aspect * stretch);
    return (box){(width - w) / 2, (height - h) / 2, w, h, .mirror = mirror};
}

static void reverse(fgi_span *span) {
    span->first += (span->outputs - 1) * span->stride;
    span->stride = -span->stride;
}

static void flip_stored_axis(fgi_span *span, int size) {
    span->start = size - span->start - span->length;
    reverse(span);
}

static fgi_span whole_axis(int size, double shrinking, int64_t stride) {
    const int outputs = (int)ceil(size / shrinking);
    return (fgi_span){0, outputs * shrinking, outputs, 0, stride};
}

void fgi_frame(fgi_picture *picture, const fgi_framing *to) {
    if (to->shrinking > 0) {
        picture->columns = whole_axis(picture->width, to->shrinking, to->channels);
        picture->rows = whole_axis(picture->height, to->shrinking, (int64_t)picture->columns.outputs * to->channels);
        return;
    }
    const int turn = picture->orientation;
    const bool transposed = turn >= 5;
    const double height = transposed ? picture->width : picture->height;
    const double width = transposed ? picture->height : picture->width;
    const box part = to->min_crop_area > 0 ? random_box(height, width, to) : centre_box(height, width, to);
    const int64_t pixel = to->channels, row = to->width * pixel;
    const fgi_span down = {part.top, part.height, to->height - part.border_rows, part.border_rows / 2 * row, row};
    fgi_span across = {part.left, part.width, to->width - part.border_columns, part.border_columns / 2 * pixel, pixel};
    picture->has_border = part.border_rows > 0 || part.border_columns > 0;
    if (part.mirror)
        reverse(&across);
    picture->rows = transposed ? across : down;
    picture->columns = transposed ? down : across;
    if (turn == 2 || turn == 3 || turn == 7 || turn == 8)
        flip_stored_axis(&picture->columns, picture->width);
    if (turn == 3 || turn == 4 || turn == 6 || turn == 7)
        flip_stored_axis(&picture->rows, picture->height);
}

/* ---- Resizing ---- */

/* Each output's weights are padded with zeros to the widest count, for loops that always take as long. */
typedef struct {
    void *table;
    int most, widest;
} axis_taps;

static fgi_taps *taps_of(const axis_taps *taps, int output) {
    return fgi_taps_at(taps->table, taps->most, output);
}

static bool make_taps(const fgi_span *span, int size, fg_filter filter, fgi_workspace *workspace, fgi_workspace_use use,
                      axis_taps *taps) {
    const fgi_crop_axis axis = {.start = span->start, .step = span->length / span->outputs, .size = size};
    taps->most = fgi_most_taps(filter, axis.step);
    const size_t bytes = (size_t)span->outputs * fgi_taps_bytes(taps->most);
    if (!(taps->table = fgi_workspace_for(workspace, use, bytes)))
        return false;
    memset(taps->table, 0, bytes);
    for (int i = 0; i < span->outputs; i++) {
        fgi_make_taps(&axis, filter, i, taps_of(taps, i));
        taps->widest = taps_of(taps, i)->count > taps->widest ? taps_of(taps, i)->count : taps->widest;
    }
    return true;
}

enum { LANES = 4 }; /* channels are blended this many at a time, so a line has that much to spare */
typedef float lanes __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

/* line += the weighted sum of an output's rows, from element `offset` of each */
static void blend_rows(const fgi_picture *picture, fgi_taps *down, int64_t offset, int64_t length,
                       float *restrict line) {
    const int64_t stride = picture->row_stride ? picture->row_stride : (int64_t)picture->width * picture->channels;
    const uint8_t *bytes = picture->pixels;
    for (int k = 0; k < down->count; k++) {
        const float weight = fgi_weights_of(down)[k];
        const int64_t start = (down->first + k) * stride + offset;
        if (picture->dtype == FG_U8 && k + 1 < down->count) { /* two rows in one pass over the line */
            const float next = fgi_weights_of(down)[++k];
            for (int64_t i = 0; i < length; i++)
                line[i] = line[i] + weight * (float)bytes[start + i] + next * (float)bytes[start + stride + i];
        } else if (picture->dtype == FG_U8) {
            for (int64_t i = 0; i < length; i++)
                line[i] += weight * (float)bytes[start + i];
        } else if (picture->deep) {
            for (int64_t i = 0; i < length; i++)
                line[i] += weight * fgi_deep_value(((const uint16_t *)picture->pixels)[start + i]);
        } else {
            for (int64_t i = 0; i < length; i++)
                line[i] += weight * ((const float *)picture->pixels)[start + i];
        }
    }
}

static inline lanes blend(const float *weights, int count, const float *from, int stored) {
    lanes sum = {0};
    for (int k = 0; k < count; k++)
        sum += weights[k] * *(const lanes *)(from + (int64_t)k * stored);
    return sum;
}

static void blend_columns(const fgi_picture *picture, const axis_taps *across, const float *line, int channels,
                          void *image, int64_t row) {
    const int stored = picture->channels, left = taps_of(across, 0)->first;
    const fgi_span span = picture->columns;
    const bool bytes = picture->dtype == FG_U8;
    for (int x = 0; x < span.outputs; x++) {
        fgi_taps *taps = taps_of(across, x);
        const float *from = line + (int64_t)(taps->first - left) * stored;
        float pixel[FG_MAX_CHANNELS];
        for (int c = 0; c == 0 || c < stored; c += LANES) {
            const lanes sum = blend(fgi_weights_of(taps), taps->count, from + c, stored);
            memcpy(pixel + c, &sum, sizeof sum);
        }
        if (picture->bgr) {
            const float blue = pixel[0];
            pixel[0] = pixel[2];
            pixel[2] = blue;
        }
        if (stored >= 3 && channels == 1)
            pixel[0] = 0.299f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2];
        const int64_t to = row + span.first + x * span.stride;
        for (int c = 0; c < channels; c++) {
            const float value = pixel[stored == 1 ? 0 : c];
            if (bytes)
                ((uint8_t *)image)[to + c] = fgi_nearest_level(value);
            else
                ((float *)image)[to + c] = value;
        }
    }
}

/* Each sum's fourth lane is overwritten by the next. */
static inline void blend_rgb(const axis_taps *across, int count, const fgi_span *span, const float *line,
                             float *restrict sums) {
    const int left = taps_of(across, 0)->first, outputs = span->outputs;
    const ptrdiff_t step = (span->stride < 0 ? -1 : 1) * (ptrdiff_t)fgi_taps_bytes(across->most);
    char *first = (char *)taps_of(across, span->stride < 0 ? outputs - 1 : 0);
    for (int64_t x = 0; x < outputs; x++) {
        fgi_taps *taps = (fgi_taps *)(first + x * step);
        *(lanes *)(sums + 3 * x) = blend(fgi_weights_of(taps), count, line + (int64_t)(taps->first - left) * 3, 3);
    }
}

/* The usual case of blend_columns: RGB bytes that stay side by side, and are rounded a whole row at a time. */
static void blend_rgb_columns(const fgi_span *span, const axis_taps *across, const float *line, float *restrict sums,
                              uint8_t *restrict row) {
    switch (across->widest) { /* so that the usual counts are unrolled */
    case 2: blend_rgb(across, 2, span, line, sums); break;
    case 3: blend_rgb(across, 3, span, line, sums); break;
    case 4: blend_rgb(across, 4, span, line, sums); break;
    default: blend_rgb(across, across->widest, span, line, sums);
    }
    const int64_t count = 3 * (int64_t)span->outputs;
    row += span->stride < 0 ? span->first + 3 - count : span->first;
    for (int64_t i = 0; i < count; i++) {
        const int16_t level = (int16_t)(int)(sums[i] + 0.5f); /* vectors clip 16 bits at once */
        const int16_t above_black = level < 0 ? 0 : level;
        row[i] = (uint8_t)(above_black > 255 ? 255 : above_black);
    }
}

static bool resize_by_lines(const fgi_picture *picture, const fgi_framing *framing, fgi_workspace *workspace,
                            void *image) {
    const fgi_span *rows = &picture->rows, *columns = &picture->columns;
    axis_taps down = {0}, across = {0};
    if (!make_taps(rows, picture->height, framing->filter, workspace, FGI_ROW_TAPS, &down) ||
        !make_taps(columns, picture->width, framing->filter, workspace, FGI_COLUMN_TAPS, &across))
        return false;
    const fgi_taps *last = taps_of(&across, columns->outputs - 1);
    const int64_t left = (int64_t)taps_of(&across, 0)->first * picture->channels;
    const int64_t length = (int64_t)(last->first + last->count) * picture->channels - left;
    const size_t padded = (size_t)(length + (int64_t)across.widest * picture->channels + LANES);
    float *line =
        fgi_workspace_for(workspace, FGI_LINE, (padded + 3 * (size_t)columns->outputs + LANES) * sizeof *line);
    const bool rgb = picture->dtype == FG_U8 && picture->channels == 3 && framing->channels == 3 && !picture->bgr &&
                     llabs(columns->stride) == 3;
    for (int y = 0; line && y < rows->outputs; y++) {
        const int64_t row = rows->first + y * rows->stride;
        memset(line, 0, padded * sizeof *line);
        blend_rows(picture, taps_of(&down, y), left, length, line);
        if (rgb)
            blend_rgb_columns(columns, &across, line, line + padded, (uint8_t *)image + row);
        else
            blend_columns(picture, &across, line, framing->channels, image, row);
    }
    return line != NULL;
}

/* The same loops in wider vectors. Without FMA they give the same bits. */
#ifdef __x86_64__
__attribute__((target("avx2"), flatten)) static bool
resize_with_avx2(const fgi_picture *picture, const fgi_framing *framing, fgi_workspace *workspace, void *image) {
    return resize_by_lines(picture, framing, workspace, image);
}
#endif

static bool resize(const fgi_picture *picture, const fgi_framing *framing, fgi_workspace *workspace, void *image) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        return resize_with_avx2(picture, framing, workspace, image);
#endif
    return resize_by_lines(picture, framing, workspace, image);
}

/* Pillow resizes across first, and clips to bytes before it resizes down. That shows where the bicubic filter
 * overshoots at sharp edges, which it does unless the picture shrinks; so there, evaluation does the same. */
bool fgi_resample(const fgi_picture *picture, const fgi_framing *framing, fgi_workspace *workspace, void *image) {
    const fgi_span columns = picture->columns;
    if (picture->has_border)
        memset(image, 0,
               (size_t)framing->height * (size_t)(framing->width * framing->channels) * fg_dtype_size(picture->dtype));
    if (framing->filter != FG_BICUBIC || framing->min_crop_area > 0 || picture->dtype != FG_U8 ||
        columns.length >= 2.0 * columns.outputs || picture->height > 16 * picture->rows.outputs)
        return resize(picture, framing, workspace, image);
    const int64_t row = (int64_t)columns.outputs * picture->channels;
    fgi_picture across = *picture, down = *picture;
    across.rows = (fgi_span){0, picture->height, picture->height, 0, row};
    across.columns = (fgi_span){columns.start, columns.length, columns.outputs, 0, picture->channels};
    down.columns = (fgi_span){0, columns.outputs, columns.outputs, columns.first, columns.stride};
    down.width = columns.outputs;
    down.row_stride = row;
    down.bgr = false; /* the first pass has put red first */
    down.pixels = fgi_workspace_for(workspace, FGI_HALF_RESIZED, (size_t)(row * picture->height));
    return down.pixels &&
           resize(&across, &(fgi_framing){.channels = picture->channels, .filter = FG_BICUBIC}, workspace,
                  down.pixels) &&
           resize(&down, framing, workspace, image);
}
