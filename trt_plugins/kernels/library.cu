// The C interface: checks a problem against the limits, and launches the kernels through the CUDA runtime.
#include <algorithm>

#include "gaussian_readings.cuh"
#include "local_max_nms.cuh"

using namespace tallyrt;

namespace {

#ifdef __CUDACC__
// Unlike <<<>>> with cudaGetLastError, this returns the status of this launch and of no earlier call.
template <typename... Parameters, typename... Arguments>
cudaError_t launch_kernel(void (*kernel)(Parameters...), void* stream, Arguments... arguments) {
    const cudaLaunchConfig_t config = {kGridSize, kBlockSize, 0, static_cast<cudaStream_t>(stream), nullptr, 0};
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}
#endif

bool is_within(int64_t value, int64_t minimum, int64_t maximum) { return minimum <= value && value <= maximum; }
bool is_float_type(int64_t type) { return type == TALLYRT_FP32 || type == TALLYRT_FP16; }

template <typename T>
auto select_gaussian_kernel(const tallyrt_gaussian& problem) {
    if (problem.layout == TALLYRT_NCHW)
        return problem.blur_side == 3 ? gaussian_readings<T, false, 3> : gaussian_readings<T, false, 5>;
    return problem.blur_side == 3 ? gaussian_readings<T, true, 3> : gaussian_readings<T, true, 5>;
}

}  // namespace

int tallyrt_gaussian_sides(const tallyrt_gaussian* problem, int64_t sides[2]) {
    if (!problem || !sides) return TALLYRT_BAD_POINTER;
    const tallyrt_gaussian& p = *problem;
    if (!is_float_type(p.type) || !is_within(p.layout, TALLYRT_NCHW, TALLYRT_NHWC8)) return TALLYRT_BAD_FORMAT;
    if ((p.blur_side != 3 && p.blur_side != 5) || !is_within(p.kernels, 1, kMaxKernels)) return TALLYRT_BAD_BLUR;
    if (!is_within(p.batch, 0, kMaxBatch) || !is_within(p.channels, 1, kMaxChannels)) return TALLYRT_BAD_IMAGE;
    for (int axis = 0; axis < 2; ++axis) {
        const int64_t side = axis ? p.width : p.height, before = p.pads[axis], after = p.pads[axis + 2];
        if (!is_within(p.window[axis], 2, kMaxWindow) || !is_within(p.strides[axis], 1, kMaxStride) ||
            !is_within(before, 0, kMaxPad) || !is_within(after, 0, kMaxPad))
            return TALLYRT_BAD_WINDOW;
        if (!is_within(side, 1, kMaxSide)) return TALLYRT_BAD_IMAGE;
        if (before + side + after < p.blur_side + p.window[axis] - 1) return TALLYRT_SMALL_IMAGE;
        sides[axis] = compute_output_side<int64_t>(p, axis);
    }
    const int64_t value_count = std::max(count_stored_channels(p.layout, p.channels) * p.height * p.width,
                                         count_stored_channels(p.layout, p.channels * p.kernels) * sides[0] * sides[1]);
    return value_count <= kMaxImageValues ? TALLYRT_OK : TALLYRT_BAD_IMAGE;
}

int tallyrt_gaussian_readings(const tallyrt_gaussian* problem, const void* x, const float* blur, const float* offsets,
                              void* readings, void* stream) {
    int64_t sides[2];
    if (const int status = tallyrt_gaussian_sides(problem, sides)) return status;
    if (problem->batch == 0) return TALLYRT_OK;
    if (!x || !blur || !offsets || !readings) return TALLYRT_BAD_POINTER;
    const auto kernel = problem->type == TALLYRT_FP16 ? select_gaussian_kernel<Half>(*problem)
                                                      : select_gaussian_kernel<float>(*problem);
    return launch_kernel(kernel, stream, *problem, x, blur, offsets, readings);
}

int tallyrt_nms_workspace(const tallyrt_nms* problem, size_t* bytes) {
    if (!problem || !bytes) return TALLYRT_BAD_POINTER;
    const tallyrt_nms& p = *problem;
    if (!is_float_type(p.type) || !is_float_type(p.threshold_type)) return TALLYRT_BAD_FORMAT;
    if (!is_within(p.capacity, 1, kMaxCapacity)) return TALLYRT_BAD_CAPACITY;
    if (!is_within(p.batch, 0, kMaxBatch) || !is_within(p.height, 1, kMaxCells) ||
        !is_within(p.width, 1, kMaxCells / p.height))
        return TALLYRT_BAD_MAP;
    *bytes = p.batch * divide_up<int64_t>(p.height * p.width, kChunkCells) * kChunkBytes;
    return TALLYRT_OK;
}

int tallyrt_local_max_nms(const tallyrt_nms* problem, const void* scores, const void* threshold, const int32_t* skip,
                          int32_t* peaks, int32_t* count, void* workspace, void* stream) {
    size_t bytes;
    if (const int status = tallyrt_nms_workspace(problem, &bytes)) return status;
    if (problem->batch == 0) return TALLYRT_OK;
    if (!scores || !threshold || !skip || !peaks || !count || !workspace) return TALLYRT_BAD_POINTER;
    const auto mark_kernel = problem->type == TALLYRT_FP16 ? mark_peaks<Half> : mark_peaks<float>;
    if (const int status = launch_kernel(mark_kernel, stream, *problem, scores, threshold, workspace)) return status;
    return launch_kernel(list_peaks, stream, *problem, skip, peaks, count, workspace);
}

const char* tallyrt_message(int status) {
    switch (status) {
        case TALLYRT_OK: return "no error";
        case TALLYRT_BAD_POINTER: return "a pointer is null";
        case TALLYRT_BAD_FORMAT: return "types must be fp32 or fp16, and the layout NCHW, NHWC or NHWC8";
        case TALLYRT_BAD_WINDOW: return "window must be 2 to 16, strides 1 to 16 and pads 0 to 256";
        case TALLYRT_BAD_BLUR: return "the blur must be 3 x 3 or 5 x 5, with 1 to 256 offsets a channel";
        case TALLYRT_BAD_IMAGE:
            return "a batch holds up to 65535 images of 1 to 65536 channels and sides of 1 to 32768, and an image and "
                   "its readings each hold fewer than 2^31 values";
        case TALLYRT_SMALL_IMAGE: return "the padded image is smaller than the blurred window";
        case TALLYRT_BAD_MAP: return "a batch holds up to 65535 maps of 1 to 2^24 cells";
        case TALLYRT_BAD_CAPACITY: return "capacity must be 1 to 2^24";
        default: return status > 0 ? cudaGetErrorString(static_cast<cudaError_t>(status)) : "unknown status";
    }
}
