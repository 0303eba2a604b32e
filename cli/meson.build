# The top level builds these, so that the program lies beside the library.
cli_sources = files('context.c', 'main.c', 'options.c', 'output.c')
