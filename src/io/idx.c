/* IDX, the format of MNIST: two zeros, a type, a rank, big-endian 32-bit sizes, then big-endian values. */
#include "dataset.h"
#include <string.h>

static bool read_header(fgi_input *input, fgi_array *array) {
    static const struct {
        unsigned char code, size;
        char kind;
    } types[] = {{0x08, 1, 'u'}, {0x09, 1, 'i'}, {0x0B, 2, 'i'}, {0x0C, 4, 'i'}, {0x0D, 4, 'f'}, {0x0E, 8, 'f'}};
    unsigned char word[32];
    if (!fgi_input_read(input, word, 4))
        return false;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (word[0] == 0 && word[1] == 0 && word[2] == types[i].code)
            *array = (fgi_array){.kind = types[i].kind, .item_size = types[i].size, .shape.rank = word[3]};
    if (!array->kind) {
        const int64_t more = input->read(input->handle, word + 4, sizeof word - 4);
        const char *kind = fgi_recognise(word, more > 0 ? 4 + (size_t)more : 4);
        return FGI_FILE_FAIL(input->fg, FG_IO, input->path, "is not an IDX file%s%s", kind ? ", but " : "",
                             kind ? kind : "");
    }
    if (array->shape.rank > FG_MAX_RANK)
        return FGI_FILE_FAIL(input->fg, FG_IO, input->path, "its rank, %d, is over the limit of %d", array->shape.rank,
                             FG_MAX_RANK);
    for (int axis = 0; axis < array->shape.rank && fgi_input_read(input, word, 4); axis++)
        array->shape.dims[axis] = (int64_t)word[0] << 24 | word[1] << 16 | word[2] << 8 | word[3];
    return true;
}

bool fgi_read_idx(fgi_input *input, fgi_array *array) {
    *array = (fgi_array){0};
    read_header(input, array);
    return fgi_read_array_data(input, true, array);
}

/* Is this "PREFIXpart-what-idxN-ubyte", with '-' or '.' before idx, and with or without ".gz"? */
static bool is_named(const char *name, const char *part, const char *what) {
    char stem[32];
    const int length = snprintf(stem, sizeof stem, "%s-%s", part, what);
    const char *rest = strstr(name, stem);
    if (!rest || (rest[length] != '-' && rest[length] != '.') || strncmp(rest + length + 1, "idx", 3) != 0)
        return false;
    return fgi_ends_with(name, "-ubyte") || fgi_ends_with(name, "-ubyte.gz");
}

static const char *find_file(fg_dataset *dataset, const fgi_listing *folder, const char *part, const char *what) {
    const char *found = NULL;
    for (size_t i = 0; i < folder->files.count; i++) {
        const char *name = folder->files.items[i];
        if (!is_named(name, part, what))
            continue;
        if (found && strncmp(name, found, (size_t)(strstr(name, what) - name)) != 0)
            fgi_report_file(dataset->arena.fg, FG_INVALID, folder->path,
                            "has both %s and %s; give each data set a folder of its own", found, name);
        found = found ? found : name;
    }
    return fgi_path_in(&dataset->arena, folder->path, found);
}

static bool load(fg_dataset *dataset, void *source, const char *path, fgi_array *array) {
    (void)source;
    fgi_input input;
    return fgi_input_open(dataset->arena.fg, path, &input) && fgi_read_idx(&input, array);
}

fgi_found fgi_open_idx(fg_dataset *dataset, const fgi_listing *folder) {
    static const char *const names[] = {"train", "t10k", "test"};
    fgi_array_parts parts = {.load = load};
    for (int i = 0; i < 3 && !parts.images[1] && !parts.labels[1]; i++) {
        parts.images[i > 0] = find_file(dataset, folder, names[i], "images");
        parts.labels[i > 0] = find_file(dataset, folder, names[i], "labels");
    }
    const bool any = parts.images[0] || parts.labels[0] || parts.images[1] || parts.labels[1];
    return any ? fgi_take_parts(dataset, &parts) : FGI_NOT_THIS_FORMAT;
}
