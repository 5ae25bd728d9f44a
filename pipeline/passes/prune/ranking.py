"""The order in which a layer's heads or neurons should go, and what each removal costs.

Let ``C`` be the covariance of the channels that the last projection ``W`` reads, and ``G`` the sum
of ``g gᵀ`` over the gradients of the model's outputs by that projection's result. Least squares
lets the other channels stand in for a set ``S``. The outputs' squared error is then about
``tr(G · W_Sᵀ [C⁻¹]_SS⁻¹ W_S)``, as in the Optimal Brain Surgeon. So a channel that the outputs do
not depend on is cheap, and so is one that the others predict.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.prune.layers import Cut, Layer
from pipeline.targets.costs import LANES

# Beside a stream this wide, neurons go in steps that every target's kernels take whole.
_WIDE, _WIDE_STEP = 256, 64
_CANDIDATES = 3
# These shares of the variances are taken for noise, the second for each channel there is to a row.
_RIDGE, _RIDGE_OF_FEW_ROWS = 0.01, 0.1
# The share of the gradients that is assumed to point in any direction.
_UNSEEN = 0.1


class Moments:
    """Sums over a layer's rows, each weighted by how much the outputs depend on it."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        width, outputs = layer.last.weight.shape
        self.rows, self._weight, self._squared_weight = 0, 0.0, 0.0
        self._origin: Tensor | None = None
        self._sum = torch.zeros(width, device=device)
        self._products = torch.zeros(width, width, device=device)
        self.gradients = torch.zeros(outputs, outputs, device=device)

    def add(self, channels: Tensor, gradients: Tensor) -> None:
        x, g = (rows.detach().reshape(-1, rows.shape[-1]) for rows in (channels, gradients))
        # Around a rough mean, float32's sums keep their digits.
        self._origin = x.mean(dim=0) if self._origin is None else self._origin
        weights = g.norm(dim=1) + 1e-12
        x = x - self._origin
        self.rows += len(x)
        self._weight += float(weights.sum())
        self._squared_weight += float(weights.square().sum())
        self._sum += weights @ x
        self._products.addmm_(x.T * weights, x)
        self.gradients.addmm_(g.T, g)

    @property
    def mean(self) -> Tensor:
        assert self._origin is not None
        return (self._origin + self._sum / self._weight).double()

    def covariance(self) -> Tensor:
        shift = (self._sum / self._weight).double()
        covariance = self._products.double() / self._weight - shift.outer(shift)
        if not (covariance.isfinite().all() and self.gradients.isfinite().all()):
            raise Decline("the model's values or gradients are not finite on the samples")
        rows, variances = self._weight**2 / self._squared_weight, covariance.diagonal()
        ridge = _RIDGE + _RIDGE_OF_FEW_ROWS * len(shift) / rows
        variances += ridge * (variances.abs() + _RIDGE * variances.abs().mean()) + 1e-12
        return covariance


@dataclass(frozen=True)
class Ranking:
    order: np.ndarray
    """The channels, the first to go first."""
    widths: list[int]
    """The widths that the layer can have, from its own down."""
    errors: list[float]
    """The outputs' error at each of those."""


def rank(layer: Layer, moments: Moments) -> Ranking:
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments.covariance()))
    gradients = moments.gradients.double()
    gradients.diagonal().add_(_UNSEEN * gradients.diagonal().mean() + 1e-30)
    weight = inverse.new_tensor(layer.last.weight) @ torch.linalg.cholesky(gradients)
    left = torch.arange(layer.width, device=inverse.device)
    size = layer.width // layer.units
    is_wide = len(layer.projections[0].weight) >= _WIDE
    step = size if layer.attention else _WIDE_STEP if is_wide else LANES
    order, widths, errors = [], [layer.width], [0.0]
    while len(left):
        count = len(left) % step or step
        gone = (
            _cheapest_head(inverse, weight, size)
            if layer.attention
            else _cheapest(inverse, weight, count)
        )
        order += left[gone].tolist()
        stays, inverse, weight, error = _without(gone, inverse, weight)
        left = left[stays]
        widths.append(len(left))
        errors.append(errors[-1] + error)
    end = None if layer.is_residual else -1
    return Ranking(np.array(order), widths[:end], errors[:end])


def _without(gone: Tensor, inverse: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    """Return the channels that stay, their inverse covariance and weights, and the error."""
    is_left = torch.ones(len(inverse), dtype=torch.bool, device=inverse.device)
    stays = is_left.index_fill_(0, gone, False).nonzero()[:, 0]
    root = torch.linalg.cholesky(inverse[gone][:, gone])
    links, lost = (
        torch.linalg.solve_triangular(root, x, upper=False)
        for x in (inverse[gone][:, stays], weight[gone])
    )
    inverse = inverse[stays[:, None], stays].addmm_(links.T, links, alpha=-1)
    return stays, inverse, weight[stays].addmm_(links.T, lost, alpha=-1), float(lost.square().sum())


def _cheapest_head(inverse: Tensor, weight: Tensor, size: int) -> Tensor:
    heads = torch.arange(len(inverse), device=inverse.device).reshape(-1, size)
    blocks, rows = inverse[heads[:, :, None], heads[:, None]], weight[heads]
    return heads[(torch.linalg.solve(blocks, rows) * rows).sum(dim=(1, 2)).argmin()]


def _cheapest(inverse: Tensor, weight: Tensor, count: int) -> Tensor:
    """Choose neurons one by one, since each of two twins is cheap only while the other stays."""
    errors = weight.square().sum(dim=1) / inverse.diagonal()
    candidates = errors.argsort(stable=True)[: _CANDIDATES * count]
    inverse, rows = inverse[candidates[:, None], candidates], weight[candidates]
    products, chosen = rows @ rows.T, list[int]()
    for _ in range(count):
        errors = products.diagonal() / inverse.diagonal()
        errors[chosen] = torch.inf
        chosen.append(at := int(errors.argmin()))
        shares = inverse[at] / inverse[at, at]
        inverse = inverse - shares.outer(inverse[at])
        products = products - shares.outer(products[at])
        products = products - products[:, at].outer(shares)
    return candidates[chosen]


def refit(layer: Layer, moments: Moments, gone: np.ndarray) -> Cut:
    """Return the last projection in which the kept channels stand in for the others."""
    kept, covariance = np.setdiff1d(np.arange(layer.width), gone), moments.covariance()
    old, rows = covariance.new_tensor(layer.last.weight), covariance[kept]
    new = old[kept] + torch.linalg.solve(rows[:, kept], rows[:, gone] @ old[gone])
    shift = moments.mean @ old - moments.mean[kept] @ new
    return Cut(kept, new.float().cpu().numpy(), layer.last.bias + shift.float().cpu().numpy())
