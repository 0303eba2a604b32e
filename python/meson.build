# The wheel: the package, with the library and its headers inside it. pyproject.toml turns this on.
assert(meson.version().version_compare('>= 1.3'), 'the Python package needs meson 1.3; build it with pip')
python = import('python').find_installation(pure: false)
package = python.get_install_dir() / 'fusegrad'

# A wheel holds no links, so the file is named by its soname. A user's op that links to it then shares this copy.
packaged = shared_library('fusegrad', name_suffix: 'so.' + meson.project_version().split('.')[0],
                          link_whole: compiled, dependencies: dependencies, link_args: shared_link_args,
                          link_depends: exports_map, install: true, install_dir: package)
python.extension_module('_core', 'core.c', 'memory.c', 'ops.c', c_args: strict_args, link_with: packaged,
                        include_directories: private_includes, link_args: '-Wl,-rpath,$ORIGIN',
                        subdir: 'fusegrad', install: true, kwargs: {'limited_api': '3.10'})
python.install_sources('fusegrad/__init__.py', 'fusegrad/__main__.py', 'fusegrad/_contexts.py', 'fusegrad/_core.pyi',
                       'fusegrad/py.typed', subdir: 'fusegrad')
python.install_sources('fusegrad/torch/__init__.py', 'fusegrad/torch/_functions.py', 'fusegrad/torch/_modules.py',
                       'fusegrad/torch/_ops.py', subdir: 'fusegrad/torch')
install_subdir('../include', install_dir: package)
