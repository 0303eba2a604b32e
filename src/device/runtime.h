/* What a context keeps about its device, and the calls through which the engine's storage gets memory. */
#ifndef FGI_RUNTIME_H
#define FGI_RUNTIME_H

#include "capture.h"
#include "device.h"
#include "pool.h"

/* Memory that is shared with another framework; interop/exchange.c defines these. */
typedef struct {
    void (*give_back)(fg_context *fg, fgi_block *borrowed);
    void (*collect)(fg_context *fg); /* takes back what the other side has finished with */
    void (*close)(fg_context *fg);   /* calls fgi_context_free when the last loan has ended */
} fgi_exchange;

/* What the optimizers of a context share; src/optim keeps it. */
typedef struct {
    struct fg_optimizer *newest;
    uint32_t tags_given;
    uint64_t steps_taken;
    bool stepped_since_backward;
} fgi_optimizers;

typedef struct {
    fgi_pool pool;
    fgi_replay replay;
    fgi_optimizers optimizers;
    fgi_exchange *exchange;        /* NULL if nothing was ever shared */
    struct fgi_tensor *loss_scale; /* under FG_MIXED_F16, f32 [2]: the scale, and the steps since it changed */
} fgi_runtime;

fgi_block *fgi_memory_take(fg_context *fg, size_t bytes); /* NULL, with the error set, if there is no room */
void fgi_memory_give(fg_context *fg, fgi_block *block);
/* A kernel is about to get the address of this storage. */
static inline void fgi_memory_use(fg_context *fg, const fgi_runtime *runtime, fgi_storage *storage, bool written) {
    if (runtime->replay.capture)
        fgi_capture_hold(fg, storage, written);
}

/* inputs.c: if a storage has a twin, the one that borrows gets a block of its own. After an error it has not. */
void fgi_unshare(fg_context *fg, fgi_storage *either);

/* access.c: false, with an error that names `call`, if x cannot be assigned to */
bool fgi_check_writable(const char *call, const struct fgi_tensor *x);

void fgi_context_free(fg_context *fg); /* once it has no tensors */

/* What this folder and the replayed step ask of the folders that define these */
void fgi_start_loss_scale(fg_context *fg);
void fgi_start_watching(fg_context *fg);
void fgi_drop_gradients(fg_context *fg);
/* fg_step_run is about to drop all gradients. They are wasted if they come from a run in which no optimizer stepped. */
void fgi_note_dropped_gradients(fg_context *fg, bool wasted);
const char *fgi_parameter_name(const fg_context *fg, int64_t tag);
size_t fgi_saved_bytes(const fg_context *fg);

#endif
