test_sources += files('backend.c', 'conv.c', 'kernels.c', 'nvrtc.c', 'streams.c')
test_args += '-DWITH_CUDA=@0@'.format(with_cuda.to_int())
if with_cuda
  test_sources += custom_target('headers.cu.o', input: 'headers.cu', output: 'headers.cu.o', depfile: 'headers.cu.d',
                                command: nvcc_command + nvcc_files)
  test_dependencies += cudart_dep
endif
