"""``predict`` beside short scripts that call ONNX Runtime themselves, and beside fastembed."""
