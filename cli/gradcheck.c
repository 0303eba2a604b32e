/* fusegrad gradcheck: each op's fixed rows of the case table, against finite differences in f64. */
#include "cases.h"
#include "cli.h"

#include <math.h>
#include <string.h>

typedef struct {
    int64_t cases, failures, checked, left_out;
    double worst_error[2]; /* by order */
} tally;

static bool is_named(const case_op *op, const char *word) {
    return strcmp(op->name, word) == 0 || strcmp(op->family, word) == 0;
}

static void check_names(const cli_call *call) {
    for (int i = 0; i < call->count; i++) {
        char names[2048] = "";
        bool known = false;
        for (size_t j = 0; case_op_at(j); j++) {
            known |= is_named(case_op_at(j), call->words[i]);
            snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", j ? ", " : "", case_op_at(j)->name);
        }
        if (!known)
            cli_wrong_usage(call, "there is no op '%s'; there are %s", call->words[i], names);
    }
}

static bool is_chosen(const cli_call *call, const case_op *op) {
    bool chosen = call->count == 0;
    for (int i = 0; i < call->count; i++)
        chosen |= is_named(op, call->words[i]);
    return chosen;
}

static tally check_op(fg_context *fg, const case_op *op, bool fast) {
    tally total = {0};
    char text[CASE_TEXT];
    op_case c;
    for (size_t i = 0; case_at(CASES_SMALL, i, text) && fg_error(fg) == FG_OK; i++) {
        if (!case_parse(text, &c) || c.op != op)
            continue;
        for (int order = 1; order <= 2; order++) {
            fg_gradcheck_report report = FG_INIT(fg_gradcheck_report, );
            if (case_gradcheck(fg, &c, *FG_GRADCHECK(.order = order, .fast = fast, .report = &report)) != FG_OK) {
                cli_say("fusegrad: that was the case '%s', at order %d", text, order);
                total.failures++;
                fg_clear_error(fg);
            }
            total.cases += order == 1 && report.checked > 0;
            total.checked += report.checked;
            total.left_out += report.left_out;
            total.worst_error[order - 1] = fmax(total.worst_error[order - 1], report.worst_error);
        }
    }
    return total;
}

static void print_tally(const char *op, const tally *t, bool json) {
    if (!json) {
        printf("%-33s %5lld %8lld %8lld %10.1e %10.1e  %s\n", op, (long long)t->cases, (long long)t->checked,
               (long long)t->left_out, t->worst_error[0], t->worst_error[1], t->failures ? "FAILED" : "ok");
        return;
    }
    cli_json line = {0};
    cli_json_text(&line, "op", op);
    cli_json_integer(&line, "cases", t->cases);
    cli_json_integer(&line, "checked", t->checked);
    cli_json_integer(&line, "left_out", t->left_out);
    cli_json_number(&line, "worst_error", t->worst_error[0]);
    cli_json_number(&line, "worst_error_order_2", t->worst_error[1]);
    cli_json_bool(&line, "passed", t->failures == 0);
    cli_json_end(&line);
}

int cli_gradcheck(cli_call *call) {
    cli_common common = {0};
    bool fast = false;
    const cli_option options[] = {
        {"--fast", NULL, CLI_FLAG, &fast, "check one random direction for each input, instead of each element"},
        CLI_COMMON_OPTIONS(&common),
        {0},
    };
    cli_parse(call, options);
    check_names(call);
    if (common.precision != FG_SINGLE && common.precision != FG_DOUBLE)
        cli_wrong_usage(call, "finite differences need f64, not %s", cli_precision_name(common.precision));
    fg_context *fg = cli_open(call, &common);
    if (!common.json && fg_error(fg) == FG_OK)
        printf("Worst relative errors of the first and second derivatives, on %s\n%-33s %5s %8s %8s %10s %10s\n",
               fg_device_name(fg), "op", "cases", "points", "left out", "order 1", "order 2");
    bool failed = false;
    for (size_t i = 0; case_op_at(i) && fg_error(fg) == FG_OK; i++) {
        const tally t = is_chosen(call, case_op_at(i)) ? check_op(fg, case_op_at(i), fast) : (tally){0};
        if (t.cases || t.failures)
            print_tally(case_op_at(i)->name, &t, common.json);
        else if (call->count && is_chosen(call, case_op_at(i)))
            cli_say("%s has no gradient to check", case_op_at(i)->name);
        failed |= t.failures > 0;
    }
    return cli_close(fg) == CLI_OK && !failed ? CLI_OK : CLI_FAILED;
}
