# A user's project. tests/install/run copies the sources beside it.
cmake_minimum_required(VERSION 3.18)
project(user LANGUAGES C)

find_package(fusegrad 0.1 REQUIRED)

add_executable(train train.c)
target_link_libraries(train PRIVATE fusegrad::fusegrad)

if(TARGET fusegrad::static)
  add_executable(train-static train.c)
  target_link_libraries(train-static PRIVATE fusegrad::static)
endif()

if(TARGET fusegrad::dist)
  add_executable(train_distributed train_distributed.c)
  target_link_libraries(train_distributed PRIVATE fusegrad::dist)
endif()

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  add_executable(add2 add2.cu)
  target_compile_features(add2 PRIVATE cuda_std_17)
  target_link_libraries(add2 PRIVATE fusegrad::fusegrad)
endif()

find_package(fusegrad QUIET COMPONENTS no-such-part)
if(fusegrad_FOUND)
  message(FATAL_ERROR "the package claims a component that it lacks")
endif()
find_package(fusegrad 0.999 QUIET)
if(fusegrad_FOUND)
  message(FATAL_ERROR "the package claims a later version")
endif()
