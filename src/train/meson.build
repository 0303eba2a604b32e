sources += files('agree.c', 'evaluate.c', 'recipe.c', 'report.c', 'state.c', 'step.c', 'train.c')
