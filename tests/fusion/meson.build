test_sources += files('expansion.c', 'patterns.c', 'programs.c', 'rules.c', 'tape.c', 'residual.c', 'transposed.c', 'weights.c')
