#include "pairs.h"

/* LANES rows of LANES columns, from element (i, j) of a matrix [rows, columns]; zeros beyond its edges. */
INLINE void load_square(vec square[LANES], strided from, int64_t i, int64_t j, int64_t rows, int64_t columns) {
    const bool by_rows = from.column == 1;
    const int64_t lines = by_rows ? rows - i : columns - j, length = by_rows ? columns - j : rows - i;
    const int64_t corner = i * from.row + j * from.column, step = by_rows ? from.row : from.column;
    if (lines >= LANES && length >= LANES)
        UNROLLED (line, LANES)
            square[line] = load(from.data + corner + line * step);
    else
        UNROLLED (line, LANES)
            square[line] = line < lines && length > 0 ? load_some(from.data + corner + line * step, length) : splat(0);
    if (!by_rows)
        transpose(square);
}

INLINE vec_bits pair_of(vec first, vec second) {
    return nearest_bf16(first) >> 16 | (nearest_bf16(second) & 0xFFFF0000);
}

void pack_left(stored *to, int64_t pitch, strided from, int64_t m, int64_t k) {
    for (int64_t i = 0; i < whole_tiles(m); i += LANES)
        for (int64_t j = 0; j < whole_depth(k); j += LANES) {
            vec square[LANES];
            load_square(square, from, i, j, m, k);
            UNROLLED (line, LANES)
                store(to + (i + line) * pitch + j, square[line]);
        }
}

void pack_right(stored *to, int64_t panel, strided from, int64_t k, int64_t n) {
    for (int64_t j = 0; j < whole_tiles(n); j += LANES)
        for (int64_t i = 0; i < whole_depth(k); i += LANES) {
            stored *corner = to + j / FGI_UNIT_SIDE * panel + i * FGI_UNIT_SIDE + j % FGI_UNIT_SIDE * 2;
            vec square[LANES];
            load_square(square, from, i, j, k, n);
            UNROLLED (pair, LANES / 2) {
                const vec_bits both = pair_of(square[2 * pair], square[2 * pair + 1]);
                memcpy(corner + 2 * pair * FGI_UNIT_SIDE, &both, sizeof both);
            }
        }
}

void pair_halves_left(stored *to, int64_t pitch, patch from, int64_t k, int64_t m) {
    const int64_t half = whole_depth(k) / 2;
    const strided all = {from.data, from.pitch, 1};
    for (int64_t i = 0; i < half; i += LANES)
        for (int64_t j = 0; j < whole_tiles(m); j += LANES) {
            vec square[LANES], seconds[LANES];
            load_square(square, all, i, j, k, m);
            load_square(seconds, all, i + half, j, k, m);
            UNROLLED (line, LANES)
                square[line] = (vec)pair_of(square[line], seconds[line]);
            transpose(square);
            UNROLLED (line, LANES)
                memcpy(to + (j + line) * pitch + 2 * i, &square[line], sizeof *square);
        }
}

void pair_halves_right(stored *to, int64_t panel, const stored *from, int64_t pitch, int64_t half, int64_t rows,
                       int64_t n) {
    for (int64_t i = 0; i < rows; i++, from += pitch, to += FGI_UNIT_DEPTH)
        for (int64_t j = 0; j < divide_up(n, FGI_UNIT_SIDE); j++)
            UNROLLED (v, FGI_UNIT_SIDE / LANES) {
                const stored *first = from + j * FGI_UNIT_SIDE + v * LANES;
                const vec_bits both = (vec_bits)load(first) >> 16 | (vec_bits)load(first + half * pitch);
                memcpy(to + j * panel + 2 * v * LANES, &both, sizeof both);
            }
}

void copy_matrix(patch to, strided from, int64_t m, int64_t n) {
    for (int64_t i = 0; i < m; i += LANES)
        for (int64_t j = 0; j < n; j += LANES) {
            vec square[LANES];
            load_square(square, from, i, j, m, n);
            for (int64_t line = 0; line < lesser(LANES, m - i); line++) {
                real *row = rows_after(to, i + line).data + j;
                prefetch(row, LANES * to.pitch);
                store_some(row, square[line], n - j);
            }
        }
}
