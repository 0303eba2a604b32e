/* Capturing a step's launches as a graph, and knowing when a graph may be replayed. */
#ifndef FGI_CAPTURE_H
#define FGI_CAPTURE_H

#include <fusegrad/context.h>

typedef struct fgi_capture fgi_capture;
typedef struct fgi_storage fgi_storage;
typedef struct fgi_step_input fgi_step_input;

typedef struct {
    bool in_step;           /* a step's function is running, */
    bool accumulates;       /* that step keeps its gradients, */
    fgi_capture *capture;   /* and its launches are being captured */
    fgi_step_input *inputs; /* of that function */
    size_t input_count;
    uint64_t mode; /* a hash of the switches that change what a step launches */
} fgi_replay;

void fgi_capture_begin(fg_context *fg);
fgi_capture *fgi_capture_end(fg_context *fg); /* NULL after an error */
void fgi_capture_hold(fg_context *fg, fgi_storage *storage, bool written);
void fgi_capture_replay(fg_context *fg, const fgi_capture *capture);
void fgi_capture_free(fg_context *fg, fgi_capture *capture);

/* Mixes one of an object's switches into the mode; a second call with the same arguments takes it out again. */
void fgi_toggle_mode(fg_context *fg, const void *object, uint64_t which);
/* For a change that cannot be undone: no graph captured before it is replayed again. */
void fgi_retire_graphs(fg_context *fg);

/* True if values may move between host and device now; otherwise an error that names `call`. */
bool fgi_host_may_transfer(fg_context *fg, const char *call);

#endif
