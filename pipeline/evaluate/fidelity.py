"""How near the final model's outputs are to fp32's. It needs no labels."""

from collections.abc import Iterable
from itertools import starmap

import numpy as np

from pipeline.evaluate.distance import log_probabilities, row_kl
from pipeline.evaluate.intervals import Estimate, bootstrap, mean
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.predictors.results import are_scores

_NO_NOISE_DB = 150.0
# Stands in for the divergence of a sample whose output is not finite.
_LOST_SAMPLE_KL = 100.0


class NoReferenceError(PipelineError):
    def __init__(self, sample: int) -> None:
        super().__init__(
            "the fp32 model's output is all NaN or infinite on an evaluation sample. "
            "Check the data and its preprocessing."
        )
        self.sample = sample


def fidelity(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], is_distribution: bool, of_tokens: bool = False
) -> tuple[dict[str, Estimate], int]:
    """Return the metrics of fidelity, and how many samples are not finite where fp32's are.

    With ``of_tokens``, a sample has a row of logits for each of several tokens.
    """
    sums, divergences = list[np.ndarray](), []
    for expected, actual in pairs:
        if expected.shape != actual.shape:
            raise PipelineError(
                f"a pass changed the shape of a sample's output from {list(expected.shape[1:])} "
                f"to {list(actual.shape[1:])}"
            )
        usable = np.isfinite(expected)
        if not (has_any := usable.reshape(len(expected), -1).any(axis=1)).all():
            raise NoReferenceError(sum(part.shape[1] for part in sums) + int(has_any.argmin()))
        lost = (usable & ~np.isfinite(actual)).reshape(len(expected), -1).any(axis=1)
        before, after = (
            np.where(usable & np.isfinite(x), x, 0).astype(np.float64) for x in (expected, actual)
        )
        products = (before * before, (after - before) ** 2, after * after, before * after)
        sums.append(np.stack([*(x.reshape(len(x), -1).sum(axis=1) for x in products), lost]))
        if of_tokens or (is_distribution and are_scores(before)):
            old, new = (x.reshape(-1, x.shape[-1]) for x in (before, after))
            rows = row_kl(log_probabilities(old), log_probabilities(new, like=old))
            divergences.append(np.where(lost, _LOST_SAMPLE_KL, rows.reshape(len(lost), -1).mean(1)))
    signal, noise, energy, overlap, broken = np.concatenate(sums, axis=1)

    def decibels(chosen: np.ndarray) -> float:
        ratio = (noise[chosen].sum() + 1e-300) / (signal[chosen].sum() + 1e-150)
        return min(-10 * np.log10(ratio), _NO_NOISE_DB)

    cosines = np.where(noise > 0, overlap / np.sqrt(signal * energy).clip(1e-300), 1)
    metrics = {"kl": mean(np.concatenate(divergences))} if divergences else {}
    metrics |= {"cosine": mean(cosines), "snr_db": bootstrap(decibels, len(signal))}
    return metrics, int(broken.sum())


def whole_fidelity(
    calls: Iterable[tuple[np.ndarray, np.ndarray]],
) -> tuple[dict[str, Estimate], int]:
    """Measure fidelity call by call, for an output of any shape. Missing values count as zeros."""

    def rows(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length = max(expected.size, actual.size) + 1
        before, after = (np.pad(x.ravel(), (0, length - x.size)) for x in (expected, actual))
        return before[np.newaxis], after[np.newaxis]

    return fidelity(starmap(rows, calls), is_distribution=False)
