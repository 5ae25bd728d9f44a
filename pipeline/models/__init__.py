"""Hub, folder, zoo and ONNX models behind one ``ModelSpec``."""
