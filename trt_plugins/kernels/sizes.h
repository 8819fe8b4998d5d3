// The launch configuration, and the sizes that the kernels accept.
//
// The Python runtime reads every `constexpr` of the form `kName = <decimal literal>` from this file. library.cu
// repeats the limits in its error messages.
#pragma once

#include "tallyrt_kernels.h"

namespace tallyrt {

// Every kernel is launched with this one-dimensional configuration and no dynamic shared memory. A kernel derives its
// tiling on the device and strides over the tiles, so it is correct for any grid size.
constexpr int kGridSize = 1024;
constexpr int kBlockSize = 256;

// The workspace of LocalMaxNMS holds kChunkBytes for each chunk of kChunkCells cells of each map.
constexpr int kChunkCells = 1024;
constexpr int kChunkBytes = 516;

constexpr int64_t kMaxBatch = 65535;
constexpr int64_t kMaxSide = 32768;
constexpr int64_t kMaxChannels = 65536;
constexpr int64_t kMaxKernels = 256;
constexpr int64_t kMaxWindow = 16;
constexpr int64_t kMaxStride = 16;
constexpr int64_t kMaxPad = 256;
constexpr int64_t kMaxImageValues = 2147483647;
constexpr int64_t kMaxCells = 16777216;
constexpr int64_t kMaxCapacity = 16777216;

}  // namespace tallyrt
