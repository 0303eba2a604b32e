openmp = dependency('openmp', required: get_option('openmp'))
dependencies += openmp.found() ? [openmp, dependency('dl'), dependency('threads')] : []
features += {'openmp': openmp.found() ? openmp.version() : ''}
static_args += openmp.found() ? ['-fopenmp', '-ldl'] : []
sources += files(
  'backend.c',
  'batch.c',
  'copy.c',
  'cross_entropy.c',
  'dirac.c',
  'dispatch.c',
  'index.c',
  'interpolate.c',
  'isa.c',
  'mask.c',
  'narrow.c',
  'optimizer.c',
  'pooled_moments.c',
  'threads.c',
  'reference/elementwise.c',
  'reference/expansion.c',
  'reference/layer_norm.c',
  'reference/norm_and_conv.c',
  'reference/product.c',
  'reference/window.c',
)

subdir('tuned')
if with_bf16
  subdir('bf16')
endif
