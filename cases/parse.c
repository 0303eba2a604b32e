/* From the text of a case to its struct. */
#include "cases.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum { LIST, NUMBER, LETTERS, FLAG } field_kind;
typedef struct {
    const char *name;
    field_kind kind;
    size_t offset, size;
} field;

// clang-format off
#define FIELD(name, kind) {#name, kind, offsetof(op_case, name), sizeof(((op_case *)NULL)->name)}
static const field fields[] = {
    FIELD(x, LIST), FIELD(y, LIST), FIELD(out, LIST), FIELD(groups, LIST), FIELD(kernel, LIST), FIELD(stride, LIST),
    FIELD(padding, LIST), FIELD(dilation, LIST), FIELD(axes, LIST), FIELD(size, LIST), FIELD(constant, LIST),
    FIELD(p, NUMBER), FIELD(q, NUMBER), FIELD(slope, NUMBER), FIELD(layouts, LETTERS), FIELD(incoming, LETTERS),
    FIELD(bias, FLAG), FIELD(norm, FLAG), FIELD(bare, FLAG), FIELD(residual, FLAG), FIELD(measure, FLAG),
    FIELD(running, FLAG), FIELD(eval, FLAG), FIELD(ceil, FLAG), FIELD(keep, FLAG), FIELD(left, FLAG),
    FIELD(unfused, FLAG), FIELD(weighted, FLAG), FIELD(shortcut, FLAG), FIELD(pool, FLAG), FIELD(twice, FLAG),
    FIELD(output_padding, LIST), FIELD(positive, FLAG), FIELD(soft, FLAG), FIELD(summed, FLAG), FIELD(unreduced, FLAG),
    FIELD(nearest, FLAG), FIELD(bicubic, FLAG), FIELD(corners, FLAG), FIELD(maximum, FLAG), FIELD(scaled, FLAG),
    FIELD(expanded, FLAG),
};
// clang-format on

static bool parse_list(const char *text, case_list *list) {
    const long long limit = 1 << 28; /* so that products of two cannot overflow */
    *list = FG_SCALAR;
    while (*text) {
        char *end;
        const long long number = strtoll(text, &end, 10);
        if (end == text || (*end && *end != ',') || list->rank == FG_MAX_RANK || number > limit || number < -limit)
            return false;
        list->dims[list->rank++] = number;
        text = *end ? end + 1 : end;
    }
    return true;
}

static bool parse_value(const field *f, const char *value, void *target) {
    char *end;
    if ((f->kind == FLAG) != !value)
        return false;
    switch (f->kind) {
    case LIST: return parse_list(value, target);
    case NUMBER: *(double *)target = strtod(value, &end); return end != value && !*end;
    case LETTERS: return !value[strspn(value, "crtsob")] && (size_t)snprintf(target, f->size, "%s", value) < f->size;
    case FLAG: *(bool *)target = true; return true;
    }
    return false;
}

static const case_op *op_named(const char *name) {
    for (size_t i = 0; name && case_op_at(i); i++)
        if (!strcmp(case_op_at(i)->name, name))
            return case_op_at(i);
    return NULL;
}

static bool parse_word(char *word, op_case *c) {
    char *value = strchr(word, '=');
    if (value)
        *value++ = '\0';
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (!strcmp(fields[i].name, word))
            return parse_value(&fields[i], value, (char *)c + fields[i].offset);
    const case_op *op = value ? NULL : op_named(word);
    c->activation = op ? op->activation : FG_IDENTITY;
    return c->activation != FG_IDENTITY;
}

void case_describe_inputs(op_case *c) {
    c->in[CASE_X] = (case_input){.values = c->op->values, .shape = c->x, .scale = 1};
    if (c->op->describe_inputs)
        c->op->describe_inputs(c);
    for (int i = 0; i < c->constant.rank; i++)
        if (c->constant.dims[i] >= 0 && c->constant.dims[i] < CASE_INPUTS)
            c->in[c->constant.dims[i]].constant = true;
}

bool case_parse(const char *text, op_case *c) {
    *c = (op_case){0};
    if (snprintf(c->text, CASE_TEXT, "%s", text) >= CASE_TEXT)
        return false;
    char words[CASE_TEXT], *rest;
    memcpy(words, c->text, CASE_TEXT);
    c->op = op_named(strtok_r(words, " ", &rest));
    if (!c->op || !strstr(text, " x="))
        return false;
    for (char *word; (word = strtok_r(NULL, " ", &rest));)
        if (!parse_word(word, c))
            return false;
    case_describe_inputs(c);
    return true;
}
