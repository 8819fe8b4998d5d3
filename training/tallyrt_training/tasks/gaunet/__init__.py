"""Training GauNet."""
