// How GaussianConv divides a problem into tiles. It runs on the device, so that no host computes any geometry.
#pragma once

#include "platform.cuh"

namespace tallyrt {

constexpr int kStripRows = 5;     // blurred rows that a thread computes at once, with all their loads in flight
constexpr int kTileCells = 5120;  // 20 KB of shared memory, so that four blocks fit on most multiprocessors

// Values that a thread stores at once: adjacent channels, or adjacent columns. Four channels and not eight, so that at
// K = 4 each lane reads one input channel, and thus its own bank, whatever the offsets are.
template <bool ChannelsLast>
constexpr int kPackSize = ChannelsLast ? 4 : 2;

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T values[N];
};

struct Extent {
    int channels, rows, columns;
};

struct ImageLayout {
    Extent size, stride;
    int value_count;
    bool is_packed;  // whether every Pack in the image is aligned and whole
};

struct AxisSampling {
    int window, stride, pad;  // `pad` is the padding before the image
};

struct Tiling {
    int kernels;
    AxisSampling rows, columns;
    ImageLayout input, output;
    Extent tile;         // a tile's input channels, and its rows and columns of readings
    Extent blurred;      // the part of the blurred image that a tile keeps in shared memory
    Extent tile_counts;  // in one image
    int lane_bits;       // log2 of the number of threads along the axis that is contiguous in memory
};

// The number of readings along `axis` (0 is rows). The padded side must hold one blurred window.
template <typename Int>
__host__ __device__ Int compute_output_side(const tallyrt_gaussian& problem, int axis) {
    const Int padded = (axis ? problem.width : problem.height) + problem.pads[axis] + problem.pads[axis + 2];
    return Int(padded + 1 - problem.blur_side - problem.window[axis]) / Int(problem.strides[axis]) + 1;
}

template <typename Int>
__host__ __device__ Int count_stored_channels(int64_t layout, Int channels) {
    return layout == TALLYRT_NHWC8 ? round_up<Int>(channels, 8) : channels;
}

template <typename T, bool ChannelsLast>
__device__ ImageLayout describe_image(const T* data, int64_t layout, Extent size) {
    const int channels = count_stored_channels(layout, size.channels);
    const Extent stride =
        ChannelsLast ? Extent{1, size.columns * channels, channels} : Extent{size.rows * size.columns, size.columns, 1};
    const bool is_aligned = reinterpret_cast<size_t>(data) % sizeof(Pack<T, kPackSize<ChannelsLast>>) == 0;
    const bool is_whole = (ChannelsLast ? channels : size.columns) % kPackSize<ChannelsLast> == 0;
    return {size, stride, channels * size.rows * size.columns, is_aligned && is_whole};
}

// At K = 4, window 3 and stride 1, the tile of either layout gives each thread one set of offsets to prepare.
template <typename T, bool ChannelsLast>
__device__ Tiling plan_tiling(const tallyrt_gaussian& problem, const T* x, const T* readings) {
    const int channels = problem.channels, kernels = problem.kernels;
    const AxisSampling rows = {int(problem.window[0]), int(problem.strides[0]), int(problem.pads[0])};
    const AxisSampling columns = {int(problem.window[1]), int(problem.strides[1]), int(problem.pads[1])};
    const Extent output = {channels * kernels, compute_output_side<int>(problem, 0),
                           compute_output_side<int>(problem, 1)};
    const int max_blurred_rows = (ChannelsLast && rows.window <= 3 ? 2 : 4) * kStripRows;
    constexpr int column_multiple = ChannelsLast ? 1 : kPackSize<false>;

    Extent tile, blurred;
    // A multiple of 8 channels makes a multiple of 8 readings, so no Pack and none of NHWC8's padding spans two tiles.
    tile.channels = blurred.channels = ChannelsLast
                                           ? min(kTileCells / int(kMaxWindow) / max_blurred_rows, round_up(channels, 8))
                                           : min(4, divide_up(8, kernels));
    tile.rows = min(output.rows, (max_blurred_rows - rows.window) / rows.stride + 1);
    const int max_columns = (kTileCells / (max_blurred_rows * tile.channels) - columns.window) / columns.stride + 1;
    tile.columns = min(round_up(min(output.columns, 64), column_multiple), max_columns);
    tile.columns -= tile.columns % column_multiple;
    blurred.rows = round_up((tile.rows - 1) * rows.stride + rows.window, kStripRows);
    blurred.columns = round_up((tile.columns - 1) * columns.stride + columns.window, column_multiple);

    const int contiguous_values = ChannelsLast ? min(tile.channels, channels) * kernels : tile.columns;
    int lane_bits = 0;
    while (lane_bits < 5 && kPackSize<ChannelsLast> << lane_bits < contiguous_values) ++lane_bits;
    return {kernels,
            rows,
            columns,
            describe_image<T, ChannelsLast>(x, problem.layout, {channels, int(problem.height), int(problem.width)}),
            describe_image<T, ChannelsLast>(readings, problem.layout, output),
            tile,
            blurred,
            {divide_up(channels, tile.channels), divide_up(output.rows, tile.rows),
             divide_up(output.columns, tile.columns)},
            lane_bits};
}

struct TileCursor {
    unsigned image, index;  // the index of the tile in its image
    Extent origin;          // the tile's first input channel, output row and output column
};

// Tiles are ordered by image, row, column and channel.
__device__ inline TileCursor advance_cursor(const Tiling& tiling, const TileCursor& cursor, unsigned step) {
    const unsigned channel_tiles = tiling.tile_counts.channels, column_tiles = tiling.tile_counts.columns;
    const unsigned image_tiles = channel_tiles * column_tiles * tiling.tile_counts.rows;
    const unsigned index = (cursor.index + step) % image_tiles, plane_index = index / channel_tiles;
    return {cursor.image + (cursor.index + step) / image_tiles,
            index,
            {int(index % channel_tiles) * tiling.tile.channels, int(plane_index / column_tiles) * tiling.tile.rows,
             int(plane_index % column_tiles) * tiling.tile.columns}};
}

}  // namespace tallyrt
