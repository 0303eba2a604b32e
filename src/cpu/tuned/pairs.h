/* The operands of a bf16 unit's product (cpu/bf16/unit.h), rounded and padded with zeros. Only bf16 sets have these. */
#ifndef FGI_CPU_PAIRS_H
#define FGI_CPU_PAIRS_H

#include "gemm.h"

static inline int64_t whole_tiles(int64_t count) {
    return round_up(count, FGI_UNIT_SIDE);
}

static inline int64_t whole_depth(int64_t k) {
    return round_up(k, FGI_UNIT_DEPTH);
}

/* A pitch for a left operand: an odd number of cache lines, so that the 16 rows of a tile fall in different sets. */
static inline int64_t left_pitch(int64_t k) {
    return (divide_up(k, FGI_UNIT_DEPTH) | 1) * FGI_UNIT_DEPTH;
}

/* The elements in one panel of a right operand */
static inline int64_t panel_size(int64_t k) {
    return whole_depth(k) * FGI_UNIT_SIDE;
}

#define pack_left TUNED(pack_left)
#define pack_right TUNED(pack_right)
#define pair_halves_left TUNED(pair_halves_left)
#define pair_halves_right TUNED(pair_halves_right)
#define copy_matrix TUNED(copy_matrix)
/* One of from's strides must be 1. The first writes whole_tiles(m) rows of whole_depth(k) elements. */
void pack_left(stored *to, int64_t pitch, strided from, int64_t m, int64_t k);
void pack_right(stored *to, int64_t panel, strided from, int64_t k, int64_t n);

/* A sum may take its terms in any order. These two operands pair term i with term i + half, not with its neighbour, so
 * that the right one can be read from any row on, and not only from an even one.
 * The left is from [k, m], transposed, with half = whole_depth(k) / 2. The right is `rows` rows of pairs, in panels of
 * whole_tiles(n) columns, all of which `from` must have. */
void pair_halves_left(stored *to, int64_t pitch, patch from, int64_t k, int64_t m);
void pair_halves_right(stored *to, int64_t panel, const stored *from, int64_t pitch, int64_t half, int64_t rows,
                       int64_t n);

/* to [m, n] = from, one of whose strides must be 1 */
void copy_matrix(patch to, strided from, int64_t m, int64_t n);

#endif
