"""The custom ONNX operators, with their bodies of standard operators."""
