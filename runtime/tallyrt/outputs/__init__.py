"""Results as rows, files and overlay images. A new output format is listed in `formats`."""
