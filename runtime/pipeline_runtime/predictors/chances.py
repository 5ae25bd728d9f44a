"""Turning logits into probabilities."""

import numpy as np


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def as_distribution(scores: np.ndarray) -> np.ndarray:
    is_one = (scores >= 0).all() and np.allclose(scores.sum(axis=-1), 1, atol=0.01)
    return scores if is_one else softmax(scores.astype(np.float64))


def as_chances(scores: np.ndarray) -> np.ndarray:
    """Apply a sigmoid, unless the model ends in one."""
    return scores if (np.abs(scores - 0.5) < 0.51).all() else sigmoid(scores)
