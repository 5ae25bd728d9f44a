"""How often a margin changes the answer on unseen images, from images that may have been seen.

Let ``gᵢ`` be the lead of the first look's answer on sample ``i``, and ``gᵢ − dᵢ`` the lead of that
class on the full image, in the same unit. The answer changes where ``dᵢ > gᵢ``. A model knows its
training images best at the size that it was trained on, so there the full image mostly confirms the
first look, and a count of changed answers is too low. So a move of any size is taken to go
against an answer at least as often as for it, and any sample's move may befall any other:

    down = #{j : dⱼ > gᵢ},  up = #{j : −dⱼ > gᵢ}
    changed(margin) = mean over i of [gᵢ ≥ margin] · (1 + down + max(down, up)) / (2 (n + 1))

Every pair of samples counts, so this is far steadier than a count. The added one stands for a
move larger than any that was seen, and keeps a few samples from proving a small loss.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from pipeline.evaluate.distance import row_kl

# Where the looks disagree, either may be wrong. On unseen ImageNet images a changed answer costs
# about 0.3 of a right one or less. The rest is for what the correction above leaves.
DROP_PER_CHANGE = 0.5
_SCALES = 0.1, 10


@dataclass(frozen=True)
class Looks:
    """The logits of the same samples at both sizes, as ``[samples, classes]``."""

    small: np.ndarray
    full: np.ndarray

    @cached_property
    def leads(self) -> np.ndarray:
        return _lead(self.small, self.small.argmax(axis=1))

    @cached_property
    def _chances(self) -> np.ndarray:
        """Return each sample's chance that the full image overturns a lead as large as its own."""
        # A smaller image can make all the scores larger or smaller.
        unit = self.leads.mean() / max(_lead(self.full, self.full.argmax(axis=1)).mean(), 1e-30)
        moves = self.leads - unit * _lead(self.full, self.small.argmax(axis=1))
        down, up = (len(x) - np.searchsorted(np.sort(x), self.leads) for x in (moves, -moves))
        return (1 + down + np.maximum(down, up)) / (2 * (len(moves) + 1))

    def answered(self, margin: float) -> float:
        return float(np.mean(self.leads >= margin))

    def changed(self, margin: float) -> float:
        return float(np.mean(self._chances * (self.leads >= margin)))

    def least_margin(self, drop: float) -> float:
        """Return the least margin that is expected to lose no more than this share of accuracy."""
        fitting = (x for x in np.sort(self.leads) if DROP_PER_CHANGE * self.changed(x) <= drop)
        return float(next(fitting, np.inf))

    def rescaling(self, margin: float) -> tuple[float, float]:
        """Return the factor and the offset that bring the answers' scores nearest to the full ones.

        The factor is an inverse temperature, of least KL. Neither changes the order of the classes.
        """
        small, full = (x[self.leads >= margin] for x in (self.small, self.full))
        if not len(small):
            return 1, 0
        wanted = log_softmax(full, axis=1)

        def divergence(log_scale: float) -> float:
            return row_kl(wanted, log_softmax(np.exp(log_scale) * small, axis=1)).mean()

        scale = np.exp(minimize_scalar(divergence, bounds=np.log(_SCALES)).x)
        return float(scale), float(full.mean() - scale * small.mean())


def _lead(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return by how much each row's class is ahead of the best other one."""
    is_own = np.arange(logits.shape[1]) == classes[:, np.newaxis]
    return logits[is_own] - np.where(is_own, -np.inf, logits).max(axis=1)
