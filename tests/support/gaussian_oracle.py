"""The Gaussian convolution's definition, evaluated one reading at a time in float64."""

import math

import numpy as np


def compute_direct_convolution(layer, x):
    """Return the output of the `GaussianConv2d` `layer` for `x` [batch, in, height, width], with zero padding."""
    inputs, bank, logits, raw_offsets, weight = (
        tensor.detach().double().numpy() for tensor in (x, layer.bank, layer.logits, layer.raw_offsets, layer.weight)
    )
    batch_size, in_channels, height, width = inputs.shape
    out_channels, group_in_channels, kernel_count = weight.shape
    blur = sum(np.exp(logit) / np.exp(logits).sum() * kernel for logit, kernel in zip(logits, bank, strict=True))
    radius = len(blur) // 2
    extents = np.multiply(layer.dilation, np.subtract(layer.kernel_size, 1))
    offsets = np.tanh(raw_offsets) * np.where(extents, extents / 2, 1)
    output_size = (np.array([height, width]) + 2 * np.array(layer.padding) - extents - 1) // layer.stride + 1

    def read_blurred(channel, row, column):
        total = np.zeros(batch_size)
        for blur_row, blur_column in np.ndindex(blur.shape):
            input_row, input_column = row + blur_row - radius, column + blur_column - radius
            if 0 <= input_row < height and 0 <= input_column < width:
                total += blur[blur_row, blur_column] * inputs[:, channel, input_row, input_column]
        return total

    def read_bilinear(channel, y, x):
        corners = [(math.floor(y) + dy, math.floor(x) + dx) for dy, dx in np.ndindex(2, 2)]
        return sum(
            (1 - abs(y - row)) * (1 - abs(x - column)) * read_blurred(channel, row, column) for row, column in corners
        )

    output = np.zeros((batch_size, out_channels, *output_size))
    for row, column, channel, kernel_index in np.ndindex(*output_size, in_channels, kernel_count):
        center = np.multiply((row, column), layer.stride) - layer.padding + extents / 2
        in_group = np.arange(out_channels) // (out_channels // layer.groups) == channel // group_in_channels
        reading = read_bilinear(channel, *(center + offsets[channel, kernel_index]))
        mixing_weights = weight[in_group, channel % group_in_channels, kernel_index]
        output[:, in_group, row, column] += reading[:, None] * mixing_weights
    return output if layer.bias is None else output + layer.bias.detach().double().numpy()[:, None, None]
