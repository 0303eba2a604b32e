/* One right answer to each exercise of docs/tutorial. */
#include <fusegrad.h>

/* y = a * b + tanh(a), for scalars */
static void exercise_1(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    const fg_tensor tanh_slope = fg_add_scalar(fg_neg(fg_pow(fg_tanh(a), 2)), 1);
    *da = fg_mul(g, fg_add(b, tanh_slope));
    *db = fg_mul(g, a);
}

/* y = (a - b) / b, for a [3,3] and b [3] */
static void exercise_2(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_div(g, b);
    *db = fg_neg(fg_sum_over(fg_div(fg_mul(g, a), fg_mul(b, b)), FG_AXES(0), false));
}

/* y = sigmoid(a + b), where only y was saved */
static void exercise_3(fg_tensor g, fg_tensor y, fg_tensor *da, fg_tensor *db) {
    *da = *db = fg_mul(g, fg_sub(y, fg_mul(y, y)));
}

/* y = the matrix product of a and b */
static void exercise_4(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    *da = fg_matmul(g, fg_transpose(b, 0, 1));
    *db = fg_matmul(fg_transpose(a, 0, 1), g);
}

/* y = silu(a * b), for a [3,3] and b [3], where the product was not saved */
static void exercise_5(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    const fg_tensor u = fg_mul(a, b), s = fg_sigmoid(u);
    const fg_tensor h = fg_mul(g, fg_add(s, fg_mul(u, fg_sub(s, fg_mul(s, s)))));
    *da = fg_mul(h, b);
    *db = fg_sum_over(fg_mul(h, a), FG_AXES(0), false);
}

/* y = a * sigmoid(b * a), for images a and a scalar parameter b */
static void exercise_6(fg_tensor g, fg_tensor a, fg_tensor b, fg_tensor *da, fg_tensor *db) {
    const fg_tensor s = fg_sigmoid(fg_mul(a, b)), h = fg_mul(fg_mul(g, a), fg_sub(s, fg_mul(s, s)));
    *da = fg_add(fg_mul(g, s), fg_mul(h, b));
    *db = fg_sum(fg_mul(h, a));
}
