/* The product on AVX512-BF16: vdpbf16ps multiplies 32 values where an f32 instruction takes 16. */
#include "twins.h"

/* 16 independent sums hide the instruction's latency, and need 10 loads. */
enum { ROWS = 8, MOST_PANELS = 2 };

INLINE void multiply_block(const fgi_pair_product *p, int64_t i, int64_t j, int panels) {
    const int64_t a_pitch = p->a_pitch, b_panel = p->b_panel, c_pitch = p->c_pitch;
    float *c = p->c + i * c_pitch + j;
    row sums[ROWS][MOST_PANELS];
    UNROLLED(r, ROWS)
    UNROLLED(v, panels)
    sums[r][v] = p->adds ? load_row(c + r * c_pitch + v * FGI_UNIT_SIDE) : zero_row();
    for (const fgi_term *term = p->terms; term < p->terms + p->term_count; term++) {
        const uint16_t *a = p->a + term->a + i * a_pitch, *b = p->b + term->b + j / FGI_UNIT_SIDE * b_panel;
        for (int64_t k = p->k; k > 0; k -= 2, a += 2, b += 2 * (int64_t)FGI_UNIT_SIDE) {
            row b_row[MOST_PANELS];
            UNROLLED(v, panels)
            b_row[v] = load_row((const void *)(b + v * b_panel));
            UNROLLED(r, ROWS) {
                const row pair = repeat_pair(a + r * a_pitch);
                UNROLLED(v, panels)
                sums[r][v] = dot_pairs(sums[r][v], pair, b_row[v]);
            }
        }
    }
    UNROLLED(r, ROWS)
    UNROLLED(v, panels)
    store_row(c + r * c_pitch + v * FGI_UNIT_SIDE, sums[r][v]);
}

/* Two panels of b stay in cache while a streams past. */
static void multiply(const fgi_pair_product *p) {
    for (int64_t j = 0; j < p->n; j += (int64_t)MOST_PANELS * FGI_UNIT_SIDE)
        for (int64_t index = 0; index < fgi_sum_count(p); index++) {
            const fgi_pair_product sum = fgi_sum_at(p, index);
            for (int64_t i = 0; i < p->m; i += ROWS)
                if (p->n - j > FGI_UNIT_SIDE)
                    multiply_block(&sum, i, j, MOST_PANELS);
                else
                    multiply_block(&sum, i, j, 1);
        }
}

UNIT(avx512bf16, multiply, 2, 2);
