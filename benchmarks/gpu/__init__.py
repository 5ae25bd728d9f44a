"""Models on a GPU, each beside its peer: ``make benchmark-gpu``."""
