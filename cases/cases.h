/* The table of cases that the tests, the comparison with PyTorch and the op benchmark share.
 *
 * A case is a line of text: an op, then its shapes and options.
 *     conv2d_fused x=2,16,9,9 out=32 kernel=3 stride=2,1 padding=1 norm relu6 measure layouts=t constant=1
 * op_case has a field or a flag for each word, but for the name of an activation, which is that of its op.
 * The input values follow from the text. */
#ifndef CLI_CASES_H
#define CLI_CASES_H

#include <fusegrad.h>

/* An op's inputs have fixed places. Y is its second operand, whatever that is: a weight, labels, a residual. */
enum { CASE_X, CASE_Y, CASE_BIAS, CASE_MEAN, CASE_VARIANCE, CASE_NORM_WEIGHT, CASE_NORM_BIAS, CASE_INPUTS };
enum { CASE_OUTPUTS = 6, CASE_TEXT = 256 };

typedef enum {
    CASE_ABSENT,
    CASE_CENTRED,     /* mean 0, deviation 1 */
    CASE_OFF_CENTRE,  /* mean 0.5 */
    CASE_OFF_KINKS,   /* deviation 3, and near no whole number */
    CASE_NONZERO,     /* 0.5 to 2, of either sign */
    CASE_POSITIVE,    /* 0.5 to 2 */
    CASE_PROBABILITY, /* 0.05 to 0.95 */
    CASE_LABELS,      /* below scale, or -100 */
    CASE_INDICES,     /* below scale */
    CASE_MASK,        /* 0 or 1 */
    CASE_WHOLE,       /* a few whole numbers, so that many are equal */
} case_values;

typedef struct {
    case_values values;
    fg_shape shape;
    double scale;
    bool wide;     /* f32 when the case is bf16 or f16 */
    bool constant; /* gets no gradient */
} case_input;

typedef struct op_case op_case;
typedef struct {
    const char *name, *family;
    void (*describe_inputs)(op_case *c);
    void (*call)(const op_case *c, const fg_tensor in[], fg_tensor out[]);
    case_values values;                          /* of x */
    fg_tensor (*unary)(fg_tensor);               /* what call calls, for an op of one of these four forms */
    fg_tensor (*binary)(fg_tensor, fg_tensor);   //
    fg_tensor (*with_number)(fg_tensor, double); //
    fg_tensor (*loss)(fg_tensor, fg_tensor, const fg_loss_options *); //
    fg_activation activation;                                         /* that does the same after a norm, if any */
} case_op;

typedef fg_shape case_list; /* of whole numbers; rank is how many */

/* Of a list with one number for both axes, or one each */
static inline int64_t case_along(case_list list, int axis, int64_t otherwise) {
    return list.rank == 0 ? otherwise : list.dims[list.rank == 1 ? 0 : axis];
}

struct op_case {
    char text[CASE_TEXT];
    const case_op *op;
    case_list x, y;                              /* shapes; y is the target shape of reshape and broadcast_to */
    case_list out, groups;                       /* one number each */
    case_list kernel, stride, padding, dilation; /* one for both axes, or one each */
    case_list output_padding;                    //
    case_list axes, size;                        /* size: the op's other whole numbers, in the order of its call */
    case_list constant;                          /* the places of inputs that get no gradient */
    double p, q;                                 /* the op's real numbers */
    /* How each input, and each incoming gradient, lies in memory: (c)hannels-last if it has four axes, which is the
     * default, (r)ow-major, (t)ransposed, (s)liced, (o)ff alignment by one element, or (b)roadcast along axis 0. */
    char layouts[CASE_INPUTS + 1], incoming[2];
    bool bias, norm, bare;    /* bare: a norm without weight and bias */
    fg_activation activation; /* after the norm */
    double slope;             /* of a leaky ReLU there */
    bool residual, measure, running, eval, ceil, keep, left;
    bool weighted; /* a loss has weights, in the place of the bias */
    bool positive; /* and positive weights, in the place of the mean */
    bool soft;     /* cross-entropy takes probabilities; otherwise size, if given, is its ignore_index */
    bool summed, unreduced;
    bool nearest, bicubic, corners; /* of interpolate */
    bool unfused;                   /* call the composition that conv2d_fused stands for */
    bool shortcut, pool, twice;     /* of a chain: see fused.c */
    bool maximum, scaled, expanded; //
    case_input in[CASE_INPUTS];
};

/* ---- The table (table.c, random.c) ---- */

typedef enum {
    CASES_SMALL,   /* fixed rows for every op, small enough for finite differences */
    CASES_RANDOM,  /* as small, and without end */
    CASES_LAYERS,  /* layers of real networks at a small batch, which reach the tuned kernels' tiles and tails */
    CASES_MEDIUM,  /* random ones of that size, without end */
    CASES_LARGE,   /* enough pixels that a GPU's blocks take several tiles each */
    CASES_GENERAL, /* random, without end, of the ops that no classifier uses; one in eight is of medium size */
    CASES_ODD,     /* random convolutions, without end, of odd shapes and at the sizes where a GPU's methods change */
} case_set;
bool case_at(case_set set, size_t index, char text[CASE_TEXT]); /* false past the last */
void case_draw(case_set set, size_t index, char text[CASE_TEXT]);

/* ---- Running one (parse.c, ops.c, fused.c, values.c, cases.c) ---- */

const case_op *case_op_at(size_t index); /* NULL past the last */
/* The activations that fuse, which leaves NCReLU out. Past the last they start again. */
const case_op *case_activation_at(size_t index);
size_t case_activation_count(void);
bool case_parse(const char *text, op_case *c);
void case_describe_inputs(op_case *c); /* again, after a change to its fields */
const char *case_input_name(int place);
bool case_has_gradient(const op_case *c, int place);
fg_dtype case_input_dtype(const op_case *c, int place, fg_dtype dtype);
/* Sets all of out; those that the op does not have are FG_NONE. */
void case_call(const op_case *c, const fg_tensor in[CASE_INPUTS], fg_tensor out[CASE_OUTPUTS]);
void case_call_chain(const op_case *c, const fg_tensor in[], fg_tensor out[]);
fg_window_options case_window(const op_case *c);
/* Takes a gradient for each output that was recorded. An input that gets none has FG_NONE in gradients. */
void case_backward(const op_case *c, const fg_tensor in[CASE_INPUTS], const fg_tensor out[CASE_OUTPUTS],
                   const fg_tensor incoming[CASE_OUTPUTS], bool differentiable, fg_tensor gradients[CASE_INPUTS]);
/* The same values in another layout. */
fg_tensor case_lay_out(fg_tensor x, char layout);

typedef struct {
    double *values; /* row-major; NULL if there is no such tensor */
    size_t count;
    fg_shape shape;
} case_array;

/* All that one run reads and writes, on the host. Start from zeros, but for bits. */
typedef struct {
    int bits; /* the significant bits of each given value: 53, 24, or 8 for what both bf16 and f16 hold exactly */
    case_array in[CASE_INPUTS], incoming[CASE_OUTPUTS];
} case_data;
typedef struct {
    case_array out[CASE_OUTPUTS], gradients[CASE_INPUTS];
} case_results;

uint64_t case_random(uint64_t *state);
bool case_fill_inputs(const op_case *c, case_data *data); /* false if there is no memory */
bool case_fill_incoming(const op_case *c, int output, fg_shape shape, case_data *data);

typedef enum {
    CASE_AS_WRITTEN,
    CASE_DENSE,    /* every tensor row-major */
    CASE_RECORDED, /* with a differentiable backward pass */
} case_mode;
/* Runs forward and backward. It fills what data still lacks, so later runs with that data get the same values. */
fg_status case_evaluate(fg_context *fg, const op_case *c, fg_dtype dtype, case_mode mode, case_data *data,
                        case_results *results);
void case_free_data(case_data *data);
void case_free_results(case_results *results);

/* FG_OK, too, for a case that has no gradient. */
fg_status case_gradcheck(fg_context *fg, const op_case *c, fg_gradcheck_options options);

#endif
