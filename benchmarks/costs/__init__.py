"""Fits the quantizer's cost model to this machine: ``python -m benchmarks.costs``."""
