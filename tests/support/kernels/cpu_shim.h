// Replaces the CUDA half of platform.cuh, so that g++ compiles the kernels. A CPU thread runs each thread of a block.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __launch_bounds__(...)

using cudaError_t = int;
inline const char* cudaGetErrorString(cudaError_t) { return "a CUDA error"; }

namespace tallyrt {

using std::max;
using std::min;
using Half = _Float16;

struct Index {
    unsigned x;
};

inline thread_local Index threadIdx;
inline Index blockIdx;
// The kernels accept any grid size. A small one is fast here, and makes each block stride over several tiles.
inline constexpr Index gridDim = {3};

void __syncthreads();
void* allocate_shared_memory(size_t bytes);
void run_grid(const std::function<void()>& run_thread);

template <typename T>
T& get_shared_memory() {
    static T* const storage = static_cast<T*>(allocate_shared_memory(sizeof(T)));
    return *storage;
}

template <typename Kernel, typename... Arguments>
cudaError_t launch_kernel(Kernel kernel, void*, Arguments... arguments) {
    run_grid([&] { kernel(arguments...); });
    return 0;
}

}  // namespace tallyrt
