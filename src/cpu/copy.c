/* The strided copy, with a cast between any two types. */
#include "element.h"
#include "kernels.h"
#include "threads.h"

#define COPY_RUN(to_type, from_type, convert)                                                                          \
    do {                                                                                                               \
        if (to_step == 1 && from_step == 1)                                                                            \
            for (int64_t i = 0; i < count; i++)                                                                        \
                ((to_type *)to)[i] = convert(((const from_type *)from)[i]);                                            \
        else if (to_step == 1 && from_step == 0)                                                                       \
            for (int64_t i = 0; i < count; i++)                                                                        \
                ((to_type *)to)[i] = convert(*(const from_type *)from);                                                \
        else                                                                                                           \
            for (int64_t i = 0; i < count; i++)                                                                        \
                ((to_type *)to)[i * to_step] = convert(((const from_type *)from)[i * from_step]);                      \
    } while (0)

static void copy_run(const fgi_copy_args *a, void *restrict to, const void *restrict from, int64_t count) {
    const int64_t to_step = a->walk.strides[0][a->walk.rank - 1], from_step = a->walk.strides[1][a->walk.rank - 1];
    const size_t same_size = a->to_type == a->from_type ? fg_dtype_size(a->to_type) : 0;
    if (same_size && to_step == 1 && from_step == 1)
        memmove(to, from, (size_t)count * same_size);
    else if (same_size == 4)
        COPY_RUN(uint32_t, uint32_t, +);
    else if (same_size == 8)
        COPY_RUN(uint64_t, uint64_t, +);
    else if (a->to_type == FG_F32 && a->from_type == FG_BF16)
        COPY_RUN(float, uint16_t, float_of_bf16);
    else if (a->to_type == FG_BF16 && a->from_type == FG_F32)
        COPY_RUN(uint16_t, float, bf16_of_float);
    else if (a->to_type == FG_F32 && a->from_type == FG_F16)
        COPY_RUN(float, uint16_t, float_of_f16);
    else if (a->to_type == FG_F16 && a->from_type == FG_F32)
        COPY_RUN(uint16_t, float, f16_of_float);
    else if (a->to_type == FG_U8 && a->from_type == FG_I64)
        COPY_RUN(uint8_t, int64_t, (uint8_t));
    else
        for (int64_t i = 0; i < count; i++)
            put(a->to_type, to, i * to_step, get(a->from_type, from, i * from_step));
}

static void copy_task(const void *job, fgi_task task) {
    const fgi_copy_args *a = job;
    const int64_t length = a->walk.dims[a->walk.rank - 1];
    const int64_t to_size = (int64_t)fg_dtype_size(a->to_type), from_size = (int64_t)fg_dtype_size(a->from_type);
    for (int64_t i = task.begin, count, at[3]; i < task.end; i += count) {
        count = lesser(length - i % length, task.end - i);
        walk_offsets(&a->walk, i, at);
        copy_run(a, (char *)a->to + at[0] * to_size, (const char *)a->from + at[1] * from_size, count);
    }
}

void fgi_cpu_copy(fgi_device *device, const fgi_copy_args *args) {
    fgi_parallel(device, args->walk.count, 2, copy_task, args);
}
