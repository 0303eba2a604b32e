#include "compare.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { MAX_JOBS = 16, MAX_FAILURES_SHOWN = 150 };

typedef struct {
    const char *name;
    fg_dtype dtype;
    int bits; /* of the inputs */
    double tolerance;
} number_type;
static const number_type types[] = {{"f64", FG_F64, 24, 1e-10},
                                    {"f32", FG_F32, 24, 1e-4},
                                    {"tf32", FG_F32, 8, 2e-3},
                                    {"bf16", FG_BF16, 8, 2e-2},
                                    {"f16", FG_F16, 8, 2e-3}};
static const char *const subjects[] = {"cuda",   "cpu",        "reference", "baseline",        "avx2",
                                       "avx512", "avx512bf16", "amx",       "avx512bf16-twin", "amx-twin"};

typedef struct {
    const comparison *what;
    char (*texts)[CASE_TEXT];
    size_t count, next;
    bool stopped;
    comparison_result result;
    pthread_mutex_t lock;
} run;

typedef struct {
    run *run;
    fg_context *reference, *contexts[COUNT(subjects)][2]; /* the second is for TF32 */
    const op_case *c;
    const number_type *type;
    const char *subject, *way;
} job;

/* What follows the word in the list, or NULL. */
static const char *find_word(const char *list, const char *word) {
    const size_t length = strlen(word);
    for (const char *at = list; at && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ',') && (!at[length] || strchr(",:", at[length])))
            return at + length;
    return NULL;
}

__attribute__((format(printf, 2, 3))) static void fail(const job *j, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&j->run->lock);
    if (j->run->result.failures++ < MAX_FAILURES_SHOWN)
        fprintf(stderr, "FAILED %s %s%s '%s': %s\n", j->subject, j->type->name, j->way, j->c->text, message);
    pthread_mutex_unlock(&j->run->lock);
}

/* ---- Comparing results ---- */

static double largest_of(const case_array arrays[], size_t count) {
    double largest = 0;
    for (size_t a = 0; a < count; a++)
        for (size_t i = 0; i < arrays[a].count; i++)
            if (fabs(arrays[a].values[i]) > largest && isfinite(arrays[a].values[i]))
                largest = fabs(arrays[a].values[i]);
    return largest;
}

static void write_index(fg_shape shape, size_t flat, char text[128]) {
    size_t index[FG_MAX_RANK];
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        index[axis] = flat % (size_t)shape.dims[axis];
        flat /= (size_t)shape.dims[axis];
    }
    text[0] = '\0';
    for (int axis = 0; axis < shape.rank; axis++)
        snprintf(text + strlen(text), 128 - strlen(text), "%s%zu", axis ? "," : "", index[axis]);
}

/* The error is measured against the tensor's largest value, or `least` if that is larger. */
static void compare_array(const job *j, const char *name, const case_array *got, const case_array *expected,
                          double least, double tolerance) {
    if (!got->values != !expected->values || got->shape.rank != expected->shape.rank ||
        memcmp(got->shape.dims, expected->shape.dims, (size_t)got->shape.rank * sizeof(int64_t)) != 0) {
        fail(j, "%s is missing or has another shape", name);
        return;
    }
    const double allowed = tolerance * fmax(largest_of(expected, 1), least);
    size_t wrong = 0, first = 0, last = 0;
    double worst = 0;
    for (size_t i = 0; i < expected->count; i++) {
        const double a = got->values[i], b = expected->values[i], error = fabs(a - b);
        if (a == b || (isnan(a) && isnan(b)))
            continue;
        worst = error <= worst || isnan(worst) ? worst : error;
        if (!(error <= allowed))
            first = wrong++ ? first : i, last = i;
    }
    if (wrong) {
        char from[128], to[128];
        write_index(expected->shape, first, from);
        write_index(expected->shape, last, to);
        fail(j, "%s[%s] is %.9g, not %.9g; %zu of %zu wrong, to [%s]; worst error %.3g, allowed %.3g", name, from,
             got->values[first], expected->values[first], wrong, expected->count, to, worst, allowed);
    }
    pthread_mutex_lock(&j->run->lock);
    j->run->result.comparisons += expected->values != NULL;
    if (!wrong && allowed > 0)
        j->run->result.worst = fmax(j->run->result.worst, worst / allowed);
    pthread_mutex_unlock(&j->run->lock);
}

/* In a tensor of a few elements all can have cancelled by chance, and so can any mean. Such a one is measured against
 * the size of its terms: the largest of the case's results, or that of a sum over the whole output. */
static void compare_results(const job *j, const case_results *got, const case_results *expected, double tolerance) {
    static const char *const outputs[] = {"output", "mean", "variance", "running mean", "running variance", "batches"};
    const double share = j->type->bits == 8 ? 1 : 0.01, tiny = 1e-3;
    const double output_terms = share * fmax(largest_of(expected->out, 1), 1);
    const double gradient_terms = share * fmax(largest_of(expected->gradients, CASE_INPUTS), 1);
    for (int i = 0; i < CASE_OUTPUTS; i++) {
        /* The moments are those of z as it is stored. Rounding z by d moves its variance by up to 2 d sigma. */
        const double sigma = i == 2 ? sqrt(largest_of(&expected->out[i], 1)) : 0;
        const double of_rounding = (i == 1 ? 1 : sigma) * output_terms / 4;
        const double least = expected->out[i].count < 16 ? output_terms : fmax(of_rounding, tiny);
        compare_array(j, outputs[i], &got->out[i], &expected->out[i], least, i == 5 ? 0 : tolerance);
    }
    for (int place = 0; place < CASE_INPUTS; place++) {
        const case_array *gradient = &expected->gradients[place];
        /* A weight's terms hold the values of norm(x), which may be well above 1, as the output then is. */
        const double term = place == CASE_Y && j->c->norm && j->c->kernel.rank ? output_terms : share;
        const double sum = term * sqrt((double)expected->out[0].count / fmax((double)gradient->count, 1));
        char name[32];
        snprintf(name, sizeof name, "d(%s)", case_input_name(place));
        compare_array(j, name, &got->gradients[place], gradient,
                      gradient->count < 16 ? fmax(gradient_terms, sum) : tiny, tolerance);
    }
}

/* ---- Running a case ---- */

static bool evaluate(const job *j, fg_context *fg, const op_case *c, fg_dtype dtype, case_mode mode, case_data *data,
                     case_results *results) {
    if (case_evaluate(fg, c, dtype, mode, data, results) == FG_OK)
        return true;
    fail(j, "%s", fg_error_message(fg));
    fg_clear_error(fg);
    if (fg_synchronize(fg) != FG_OK) { /* the device is lost */
        pthread_mutex_lock(&j->run->lock);
        j->run->stopped = true;
        pthread_mutex_unlock(&j->run->lock);
    }
    return false;
}

static void compare_one_way(job *j, const char *way, fg_context *fg, const op_case *c, case_mode mode, case_data *data,
                            const case_results *expected, double tolerance) {
    case_results got;
    j->way = way;
    if (evaluate(j, fg, c, j->type->dtype, mode, data, &got))
        compare_results(j, &got, expected, tolerance);
    case_free_results(&got);
}

static void compare_subject(job *j, fg_context *fg, case_data *data, const case_results *expected) {
    const char *extras = j->run->what->extras;
    const double tolerance = j->type->tolerance;
    case_results first;
    j->way = "";
    if (evaluate(j, fg, j->c, j->type->dtype, CASE_AS_WRITTEN, data, &first)) {
        compare_results(j, &first, expected, tolerance);
        if (find_word(extras, "twice"))
            compare_one_way(j, " twice", fg, j->c, CASE_AS_WRITTEN, data, &first, 0);
        /* A composition rounds each of its steps, so in 16 bits it is not held to the tolerance of one op. */
        if (find_word(extras, "recorded") && j->type->bits > 8)
            compare_one_way(j, " recorded", fg, j->c, CASE_RECORDED, data, expected, tolerance);
        if (find_word(extras, "unfused") && j->type->bits > 8 && (j->c->measure || j->c->norm) && j->c->kernel.rank) {
            op_case unfused = *j->c;
            unfused.unfused = true;
            compare_one_way(j, " unfused", fg, &unfused, CASE_AS_WRITTEN, data, expected, tolerance);
        }
    }
    case_free_results(&first);
}

static void compare_case(job *j) {
    case_data data = {0};
    case_results expected = {0};
    bool known = false;
    for (j->type = types; j->type < types + COUNT(types); j->type++) {
        if (!find_word(j->run->what->types, j->type->name))
            continue;
        if (data.bits != j->type->bits) {
            case_free_data(&data);
            case_free_results(&expected);
            data.bits = j->type->bits;
            j->subject = "the reference for", j->way = "";
            known = evaluate(j, j->reference, j->c, FG_F64, CASE_DENSE, &data, &expected);
        }
        for (size_t s = 0; s < COUNT(subjects) && known; s++) {
            j->subject = subjects[s];
            if (j->contexts[s][0])
                compare_subject(j, j->contexts[s][!strcmp(j->type->name, "tf32")], &data, &expected);
        }
    }
    case_free_data(&data);
    case_free_results(&expected);
}

static void *work(void *argument) {
    job *j = argument;
    run *r = j->run;
    for (;;) {
        pthread_mutex_lock(&r->lock);
        const char *text = r->next < r->count && !r->stopped ? r->texts[r->next++] : NULL;
        pthread_mutex_unlock(&r->lock);
        op_case c;
        if (!text || !case_parse(text, &c))
            return NULL;
        if (r->what->verbose)
            fprintf(stderr, "%s\n", text);
        j->c = &c;
        compare_case(j);
    }
}

/* ---- Choosing cases, and opening contexts ---- */

static const char *kind_of_convolution(const op_case *c) {
    const int64_t *weight = c->in[CASE_Y].shape.dims;
    if (strcmp(c->op->family, "conv") != 0)
        return c->op->family;
    if (weight[1] == 1 && c->x.dims[1] > 1)
        return "depthwise";
    return weight[2] * weight[3] == 1 ? "pointwise" : "dense";
}

static void add_case(run *r, const char *text, const char *filter) {
    op_case c;
    if (!case_parse(text, &c)) {
        fprintf(stderr, "FAILED to parse '%s'\n", text);
        r->result.failures++;
    } else if (!filter || find_word(filter, c.op->name) || find_word(filter, c.op->family) ||
               find_word(filter, kind_of_convolution(&c))) {
        void *grown = realloc(r->texts, (r->count + 1) * CASE_TEXT);
        if (!grown)
            abort();
        r->texts = grown;
        memcpy(r->texts[r->count++], c.text, CASE_TEXT);
    }
}

static void choose_cases(run *r) {
    static const struct {
        const char *name;
        case_set set;
        size_t count;
    } sets[] = {{"large", CASES_LARGE, SIZE_MAX}, /* the longest first, so that the jobs end together */
                {"layers", CASES_LAYERS, SIZE_MAX}, {"medium", CASES_MEDIUM, 200},
                {"small", CASES_SMALL, SIZE_MAX},   {"odd", CASES_ODD, 100},
                {"general", CASES_GENERAL, 1000},   {"random", CASES_RANDOM, 1000}};
    if (!r->what->sets)
        add_case(r, r->what->filter, NULL);
    for (size_t s = 0; s < COUNT(sets); s++) {
        const char *rest = find_word(r->what->sets, sets[s].name);
        const size_t count = rest && *rest == ':' ? strtoul(rest + 1, NULL, 10) : sets[s].count;
        char text[CASE_TEXT];
        for (size_t i = 0; rest && i < count && case_at(sets[s].set, i, text); i++)
            add_case(r, text, r->what->filter);
    }
}

static void stay_quiet(fg_status status, const char *message, void *user) {
    (void)status, (void)message, (void)user;
}

static fg_context *open_subject(run *r, const char *subject, int threads, fg_precision precision) {
    const bool gpu = !strcmp(subject, "cuda");
    if (gpu || !strcmp(subject, "cpu"))
        unsetenv("FG_CPU_ISA");
    else
        setenv("FG_CPU_ISA", subject, 1);
    fg_context *fg = fg_open(
        FG_CONTEXT(.device = gpu ? "cuda" : "cpu", .threads = threads, .precision = precision, .on_error = stay_quiet));
    unsetenv("FG_CPU_ISA");
    if (fg_error(fg) != FG_OK && !r->result.absent) {
        fprintf(stderr, "%s: %s\n", subject, fg_error_message(fg));
        r->result.absent = true;
    }
    return fg;
}

static void open_job(run *r, job *j) {
    const comparison *what = r->what;
    *j = (job){.run = r,
               .reference = open_subject(r, find_word(what->subjects, "cuda") ? "cpu" : "reference", 1, FG_SINGLE)};
    for (size_t s = 0; s < COUNT(subjects); s++) {
        if (find_word(what->subjects, subjects[s]))
            j->contexts[s][0] = open_subject(r, subjects[s], what->threads, FG_SINGLE);
        if (j->contexts[s][0] && find_word(what->types, "tf32"))
            j->contexts[s][1] = open_subject(r, subjects[s], what->threads, FG_TF32);
    }
}

static void close_job(job *j) {
    fg_close(j->reference);
    for (size_t s = 0; s < COUNT(subjects); s++)
        fg_close(j->contexts[s][0]), fg_close(j->contexts[s][1]);
}

static int job_count(const comparison *what) {
    cpu_set_t cores;
    int count = what->jobs;
    if (count <= 0)
        count =
            find_word(what->subjects, "cuda") && !sched_getaffinity(0, sizeof cores, &cores) ? CPU_COUNT(&cores) : 1;
    return count < MAX_JOBS ? count : MAX_JOBS;
}

comparison_result compare_cases(const comparison *what) {
    run r = {.what = what, .lock = PTHREAD_MUTEX_INITIALIZER};
    choose_cases(&r);
    job jobs[MAX_JOBS];
    pthread_t threads[MAX_JOBS];
    const int wanted = job_count(what);
    int opened = 0, started = 1;
    do
        open_job(&r, &jobs[opened++]);
    while (opened < wanted && (size_t)opened < r.count && !r.result.absent);
    if (!r.result.absent) {
        while (started < opened && pthread_create(&threads[started], NULL, work, &jobs[started]) == 0)
            started++;
        work(&jobs[0]);
    }
    for (int i = 1; i < started; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < opened; i++)
        close_job(&jobs[i]);
    r.result.cases = r.next;
    free(r.texts);
    return r.result;
}
