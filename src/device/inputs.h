/* A step's function gets copies of its inputs. These are made only as far as the function could tell the difference. */
#ifndef FGI_INPUTS_H
#define FGI_INPUTS_H

#include "tensor/tensor.h"

/* What a graph reads of one input, and what must so be filled before each replay. Either may be NULL. */
struct fgi_step_input {
    fgi_tensor *copy;
    fgi_tensor *converted; /* the input in another type or layout, if the function asks for that before it reads it */
};

/* Starts an input that is a copy of x, with its axes in this order. It shares the memory of x until one of the two is
 * written. During a capture it has no values yet, and gets memory only if a kernel uses it. */
fgi_step_input fgi_input_begin(const fgi_tensor *x, fgi_order order);
/* The function has returned. Drops a copy that nobody has used or kept, and else ends its sharing. */
void fgi_input_end(fgi_step_input *input);
void fgi_input_free(fgi_step_input *input);

#endif
