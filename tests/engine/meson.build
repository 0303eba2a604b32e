test_sources += files('assertions.c', 'autograd.c', 'context.c', 'gradcheck.c', 'inspect.c', 'losses.c', 'module.c', 'training.c')
test_sources += files('families.c', 'optimizers.c', 'ranks.c', 'scalars.c', 'step_inputs.c', 'threads.c', 'two_contexts.c')
