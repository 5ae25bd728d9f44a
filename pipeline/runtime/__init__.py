"""The only place that creates an ONNX Runtime session."""
