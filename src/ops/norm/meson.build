sources += files('affine_act.c', 'batch_norm.c', 'factor.c', 'layer_norm.c', 'mean.c', 'moments.c', 'reader.c')
