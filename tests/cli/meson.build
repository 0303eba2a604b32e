test_sources += files('command.c', 'info.c', 'usage.c', 'workflows.c')
