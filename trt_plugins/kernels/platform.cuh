// What the kernels need from their compiler. It includes no CUDA header, because NVRTC's wheel has none.
// A plain C++ compiler gets the tests' cpu_shim.h instead, which runs each CUDA thread on a CPU thread.
#pragma once

#include "sizes.h"

#ifdef __CUDACC__
namespace tallyrt {

struct Half {
    unsigned short bits;

    Half() = default;
    __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

// The block's one instance of T.
template <typename T>
__device__ T& get_shared_memory() {
    __shared__ T storage;
    return storage;
}

}  // namespace tallyrt
#else
#include "cpu_shim.h"
#endif

namespace tallyrt {

template <typename T>
__host__ __device__ T divide_up(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

template <typename T>
__host__ __device__ T round_up(T value, T multiple) {
    return divide_up(value, multiple) * multiple;
}

}  // namespace tallyrt
