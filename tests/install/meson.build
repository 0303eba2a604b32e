# Programs as users write them, under the flags that users give.
user_options = ['warning_level=2', 'werror=true']
test_programs += executable('train', 'train.c', dependencies: fusegrad_dep, override_options: user_options,
                            build_by_default: false)
test_programs += executable('options-c11', 'options.c', dependencies: fusegrad_dep, override_options: user_options,
                            build_by_default: false)
if add_languages('cpp', native: false, required: false)
  test_programs += executable('options-c++17', import('fs').copyfile('options.c', 'options.cpp'),
                              dependencies: fusegrad_dep, override_options: user_options + ['cpp_std=c++17'],
                              build_by_default: false)
endif
