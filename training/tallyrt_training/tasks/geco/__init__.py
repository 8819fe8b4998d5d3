"""Training GeCo's head."""
