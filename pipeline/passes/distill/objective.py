"""What the student is trained for: the teacher's outputs, and the hidden states that both have."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.graph.edit import constant, is_op
from pipeline.graph.operators import NORMS
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.training.network import Network
from pipeline.passes.training.samples import has_tokens, real_rows
from pipeline_runtime.batching import Arrays

_TEMPERATURE = 2
_HIDDEN_WEIGHT = 1.0
# A state that is further off than the teacher's own mean has only its name in common.
_MOST_ERROR = 1.0


@dataclass(frozen=True)
class Pair:
    """A value of the student, and the teacher's that it should equal."""

    own: ir.Value
    taught: ir.Value
    is_scores: bool = False
    variance: float = 1

    def rows(self, own: Tensor, taught: Tensor, batch: Arrays) -> tuple[Tensor, Tensor]:
        if own.ndim == taught.ndim == 3 and own.shape[1] != taught.shape[1]:
            # Tokens have been merged, and only the first is still where it was.
            own, taught = own[:, :1], taught[:, :1]
        is_per_token = own.ndim > 2 or (
            self.taught.is_graph_output() and has_tokens(self.taught.shape)
        )
        return real_rows(own, batch, is_per_token), real_rows(taught, batch, is_per_token)

    def error(self, own: Tensor, taught: Tensor) -> Tensor:
        return functional.mse_loss(own, taught) / self.variance


def _kl(own: Tensor, taught: Tensor, temperature: float = 1) -> Tensor:
    q, p = ((x / temperature).log_softmax(dim=1) for x in (own, taught))
    return temperature**2 * functional.kl_div(q, p, reduction="batchmean", log_target=True)


class Objective:
    def __init__(
        self, student: Network, teacher: Network, scores: Collection[str], batches: Iterable[Arrays]
    ) -> None:
        """Pair the values, by their likeness on ``batches``. ``scores`` names the logits."""
        self._student, self._teacher = student, teacher
        own, taught = student.model.graph, teacher.model.graph
        states = {(node.op_type, node.outputs[0].name): node.outputs[0] for node in _states(own)}
        named = {value.name: value for value in own.outputs}
        self.outputs = [
            Pair(named[x.name], x, x.name in scores)
            for x in taught.outputs
            if x.name in named and x.dtype == ir.DataType.FLOAT
        ]
        self._hidden = [
            Pair(match, node.outputs[0])
            for node in _states(taught)
            if (match := states.get((node.op_type, node.outputs[0].name)))
        ]
        with torch.no_grad():
            runs = [[*map(_spread, *zip(*self._rows(x), strict=True))] for x in batches]
        found = {}
        for pair, measured in zip(self._pairs, zip(*runs, strict=True), strict=True):
            error, variance = map(fmean, zip(*measured, strict=True))
            if error < (torch.inf if pair in self.outputs else _MOST_ERROR * variance):
                found[pair] = replace(pair, variance=max(variance, 1e-12)), error
        self.outputs = [found[x][0] for x in self.outputs if x in found]
        self._hidden = [found[x][0] for x in self._hidden if x in found]
        if not self.outputs:
            raise Decline("no output of floats is finite and has the shape of fp32's")
        self.first_error = fmean(error / pair.variance for pair, error in found.values())
        """The squared error before any training, as a share of the variance."""

    @property
    def _pairs(self) -> list[Pair]:
        return [*self.outputs, *self._hidden]

    @property
    def measure(self) -> str:
        return "KL" if all(pair.is_scores for pair in self.outputs) else "relative squared error"

    def _rows(self, batch: Arrays) -> list[tuple[Tensor, Tensor]]:
        with torch.no_grad():
            taught = self._teacher.run(batch, [pair.taught for pair in self._pairs])
        own = self._student.run(batch, [pair.own for pair in self._pairs])
        return [pair.rows(own[pair.own], taught[pair.taught], batch) for pair in self._pairs]

    def loss(self, batch: Arrays) -> Tensor:
        terms = []
        for pair, rows in zip(self._pairs, self._rows(batch), strict=True):
            is_output = pair in self.outputs
            share = 1 / len(self.outputs) if is_output else _HIDDEN_WEIGHT / len(self._hidden)
            terms.append(share * pair.error(*rows))
            if pair.is_scores:
                terms.append(share * _kl(*rows, _TEMPERATURE))
        return torch.stack(terms).sum()

    def divergence(self, own: Sequence[Tensor], taught: Sequence[Tensor], batch: Arrays) -> float:
        """Return how far a batch's outputs are from the teacher's."""
        is_kl = self.measure == "KL"
        return fmean(
            float((_kl if is_kl else pair.error)(*pair.rows(x, y, batch)))
            for pair, x, y in zip(self.outputs, own, taught, strict=True)
        )


def _states(graph: ir.Graph) -> list[ir.Node]:
    """Return the normalizations or, in a network that has none, the residual sums."""
    norms = [node for node in graph if is_op(node, *NORMS)]
    sums = (node for node in graph if is_op(node, "Add"))
    return norms or [node for node in sums if all(constant(x) is None for x in node.inputs)]


def _spread(own: Tensor, taught: Tensor) -> tuple[float, float]:
    """Return the mean squared error, and the teacher's variance from row to row."""
    if own.shape != taught.shape or not own.is_floating_point():
        return torch.inf, 0
    variance = taught.var(dim=0).mean() if len(taught) > 1 else taught.square().mean()
    return float(functional.mse_loss(own, taught)), float(variance)
