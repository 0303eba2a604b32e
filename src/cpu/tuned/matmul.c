#include "gemm.h"

enum { BLOCK_ROWS = 16 * TILE_ROWS, BLOCK_DEPTH = 256, WIDEST = 512 };

typedef struct {
    const fgi_matmul_args *args;
    grid plan;
    parts packed_b, copied_a;
} matmul_job;

static strided block_at(const fgi_matrix *matrix, int64_t item, int64_t i, int64_t j) {
    const int64_t row = matrix->transposed ? 1 : matrix->leading, column = matrix->transposed ? matrix->leading : 1;
    return (strided){(const real *)matrix->data + item * matrix->batch_stride + i * row + j * column, row, column};
}

/* A block's rows (or columns, if it is transposed) lie far apart, often in the same cache sets, and come from memory
 * faster one by one than in the product's order. */
static strided compacted(real *to, strided from, int64_t m, int64_t k) {
    const bool by_rows = from.column == 1;
    const int64_t lines = by_rows ? m : k, length = by_rows ? k : m, step = by_rows ? from.row : from.column;
    const int64_t pitch = pitch_for(length), lead = divide_up(LEAD, length) * step;
    for (int64_t line = 0; line < lines; line++)
        for (int64_t i = 0; i < length; i += LANES) {
            prefetch(from.data + line * step + i, lead);
            store(to + line * pitch + i, load_some(from.data + line * step + i, length - i));
        }
    return (strided){to, by_rows ? pitch : 1, by_rows ? 1 : pitch};
}

static region region_of(strided block, int64_t m, int64_t n) {
    return block.column == 1 ? (region){block.data, m, n, block.row} : (region){block.data, n, m, block.column};
}

static void matmul_task(const void *job, fgi_task task) {
    const matmul_job *j = job;
    const fgi_matmul_args *a = j->args;
    const cell at = cell_of(&j->plan, task.index);
    const int64_t column = at.channels.first % a->n, depth = divide_up(a->k, divide_up(a->k, BLOCK_DEPTH));
    product p = {.n = at.channels.count, .c_pitch = a->n, .start_pitch = a->n};
    for (int64_t k = 0; k < a->k; k += depth) {
        p.k = lesser(depth, a->k - k);
        p.b = pack(part(j->packed_b, task.thread), block_at(&a->b, at.group, k, column), p.k, p.n);
        for (int64_t i = at.begin; i < at.end; i += BLOCK_ROWS) {
            p.m = lesser(BLOCK_ROWS, at.end - i);
            p.a = block_at(&a->a, at.group, i, k);
            if (p.a.row * p.a.column > BLOCK_DEPTH / 4)
                p.a = compacted(part(j->copied_a, task.thread), p.a, p.m, p.k);
            p.c = (real *)a->c + (at.group * a->m + i) * a->n + column;
            p.start = k ? p.c : NULL;
            const bool last = i + p.m == at.end;
            const int64_t next_i = last ? at.begin : i + p.m, next_k = last ? k + p.k : k;
            p.next[0] = next_k == a->k ? (region){0}
                                       : region_of(block_at(&a->a, at.group, next_i, next_k),
                                                   lesser(BLOCK_ROWS, at.end - next_i), lesser(depth, a->k - next_k));
            gemm(&p);
        }
    }
}

void TUNED(matmul)(fgi_device *device, const fgi_matmul_args *a) {
    matmul_job job = {.args = a};
    job.plan = plan_grid(device, (grid_request){a->m, a->batch, a->n, WIDEST, PANEL, 12, 4, (double)a->k / 16});
    const int64_t depth = lesser(a->k, BLOCK_DEPTH);
    job.packed_b = new_parts(device, job.plan.split.threads, packed_size(depth, job.plan.width));
    job.copied_a = new_parts(device, job.plan.split.threads, pitch_for(depth) * pitch_for(lesser(a->m, BLOCK_ROWS)));
    if (job.packed_b.data && job.copied_a.data)
        fgi_run_tasks(job.plan.split, matmul_task, &job);
}
