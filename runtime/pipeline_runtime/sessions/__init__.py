"""The only place that creates a session of ONNX Runtime or OpenVINO."""
