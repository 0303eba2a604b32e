sources += files('call.c', 'defer.c', 'patterns.c', 'unfuse.c', 'waiting.c', 'writes.c')
