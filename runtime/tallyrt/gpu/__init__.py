"""CUDA and TensorRT: devices, memory, graphs, kernels, plugins and engines."""
