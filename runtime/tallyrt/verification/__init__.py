"""Comparing a counter with a reference on sample images: an export with PyTorch, and a GPU with the CPU."""
