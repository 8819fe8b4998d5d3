"""The networks, their losses and training, and the shipped weights."""
