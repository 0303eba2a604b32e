/* Batches. Arrays that need no resizing lie whole on the device, where one kernel makes a batch of them. All other
 * images are made by worker threads, each with its target behind it, and the same kernel finishes them.
 * It also crops those photos that the cache holds on the device, of which workers make only the targets. */
#include "cache/cache.h"
#include "dataset.h"
#include "kernels/batch.h"
#include "ops/launch.h"
#include "parallel/split.h"
#include "tensor/tensor.h"
#include "workers.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_RESIDENT_BYTES (UINT64_C(2) << 30) /* of a device's own memory */

struct fg_loader {
    fgi_arena arena;
    fgi_owned link;
    fg_dataset *dataset;
    fg_loader_options options;
    uint64_t seed;
    fgi_framing framing;
    fgi_batch_args args; /* these two: all that does not change from batch to batch */
    fgi_targets_args targets;
    size_t target_offset; /* in what a worker makes of one position */

    int64_t end; /* the images of an epoch */
    fgi_batch_split split;
    int64_t largest_part; /* the workers make batches of this size, with gaps where a part is smaller */
    int64_t epoch, position;
    bool begun;             /* order, the key and the workers are set for this epoch and position */
    int64_t *order;         /* the row at each position */
    const int64_t *indices; /* the last batch's part of that */

    fgi_workers *workers;
    fgi_feed *feed;
    bool from_entries; /* its images are photos, and go through the cache's entries even without a cache */
    fgi_cache *cache;
    fgi_crop *crops;  /* with a cache, one for each image of the next batch */
    fg_tensor pixels; /* in a device's own memory: the whole set, or the feed's memory */
    fg_tensor all_targets, rows, images, labels, device_crops, taps;
};

/* Each epoch and purpose has a random stream of its own, apart from the context's. */
typedef enum { SHUFFLING = 1, AUGMENTING, VARYING } purpose;
static uint64_t stream_key(const fg_loader *loader, purpose use) {
    uint32_t bits[4];
    fgi_philox(loader->seed, UINT64_C(1) << 63 | (uint64_t)use << 56 | (uint64_t)loader->epoch, bits);
    return (uint64_t)bits[0] << 32 | bits[1];
}

static void hold(fg_tensor *slot, fg_tensor x) {
    if (fg_is_tensor(*slot))
        fg_release(*slot);
    *slot = fg_is_tensor(x) ? fg_keep(x) : FG_NONE;
    if (fg_is_tensor(x))
        fg_release(x);
}

static const void *hold_copy(fg_loader *loader, fg_tensor *slot, fg_dtype dtype, const void *values, size_t bytes) {
    hold(slot, fg_from_data(loader->arena.fg, dtype, FG_SHAPE((int64_t)(bytes / fg_dtype_size(dtype))), values, bytes));
    return fg_error(loader->arena.fg) ? NULL : fg_data(*slot, dtype, FG_ROW_MAJOR);
}

static size_t aligned_bytes(int64_t count, fg_dtype dtype) {
    return ((size_t)count * fg_dtype_size(dtype) + 7) / 8 * 8;
}

static int64_t batch_size_at(const fg_loader *loader, int64_t position) {
    const int64_t left = loader->end - position;
    return left < loader->options.batch ? left : loader->options.batch;
}

/* A rank's positions in the batch that begins at this one */
static fgi_batch_part part_of(const fg_loader *loader, int64_t position, int rank) {
    fgi_batch_part part = fgi_part_of_batch(&loader->split, batch_size_at(loader, position), rank);
    part.first += position;
    return part;
}

static void plan_parts(fg_loader *loader) {
    const fg_loader_options *options = &loader->options;
    loader->split = fgi_plan_batch_split(loader->arena.fg, options->split_among_ranks, options->min_batch);
    const int64_t first = part_of(loader, 0, 0).count;
    const int64_t last = part_of(loader, loader->end - loader->end % options->batch, 0).count;
    loader->largest_part = first > last ? first : last > 0 ? last : 1;
}

static bool make_image(void *user, int64_t place, void *image, fgi_problem *problem) {
    const fg_loader *loader = user;
    const fgi_batch_part own =
        part_of(loader, place / loader->largest_part * loader->options.batch, loader->split.rank);
    const int64_t position = own.first + place % loader->largest_part;
    if (position >= own.first + own.count)
        return true;
    fgi_framing framing = loader->framing;
    framing.position = (uint64_t)position;
    const fg_dataset *dataset = loader->dataset;
    const int64_t row = loader->order[position];
    const bool made = loader->cache          ? fgi_cache_render(loader->cache, row, &framing, image, problem)
                      : loader->from_entries ? fgi_render_uncached(dataset, row, &framing, image, problem)
                                             : fgi_dataset_render(dataset, row, &framing, image, problem);
    return made && (!dataset->info.has_targets ||
                    fgi_render_target(dataset, row, &framing, (char *)image + loader->target_offset, problem));
}

static bool has_memory_of_its_own(const fg_context *fg) {
    return fg->device.backend->feed_new != NULL;
}

/* Where the workers put their images. A GPU reads them from there, through a feed. */
static void *make_ring(fg_loader *loader, size_t images) {
    fg_context *fg = loader->arena.fg;
    const size_t stride = loader->args.stride, bytes = (size_t)loader->largest_part * stride;
    if (!has_memory_of_its_own(fg))
        return fgi_arena_alloc(&loader->arena, images, stride);
    hold(&loader->pixels, fg_empty(fg, FG_U8, FG_SHAPE(2, loader->largest_part, (int64_t)stride), FG_ROW_MAJOR));
    void *memory = fg_error(fg) ? NULL : fg_mutable_data(loader->pixels, FG_U8, FG_ROW_MAJOR), *ring = NULL;
    fgi_device *device = fgi_kernel_begin(fg);
    if (device) {
        loader->feed = device->backend->feed_new(device, memory, bytes, &ring, images * stride);
        fgi_kernel_end(fg);
    }
    return ring;
}

static void start_workers(fg_loader *loader) {
    fg_context *fg = loader->arena.fg;
    const int threads = loader->options.workers ? loader->options.workers : fg_thread_count(fg);
    fgi_batch_args *args = &loader->args;
    fgi_targets_args *targets = &loader->targets;
    args->source_channels = args->channels;
    loader->target_offset = aligned_bytes((int64_t)args->height * args->width * args->channels, args->pixel_type);
    targets->stored_type = fgi_framed_target_type(loader->dataset, &loader->framing);
    args->stride = targets->stride =
        loader->target_offset + aligned_bytes(targets->planes * targets->height * targets->width, targets->stored_type);
    args->gathered = true;
    void *ring = make_ring(loader, (size_t)fgi_workers_ring_images(threads, loader->largest_part));
    if (!fg_error(fg))
        loader->workers = fgi_workers_new(fg, threads, loader->largest_part, args->stride, ring, make_image, loader);
}

static void plan_targets(fg_loader *loader) {
    fg_context *fg = loader->arena.fg;
    const fg_dataset_info *info = &loader->dataset->info;
    const fgi_targets *stored = &loader->dataset->targets;
    const fg_loader_options *options = &loader->options;
    if (!info->has_targets) {
        loader->args.all_labels =
            hold_copy(loader, &loader->all_targets, FG_I64, info->labels, (size_t)info->count * sizeof(int64_t));
        return;
    }
    loader->targets = (fgi_targets_args){.stored_type = stored->dtype,
                                         .dtype = stored->whole ? FG_I64 : fg_default_dtype(fg),
                                         .planes = stored->planes,
                                         .height = stored->mask ? loader->framing.height : 1,
                                         .width = stored->mask ? loader->framing.width : 1,
                                         .stride = stored->bytes,
                                         .mask = stored->mask,
                                         .fill = stored->fill};
    const int64_t *end = stored->shape.dims + stored->shape.rank;
    if (!stored->mask && stored->shape.rank >= 3 && end[-2] == info->height && end[-1] == info->width &&
        (options->augment || options->flip_vertical || options->quarter_turns))
        fg_fail(fg, FG_INVALID,
                "loader: targets %s have the images' size, but would not move with them; set their .mask",
                FGI_SHAPE_TEXT(stored->shape));
}

/* Brightness and contrast clip at white, unless the values have no such bound. */
static double white_level(const fg_dataset *dataset) {
    const fgi_scale *scale = &dataset->scale;
    if (dataset->pixel_type == FG_U8)
        return 255;
    return fgi_is_like_photo(scale->low / scale->white, scale->high / scale->white) ? scale->white / scale->divisor : 0;
}

static void prepare(fg_loader *loader, const fg_preprocessing *preprocessing) {
    fg_context *fg = loader->arena.fg;
    const fg_dataset *dataset = loader->dataset;
    const fg_dataset_info *info = &dataset->info;
    fgi_framing *framing = &loader->framing;
    *framing = fgi_centre_framing(preprocessing);
    const fg_loader_options *options = &loader->options;
    const fg_augment augment = options->augment;
    const bool whole_frame = framing->crop == FG_CROP_NONE;
    framing->min_crop_area = augment == FG_CROP_FLIP && !whole_frame ? options->min_crop_area : 0;
    framing->no_mirror = options->no_mirror;
    const bool moved_by_kernel = augment != FG_NO_AUGMENT && framing->min_crop_area == 0;
    if (options->quarter_turns && framing->height != framing->width)
        fg_fail(fg, FG_INVALID, "loader: quarter turns need square images, not %dx%d", framing->height, framing->width);
    loader->seed = fg_get_random_state(fg).seed;
    loader->order = fgi_arena_alloc(&loader->arena, (size_t)info->count, sizeof *loader->order);

    fgi_batch_args *args = &loader->args;
    *args = (fgi_batch_args){.pixel_type = dataset->pixel_type,
                             .dtype = fg_default_dtype(fg),
                             .height = framing->height,
                             .width = framing->width,
                             .source_channels = info->channels,
                             .channels = framing->channels,
                             .stride = fgi_image_bytes(dataset),
                             .filter = framing->filter,
                             .white = white_level(dataset)};
    args->augment = (fgi_augment){.mirror = moved_by_kernel && !options->no_mirror,
                                  .reach = moved_by_kernel && !whole_frame ? 2 : 0,
                                  .flip_vertical = options->flip_vertical,
                                  .quarter_turns = options->quarter_turns,
                                  .brightness = options->brightness,
                                  .contrast = options->contrast};
    plan_targets(loader);
    for (int c = 0; c < framing->channels; c++) {
        args->scale[c] = dataset->gain / (preprocessing->std[c] * (dataset->pixel_type == FG_U8 ? 255 : 1));
        args->offset[c] = -preprocessing->mean[c] / preprocessing->std[c];
    }

    const fgi_targets *targets = &dataset->targets;
    const size_t bytes = (size_t)info->count * args->stride, target_bytes = (size_t)info->count * targets->bytes;
    const bool as_stored = dataset->pixels && (!info->has_targets || targets->values) &&
                           fgi_keeps_frame(dataset, framing) &&
                           (info->channels == framing->channels || info->channels == 1);
    if (as_stored && !has_memory_of_its_own(fg)) {
        args->pixels = dataset->pixels;
        loader->targets.stored = targets->values;
    } else if (as_stored && bytes + target_bytes <= MOST_RESIDENT_BYTES) {
        args->pixels = hold_copy(loader, &loader->pixels, dataset->pixel_type, dataset->pixels, bytes);
        if (info->has_targets)
            loader->targets.stored =
                hold_copy(loader, &loader->all_targets, targets->dtype, targets->values, target_bytes);
    } else {
        start_workers(loader);
        loader->crops = fgi_arena_alloc(&loader->arena, (size_t)loader->largest_part, sizeof *loader->crops);
        loader->from_entries = dataset->photos && !(dataset->crops_from_files && framing->min_crop_area > 0);
        loader->cache = fgi_cache_claim(loader->dataset, framing);
    }
}

static bool read_options(fg_context *fg, const fg_loader_options *given, fg_loader_options *options) {
    if (!fgi_read_options(fg, "loader", given, options))
        return false;
    options->batch = options->batch ? options->batch : 128;
    options->min_crop_area = fgi_or_default(options->min_crop_area, 0.08);
    options->brightness = fgi_or_default(options->brightness, 0);
    options->contrast = fgi_or_default(options->contrast, 0);
    if (options->batch < 0 || options->min_batch < 0 || options->min_batch > options->batch)
        fg_fail(fg, FG_INVALID, "loader: batch must be at least 1 and min_batch from 0 to it, not %d and %d",
                options->batch, options->min_batch);
    if (options->workers < 0 || options->workers > 1024)
        fg_fail(fg, FG_INVALID, "loader: workers must be from 1 to 1024, not %d", options->workers);
    if (!(options->min_crop_area > 0 && options->min_crop_area <= 1))
        fg_fail(fg, FG_INVALID, "loader: min_crop_area must be above 0 and at most 1, not %g", options->min_crop_area);
    if ((unsigned)options->augment > FG_CROP_FLIP)
        fg_fail(fg, FG_INVALID, "loader: there is no augmentation %d", (int)options->augment);
    if (!(options->brightness >= 0 && options->brightness <= 1 && options->contrast >= 0 && options->contrast <= 1))
        fg_fail(fg, FG_INVALID, "loader: brightness and contrast must be from 0 to 1, not %g and %g",
                options->brightness, options->contrast);
    return !fg_error(fg);
}

static void destroy(void *loader) {
    fg_loader_free(loader);
}

fg_loader *fg_loader_new(fg_dataset *dataset, const fg_loader_options *given) {
    fg_loader_options options = FG_INIT(fg_loader_options, );
    if (!dataset || !read_options(dataset->arena.fg, given, &options))
        return NULL;
    fg_context *fg = dataset->arena.fg;
    const fg_preprocessing *preprocessing = fg_dataset_preprocessing(dataset);
    fg_loader *loader = preprocessing ? fgi_calloc(fg, 1, sizeof *loader) : NULL;
    if (!loader)
        return NULL;
    const int64_t count = dataset->info.count, rest = count % options.batch;
    options.batch = count < options.batch ? (int)count : options.batch;
    *loader = (fg_loader){.arena.fg = fg, .dataset = dataset, .options = options};
    loader->end = rest < options.min_batch ? count - rest : count;
    plan_parts(loader);
    dataset->users++;
    fgi_own(fg, &loader->link, destroy, loader);
    prepare(loader, preprocessing);
    if (!fg_error(fg))
        return loader;
    fg_loader_free(loader);
    return NULL;
}

void fg_loader_free(fg_loader *loader) {
    if (!loader)
        return;
    fgi_disown(loader->arena.fg, &loader->link);
    fgi_workers_free(loader->workers);
    fgi_cache_release(loader->cache);
    if (loader->feed)
        loader->arena.fg->device.backend->feed_free(loader->feed);
    fg_tensor *held[] = {&loader->pixels, &loader->all_targets,  &loader->rows, &loader->images,
                         &loader->labels, &loader->device_crops, &loader->taps};
    for (size_t i = 0; i < sizeof held / sizeof(fg_tensor *); i++)
        hold(held[i], FG_NONE);
    fgi_dataset_drop(loader->dataset);
    fgi_arena_free(&loader->arena);
    free(loader);
}

const int64_t *fg_loader_indices(const fg_loader *loader) {
    return loader ? loader->indices : NULL;
}

int64_t fg_loader_length(const fg_loader *loader) {
    return loader ? (loader->end + loader->options.batch - 1) / loader->options.batch : 0;
}

fg_status fg_loader_seek(fg_loader *loader, int64_t epoch, int64_t batch) {
    if (!loader)
        return FG_INVALID;
    fg_context *fg = loader->arena.fg;
    if (epoch < 0 || epoch > INT32_MAX || batch < 0 || batch > fg_loader_length(loader))
        fg_fail(fg, FG_INVALID, "loader_seek: there is no batch %" PRId64 " of %" PRId64 " in epoch %" PRId64, batch,
                fg_loader_length(loader), epoch);
    if (!fg_error(fg)) {
        loader->epoch = epoch;
        loader->position = batch * loader->options.batch;
        loader->begun = false;
    }
    return fg_error(fg);
}

fg_context *fgi_loader_context(const fg_loader *loader) {
    return loader->arena.fg;
}

fgi_loader_state fgi_loader_get_state(const fg_loader *loader) {
    const fg_loader_options *options = &loader->options;
    const fgi_framing *framing = &loader->framing;
    const double settings[] = {
        options->batch,     options->shuffle,       options->augment,       (double)loader->end,
        options->no_mirror, options->flip_vertical, options->quarter_turns, options->brightness,
        options->contrast,  framing->channels,      framing->height,        framing->width,
        framing->filter,    framing->crop,          framing->crop_fraction, framing->min_crop_area};
    uint64_t checksum = fgi_hash(loader->dataset->info.fingerprint, settings, sizeof settings);
    checksum = fgi_hash(checksum, loader->args.scale, (size_t)framing->channels * sizeof(double));
    checksum = fgi_hash(checksum, loader->args.offset, (size_t)framing->channels * sizeof(double));
    return (fgi_loader_state){loader->seed, checksum, loader->epoch, loader->position / options->batch};
}

void fgi_loader_set_state(fg_loader *loader, fgi_loader_state state) {
    if (fg_loader_seek(loader, state.epoch, state.batch) == FG_OK)
        loader->seed = state.seed;
}

/* From a pause, at the next batch */
static void resume_workers(fg_loader *loader) {
    if (loader->cache)
        fgi_cache_settle(loader->cache);
    fgi_workers_start(loader->workers, loader->position / loader->options.batch * loader->largest_part,
                      fg_loader_length(loader) * loader->largest_part);
}

static void begin_epoch(fg_loader *loader) {
    const int64_t count = loader->dataset->info.count;
    const uint64_t key = stream_key(loader, SHUFFLING);
    if (loader->workers)
        fgi_workers_pause(loader->workers);
    for (int64_t i = 0; i < count; i++) { /* Fisher and Yates's shuffle, as the rows come in */
        uint32_t bits[4];
        fgi_philox(key, (uint64_t)i, bits);
        const int64_t j =
            loader->options.shuffle ? (int64_t)(((uint64_t)bits[0] << 32 | bits[1]) % (uint64_t)(i + 1)) : i;
        loader->order[i] = loader->order[j];
        loader->order[j] = i;
    }
    loader->args.augment.key = loader->framing.key = stream_key(loader, AUGMENTING);
    loader->args.augment.second_key = stream_key(loader, VARYING);
    loader->args.rows = hold_copy(loader, &loader->rows, FG_I64, loader->order, (size_t)count * sizeof *loader->order);
    if (loader->workers)
        resume_workers(loader);
}

static fg_tensor empty_targets(const fg_loader *loader, int64_t count) {
    if (!loader->dataset->info.has_targets)
        return fg_empty(loader->arena.fg, FG_I64, FG_SHAPE(count), FG_ROW_MAJOR);
    fg_shape shape = loader->dataset->targets.shape;
    shape.dims[0] = count;
    if (loader->targets.mask) {
        shape.dims[shape.rank - 2] = loader->targets.height;
        shape.dims[shape.rank - 1] = loader->targets.width;
    }
    return fg_empty(loader->arena.fg, loader->targets.dtype, shape, FG_ROW_MAJOR);
}

static void make_targets(fg_loader *loader, const fgi_batch_args *images, const void *made, size_t stride) {
    fgi_targets_args args = loader->targets;
    args.count = images->count;
    args.rows = images->gathered ? NULL : images->rows;
    args.augment = images->augment;
    if (images->gathered) {
        args.stored = made;
        args.stride = stride;
    }
    args.targets = fgi_write(fgi_peek(loader->labels));
    FGI_LAUNCH(loader->arena.fg, batch_targets, &args);
}

static void *hold_room(fg_loader *loader, fg_tensor *slot, size_t bytes) {
    hold(slot, FG_NONE);
    hold(slot, fg_empty(loader->arena.fg, FG_U8, FG_SHAPE((int64_t)bytes), FG_ROW_MAJOR));
    return fg_error(loader->arena.fg) ? NULL : fgi_write(fgi_peek(*slot));
}

/* Draws the crops of the photos that lie on the device, and makes room for them there. Returns their count. */
static int64_t plan_crops(fg_loader *loader, fgi_batch_part own, fgi_batch_args *args) {
    fgi_framing framing = loader->framing;
    int64_t found = 0;
    args->most_taps = 0;
    for (int64_t n = 0; n < own.count; n++) {
        framing.position = (uint64_t)(own.first + n);
        const fgi_crop crop = loader->crops[n] = fgi_cache_crop(loader->cache, loader->order[own.first + n], &framing);
        const int taps = crop.channels ? fgi_most_taps(args->filter, fmax(crop.rows.step, crop.columns.step)) : 0;
        args->most_taps = taps > args->most_taps ? taps : args->most_taps;
        found += crop.pixels != NULL;
    }
    const size_t taps_bytes = (size_t)(own.count * (args->height + args->width)) * fgi_taps_bytes(args->most_taps);
    args->crops = found ? hold_room(loader, &loader->device_crops, (size_t)own.count * sizeof(fgi_crop)) : NULL;
    args->taps = args->most_taps ? hold_room(loader, &loader->taps, taps_bytes) : NULL;
    return found;
}

/* Any allocation may make the cache give way, and then the workers have left out images that are no longer there.
 * So this makes the batch's last allocations. */
static int64_t find_on_device(fg_loader *loader, fgi_batch_part own, fgi_batch_args *args) {
    for (;;) {
        const int64_t found = plan_crops(loader, own, args);
        if (!fgi_cache_has_given_way(loader->cache) || fg_error(loader->arena.fg))
            return found;
        fgi_workers_pause(loader->workers);
        resume_workers(loader);
    }
}

static void send_crops(const fg_loader *loader, const fgi_batch_args *args) {
    fg_context *fg = loader->arena.fg;
    fgi_device *device = fgi_kernel_begin(fg);
    if (!device)
        return;
    for (int64_t n = 0; n < args->count; n++)
        fgi_cache_upload(loader->cache, loader->indices[n]);
    device->backend->upload(device, (void *)args->crops, loader->crops, (size_t)args->count * sizeof(fgi_crop));
    fgi_kernel_end(fg);
}

static void make_batch(fg_loader *loader) {
    fg_context *fg = loader->arena.fg;
    const fgi_batch_part own = part_of(loader, loader->position, loader->split.rank);
    const int64_t count = own.count;
    if (loader->options.split_among_ranks)
        fgi_note_whole_batch(fg, batch_size_at(loader, loader->position));
    fgi_batch_args args = loader->args;
    hold(&loader->images,
         fg_empty(fg, args.dtype, FG_SHAPE(count, args.channels, args.height, args.width), FG_CHANNELS_LAST));
    hold(&loader->labels, empty_targets(loader, count));
    loader->indices = loader->order + own.first;
    const int64_t on_device = loader->cache ? find_on_device(loader, own, &args) : 0;
    char *made = NULL;
    if (fg_error(fg) || (loader->workers && !(made = fgi_workers_take(loader->workers))) || count == 0)
        return;
    args.count = count;
    if (on_device > 0)
        send_crops(loader, &args);
    /* Where the workers made no image, their targets close ranks, so that only those are sent. */
    const size_t target_offset = on_device < count ? loader->target_offset : 0;
    const size_t stride = args.stride - (loader->target_offset - target_offset);
    for (size_t n = 0; made && stride < args.stride && n < (size_t)count; n++)
        memmove(made + n * stride, made + n * args.stride + loader->target_offset, stride);
    const char *sent = loader->feed && stride > 0 && !fg_error(fg)
                           ? fg->device.backend->feed_send(loader->feed, made, (size_t)count * stride)
                           : made;
    args.pixels = made ? sent : args.pixels;
    args.augment.position = (uint64_t)own.first;
    args.rows += own.first;
    args.images = fgi_write(fgi_peek(loader->images));
    args.labels = args.all_labels ? fgi_write(fgi_peek(loader->labels)) : NULL;
    FGI_LAUNCH(fg, batch, &args);
    if (!args.labels && !fg_error(fg))
        make_targets(loader, &args, sent ? sent + target_offset : NULL, stride);
}

bool fg_loader_next(fg_loader *loader, fg_tensor *images, fg_tensor *labels) {
    if (!loader)
        return false;
    fg_context *fg = loader->arena.fg;
    hold(&loader->images, FG_NONE);
    hold(&loader->labels, FG_NONE);
    loader->indices = NULL;
    if (!images || !labels) {
        fg_fail(fg, FG_INVALID, "loader_next: the place for the %s is NULL", images ? "labels" : "images");
        return false;
    }
    *images = *labels = (fg_tensor){.context = fg};
    if (loader->position >= loader->end)
        fg_loader_seek(loader, loader->epoch + 1, 0);
    else if (!fg_error(fg)) {
        if (!loader->begun)
            begin_epoch(loader);
        make_batch(loader);
        if (loader->cache)
            fgi_cache_tell_setbacks(loader->cache);
        loader->begun = !fg_error(fg); /* after an error is cleared, the same batch is tried again */
        if (loader->begun) {
            loader->position += loader->options.batch;
            *images = loader->images;
            *labels = loader->labels;
            return true;
        }
    }
    loader->indices = NULL;
    return false;
}
