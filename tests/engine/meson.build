test_sources += files('autograd.c', 'context.c', 'gradcheck.c', 'inspect.c', 'module.c', 'training.c')
