"""From a checkpoint to a verified bundle, and profiling against eager PyTorch."""
