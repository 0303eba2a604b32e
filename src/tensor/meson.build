sources += files('capture.c', 'context.c', 'error.c', 'handle.c', 'host_memory.c', 'pool.c', 'shape.c', 'tensor.c',
                 'values.c')
