"""Checking the quantized model on calibration samples, and finding the layers that it fails by."""
