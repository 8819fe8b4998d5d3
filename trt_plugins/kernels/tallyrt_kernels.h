/* The C interface of tallyrt's CUDA kernels. docs/plugins.md defines the operators.
 *
 * A function returns 0, a positive cudaError_t, or a negative tallyrt_status. Those that take a `stream` (a
 * cudaStream_t) take device pointers, and only launch kernels: they neither allocate nor synchronise. The others make
 * no CUDA call. */
#ifndef TALLYRT_KERNELS_H
#define TALLYRT_KERNELS_H

#ifdef __CUDACC_RTC__ /* NVRTC has no standard headers */
typedef unsigned short uint16_t;
typedef int int32_t;
typedef long long int64_t;
#else
#include <stddef.h>
#include <stdint.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum tallyrt_status {
    TALLYRT_OK = 0,
    TALLYRT_BAD_POINTER = -1,
    TALLYRT_BAD_FORMAT = -2,
    TALLYRT_BAD_WINDOW = -3,
    TALLYRT_BAD_BLUR = -4,
    TALLYRT_BAD_IMAGE = -5,
    TALLYRT_SMALL_IMAGE = -6,
    TALLYRT_BAD_MAP = -7,
    TALLYRT_BAD_CAPACITY = -8
};

enum tallyrt_type { TALLYRT_FP32 = 0, TALLYRT_FP16 = 1 };

/* NHWC8 pads each pixel's channels to a multiple of 8. The padding is ignored in the input and zeroed in the output. */
enum tallyrt_layout { TALLYRT_NCHW = 0, TALLYRT_NHWC = 1, TALLYRT_NHWC8 = 2 };

typedef struct {
    int64_t type, layout; /* of both x and the readings */
    int64_t batch, channels, height, width;
    int64_t kernels, blur_side;
    int64_t window[2], pads[4], strides[2]; /* rows first; pads are top, left, bottom, right */
} tallyrt_gaussian;

typedef struct {
    int64_t type, threshold_type;
    int64_t batch, height, width;
    int64_t capacity;
} tallyrt_nms;

#ifndef __CUDACC_RTC__ /* NVRTC takes no host functions */

/* What a status means. The string is static. */
const char* tallyrt_message(int status);

/* Checks the limits, and gives the readings' rows and columns. */
int tallyrt_gaussian_sides(const tallyrt_gaussian* problem, int64_t sides[2]);

/* `blur` is [blur_side, blur_side], `offsets` [channels, kernels, 2], and `readings` has channels * kernels channels.
 */
int tallyrt_gaussian_readings(const tallyrt_gaussian* problem, const void* x, const float* blur, const float* offsets,
                              void* readings, void* stream);

/* Checks the limits, and gives a workspace size that also serves every smaller problem. */
int tallyrt_nms_workspace(const tallyrt_nms* problem, size_t* bytes);

/* All maps share one `threshold` and one `skip`. `peaks` is [batch, capacity] and `count` [batch]. `workspace` is
 * aligned to 4 bytes, and may hold anything. */
int tallyrt_local_max_nms(const tallyrt_nms* problem, const void* scores, const void* threshold, const int32_t* skip,
                          int32_t* peaks, int32_t* count, void* workspace, void* stream);

#endif

#ifdef __cplusplus
}
#endif
#endif
