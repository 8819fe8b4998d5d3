"""Timing a bundle against baselines: the published model in PyTorch, and its plain ONNX export."""
