"""Reading and editing ONNX graphs: the helpers that all passes share."""
