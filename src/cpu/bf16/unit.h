/* A bf16 unit: instructions that multiply pairs of bf16 values and add the products to f32 sums. The tuned bf16 sets
 * prepare the operands (tuned/pairs.h), and hand their matrix products to the unit that the processor has. */
#ifndef FGI_CPU_BF16_UNIT_H
#define FGI_CPU_BF16_UNIT_H

#include <stdbool.h>
#include <stdint.h>

/* Sizes are multiples of these: a vector or a tile row has 16 sums, or 32 bf16 values. */
enum { FGI_UNIT_SIDE = 16, FGI_UNIT_DEPTH = 32 };

/* Where a term of a product has its operands, in elements from a, b and c. A convolution has one for each tap. */
typedef struct {
    int64_t a, b, c;
} fgi_term;

/* c [m, n] = the sum over the terms of a [m, k] * b [k, n], plus c itself if `adds`. With `apart`, the terms are
 * not added up: each goes to a c of its own.
 *
 * m and n are multiples of FGI_UNIT_SIDE. A unit may go on from k to the next multiple of FGI_UNIT_DEPTH, so there b
 * must hold zeros, and a must hold numbers.
 * a is row-major. b is in panels of 16 columns, whose rows are interleaved in pairs: its element (i, j) is at
 *     j / 16 * b_panel + i / 2 * 32 + j % 16 * 2 + i % 2 */
typedef struct {
    int64_t m, n, k;
    const uint16_t *a, *b;
    int64_t a_pitch, b_panel;
    const fgi_term *terms;
    int64_t term_count;
    float *c;
    int64_t c_pitch;
    bool adds, apart;
} fgi_pair_product;

/* A product makes one sum, or one for each term that is apart. */
static inline int64_t fgi_sum_count(const fgi_pair_product *p) {
    return p->apart ? p->term_count : 1;
}

static inline fgi_pair_product fgi_sum_at(const fgi_pair_product *p, int64_t index) {
    fgi_pair_product sum = *p;
    if (p->apart)
        sum.terms += index, sum.term_count = 1, sum.c += sum.terms->c;
    return sum;
}

typedef struct {
    const char *name; /* for FG_CPU_ISA */
    void (*multiply)(const fgi_pair_product *product);
    int depth;   /* an instruction sums so many products, so k is in effect rounded up to this */
    int speedup; /* about how many times as fast as the same core's f32 products, with the operands in cache */
} fgi_bf16_unit;

/* Each has a twin: the same kernel with its instructions written in plain C (twins.h), which runs anywhere. */
extern const fgi_bf16_unit fgi_amx_unit, fgi_avx512bf16_unit, fgi_amx_twin_unit, fgi_avx512bf16_twin_unit;

#endif
