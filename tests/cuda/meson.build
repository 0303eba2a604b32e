test_sources += files('backend.c', 'conv.c', 'kernels.c', 'narrow.c', 'nvrtc.c', 'ranks.c', 'streams.c')
test_args += '-DWITH_CUDA=@0@'.format(with_cuda.to_int())
if with_cuda
  test_sources += custom_target('headers.cu.o', input: 'headers.cu', output: 'headers.cu.o', depfile: 'headers.cu.d',
                                command: nvcc_command + nvcc_files)
  test_dependencies += cudart_dep
endif

# The one test that sees inside the library. The plan needs no CUDA, so it runs in every build.
plan_test = static_library('plan_test', 'plan.c', '../../src/cuda/conv/plan.c',
                           '../../src/cuda/conv/hopper/halo_plan.c',
                           include_directories: [test_includes, private_includes],
                           dependencies: [fusegrad_dep.partial_dependency(includes: true), criterion],
                           override_options: ['optimization=1'], build_by_default: false)
test_dependencies += declare_dependency(link_whole: plan_test)
