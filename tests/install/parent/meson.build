# A user's project, with meson's default options. tests/install/run adds the sources and subprojects/fusegrad.wrap.
project('parent', 'c')

executable('train', 'train.c', dependencies: dependency('fusegrad', version: '>= 0.1'))
executable('train-static', 'train.c', dependencies: dependency('fusegrad', static: true))

dist = dependency('fusegrad-dist', required: false)
if dist.found()
  executable('train_distributed', 'train_distributed.c', dependencies: dist)
endif
