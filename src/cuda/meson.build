nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
with_cuda = nvcc.found()
cuda_lack = with_cuda ? 'the toolkit lacked cudart_static, cublas_v2.h or nvrtc.h' : 'nvcc was not found'
if with_cuda
  cuda_version = run_command(nvcc, '--version', check: true).stdout().split('release ')[1].split(',')[0]
  if cuda_version.version_compare('< 12.4')
    too_old = 'GPU kernels need CUDA 12.4 or later, and nvcc is ' + cuda_version
    assert(not get_option('cuda').enabled(), too_old)
    warning(too_old + ': building for the CPU only')
    with_cuda = false
    cuda_lack = 'nvcc was @0@, older than 12.4'.format(cuda_version)
  endif
endif
if with_cuda
  # Each nvcc takes only some versions of the host's C++ compiler and of its C library.
  trial = run_command(nvcc, '-std=c++17', '-x', 'cu', '-c', '/dev/null', '-o', meson.current_build_dir() / 'trial.o',
                      check: false)
  if trial.returncode() != 0
    refusal = 'nvcc @0@ does not work with the host compiler (NVCC_CCBIN names another)'.format(cuda_version)
    assert(not get_option('cuda').enabled(), refusal + ':\n' + trial.stderr())
    warning(refusal + ': building for the CPU only. It said:\n' + trial.stderr())
    with_cuda = false
    cuda_lack = refusal
  endif
endif
if with_cuda
  # nvcc may be a link or a wrapper, so it is asked where its toolkit is.
  dry_run = run_command(nvcc, '--dryrun', '-c', 'probe.cu', check: false).stderr()
  cuda_root = dry_run.contains('#$ TOP=') ? dry_run.split('#$ TOP=')[1].split('\n')[0].strip() : '/usr'
  cuda_include_args = import('fs').is_dir(cuda_root / 'include') ? ['-isystem', cuda_root / 'include'] : []
  # Meson would remember that a header was missing, even after it has been installed. It forgets if an argument changes.
  cuda_probe_args = cuda_include_args + ['-DPROBED_AT=' + run_command('date', '+%s', check: true).stdout().strip()]
  cudart = cc.find_library('cudart_static', dirs: [cuda_root / 'lib64', cuda_root / 'lib'], required: get_option('cuda'))
  with_cuda = cudart.found()
  foreach header : ['cublas_v2.h', 'nvrtc.h']
    with_cuda = with_cuda and cc.has_header(header, args: cuda_probe_args, required: get_option('cuda'))
  endforeach
endif
config.set10('FGI_WITH_CUDA', with_cuda)
features += {'cuda': with_cuda ? '@0@, for sm_@1@'.format(cuda_version, ', sm_'.join(get_option('gpu_archs'))) : ''}
if not with_cuda
  sources += files('libraries/no_nvrtc.c')
  subdir_done()
endif

config.set_quoted('FGI_CUDA_ROOT', cuda_root)
config.set10('FGI_WITH_SM90A', '90a' in get_option('gpu_archs'))
cudart_dep = declare_dependency(
  compile_args: cuda_include_args,
  link_args: '-Wl,--exclude-libs,libcudart_static.a',
  dependencies: [cudart, cc.find_library('stdc++'), cc.find_library('dl'), cc.find_library('rt'), dependency('threads')])
dependencies += cudart_dep
embedded_args += ['-L' + cuda_root / 'lib64', '-L' + cuda_root / 'lib', '-lcudart_static']
static_args += ['-lstdc++', '-ldl', '-lrt']

# Newer GPUs compile the PTX of the last architecture that has no letter.
nvcc_args = ['-std=c++17', '-O3', '-Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-Wall,-Wextra',
             '-Xfatbin=-compress-all', '-I' + meson.project_source_root() / 'include']
ptx_args = []
foreach arch : get_option('gpu_archs')
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
  if not arch.endswith('a') and not arch.endswith('f')
    ptx_args = ['-gencode=arch=compute_@0@,code=compute_@0@'.format(arch)]
  endif
endforeach
nvcc_args += ptx_args
if get_option('werror')
  nvcc_args += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif

# Meson's own CUDA language misses header changes, and always links the shared runtime.
ccache = find_program('ccache', required: false)
nvcc_command = (ccache.found() ? [ccache] : []) + [nvcc.full_path()] + nvcc_args
nvcc_files = ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@']

config.set10('FGI_WITH_CUDNN', cc.has_header('cudnn_graph.h', args: cuda_probe_args, required: get_option('cudnn')))
sources += files(
  'conv/hopper/halo_plan.c',
  'conv/library/cudnn.c',
  'conv/plan.c',
  'libraries/blas.c',
  'libraries/nvrtc.c',
  'runtime/backend.c',
  'runtime/card.c',
  'runtime/feed.c',
  'runtime/runtime.c',
  'runtime/wait.c',
)
kernels = [
  'common/partials',
  'conv/conv',
  'conv/depthwise/any_window',
  'conv/depthwise/backward',
  'conv/depthwise/forward',
  'conv/expansion/backward',
  'conv/expansion/forward',
  'conv/expansion/moments',
  'conv/fused/backward',
  'conv/fused/forward',
  'conv/hopper/dense_weight',
  'conv/hopper/gram',
  'conv/hopper/halo',
  'conv/hopper/strided',
  'conv/hopper/transposed_backward',
  'conv/hopper/transposed_forward',
  'conv/hopper/wide',
  'conv/hopper/wide_weight',
  'conv/library/im2col',
  'conv/library/winograd',
  'conv/stem',
  'ops/moments',
  'ops/norm',
]
subdir('ops')
# These apply the table of activations. An exact f32 division would be a call there, for every value; this one is within
# 2 ulp, and by a constant it is a product.
with_activations = ['conv/depthwise/backward', 'conv/depthwise/forward', 'conv/expansion/backward',
                    'conv/expansion/forward', 'conv/fused/backward', 'conv/fused/forward',
                    'conv/hopper/dense_weight', 'conv/hopper/halo', 'conv/hopper/transposed_backward',
                    'conv/hopper/wide', 'conv/hopper/wide_weight', 'ops/max_pool', 'ops/norm']
private_args = ['-I' + meson.project_source_root() / 'src', '-I' + meson.project_build_root()]
foreach path : kernels
  name = path.underscorify()
  division_args = path in with_activations ? ['-prec-div=false'] : []
  sources += custom_target(name + '.cu.o', input: path + '.cu', output: name + '.cu.o', depfile: name + '.cu.d',
                           command: nvcc_command + private_args + division_args + nvcc_files)
endforeach
