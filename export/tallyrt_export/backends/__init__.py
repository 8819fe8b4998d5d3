"""The PyTorch back ends: eager and compiled."""
