#include "kernels/batch.h"

/* Both types are constants where this is called, so each pair gets a loop of its own. */
static inline __attribute__((always_inline)) void make_image(const fgi_batch_args *args, int64_t n, bool from_bytes,
                                                             bool to_floats) {
    const fgi_move move = fgi_batch_move(args, n);
    const int height = args->height, width = args->width, channels = args->channels, stored = args->source_channels;
    const int64_t source = args->gathered ? n : args->rows[n];
    for (int y = 0; y < height; y++)
        for (int c = 0; c < channels; c++) {
            const int row = y + move.down;
            const int64_t from = (source * height + row) * width * stored + (stored == 1 ? 0 : c);
            const int64_t to = (n * height + y) * width * channels + c;
            const double scale = args->scale[c], offset = args->offset[c];
            for (int64_t x = 0; x < width; x++) {
                const int64_t column = move.origin + x * move.step;
                double pixel = 0;
                if (row >= 0 && row < height && column >= 0 && column < width)
                    pixel = from_bytes ? (double)((const uint8_t *)args->pixels)[from + column * stored]
                                       : ((const float *)args->pixels)[from + column * stored];
                if (to_floats)
                    ((float *)args->images)[to + x * channels] = (float)(pixel * scale + offset);
                else
                    ((double *)args->images)[to + x * channels] = pixel * scale + offset;
            }
        }
}

/* On one thread: it is a small part of a step, and the loader's workers have the other cores. */
void fgi_cpu_batch(fgi_device *device, const fgi_batch_args *args) {
    (void)device;
    for (int64_t n = 0; n < args->count; n++) {
        if (args->pixel_type == FG_U8 && args->dtype == FG_F32)
            make_image(args, n, true, true);
        else
            make_image(args, n, args->pixel_type == FG_U8, args->dtype == FG_F32);
        args->labels[n] = args->all_labels[args->rows[n]];
    }
}
