"""The training loop, optimizers and recipes that both models share."""
