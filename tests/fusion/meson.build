test_sources += files('patterns.c', 'programs.c', 'rules.c', 'tape.c', 'weights.c', 'transposed.c')
