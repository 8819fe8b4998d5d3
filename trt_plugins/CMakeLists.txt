cmake_minimum_required(VERSION 3.22)

option(TALLYRT_PLUGINS "Build libtallyrt_plugins.so, which needs TensorRT's headers" ON)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(chosen_architectures ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS}) # project() would fill in nvcc's one default

project(tallyrt_plugins LANGUAGES CXX CUDA)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "CUDA 12 or later is needed, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
endif()
if(NOT chosen_architectures)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE codes COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "75|[89][0-9]|[1-9][0-9][0-9]" codes "${codes}")
  set(CMAKE_CUDA_ARCHITECTURES ${codes} CACHE STRING "GPU architectures" FORCE)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
# The static CUDA runtime stays private, so that it cannot mix with the one that the process already has.
add_link_options(LINKER:--exclude-libs,ALL LINKER:--no-undefined)

add_library(kernel_objects OBJECT kernels/library.cu)
target_include_directories(kernel_objects PUBLIC kernels)

add_library(tallyrt_kernels SHARED)
target_link_libraries(tallyrt_kernels PUBLIC kernel_objects)
install(TARGETS tallyrt_kernels)
install(FILES kernels/tallyrt_kernels.h TYPE INCLUDE)

if(TALLYRT_PLUGINS)
  include(tensorrt_headers.cmake)
  add_library(tallyrt_plugins SHARED
    plugins/fields.cpp plugins/gaussian_conv.cpp plugins/library.cpp plugins/local_max_nms.cpp)
  target_include_directories(tallyrt_plugins SYSTEM PRIVATE
    ${tensorrt_headers} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(tallyrt_plugins PRIVATE kernel_objects)
  target_link_options(tallyrt_plugins PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/plugins/exports.map)
  install(TARGETS tallyrt_plugins)
endif()
