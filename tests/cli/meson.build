test_sources += files('command.c', 'usage.c', 'workflows.c')
