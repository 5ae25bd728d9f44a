"""Measuring accuracy, fidelity to fp32 and latency."""
