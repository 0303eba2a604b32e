project('fusegrad', 'c', version: '0.1.0', meson_version: '>= 1.0',
        default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2'])

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', language: 'c')
# The library, the command and the examples are held to these; the tests are not.
strict_args = ['-Wconversion', '-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes']
public_includes = include_directories('include')
private_includes = include_directories('include', 'src')
libm = cc.find_library('m', required: false)

# Each folder adds to these. FGI_WITH_* in config tells the sources which features are built.
sources = []
objects = []
dependencies = [libm]
config = configuration_data()
foreach folder : ['tensor', 'autograd', 'cpu', 'cuda', 'ops', 'nn', 'io', 'train', 'models']
  subdir('src' / folder)
endforeach
configure_file(output: 'fgi_config.h', configuration: config)

libfusegrad = library('fusegrad', sources, objects: objects, c_args: strict_args,
                      include_directories: private_includes, dependencies: dependencies,
                      gnu_symbol_visibility: 'hidden', version: meson.project_version(), install: true)
fusegrad_dep = declare_dependency(link_with: libfusegrad, include_directories: public_includes, dependencies: libm)

install_headers('include/fusegrad.h')
install_subdir('include/fusegrad', install_dir: get_option('includedir'))
import('pkgconfig').generate(libfusegrad, description: 'Train convolutional networks from plain C', libraries: libm)

subdir('cli')
fusegrad_command = executable('fusegrad', cli_sources, link_with: case_table,
                              c_args: strict_args, dependencies: fusegrad_dep, install: true,
                              install_rpath: get_option('prefix') / get_option('libdir'))
subdir('examples')
subdir('tests')
subdir('bench')
