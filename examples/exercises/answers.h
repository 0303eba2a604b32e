/* Your answers to the exercises of docs/tutorial. Each gets g, the gradient of y, and must set those of a and b.
 * As they stand, all six are wrong. */
#include <fusegrad.h>

/* y = a * b + tanh(a), for scalars */
static void exercise_1(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_mul(g, b);
    *db = fg_mul(g, a);
}

/* y = (a - b) / b, for a [3,3] and b [3] */
static void exercise_2(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_div(g, b);
    *db = fg_mul(g, a);
}

/* y = sigmoid(a + b), where only y was saved */
static void exercise_3(fg_tensor g, fg_tensor y, fg_tensor *da, fg_tensor *db) {
    *da = *db = fg_mul(g, y);
}

/* y = the matrix product of a and b */
static void exercise_4(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_matmul(b, fg_transpose(g, 0, 1));
    *db = fg_neg(fg_matmul(fg_transpose(a, 0, 1), g));
}

/* y = silu(a * b), for a [3,3] and b [3], where the product was not saved */
static void exercise_5(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_mul(g, b);
    *db = fg_sum_over(fg_mul(g, a), FG_AXES(0), false);
}

/* y = a * sigmoid(b * a), for images a and a scalar parameter b */
static void exercise_6(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_mul(g, fg_sigmoid(fg_mul(a, b)));
    *db = fg_scale(b, 0);
}
