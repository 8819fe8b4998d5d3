// LocalMaxNMS in two launches. The first marks the peaks in each chunk of a map and counts them. In the second, the
// counts of the preceding chunks give a chunk its output offset, so the order never depends on timing.
#pragma once

#include "platform.cuh"

namespace tallyrt {

constexpr int kGroupSize = 16;
constexpr int kThreadCells = kChunkCells / kBlockSize;  // consecutive cells of one thread
static_assert(kGroupSize * kGroupSize == kBlockSize, "scan_block sums in two levels");
static_assert(kChunkCells << kThreadCells <= 1 << 16, "a mark must fit 16 bits");
static_assert(kChunkBytes == sizeof(int32_t) + kBlockSize * sizeof(uint16_t), "one count, and one mark a thread");

struct PeakWorkspace {
    int map_chunks, chunk_count;
    int32_t* chunk_counts;  // [batch, map_chunks]
    // [batch, map_chunks, kBlockSize]: the number of the chunk's peaks before this thread's, then one bit a cell
    uint16_t* marks;

    __device__ PeakWorkspace(const tallyrt_nms& problem, void* workspace)
        : map_chunks(divide_up(int(problem.height) * int(problem.width), kChunkCells)),
          chunk_count(map_chunks * int(problem.batch)),
          chunk_counts(static_cast<int32_t*>(workspace)),
          marks(reinterpret_cast<uint16_t*>(chunk_counts + chunk_count)) {}
};

struct ScanStorage {
    int values[kBlockSize], group_sums[kGroupSize];
};

struct Scan {
    int prefix, total;
};

// The sum of `value` over the threads before this one, and over the block. Each array of the storage is read between
// two barriers and written outside them, so consecutive calls can share it.
__device__ inline Scan scan_block(int value) {
    ScanStorage& storage = get_shared_memory<ScanStorage>();
    const int thread = threadIdx.x, group = thread / kGroupSize;
    storage.values[thread] = value;
    __syncthreads();
    Scan scan = {0, 0};
    for (int i = group * kGroupSize; i < thread; ++i) scan.prefix += storage.values[i];
    if (thread % kGroupSize == kGroupSize - 1) storage.group_sums[group] = scan.prefix + value;
    __syncthreads();
    for (int i = 0; i < kGroupSize; ++i) {
        scan.total += storage.group_sums[i];
        if (i < group) scan.prefix += storage.group_sums[i];
    }
    return scan;
}

// A NaN fails every comparison, so neither it nor a neighbour is a peak, as with PyTorch's max pooling.
template <typename T>
__device__ bool is_local_maximum(const T* __restrict__ map, int height, int width, int cell, float score) {
    const int row = cell / width, column = cell % width;
    bool is_maximum = true;
#pragma unroll
    for (int i = 0; i < 9; ++i) {  // clamping repeats a cell that is in the window anyway
        const int y = min(max(row + i / 3 - 1, 0), height - 1), x = min(max(column + i % 3 - 1, 0), width - 1);
        is_maximum &= score >= float(map[y * width + x]);
    }
    return is_maximum;
}

template <typename T>
__global__ void __launch_bounds__(kBlockSize)
    mark_peaks(const tallyrt_nms problem, const void* scores, const void* threshold, void* workspace_memory) {
    const PeakWorkspace workspace(problem, workspace_memory);
    const int height = problem.height, width = problem.width, cell_count = height * width;
    for (int chunk = blockIdx.x; chunk < workspace.chunk_count; chunk += gridDim.x) {
        const float floor = problem.threshold_type == TALLYRT_FP16 ? float(*static_cast<const Half*>(threshold))
                                                                   : *static_cast<const float*>(threshold);
        const T* map = static_cast<const T*>(scores) + size_t(chunk / workspace.map_chunks) * cell_count;
        const int first_cell = chunk % workspace.map_chunks * kChunkCells + threadIdx.x * kThreadCells;
        float values[kThreadCells];
#pragma unroll
        for (int i = 0; i < kThreadCells; ++i)
            values[i] = first_cell + i < cell_count ? float(map[first_cell + i]) : floor;
        int bits = 0, peak_count = 0;
#pragma unroll
        for (int i = 0; i < kThreadCells; ++i)
            if (values[i] > floor && is_local_maximum(map, height, width, first_cell + i, values[i]))
                bits |= 1 << i, ++peak_count;

        const Scan scan = scan_block(peak_count);
        workspace.marks[size_t(chunk) * kBlockSize + threadIdx.x] = scan.prefix << kThreadCells | bits;
        if (threadIdx.x == 0) workspace.chunk_counts[chunk] = scan.total;
    }
}

__global__ void __launch_bounds__(kBlockSize)
    list_peaks(const tallyrt_nms problem, const int32_t* skip, int32_t* peaks, int32_t* count, void* workspace_memory) {
    const PeakWorkspace workspace(problem, workspace_memory);
    const int capacity = problem.capacity, map_chunks = workspace.map_chunks;
    for (int chunk = blockIdx.x; chunk < workspace.chunk_count; chunk += gridDim.x) {
        const int map_index = chunk / map_chunks, map_chunk = chunk % map_chunks;
        const int map_thread = map_chunk * kBlockSize + threadIdx.x, skip_count = max(*skip, 0);
        const int mark = workspace.marks[size_t(chunk) * kBlockSize + threadIdx.x];
        int preceding_count = 0, total_count = 0;
        for (int other = threadIdx.x; other < map_chunks; other += kBlockSize) {
            const int peak_count = workspace.chunk_counts[map_index * map_chunks + other];
            total_count += peak_count;
            if (other < map_chunk) preceding_count += peak_count;
        }
        preceding_count = scan_block(preceding_count).total;
        total_count = scan_block(total_count).total;

        int32_t* map_peaks = peaks + size_t(map_index) * capacity;
        int index = preceding_count + (mark >> kThreadCells) - skip_count;
        for (int i = 0; i < kThreadCells; ++i) {
            if (!(mark >> i & 1)) continue;
            if (0 <= index && index < capacity) map_peaks[index] = map_thread * kThreadCells + i;
            ++index;
        }
        for (int i = max(total_count - skip_count, 0) + map_thread; i < capacity; i += map_chunks * kBlockSize)
            map_peaks[i] = 0;
        if (map_thread == 0) count[map_index] = total_count;
    }
}

}  // namespace tallyrt
