"""TensorRT: its Python packages, the plugins, the engine builder and the engine cache."""
