/* Threads that make an epoch's images, in order, a few batches ahead of the one in use. */
#ifndef FGI_DATA_WORKERS_H
#define FGI_DATA_WORKERS_H

#include "picture.h"

typedef struct fgi_workers fgi_workers;
typedef bool (*fgi_image_maker)(void *user, int64_t position, void *image, fgi_problem *problem);

/* They make the images in `ring`, which must have room for this many, and outlive them. */
int64_t fgi_workers_ring_images(int threads, int64_t batch);
fgi_workers *fgi_workers_new(fg_context *fg, int threads, int64_t batch, size_t image_bytes, void *ring,
                             fgi_image_maker make, void *user);
void fgi_workers_free(fgi_workers *workers);

/* Returns once no image is being made, so that what `make` reads may change. */
void fgi_workers_pause(fgi_workers *workers);
/* From a pause: makes the positions from `first`, a multiple of the batch, up to `end`. */
void fgi_workers_start(fgi_workers *workers, int64_t first, int64_t end);
/* Waits for the next batch, which lasts until the next call. NULL, with the error set, if an image failed. */
void *fgi_workers_take(fgi_workers *workers);

#endif
