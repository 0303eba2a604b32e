/* fusegrad bench --ops and --cliffs: forward plus backward of one case, as bench/peer/time_ops.py times it. */
#include "bench.h"
#include "cases.h"

#include <string.h>

enum { ROUNDS = 5 };

/* The first axis of a row's tensors is written as for a CPU, and is 16 times as long on a GPU. */
typedef struct {
    const char *name, *text;
    const char *nearest; /* for a cliff: the usual case that it may take three times as long as, */
    double work;         /* times this, for extra taps or fewer images */
} row;

static const row op_rows[] = {
    {"depthwise-3x3-112", .text = "conv2d_depthwise x=16,32,112,112 kernel=3 padding=1"},
    {"depthwise-3x3-112-s2", .text = "conv2d_depthwise x=16,64,112,112 kernel=3 stride=2 padding=1"},
    {"depthwise-3x3-14", .text = "conv2d_depthwise x=16,512,14,14 kernel=3 padding=1"},
    {"depthwise-7x7-56", .text = "conv2d_depthwise x=16,96,56,56 kernel=7 padding=3"},
    {"involution-7x7-56", .text = "involution2d x=8,64,56,56 kernel=7 padding=3 groups=4"},
    {"ncrelu", .text = "ncrelu x=16,128,56,56"},
    {"dgmm", .text = "dgmm x=1024,8192"},
    {"cdgmm", .text = "cdgmm x=512,8192,2"},
    {"im2col-3x3", .text = "im2col x=8,64,56,56 kernel=3 padding=1"},
    {"hadamard", .text = "mul x=128,3,128,128 y=128,3,128,128"},
    {0},
};

#define DEPTHWISE "conv2d_depthwise x=16,"
#define DENSE "conv2d x=8,"
#define SAME " kernel=3 padding=1"
static const row cliff_rows[] = {
    {"depthwise-5x5", DEPTHWISE "64,56,56 kernel=5 padding=2", DEPTHWISE "64,56,56" SAME, 25.0 / 9},
    {"depthwise-7x3-s2x1", DEPTHWISE "64,56,56 kernel=7,3 stride=2,1 padding=3,1", DEPTHWISE "64,56,56" SAME, 21.0 / 9},
    {"depthwise-dilated", DEPTHWISE "64,56,56 kernel=3 padding=2 dilation=2", DEPTHWISE "64,56,56" SAME, 1},
    {"depthwise-multiplier", DEPTHWISE "32,56,56 out=64" SAME, DEPTHWISE "64,56,56" SAME, 1},
    {"depthwise-3-channels", DEPTHWISE "3,112,112" SAME, DEPTHWISE "16,112,112" SAME, 1},
    {"depthwise-17-channels", DEPTHWISE "17,56,56" SAME, DEPTHWISE "32,56,56" SAME, 1},
    {"depthwise-24-channels", DEPTHWISE "24,56,56" SAME, DEPTHWISE "32,56,56" SAME, 1},
    {"depthwise-odd-image", DEPTHWISE "64,55,57" SAME, DEPTHWISE "64,56,56" SAME, 1},
    {"depthwise-batch-1", "conv2d_depthwise x=1,64,56,56" SAME, DEPTHWISE "64,56,56" SAME, 1.0 / 16},
    {"dense-5x5", DENSE "64,28,28 kernel=5 padding=2", DENSE "64,28,28" SAME, 25.0 / 9},
    {"dense-7x3-s2x1", DENSE "64,28,28 kernel=7,3 stride=2,1 padding=3,1", DENSE "64,28,28" SAME, 21.0 / 9},
    {"dense-dilated", DENSE "64,28,28 kernel=3 padding=2 dilation=2", DENSE "64,28,28" SAME, 1},
    {"dense-4-groups", DENSE "64,28,28 groups=4" SAME, DENSE "64,28,28" SAME, 1},
    {"dense-16-groups", DENSE "64,28,28 groups=16" SAME, DENSE "64,28,28" SAME, 1},
    {"dense-3-channels", DENSE "3,56,56" SAME, DENSE "16,56,56" SAME, 1},
    {"dense-17-channels", DENSE "17,56,56" SAME, DENSE "32,56,56" SAME, 1},
    {"dense-24-channels", DENSE "24,56,56" SAME, DENSE "32,56,56" SAME, 1},
    {"dense-odd-image", DENSE "64,27,29" SAME, DENSE "64,28,28" SAME, 1},
    {"dense-batch-1", "conv2d x=1,64,28,28" SAME, DENSE "64,28,28" SAME, 1.0 / 8},
    {"pointwise-3-channels", DENSE "3,112,112 kernel=1", DENSE "16,112,112 kernel=1", 1},
    {"pointwise-17-channels", DENSE "17,112,112 kernel=1", DENSE "32,112,112 kernel=1", 1},
    {"pointwise-24-channels", DENSE "24,112,112 kernel=1", DENSE "32,112,112 kernel=1", 1},
    {"pointwise-batch-1", "conv2d x=1,256,28,28 kernel=1", DENSE "256,28,28 kernel=1", 1.0 / 8},
    {0},
};

static const row *row_named(const row rows[], const char *name) {
    for (const row *r = rows; r->name; r++)
        if (strcmp(r->name, name) == 0)
            return r;
    return NULL;
}

void bench_check_op_names(const cli_call *call, bool cliffs) {
    const row *rows = cliffs ? cliff_rows : op_rows;
    for (int i = 0; i < call->count; i++) {
        op_case c;
        if (row_named(rows, call->words[i]) || (!cliffs && case_parse(call->words[i], &c)))
            continue;
        char names[1024] = "";
        for (const row *r = rows; r->name; r++)
            snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", r == rows ? "" : ", ", r->name);
        cli_wrong_usage(call, "there is no row '%s'; there are %s%s", call->words[i], names,
                        cliffs ? "" : ", and cases such as 'conv2d x=8,64,28,28 out=96 kernel=3 padding=1'");
    }
}

/* ---- Timing a case ---- */

typedef struct {
    op_case c;
    fg_tensor in[CASE_INPUTS], incoming[CASE_OUTPUTS];
} timed_case;

static fg_tensor forward_and_backward(const fg_tensor unused[], void *user) {
    const timed_case *t = user;
    fg_tensor out[CASE_OUTPUTS], gradients[CASE_INPUTS];
    (void)unused;
    case_call(&t->c, t->in, out);
    case_backward(&t->c, t->in, out, t->incoming, false, gradients);
    return FG_NONE;
}

static fg_tensor random_input(fg_context *fg, const op_case *c, int place) {
    static const fg_dtype of_precision[] = {FG_F32, FG_F64, FG_F32, FG_BF16, FG_F16};
    const fg_dtype dtype = case_input_dtype(c, place, of_precision[fg_precision_of(fg)]);
    const case_input *input = &c->in[place];
    const fg_scope scope = fg_scope_begin(fg);
    fg_tensor x;
    if (input->values == CASE_LABELS)
        x = fg_cast(fg_uniform(fg, FG_F64, input->shape, 0, input->scale), dtype);
    else if (input->values == CASE_POSITIVE || input->values == CASE_PROBABILITY)
        x = fg_uniform(fg, dtype, input->shape, 0.25, 0.75);
    else
        x = fg_scale(fg_randn(fg, dtype, input->shape), input->scale);
    return fg_scope_return(scope, case_lay_out(x, c->layouts[place]));
}

static double bytes_of(fg_tensor x) {
    return fg_is_tensor(x) ? (double)fg_numel(x) * (double)fg_dtype_size(fg_dtype_of(x)) : 0;
}

static double time_step(bench *b, fg_function function, void *user) {
    b->step = fg_step_new(b->fg, function, user);
    bench_run_step(b);
    const double ms = bench_median_ms(b, ROUNDS);
    fg_step_free(b->step);
    return ms;
}

/* bytes is the fewest that the two passes can move. */
static double time_case(bench *b, const char *text, bool scaled, double *bytes) {
    timed_case t = {0};
    case_parse(text, &t.c);
    if (scaled && fg_is_cuda(b->fg)) {
        t.c.x.dims[0] *= 16, t.c.y.dims[0] *= 16;
        case_describe_inputs(&t.c);
    }
    const fg_scope scope = fg_scope_begin(b->fg);
    const int reads = strcmp(t.c.op->family, "columns") == 0 ? 1 : 2;
    *bytes = 0;
    for (int place = 0; place < CASE_INPUTS; place++) {
        if (t.c.in[place].values != CASE_ABSENT)
            t.in[place] = random_input(b->fg, &t.c, place);
        if (case_has_gradient(&t.c, place))
            fg_require_grad(t.in[place]);
        *bytes += (reads + case_has_gradient(&t.c, place)) * bytes_of(t.in[place]);
    }
    /* Each output serves as its own incoming gradient, which so has its layout. */
    fg_set_recording(b->fg, false);
    case_call(&t.c, t.in, t.incoming);
    fg_set_recording(b->fg, true);
    *bytes += 2 * bytes_of(t.incoming[0]);
    const double ms = time_step(b, forward_and_backward, &t);
    fg_scope_end(scope);
    return ms;
}

static fg_tensor negate(const fg_tensor unused[], void *source) {
    (void)unused;
    fg_neg(*(const fg_tensor *)source);
    return FG_NONE;
}

static double streamed_bytes_per_ms(bench *b) {
    const fg_scope scope = fg_scope_begin(b->fg);
    fg_tensor source = fg_uniform(b->fg, FG_F32, FG_SHAPE(fg_is_cuda(b->fg) ? 1 << 28 : 1 << 26), -1, 1);
    const double rate = 2 * bytes_of(source) / time_step(b, negate, &source);
    fg_scope_end(scope);
    return rate;
}

/* ---- The two tables ---- */

static void report(const bench *b, const char *name, double ms, const char *limit_name, double limit_ms) {
    if (fg_error(b->fg) != FG_OK)
        return;
    if (b->json) {
        cli_json line = {0};
        cli_json_text(&line, "op", name);
        cli_json_number(&line, "ms", ms);
        cli_json_number(&line, limit_name, limit_ms);
        bench_end_line(b, &line);
    } else {
        printf("%10.4f ms  %6.2f x %s %9.4f ms  ", ms, ms / limit_ms, limit_name, limit_ms);
        cli_put_text(name, stdout);
        putchar('\n');
    }
    fflush(stdout);
}

static const char *chosen_name(const cli_call *call, const row rows[], int index) {
    if (call->count == 0)
        return rows[index].name;
    return index < call->count ? call->words[index] : NULL;
}

void bench_ops(bench *b, const cli_call *call) {
    const double bytes_per_ms = streamed_bytes_per_ms(b);
    const char *name;
    for (int i = 0; (name = chosen_name(call, op_rows, i)) && fg_error(b->fg) == FG_OK; i++) {
        const row *r = row_named(op_rows, name);
        double bytes;
        const double ms = time_case(b, r ? r->text : name, r != NULL, &bytes);
        report(b, name, ms, "floor", bytes / bytes_per_ms);
    }
}

void bench_cliffs(bench *b, const cli_call *call) {
    const char *name;
    for (int i = 0; (name = chosen_name(call, cliff_rows, i)) && fg_error(b->fg) == FG_OK; i++) {
        const row *r = row_named(cliff_rows, name);
        double bytes;
        const double ms = time_case(b, r->text, true, &bytes);
        report(b, name, ms, "bound", 3 * r->work * time_case(b, r->nearest, true, &bytes));
    }
}
