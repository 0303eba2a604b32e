openmp = dependency('openmp', required: get_option('openmp'))
dependencies += openmp
sources += files(
  'backend.c',
  'batch.c',
  'copy.c',
  'cross_entropy.c',
  'dirac.c',
  'dispatch.c',
  'optimizer.c',
  'threads.c',
  'reference/elementwise.c',
  'reference/norm_and_conv.c',
  'reference/product.c',
  'reference/window.c',
)
