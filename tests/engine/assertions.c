/* The assertions that fusegrad/criterion.h gives to users. */
#include "support.h"
#include <fusegrad/criterion.h>
#include <string.h>

static fg_tensor product(const fg_tensor in[], void *detaches) {
    return fg_mul(in[0], detaches ? fg_detach(in[1]) : in[1]);
}

Test(assertions, pass_what_is_right_and_describe_what_is_wrong) {
    fg_context *fg = open_device("cpu");
    const fg_tensor a = fg_require_grad(f32(fg, FG_SHAPE(2), 1, 2)), b = fg_require_grad(f32(fg, FG_SHAPE(2), 3, 4));
    fg_assert_gradients(product, 2, (fg_tensor[]){a, b}, FG_GRADCHECK(.order = 2, .fast = true));
    fg_assert_close(fg_log(f32(fg, FG_SHAPE(3), -1, 0, 2)), f64(fg, FG_SHAPE(3), NAN, -INFINITY, log(2)), 1e-6);

    char problem[512];
    cr_expect(!fg_is_close_(a, f32(fg, FG_SHAPE(2), 1, 2.5), 0.1, problem, sizeof problem));
    cr_expect_str_eq(problem, "element 1 is 2, not 2.5");
    cr_expect(!fg_is_close_(a, f32(fg, FG_SHAPE(2), 1, INFINITY), 0.1, problem, sizeof problem));
    cr_expect(!fg_is_close_(a, fg_reshape(a, FG_SHAPE(2, 1)), 0.1, problem, sizeof problem));
    cr_expect_str_eq(problem, "their shapes differ");
    const char *message = fg_gradient_problem_(product, 2, (fg_tensor[]){a, b}, FG_GRADCHECK(.user = fg));
    cr_expect(message && strstr(message, "input 1"));
    cr_expect(!fg_is_close_(a, a, 0.1, problem, sizeof problem) && strstr(problem, "input 1"),
              "a pending error fails too");
    fg_clear_error(fg);
    close_context(fg);
}
