# The top level builds these, so that the program lies beside the library.
cli_sources = files('context.c', 'main.c', 'options.c', 'output.c', 'ranks.c')
cli_sources += files('eval.c', 'inputs.c', 'predict.c', 'progress.c', 'train.c')

cli_sources += files('bench.c', 'bench_ops.c', 'gradcheck.c', 'info.c')

libdl = cc.find_library('dl', required: false)

# The tests share the case table.
case_table = static_library('cases', 'cases.c', 'cases_ops.c', 'cases_parse.c', 'cases_random.c', 'cases_table.c',
                            'cases_values.c', c_args: strict_args, dependencies: fusegrad_dep, build_by_default: false)
