"""Checkpoint files, presets, and weights from the model hub or the GeCo authors."""
