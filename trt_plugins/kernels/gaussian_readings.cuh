// GaussianConv: a block blurs one tile of a few channels into shared memory, then reads it at every offset.
//
// The readings are K times the input, so their stores bound the speed. In both layouts a warp's stores are contiguous,
// and a thread iterates down a column, so that each bilinear reading reuses half of the one above it.
#pragma once

#include "gaussian_tiling.cuh"

namespace tallyrt {

struct alignas(16) BlurredTile {
    float cells[kTileCells];
};

// The index of a blurred value in its row of shared memory. In NCHW a lane owns two columns, so even and odd columns
// are stored apart, or lanes would share banks.
template <bool ChannelsLast>
__device__ int compute_cell_index(const Extent& blurred, int channel, int column) {
    if (ChannelsLast) return column * blurred.channels + channel;
    return channel * blurred.columns + (column & 1) * (blurred.columns >> 1) + (column >> 1);
}

// A thread loads N channels at once.
template <typename T, bool ChannelsLast, int BlurSide, int N>
__device__ void blur_tile(const Tiling& tiling, Extent origin, const T* __restrict__ x, const float* blur,
                          float* __restrict__ tile) {
    float weights[BlurSide * BlurSide];
#pragma unroll
    for (int i = 0; i < BlurSide * BlurSide; ++i) weights[i] = blur[i];

    const ImageLayout input = tiling.input;
    const Extent blurred = tiling.blurred;
    const unsigned packs = blurred.channels / N, columns = blurred.columns, strip_items = packs * columns;
    for (unsigned item = threadIdx.x; item < strip_items * (blurred.rows / kStripRows); item += kBlockSize) {
        const unsigned strip_item = item % strip_items;
        const int row = item / strip_items * kStripRows;
        const int channel = (ChannelsLast ? strip_item % packs : strip_item / columns) * N;
        const int column = ChannelsLast ? strip_item / packs : strip_item % columns;
        if (origin.channels + channel >= input.size.channels) continue;

        const T* plane = x + (origin.channels + channel) * input.stride.channels;
        const int top = origin.rows * tiling.rows.stride - tiling.rows.pad + row;
        const int left = origin.columns * tiling.columns.stride - tiling.columns.pad + column;
        Pack<float, N> sums[kStripRows] = {};
#pragma unroll
        for (int i = 0; i < kStripRows + BlurSide - 1; ++i) {
#pragma unroll
            for (int j = 0; j < BlurSide; ++j) {
                // A negative coordinate wraps to a large one, so one comparison finds the padding on both sides.
                const unsigned input_row = top + i, input_column = left + j;
                Pack<T, N> pack = {};
                if (input_row < unsigned(input.size.rows) && input_column < unsigned(input.size.columns))
                    pack = *reinterpret_cast<const Pack<T, N>*>(
                        plane + (input_row * input.stride.rows + input_column * input.stride.columns));
#pragma unroll
                for (int r = 0; r < kStripRows; ++r) {
                    if (i < r || i - r >= BlurSide) continue;
#pragma unroll
                    for (int n = 0; n < N; ++n)
                        sums[r].values[n] += weights[(i - r) * BlurSide + j] * float(pack.values[n]);
                }
            }
        }
        const int pitch = blurred.channels * columns;
        float* cell = tile + row * pitch + compute_cell_index<ChannelsLast>(blurred, channel, column);
#pragma unroll
        for (int r = 0; r < kStripRows; ++r) *reinterpret_cast<Pack<float, N>*>(cell + r * pitch) = sums[r];
    }
}

// The first of the two cells of the window that an offset reads along one axis, and the weights of both.
struct Taps {
    int cell;
    float near, far;
};

// The cells stay in the window for any offset, NaN included: TensorRT times a plugin on arbitrary data.
__device__ inline Taps compute_taps(float offset, int window) {
    const float position = offset + 0.5f * (window - 1), cell = fminf(fmaxf(floorf(position), 0.f), window - 2.f);
    const float near = 1 - fabsf(position - cell), far = 1 - fabsf(position - cell - 1);
    return {int(cell), near < 0 ? 0 : near, far < 0 ? 0 : far};
}

template <typename T, bool ChannelsLast>
__device__ void read_tile(const Tiling& tiling, Extent origin, const float* __restrict__ tile,
                          const float* __restrict__ offsets, T* __restrict__ readings) {
    constexpr int N = kPackSize<ChannelsLast>, kChannels = ChannelsLast ? N : 1, kColumns = ChannelsLast ? 1 : N;
    const ImageLayout output = tiling.output;
    const Extent blurred = tiling.blurred;
    const int kernels = tiling.kernels, row_stride = tiling.rows.stride, column_stride = tiling.columns.stride;
    // Adjacent threads run along the axis that is contiguous in memory.
    const int inner_lanes = 1 << tiling.lane_bits, outer_lanes = kBlockSize >> tiling.lane_bits;
    const int inner_lane = threadIdx.x & (inner_lanes - 1), outer_lane = threadIdx.x >> tiling.lane_bits;
    const int channel_lane = ChannelsLast ? inner_lane : outer_lane;
    const int channel_lanes = ChannelsLast ? inner_lanes : outer_lanes;
    const int column_lane = ChannelsLast ? outer_lane : inner_lane;
    const int column_lanes = ChannelsLast ? outer_lanes : inner_lanes;
    const int stored_channels = ChannelsLast ? output.stride.columns : output.size.channels;  // with NHWC8's padding
    const int end = min(stored_channels, (origin.channels + tiling.tile.channels) * kernels);
    const int rows = min(tiling.tile.rows, output.size.rows - origin.rows);
    const int columns = min(tiling.tile.columns, output.size.columns - origin.columns);
    const int pitch = blurred.channels * blurred.columns;

    for (int reading = origin.channels * kernels + channel_lane * kChannels; reading < end;
         reading += channel_lanes * kChannels) {
        Taps row_taps[N], column_taps[N];
        int channel[N];
        bool is_padding[N];
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const int stored_index = reading + n % kChannels, index = min(stored_index, output.size.channels - 1);
            is_padding[n] = ChannelsLast && index != stored_index;
            channel[n] = unsigned(index) / unsigned(kernels) - origin.channels;
            row_taps[n] = compute_taps(offsets[2 * index], tiling.rows.window);
            column_taps[n] = compute_taps(offsets[2 * index + 1], tiling.columns.window);
        }
        for (int column = column_lane * kColumns; column < columns; column += column_lanes * kColumns) {
            const float *near[N], *far[N];
#pragma unroll
            for (int n = 0; n < N; ++n) {
                const int cell = (column + n % kColumns) * column_stride + column_taps[n].cell;
                near[n] = tile + row_taps[n].cell * pitch + compute_cell_index<ChannelsLast>(blurred, channel[n], cell);
                far[n] =
                    tile + row_taps[n].cell * pitch + compute_cell_index<ChannelsLast>(blurred, channel[n], cell + 1);
            }
            const auto interpolate_row = [&](int n, int row_start) {
                return column_taps[n].near * near[n][row_start] + column_taps[n].far * far[n][row_start];
            };
            const int remaining = ChannelsLast ? end - reading : columns - column;
            T* column_start =
                readings + (reading * output.stride.channels + (origin.columns + column) * output.stride.columns);
            float above[N] = {};
#pragma unroll 2
            for (int row = 0; row < rows; ++row) {
                const int row_start = row * row_stride * pitch;
                if (row == 0 || row_stride != 1) {
#pragma unroll
                    for (int n = 0; n < N; ++n) above[n] = interpolate_row(n, row_start);
                }
                Pack<T, N> pack;
#pragma unroll
                for (int n = 0; n < N; ++n) {
                    const float below = interpolate_row(n, row_start + pitch);
                    pack.values[n] = T(is_padding[n] ? 0.f : row_taps[n].near * above[n] + row_taps[n].far * below);
                    above[n] = below;
                }
                T* destination = column_start + (origin.rows + row) * output.stride.rows;
                if (output.is_packed) {
                    *reinterpret_cast<Pack<T, N>*>(destination) = pack;
                } else {
#pragma unroll
                    for (int n = 0; n < N; ++n)
                        if (n < remaining) destination[n] = pack.values[n];
                }
            }
        }
    }
}

template <typename T, bool ChannelsLast, int BlurSide>
__global__ void __launch_bounds__(kBlockSize, 1)
    gaussian_readings(const tallyrt_gaussian problem, const void* x, const float* blur, const float* offsets,
                      void* readings) {
    // The loop's state is in shared memory, or the compiler would hoist so much of it into registers that they spill.
    Tiling& tiling = get_shared_memory<Tiling>();
    TileCursor& cursor = get_shared_memory<TileCursor>();
    float* tile = get_shared_memory<BlurredTile>().cells;
    if (threadIdx.x == 0) {
        tiling = plan_tiling<T, ChannelsLast>(problem, static_cast<const T*>(x), static_cast<const T*>(readings));
        cursor = advance_cursor(tiling, {}, blockIdx.x);
    }
    __syncthreads();
    while (cursor.image < problem.batch) {
        const TileCursor current = cursor;
        const T* input = static_cast<const T*>(x) + size_t(current.image) * tiling.input.value_count;
        if (ChannelsLast && tiling.input.is_packed)
            blur_tile<T, ChannelsLast, BlurSide, ChannelsLast ? kPackSize<true> : 1>(tiling, current.origin, input,
                                                                                     blur, tile);
        else
            blur_tile<T, ChannelsLast, BlurSide, 1>(tiling, current.origin, input, blur, tile);
        __syncthreads();
        if (threadIdx.x == kBlockSize - 1) cursor = advance_cursor(tiling, current, gridDim.x);
        read_tile<T, ChannelsLast>(tiling, current.origin, tile, offsets,
                                   static_cast<T*>(readings) + size_t(current.image) * tiling.output.value_count);
        __syncthreads();
    }
}

}  // namespace tallyrt
