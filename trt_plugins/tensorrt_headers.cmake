# Finds the headers of TensorRT 10 or later. As a script (cmake -P), it prints their folder or fails.
set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}" CACHE PATH "A TensorRT SDK, or any folder with its headers in include/")
if(TENSORRT_ROOT)
  set(places ${TENSORRT_ROOT})
else()
  set(places /usr /usr/local /usr/local/tensorrt /opt/tensorrt)
endif()
find_path(tensorrt_headers NvInferRuntime.h PATHS ${places}
  PATH_SUFFIXES include include/x86_64-linux-gnu include/aarch64-linux-gnu NO_DEFAULT_PATH NO_CACHE)
if(tensorrt_headers)
  file(STRINGS ${tensorrt_headers}/NvInferRuntime.h has_v3 REGEX IPluginV3OneBuild LIMIT_COUNT 1)
endif()
if(NOT has_v3)
  list(JOIN places ", " places)
  message(FATAL_ERROR "the headers of TensorRT 10 or later are not under ${places}: "
    "install NVIDIA's package libnvinfer-headers-dev, or set TENSORRT_ROOT to a TensorRT SDK")
endif()
message(STATUS "TensorRT headers: ${tensorrt_headers}")
