"""How each model is trained: data, losses and calibration."""
