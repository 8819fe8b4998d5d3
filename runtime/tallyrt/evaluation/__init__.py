"""Count errors and average precision on labeled images."""
