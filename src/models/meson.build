sources += files('diracnet.c', 'mobilenet.c', 'models.c', 'residual.c')
