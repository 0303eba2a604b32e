prefix = get_option('prefix')
libdir = prefix / get_option('libdir')

# The command finds the libraries from its own place, so a prefix can be moved as a whole.
command_rpath = libdir
if not get_option('bindir').startswith('/') and not get_option('libdir').startswith('/')
  command_rpath = '$ORIGIN'
  foreach step : get_option('bindir').split('/')
    command_rpath = command_rpath / '..'
  endforeach
  command_rpath = command_rpath / get_option('libdir')
endif

# ---- pkg-config ----

pkgconfig = import('pkgconfig')
description = 'Train convolutional networks from plain C'
# The loader may not know this prefix, so users' programs are told where the library is.
rpath_args = prefix == '/usr' ? [] : ['-Wl,-rpath,${libdir}']
if with_shared and with_static
  # A linker prefers the shared library to an archive beside it. So --static names the archive's file, and since the
  # flags of a required package come last, the shared library is by then not needed.
  pkgconfig.generate(name: 'fusegrad-shared', description: description + ': the shared library',
                     libraries: ['-L${libdir}', '-lfusegrad', rpath_args, '-lm'])
  pkgconfig.generate(name: 'fusegrad', description: description, requires: 'fusegrad-shared',
                     libraries_private: ['-L${libdir}', '-l:libfusegrad.a', static_args, '-Wl,--as-needed'])
else
  pkgconfig.generate(name: 'fusegrad', description: description,
                     libraries: ['-L${libdir}', '-lfusegrad', with_shared ? rpath_args : static_args, '-lm'])
endif
if with_mpi
  pkgconfig.generate(name: 'fusegrad-dist', description: description + ': on many processes', requires: 'fusegrad',
                     libraries: ['-L${libdir}', '-lfusegrad-dist'])
endif

# ---- CMake ----

# Meson's cmake module would make CMake a dependency of the build.
cmake_values = {'version': meson.project_version(), 'major': meson.project_version().split('.')[0], 'libdir': libdir,
                'includedir': prefix / get_option('includedir'), 'static_args': ';'.join(static_args)}
foreach name : ['fusegrad-config.cmake', 'fusegrad-config-version.cmake']
  configure_file(input: name + '.in', output: name, configuration: cmake_values, format: 'cmake@',
                 install_dir: get_option('libdir') / 'cmake/fusegrad')
endforeach
