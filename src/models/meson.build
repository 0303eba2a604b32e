sources += files('diracnet.c', 'mobilenet.c', 'models.c', 'pretrained.c', 'residual.c')
