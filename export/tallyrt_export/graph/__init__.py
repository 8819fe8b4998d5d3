"""Tracing the stages to ONNX, and rewriting the graphs for each precision and back end."""
