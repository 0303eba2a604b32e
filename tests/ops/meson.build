comparison = static_library('comparison', 'compare.c', include_directories: test_includes, link_with: case_table,
                            dependencies: [fusegrad_dep, dependency('threads')], build_by_default: false)
test_dependencies += declare_dependency(link_with: comparison)
test_sources += files('accuracy.c', 'backward.c', 'bf16.c', 'commands.c', 'general.c', 'large.c', 'layer_norm.c',
                      'models.c', 'numbers.c', 'recipes.c', 'table.c', 'windows.c', 'workspaces.c')
check_cases_source = files('check_cases.c')
