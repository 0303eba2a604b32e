#include "pairs.h"

enum { BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_DEPTH = 256, WIDEST = 512 };
/* Sums that are to be rounded wait in a workspace, so many rows at a time. */
enum { WAITING_ROWS = 4 * BLOCK_ROWS };

typedef struct {
    const fgi_matmul_args *args;
    const fgi_bf16_unit *unit;
    grid plan;
    parts copied_a, copied_b, packed_a, packed_b, sums; /* by thread */
} matmul_job;

/* Part of an operand. Element (i, j) is at i * row + j * column. */
typedef struct {
    const stored *data;
    int64_t row, column, m, n;
} block;

static block block_at(const fgi_matrix *matrix, int64_t item, int64_t i, int64_t j, int64_t m, int64_t n) {
    const int64_t row = matrix->transposed ? 1 : matrix->leading, column = matrix->transposed ? matrix->leading : 1;
    return (block){(const stored *)matrix->data + item * matrix->batch_stride + i * row + j * column, row, column, m,
                   n};
}

static region region_of(block b) {
    return b.column == 1 ? REGION(b.data, b.m, b.n, b.row) : REGION(b.data, b.n, b.m, b.column);
}

/* A block as `real`: where it lies, or copied to `spare` if it has to be converted or if the caller asks. */
static strided read_block(block from, bool copies, real *spare) {
    if (!ROUNDS && !copies)
        return (strided){(const real *)from.data, from.row, from.column};
    const bool by_rows = from.column == 1;
    const int64_t lines = by_rows ? from.m : from.n, length = by_rows ? from.n : from.m;
    const int64_t step = by_rows ? from.row : from.column;
    const int64_t pitch = pitch_for(length), lead = divide_up(LEAD, length) * step;
    for (int64_t line = 0; line < lines; line++)
        for (int64_t i = 0; i < length; i += LANES) {
            prefetch(from.data + line * step + i, lead);
            store(spare + line * pitch + i, load_some(from.data + line * step + i, length - i));
        }
    return (strided){spare, by_rows ? pitch : 1, by_rows ? 1 : pitch};
}

/* Sets p's b, for one of the two multiplications below. */
static void pack_b(const matmul_job *job, int thread, product *p, strided b) {
#ifdef FGI_BF16
    if (job->unit) {
        pack_right((stored *)part(job->packed_b, thread), panel_size(p->k), b, p->k, p->n);
        return;
    }
#endif
    p->b = pack(part(job->packed_b, thread), b, p->k, p->n);
}

static void multiply(const matmul_job *job, int thread, const product *p) {
#ifdef FGI_BF16
    if (job->unit) {
        stored *a = (stored *)part(job->packed_a, thread);
        pack_left(a, left_pitch(p->k), p->a, p->m, p->k);
        job->unit->multiply(&(fgi_pair_product){
            whole_tiles(p->m), whole_tiles(p->n), p->k, a, (const stored *)part(job->packed_b, thread),
            left_pitch(p->k), panel_size(p->k), &(fgi_term){0}, 1, p->c, p->c_pitch, .adds = p->start != NULL});
        return;
    }
#endif
    (void)job, (void)thread;
    gemm(p);
}

/* Rows begin up to end of a cell */
static void multiply_rows(const matmul_job *job, int thread, const cell *at, int64_t begin, int64_t end) {
    const fgi_matmul_args *a = job->args;
    const int64_t column = at->channels.first % a->n, depth = divide_up(a->k, divide_up(a->k, BLOCK_DEPTH));
    stored *c = (stored *)a->c + (at->group * a->m + begin) * a->n + column;
    const patch sums = sums_for(c, a->n, (patch){part(job->sums, thread), pitch_for(whole_tiles(job->plan.width))});
    product p = {.n = at->channels.count, .c_pitch = sums.pitch, .start_pitch = sums.pitch};
    for (int64_t k = 0; k < a->k; k += depth) {
        p.k = lesser(depth, a->k - k);
        const block b = block_at(&a->b, at->group, k, column, p.k, p.n);
        pack_b(job, thread, &p, read_block(b, false, part(job->copied_b, thread)));
        for (int64_t i = begin; i < end; i += BLOCK_ROWS) {
            p.m = lesser(BLOCK_ROWS, end - i);
            /* A block's rows (or columns, if it is transposed) may lie far apart, often in the same cache sets. Then
             * they come from memory faster one by one than in the product's order. */
            const block left = block_at(&a->a, at->group, i, k, p.m, p.k);
            p.a = read_block(left, left.row * left.column > BLOCK_DEPTH / 4, part(job->copied_a, thread));
            p.c = rows_after(sums, i - begin).data;
            p.start = k ? p.c : NULL;
            const bool last = i + p.m == end;
            const int64_t next_i = last ? begin : i + p.m, next_k = last ? k + p.k : k;
            p.next[0] = next_k == a->k
                            ? (region){0}
                            : region_of(block_at(&a->a, at->group, next_i, next_k, lesser(BLOCK_ROWS, end - next_i),
                                                 lesser(depth, a->k - next_k)));
            multiply(job, thread, &p);
        }
    }
    if (ROUNDS)
        store_rows(c, a->n, sums, end - begin, p.n, false);
}

static void matmul_task(const void *data, fgi_task task) {
    const matmul_job *job = data;
    const cell at = cell_of(&job->plan, task.index);
    for (int64_t begin = at.begin, end; begin < at.end; begin = end) {
        end = ROUNDS ? lesser(begin + WAITING_ROWS, at.end) : at.end;
        multiply_rows(job, task.thread, &at, begin, end);
    }
}

void TUNED(matmul)(fgi_device *device, const fgi_matmul_args *a) {
    matmul_job job = {.args = a, .unit = ROUNDS ? fgi_bf16_unit_of(device) : NULL};
    job.plan = plan_grid(device, (grid_request){a->m, a->batch, a->n, WIDEST, PANEL, 12, 4, (double)a->k / 16});
    const int64_t threads = job.plan.split.threads, depth = whole_depth(lesser(a->k, BLOCK_DEPTH));
    const int64_t rows = whole_tiles(lesser(a->m, BLOCK_ROWS)), width = whole_tiles(job.plan.width);
    job.copied_a = new_parts(device, threads, pitch_for(depth) * pitch_for(rows));
    job.packed_b = new_parts(device, threads, packed_size(depth, width));
    if (!job.copied_a.data || !job.packed_b.data)
        return;
    job.copied_b = job.packed_a = job.sums = job.copied_a; /* unused, unless sums are rounded */
    if (ROUNDS) {
        job.copied_b = new_parts(device, threads, pitch_for(depth) * pitch_for(width));
        job.packed_a = new_parts(device, threads, rows * left_pitch(depth) / 2);
        job.sums = new_parts(device, threads, whole_tiles(lesser(a->m, WAITING_ROWS)) * pitch_for(width));
    }
    if (job.copied_b.data && job.packed_a.data && job.sums.data)
        fgi_run_tasks(job.plan.split, matmul_task, &job);
}
