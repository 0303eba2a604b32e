/* The product on Intel's AMX: tdpbf16ps adds a [16, 32] * b [32, 16] to a tile of 16 x 16 sums.
 *
 * Tiles 0 to 3 hold a square of 32 x 32 sums, 4 and 5 its two halves of a, and 6 and 7 those of b. So each tile that is
 * loaded serves two products. The instructions need those numbers as literals. */
#include "twins.h"

enum { SIDE = FGI_UNIT_SIDE, SQUARE = 2 * SIDE, B_PITCH = 2 * SIDE };

/* ldtilecfg's operand: every tile has its full size. */
static const struct {
    _Alignas(64) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} configuration = {
    .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

/* DO(tile of sums, tile of a, tile of b, offset in c), for the quarters of the square that lie inside c */
#define EACH_QUARTER(DO)                                                                                               \
    do {                                                                                                               \
        DO(0, 4, 6, 0);                                                                                                \
        if (wide)                                                                                                      \
            DO(1, 4, 7, SIDE);                                                                                         \
        if (tall)                                                                                                      \
            DO(2, 5, 6, lower);                                                                                        \
        if (tall && wide)                                                                                              \
            DO(3, 5, 7, lower + SIDE);                                                                                 \
    } while (0)
#define ZERO(sums, left, right, offset) ZERO_TILE(sums)
#define LOAD(sums, left, right, offset) LOAD_TILE(sums, c + (offset), c_pitch)
#define STORE(sums, left, right, offset) STORE_TILE(sums, c + (offset), c_pitch)

static void multiply_square(const fgi_pair_product *p, int64_t i, int64_t j) {
    DECLARE_TILES;
    const bool tall = p->m - i > SIDE, wide = p->n - j > SIDE;
    const int64_t a_pitch = p->a_pitch, b_panel = p->b_panel, c_pitch = p->c_pitch, lower = SIDE * c_pitch;
    float *c = p->c + i * c_pitch + j;
    if (p->adds)
        EACH_QUARTER(LOAD);
    else
        EACH_QUARTER(ZERO);
    for (const fgi_term *term = p->terms; term < p->terms + p->term_count; term++) {
        const uint16_t *a = p->a + term->a + i * a_pitch, *b = p->b + term->b + j / SIDE * b_panel;
        for (int64_t k = 0; k < p->k; k += FGI_UNIT_DEPTH) {
            LOAD_TILE(4, a + k, a_pitch);
            LOAD_TILE(6, b + k * SIDE, B_PITCH);
            DOT_TILES(0, 4, 6);
            if (wide) {
                LOAD_TILE(7, b + k * SIDE + b_panel, B_PITCH);
                DOT_TILES(1, 4, 7);
            }
            if (tall) {
                LOAD_TILE(5, a + k + SIDE * a_pitch, a_pitch);
                DOT_TILES(2, 5, 6);
            }
            if (tall && wide)
                DOT_TILES(3, 5, 7);
        }
    }
    EACH_QUARTER(STORE);
}

/* The tiles are released each time, so that a thread that is switched out has no 8 KiB of them to save, and other
 * libraries find them as they left them: unconfigured. */
static void multiply(const fgi_pair_product *p) {
    CONFIGURE_TILES(&configuration);
    for (int64_t j = 0; j < p->n; j += SQUARE)
        for (int64_t i = 0; i < p->m; i += SQUARE)
            for (int64_t index = 0; index < fgi_sum_count(p); index++) {
                const fgi_pair_product sum = fgi_sum_at(p, index);
                multiply_square(&sum, i, j);
            }
    RELEASE_TILES();
}

/* Its peak is 16. On a Xeon, with the operands in the second-level cache, it is about half of that. */
UNIT(amx, multiply, FGI_UNIT_DEPTH, 8);
