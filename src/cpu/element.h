/* One element of any type, read or written as a double. */
#ifndef FGI_CPU_ELEMENT_H
#define FGI_CPU_ELEMENT_H

#include <fusegrad/tensor.h>
#include <math.h>
#include <string.h>

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_of_bf16(uint16_t half) {
    return float_of_bits((uint32_t)half << 16);
}

static inline uint16_t bf16_of_float(float value) {
    const uint32_t bits = bits_of_float(value);
    return (uint16_t)(isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float float_of_f16(uint16_t half) {
    const uint32_t sign = (half & 0x8000u) << 16, rest = half & 0x7FFFu;
    const uint32_t size = rest >= 0x7C00  ? rest << 13 | 0x7F800000
                          : rest >= 0x400 ? (rest << 13) + ((127 - 15) << 23)
                                          : bits_of_float((float)rest * 0x1p-24f);
    return float_of_bits(sign | size);
}

static inline uint16_t f16_of_float(float value) {
    const float size = fabsf(value);
    const uint32_t bits = bits_of_float(size);
    /* Adding 0.5 rounds to the subnormals' grid of 2^-24. */
    const uint32_t rest = isnan(value)      ? 0x7E00
                          : size >= 65520   ? 0x7C00
                          : size < 0x1p-14f ? bits_of_float(size + 0.5f) - bits_of_float(0.5f)
                                            : (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    return (uint16_t)((bits_of_float(value) >> 16 & 0x8000) | rest);
}

/* Rounds to odd, so that a second rounding to 16 bits gives what a single one would. */
static inline float odd_float_of(double value) {
    const float nearest = (float)value;
    if (nearest == value || isnan(value))
        return nearest;
    return float_of_bits((bits_of_float(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

/* Truncates and saturates; NaN gives 0. */
static inline int64_t integer_of(double value) {
    return isnan(value) ? 0 : value >= 0x1p63 ? INT64_MAX : value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

static inline double get(fg_dtype dtype, const void *array, int64_t i) {
    switch (dtype) {
    case FG_F32: return ((const float *)array)[i];
    case FG_F64: return ((const double *)array)[i];
    case FG_BF16: return float_of_bf16(((const uint16_t *)array)[i]);
    case FG_F16: return float_of_f16(((const uint16_t *)array)[i]);
    case FG_I64: return (double)((const int64_t *)array)[i];
    default: return ((const uint8_t *)array)[i];
    }
}

static inline void put(fg_dtype dtype, void *array, int64_t i, double value) {
    switch (dtype) {
    case FG_F32: ((float *)array)[i] = (float)value; break;
    case FG_F64: ((double *)array)[i] = value; break;
    case FG_BF16: ((uint16_t *)array)[i] = bf16_of_float(odd_float_of(value)); break;
    case FG_F16: ((uint16_t *)array)[i] = f16_of_float(odd_float_of(value)); break;
    case FG_I64: ((int64_t *)array)[i] = integer_of(value); break;
    default: ((uint8_t *)array)[i] = (uint8_t)integer_of(value); break;
    }
}

#endif
