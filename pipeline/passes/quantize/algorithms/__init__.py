"""The ways to lose less by rounding. Each works on a layer's matrix and its input's statistics."""
