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

/* The columns of a transposed block lie far apart, often in the same cache sets. */
static strided compacted(real *to, strided from, int64_t m, int64_t k) {
    for (int64_t j = 0; j < k; j++)
        for (int64_t i = 0; i < m; i += LANES)
            store(to + j * pitch_for(m) + i, load_some(from.data + j * from.column + i, m - i));
    return (strided){to, 1, pitch_for(m)};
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
            if (p.a.column > BLOCK_ROWS)
                p.a = compacted(part(j->copied_a, task.thread), p.a, p.m, p.k);
            p.c = (real *)a->c + (at.group * a->m + i) * a->n + column;
            p.start = k ? p.c : NULL;
            gemm(&p);
        }
    }
}

void TUNED(matmul)(fgi_device *device, const fgi_matmul_args *a) {
    matmul_job job = {.args = a};
    job.plan = plan_grid(device, (grid_request){a->m, a->batch, a->n, WIDEST, PANEL, 12, 4, (double)a->k / 16});
    const int64_t depth = lesser(a->k, BLOCK_DEPTH);
    job.packed_b = new_parts(device, job.plan.split.threads, packed_size(depth, job.plan.width));
    job.copied_a = new_parts(device, job.plan.split.threads, a->a.transposed ? depth * pitch_for(BLOCK_ROWS) : 0);
    if (job.packed_b.data && job.copied_a.data)
        fgi_run_tasks(job.plan.split, matmul_task, &job);
}
