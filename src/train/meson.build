sources += files('step.c')
