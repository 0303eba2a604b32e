/* Tensors to and from other frameworks, with no copy. docs/interop.md has the rules for streams. */
#ifndef FUSEGRAD_DLPACK_H
#define FUSEGRAD_DLPACK_H

#include "tensor.h"

/* To look inside them, include DLPack's own header, before or after this one. */
struct DLManagedTensorVersioned; /* DLPack 1.x */
struct DLManagedTensor;          /* the older struct, with no version and no flags */

FG_BEGIN_DECLS

/* A tensor over the same memory, which must be on the context's device. These always take over `from`, and call its
 * deleter exactly once: on failure at once, and else when no tensor and no queued work needs the memory.
 * Writing to a tensor that is flagged read-only, or whose elements may overlap, is an error. */
fg_tensor fg_from_dlpack(fg_context *fg, struct DLManagedTensorVersioned *from);
fg_tensor fg_from_dlpack_legacy(fg_context *fg, struct DLManagedTensor *from);

/* x's own memory, with its strides; NULL on failure. It stays valid until its deleter is called, which any thread
 * may do, after fg_close too. On a GPU its values are ready once the context's stream gets that far. */
struct DLManagedTensorVersioned *fg_to_dlpack(fg_tensor x);
struct DLManagedTensor *fg_to_dlpack_legacy(fg_tensor x); /* an error if x is read-only, which it cannot say */

FG_END_DECLS
#endif
