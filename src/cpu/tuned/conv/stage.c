#include "stage.h"

stage plan_stage(fgi_device *device, stage_axis h, stage_axis w, int64_t channels, int64_t outputs) {
    stage s = {.h = h, .w = w, .pitch = pitch_for(channels)};

    const int64_t rows = greater(outputs / w.out, 1);
    s.piece_rows = divide_up(h.out, divide_up(h.out, rows));
    s.image_pieces = divide_up(h.out, s.piece_rows);
    s.band_pieces = greater(rows / h.out, 1);
    s.band_outputs = s.band_pieces * s.piece_rows * w.out;
    s.row_pitch = extent(&w, w.out) * s.pitch;
    s.piece_pitch = extent(&h, s.piece_rows) * s.row_pitch;
    s.size = s.band_pieces * s.piece_pitch;
    int64_t *origin = fgi_scratch(device, (size_t)s.band_outputs * sizeof *origin);
    s.origins = origin;
    for (int64_t piece = 0; origin && piece < s.band_pieces; piece++)
        for (int64_t y = 0; y < s.piece_rows; y++)
            for (int64_t x = 0; x < w.out; x++)
                *origin++ = piece * s.piece_pitch + y * h.step * s.row_pitch + x * w.step * s.pitch;
    return s;
}

band band_at(const stage *plan, int64_t piece, int64_t end) {
    const int64_t image = piece / plan->image_pieces, row = piece % plan->image_pieces * plan->piece_rows;
    const int64_t pieces = lesser(plan->band_pieces, end - piece), rows = lesser(plan->piece_rows, plan->h.out - row);
    return (band){(image * plan->h.out + row) * plan->w.out, pieces * rows * plan->w.out, pieces};
}

void stage_band(const stage *plan, const source *from, slice channels, int64_t piece, int64_t end, real *to) {
    const stage_axis *h = &plan->h, *w = &plan->w;
    const int64_t image = piece / plan->image_pieces, row = piece % plan->image_pieces * plan->piece_rows;
    const int64_t pieces = lesser(plan->band_pieces, end - piece), rows = lesser(plan->piece_rows, h->out - row);
    const int64_t top = row * h->step, height = extent(h, rows);
    const int64_t first_y = input_from(h, top), end_y = input_from(h, top + height);
    const int64_t first_x = input_from(w, 0), end_x = input_from(w, extent(w, w->out));
    if (plan->image_pieces > 1) { /* rows above and below the image may hold an earlier band */
        const int64_t below = lesser(greater(h->in + h->offset - top, 0), height);
        clear(to, lesser(greater(h->offset - top, 0), height) * plan->row_pitch);
        clear(to + below * plan->row_pitch, (height - below) * plan->row_pitch);
    }
    for (int64_t i = 0; first_x < end_x && i < pieces; i++)
        for (int64_t y = first_y; y < end_y; y++)
            read_pixels(from, (run){((image + i) * h->in + y) * w->in + first_x, end_x - first_x, 1}, channels,
                        to + i * plan->piece_pitch + (y + h->offset - top) * plan->row_pitch +
                            (first_x + w->offset) * plan->pitch,
                        plan->pitch);
}
