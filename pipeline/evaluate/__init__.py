"""Measuring accuracy, closeness to fp32 and latency."""
