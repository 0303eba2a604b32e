test_sources += files('patterns.c', 'programs.c', 'rules.c', 'tape.c', 'residual.c', 'transposed.c', 'weights.c')
