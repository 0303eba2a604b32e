/* The random stream: Philox4x32-10 (Salmon et al., 2011), where value i depends on the seed and i alone. */
#ifndef FGI_KERNELS_RANDOM_H
#define FGI_KERNELS_RANDOM_H

#include "kernel.h"
#include <math.h>

FGI_INLINE void fgi_philox(uint64_t seed, uint64_t position, uint32_t bits[4]) {
    uint32_t key_low = (uint32_t)seed, key_high = (uint32_t)(seed >> 32);
    bits[0] = (uint32_t)position;
    bits[1] = (uint32_t)(position >> 32);
    bits[2] = bits[3] = 0;
    for (int round = 0; round < 10; round++) {
        const uint64_t first = UINT64_C(0xD2511F53) * bits[0], second = UINT64_C(0xCD9E8D57) * bits[2];
        bits[0] = (uint32_t)(second >> 32) ^ bits[1] ^ key_low;
        bits[1] = (uint32_t)second;
        bits[2] = (uint32_t)(first >> 32) ^ bits[3] ^ key_high;
        bits[3] = (uint32_t)first;
        key_low += 0x9E3779B9u;
        key_high += 0xBB67AE85u;
    }
}

/* Normal by Box and Muller's method, or uniform in [0, 1) on a grid of 2^-24, which f32 holds exactly. */
FGI_INLINE double fgi_random_value(uint64_t seed, uint64_t position, bool normal) {
    uint32_t bits[4];
    fgi_philox(seed, position, bits);
    if (!normal)
        return (bits[0] >> 8) * 0x1p-24;
    const double radius = sqrt(-2 * log((bits[0] + 0.5) * 0x1p-32));
    return radius * cos(6.283185307179586 * 0x1p-32 * bits[1]);
}

#endif
