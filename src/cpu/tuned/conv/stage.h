/* Staging: a band of an image is copied to a workspace with its norm applied and its padding in place, so that the
 * kernel that slides over it tests no bounds. A band is some rows of one image, or several small images. */
#ifndef FGI_CPU_STAGE_H
#define FGI_CPU_STAGE_H

#include "cpu/tuned/fusion.h"

/* Input i lies at i * spacing + offset, with zeros all around, and output o reads span places from o * step on. */
typedef struct {
    int64_t in, out, spacing, offset, step, span;
} stage_axis;

typedef struct {
    stage_axis h, w;
    int64_t pitch, row_pitch, piece_pitch; /* in the workspace */
    int64_t piece_rows, image_pieces;      /* the rows of outputs in a piece, and the pieces in an image */
    int64_t band_pieces, band_outputs, size;
    const int64_t *origins; /* where each output of a band starts to read; NULL if there was no memory */
} stage;

/* A band's outputs, counted through the batch, and the pieces that they make. */
typedef struct {
    int64_t first, count, pieces;
} band;

/* The axis of a convolution; in backward, dx is a convolution of dz with the taps reversed. */
static inline stage_axis staged_axis(const fgi_axis *axis, bool backward) {
    const int64_t reach = (int64_t)(axis->kernel - 1) * axis->dilation;
    return backward ? (stage_axis){axis->out, axis->in, axis->stride, reach - axis->padding, 1, reach + 1}
                    : (stage_axis){axis->in, axis->out, 1, axis->padding, axis->stride, reach + 1};
}

/* The places that this many outputs read. */
static inline int64_t extent(const stage_axis *axis, int64_t outputs) {
    return (outputs - 1) * axis->step + axis->span;
}

/* The first input that lies at this place or after it. */
static inline int64_t input_from(const stage_axis *axis, int64_t place) {
    return lesser(divide_up(greater(place - axis->offset, 0), axis->spacing), axis->in);
}

#define plan_stage TUNED(plan_stage)
#define band_at TUNED(band_at)
#define stage_band TUNED(stage_band)
/* Bands of about this many outputs, for pixels of up to this many channels. The spacing must be 1. */
stage plan_stage(fgi_device *device, stage_axis h, stage_axis w, int64_t channels, int64_t outputs);
/* The band that starts at piece, and stops before end */
band band_at(const stage *plan, int64_t piece, int64_t end);
/* Stages it. `to` must start out as zeros. */
void stage_band(const stage *plan, const source *from, slice channels, int64_t piece, int64_t end, real *to);

#endif
