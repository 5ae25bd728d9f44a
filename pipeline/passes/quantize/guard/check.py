"""Comparing a changed model with the float one, on a few calibration samples.

A draw of random numbers, or a choice such as which boxes to keep, makes two sound models' outputs
incomparable. So the changed model is given the float model's draws and choices, and what they were
made from is compared too.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.data.batches import Data
from pipeline.evaluate.distance import Noise
from pipeline.graph.edit import is_op, nodes_behind
from pipeline.graph.files import tidy
from pipeline.graph.probe import fixed_batch, open_session
from pipeline.passes.quantize.guard.outputs import paired_queries, with_sqrt_probabilities
from pipeline.sessions import calibrating
from pipeline_runtime.batching import MASK, Arrays, batch_size, repeat_to
from pipeline_runtime.runners import Runnable
from pipeline_runtime.sessions.session import Session

_DRAWS = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)
_CHOICES = ("NonMaxSuppression", "NonZero", "Round", "Ceil", "Floor")
# Before a layer, as in a mixture of experts, a changed choice is harm that must show.
_LAST_CHOICES = ("ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MOST_VALUES = 2**23
# Larger numbers are masks.
_LARGEST = 1e30


class NoiseCheck:
    def __init__(
        self, model: ir.Model, data: Data, samples: int, min_snr_db: float, optimize: bool = True
    ) -> None:
        """Run the float model. Without ``optimize``, the runtime computes QDQ as written."""
        self._optimize = optimize
        self._choices = _choices(model.graph)
        self._feeds: list[Arrays] = []
        session, runs = self._open(model, None), list[Arrays]()
        fixed = fixed_batch(model)
        # A dataloader hook's batches are stored whole, and have a group of one.
        self.data = replace(data, group=min(data.group, fixed or 1)).head(samples)
        for batch in self.data:
            feed = repeat_to(batch.arrays, fixed or batch_size(batch.arrays))
            results = session.run(feed)
            chosen = {name: results.pop(name) for name in list(results) if name.endswith("/chosen")}
            self._feeds.append(feed | chosen)
            runs.append(_meaningful(_numbers(results), feed.get(MASK)))
            if len(runs) > 1 and sum(x.size for run in runs for x in run.values()) > _MOST_VALUES:
                break
        self._expected, runs = runs, [*map(paired_queries, runs, runs)]
        self._noise = {
            name: Noise([run[name] for run in runs], 10 ** (-min_snr_db / 10))
            for name in runs[0]
            if all(name in run and run[name].ndim == runs[0][name].ndim for run in runs)
            and any(run[name].size for run in runs)
        }

    def open(self, model: ir.Model) -> Session:
        return self._open(model, self._feeds[0])

    def multiples(self, model: Runnable, share: float = 1) -> np.ndarray:
        """Measure a model's noise in multiples of what is allowed, on this share of the samples."""
        feeds = self._feeds[: max(round(share * len(self._feeds)), 1)]
        runs = [_numbers(model.run(feed)) for feed in feeds]
        runs = [*map(paired_queries, self._expected, runs)]
        found = (
            noise.multiples([run[name] for run in runs]) for name, noise in self._noise.items()
        )
        return np.concatenate([np.zeros(1), *found])

    def _open(self, model: ir.Model, feed: Arrays | None) -> Session:
        """Open a session that takes the choices as inputs, or without a feed returns them."""
        model = with_sqrt_probabilities(model).clone()
        graph = model.graph

        def show(value: ir.Value, name: str) -> None:
            graph.append(node := ir.node("Identity", [value], outputs=[ir.val(name)]))
            graph.outputs.append(node.outputs[0])

        for node in [node for node in graph if node.name in self._choices]:
            if node.inputs and (source := node.inputs[int(is_op(node, "NonMaxSuppression"))]):
                show(source, f"{node.name}/source")
            for index, value in enumerate(node.outputs):
                name = f"{node.name}/{index}/chosen"
                if feed is None:
                    show(value, name)
                    continue
                # A graph's output keeps its name, so the input takes the node's place before it.
                given = ir.val(name, ir.tensor(feed[name]).dtype, [None] * feed[name].ndim)
                graph.inputs.append(given)
                graph.append(copy := ir.node("Identity", [given]))
                result = copy.outputs[0]
                result.name, result.type, value.name = value.name, value.type, f"{name}/unused"
                value.replace_all_uses_with(result, replace_graph_outputs=True)
        if self._choices:
            tidy(model)
        return open_session(model, [], self._optimize, calibrating())


def _choices(graph: ir.Graph) -> set[str | None]:
    layers = (node for node in graph if is_op(node, "MatMul", "Gemm", "Conv", "ConvTranspose"))
    early = nodes_behind((value for node in layers for value in node.inputs), lambda node: True)
    return {
        node.name
        for node in graph
        if is_op(node, *_DRAWS, *_CHOICES) or (is_op(node, *_LAST_CHOICES) and node not in early)
    }


def _numbers(results: Mapping[str, Any]) -> Arrays:
    return {
        name: np.atleast_1d(x)
        for name, x in results.items()
        if isinstance(x, np.ndarray) and x.dtype.kind in "fiub"
    }


def _meaningful(results: Arrays, mask: np.ndarray | None) -> Arrays:
    """Put NaN in the place of masks and of padded tokens, so that they are not compared."""
    kept = {}
    for name, x in results.items():
        kept[name] = np.where(np.abs(x := x.astype(np.float32)) < _LARGEST, x, np.nan)
        if mask is not None and mask.ndim == 2 and x.shape[:2] == mask.shape:
            kept[name][mask == 0] = np.nan
    return kept
