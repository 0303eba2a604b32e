/* libFuzzer's entry point, for the parser named by FUZZ_PARSER. Its files go into the folder FUZZ_FOLDER. */
#include "../parsers.h"
#include <stdlib.h>

static void ignore(fg_status status, const char *message, void *user) {
    (void)status, (void)message, (void)user;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    const char *parser = getenv("FUZZ_PARSER"), *folder = getenv("FUZZ_FOLDER");
    fg_context *fg = fg_open(FG_CONTEXT(.device = "cpu", .threads = 1, .on_error = ignore));
    if (!parser || !folder || use_as(fg, parser, folder, bytes, count) < 0)
        abort();
    fg_close(fg);
    return 0;
}
