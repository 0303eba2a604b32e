/* The type of the activations in memory. A set computes in `real`, and keeps weights, vectors by channel and workspaces
 * in it. `stored` is the same type, unless the build defines FGI_BF16. Then load and store, and their partial forms,
 * convert in registers whenever they are given a pointer to `stored`, so a kernel reads the same in every set. */
#ifndef FGI_CPU_STORED_H
#define FGI_CPU_STORED_H

#include "vector.h"

#ifndef FGI_BF16

typedef real stored;
#define STORED_TYPE REAL_TYPE
#define ROUNDS false

INLINE real real_of(stored value) {
    return value;
}

INLINE stored stored_of(real value) {
    return value;
}

INLINE vec splat_stored(const stored *from) {
    return splat(*from);
}

#else

#include "cpu/element.h"

typedef uint16_t stored;
#define STORED_TYPE FG_BF16
#define ROUNDS true

typedef uint16_t vec_halves __attribute__((vector_size(LANES * sizeof(stored)), aligned(sizeof(stored))));

INLINE real real_of(stored value) {
    return float_of_bf16(value);
}

INLINE stored stored_of(real value) {
    return bf16_of_float(value);
}

INLINE vec splat_stored(const stored *from) {
    typedef uint16_t twice_as_many __attribute__((vector_size(sizeof(vec))));
    return (vec)((vec_bits)(*from + (twice_as_many){0}) << 16);
}

/* bf16 is the upper half of an f32, so adding to the lower half rounds it. The lower half of the result means nothing.
 * A NaN is left alone, since the carry could turn it into a zero. */
INLINE vec_bits carried(vec value, vec_bits addend) {
    return (vec_bits)value + (addend & (vec_bits)(value == value)); // NOLINT(misc-redundant-expression)
}

/* To the nearest, and ties to even */
INLINE vec_bits nearest_bf16(vec value) {
    return carried(value, 0x7FFF + ((vec_bits)value >> 16 & 1));
}

INLINE vec widen(vec_halves halves) {
#if LANES == 16
    return (vec)((vec_bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif LANES == 8
    /* The broadcast is part of the load, which leaves one instruction for the units that also multiply. */
    const mask bytes = (mask){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080; /* 0x80 gives a zero byte */
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)halves), (__m256i)bytes);
#else
    return (vec)(__builtin_convertvector(halves, vec_bits) << 16);
#endif
}

INLINE vec_halves upper_halves(vec_bits bits) {
#if LANES == 8
    const __m256i in_each_half = _mm256_shuffle_epi8((__m256i)bits, _mm256_set1_epi64x(0x0F0E0B0A07060302));
    return (vec_halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(in_each_half, 0x08));
#else
    return __builtin_convertvector(bits >> 16, vec_halves);
#endif
}

INLINE vec load_bf16(const stored *from) {
    return widen(*(const vec_halves *)from);
}

INLINE void store_bf16(stored *to, vec value) {
    *(vec_halves *)to = upper_halves(nearest_bf16(value));
}

/* AVX2 masks only whole words, so there the last element, which may be half of one, goes by itself. */
INLINE vec load_some_bf16(const stored *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        return load_bf16(from);
#if LANES == 16
    return widen((vec_halves)_mm256_maskz_loadu_epi16((__mmask16)((1u << count) - 1), from));
#elif LANES == 8
    const __m128i words = _mm_maskload_epi32((const int *)from, _mm256_castsi256_si128(first_lanes(count / 2)));
    return choose((mask){1, 2, 3, 4, 5, 6, 7, 8} == (lane_bits)count, splat_stored(from + count - 1),
                  widen((vec_halves)words));
#else
    return widen((vec_halves){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0});
#endif
}

INLINE void store_upper_halves(stored *to, vec_bits bits, int64_t count) {
    const vec_halves halves = upper_halves(bits);
    if (__builtin_expect(count >= LANES, 1)) {
        *(vec_halves *)to = halves;
        return;
    }
#if LANES == 16
    _mm256_mask_storeu_epi16(to, (__mmask16)((1u << count) - 1), (__m256i)halves);
#elif LANES == 8
    _mm_maskstore_epi32((int *)to, _mm256_castsi256_si128(first_lanes(count / 2)), (__m128i)halves);
    to[count - 1] = halves[count - 1];
#else
    for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count)
            to[lane] = halves[lane];
#endif
}

INLINE void store_some_bf16(stored *to, vec value, int64_t count) {
    store_upper_halves(to, nearest_bf16(value), count);
}

#define BY_TYPE(pointer, name) _Generic((pointer), stored * : name##_bf16, const stored * : name##_bf16, default : name)
#define load(from) BY_TYPE(from, load)(from)
#define store(to, value) BY_TYPE(to, store)(to, value)
#define load_some(from, count) BY_TYPE(from, load_some)(from, count)
#define store_some(to, value, count) BY_TYPE(to, store_some)(to, value, count)

#endif

#endif
