/* On one thread: a batch is a small part of a step, and the loader's workers have the other cores. */
#include "kernels/batch.h"

static void make_image(const fgi_batch_args *args, const fgi_crop *image, int64_t n) {
    const bool from_bytes = args->pixel_type == FG_U8, recolours = fgi_recolours(args);
    const fgi_move move = fgi_batch_move(&args->augment, n, args->height, args->width);
    fgi_colour colour = fgi_batch_colour(&args->augment, n);
    for (int share = 0; args->augment.contrast > 0 && share < FGI_GREY_SHARES; share++)
        colour.grey += fgi_grey_share(args, image, n, colour.brightness, share);
    for (int y = 0; y < args->height; y++)
        for (int x = 0; x < args->width; x++)
            fgi_make_pixel(args, from_bytes, args->dtype, recolours, image, move, colour, n, y, x);
}

/* What each byte becomes in each channel */
typedef struct {
    float of[FG_MAX_CHANNELS][UINT8_MAX + 1];
} normalised_bytes;

/* The usual case, with the same result: bytes that are only moved, and normalised to f32 */
static void look_up_image(const fgi_batch_args *args, const uint8_t *pixels, int64_t n, const normalised_bytes *table) {
    const int height = args->height, width = args->width, channels = args->channels, stored = args->source_channels;
    const fgi_move move = fgi_batch_move(&args->augment, n, height, width);
    static const uint8_t outside[FG_MAX_CHANNELS];
    float *to = (float *)args->images + n * height * width * channels;
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++) {
            const int from = fgi_moved_from(move, y, x, height, width);
            const uint8_t *pixel = from < 0 ? outside : pixels + (int64_t)from * stored;
            for (int c = 0; c < channels; c++)
                *to++ = table->of[c][pixel[stored == 1 ? 0 : c]];
        }
}

__attribute__((flatten)) void fgi_cpu_batch(fgi_device *device, const fgi_batch_args *args) {
    (void)device;
    const bool looks_up = args->pixel_type == FG_U8 && args->dtype == FG_F32 && !fgi_recolours(args);
    normalised_bytes table;
    for (int c = 0; looks_up && c < args->channels; c++)
        for (int byte = 0; byte <= UINT8_MAX; byte++)
            table.of[c][byte] = (float)fgi_unfused(byte, args->scale[c], args->offset[c]);

    for (int64_t n = 0; n < args->count; n++) {
        const fgi_crop image = fgi_batch_image(args, n);
        for (int i = 0; args->taps && i < args->height + args->width; i++)
            fgi_make_image_taps(args, n, i);
        if (looks_up && image.channels == 0)
            look_up_image(args, image.pixels, n, &table);
        else
            make_image(args, &image, n);
        if (args->labels)
            args->labels[n] = args->all_labels[args->rows[n]];
    }
}

size_t fgi_cpu_free_bytes(fgi_device *device) {
    (void)device;
    return SIZE_MAX;
}

void fgi_cpu_batch_targets(fgi_device *device, const fgi_targets_args *args) {
    (void)device;
    for (int64_t n = 0; n < args->count; n++) {
        const fgi_move move = fgi_target_move(args, n);
        for (int64_t plane = 0; plane < args->planes; plane++)
            for (int y = 0; y < args->height; y++)
                for (int x = 0; x < args->width; x++)
                    fgi_make_target(args, move, n, plane, y, x);
    }
}
