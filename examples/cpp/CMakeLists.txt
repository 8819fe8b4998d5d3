cmake_minimum_required(VERSION 3.22)
project(count_crowd LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
include(../../trt_plugins/tensorrt_headers.cmake)
find_library(TENSORRT_LIBRARY nvinfer HINTS ${TENSORRT_ROOT}/lib REQUIRED)

add_executable(count_crowd count_crowd.cpp)
target_compile_features(count_crowd PRIVATE cxx_std_17)
target_compile_options(count_crowd PRIVATE -Wall -Wextra)
target_include_directories(count_crowd SYSTEM PRIVATE ${tensorrt_headers})
target_link_libraries(count_crowd PRIVATE ${TENSORRT_LIBRARY} CUDA::cudart_static)
