/* Matrix, diagonal and Hadamard products. */
#include "reference.h"

static double matrix_element(fg_dtype dtype, const fgi_matrix *matrix, int64_t item, int64_t i, int64_t j) {
    const int64_t offset = matrix->transposed ? j * matrix->leading + i : i * matrix->leading + j;
    return get(dtype, matrix->data, item * matrix->batch_stride + offset);
}

void fgi_reference_matmul(fgi_device *device, const fgi_matmul_args *a) {
    (void)device;
    for (int64_t item = 0; item < a->batch; item++)
        for (int64_t i = 0; i < a->m; i++)
            for (int64_t j = 0; j < a->n; j++) {
                double sum = 0;
                for (int64_t k = 0; k < a->k; k++)
                    sum += matrix_element(a->dtype, &a->a, item, i, k) * matrix_element(a->dtype, &a->b, item, k, j);
                put(a->dtype, a->c, (item * a->m + i) * a->n + j, sum);
            }
}

/* The real (0) or imaginary (1) part of u[i] * v[j], where v's imaginary part is multiplied by sign. */
static double product_part(const fgi_dgmm_args *a, int64_t part, const void *u, int64_t i, const void *v, int64_t j,
                           double sign) {
    if (!a->is_complex)
        return get(a->dtype, u, i) * get(a->dtype, v, j);
    const double u_re = get(a->dtype, u, 2 * i), u_im = get(a->dtype, u, 2 * i + 1);
    const double v_re = get(a->dtype, v, 2 * j), v_im = sign * get(a->dtype, v, 2 * j + 1);
    return part == 0 ? u_re * v_re - u_im * v_im : u_re * v_im + u_im * v_re;
}

static int64_t diagonal_index(const fgi_dgmm_args *a, int64_t i) {
    return a->side == FG_RIGHT ? i % a->columns : i / a->columns;
}

void fgi_reference_dgmm_forward(fgi_device *device, const fgi_dgmm_args *a) {
    (void)device;
    const int64_t parts = a->is_complex ? 2 : 1;
    for (int64_t i = 0; i < a->rows * a->columns; i++)
        for (int64_t part = 0; part < parts; part++)
            put(a->dtype, a->y, i * parts + part, product_part(a, part, a->a, i, a->d, diagonal_index(a, i), 1));
}

void fgi_reference_dgmm_backward(fgi_device *device, const fgi_dgmm_args *a) {
    const int64_t parts = a->is_complex ? 2 : 1, length = a->side == FG_RIGHT ? a->columns : a->rows;
    double *dd = zeros(device, length * parts);
    if (!dd)
        return;
    for (int64_t i = 0; i < a->rows * a->columns; i++)
        for (int64_t part = 0; part < parts; part++) {
            if (a->da)
                put(a->dtype, a->da, i * parts + part, product_part(a, part, a->dy, i, a->d, diagonal_index(a, i), -1));
            if (a->dd)
                dd[diagonal_index(a, i) * parts + part] += product_part(a, part, a->dy, i, a->a, i, -1);
        }
    put_all(a->dtype, a->dd, dd, length * parts);
}

void fgi_reference_hadamard_backward(fgi_device *device, const fgi_hadamard_args *a) {
    (void)device;
    for (int64_t i = 0; i < a->count; i++) {
        put(a->dtype, a->da, i, get(a->dtype, a->dy, i) * get(a->dtype, a->b, i));
        put(a->dtype, a->db, i, get(a->dtype, a->dy, i) * get(a->dtype, a->a, i));
    }
}
