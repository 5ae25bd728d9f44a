"""Let a language model give the logits of its last few tokens, so that one call checks guesses.

``x[:, -1:]`` becomes ``x[:, -logits_to_keep:]``. That input is optional and 1 by default, so the
model stays as it was for a caller who does not know of it. The output's shape still says 1, since
onnxruntime-genai sizes its buffer by that.
"""

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import Builder, ints, operand, replace
from pipeline.graph.files import tidy
from pipeline.graph.last_token import takes_last_token
from pipeline.graph.probe import open_session, relative_error
from pipeline.passes.optimize.rewrite import Decline, Outcome, Probes, at_each
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.generation.decoder import Decoding
from pipeline_runtime.generation.rules import ENCODED, LOGITS_TO_KEEP, is_cache

_STEPS, _TOLERANCE = (3, 2, 1), 1e-4


def more_logits(model: ir.Model, probes: Probes) -> Outcome:
    names = {str(value.name) for value in model.graph.inputs}
    is_language_model = any(map(is_cache, names)) and not names & {ENCODED, LOGITS_TO_KEEP}
    return at_each([model] if is_language_model else [], lambda _: _rewrite(model, probes))


def _rewrite(model: ir.Model, probes: Probes) -> None:
    graph, selections = model.graph, filter(takes_last_token, model.graph)
    if not (sites := [x for x in selections if len(probes[0].shape(operand(x, 0))) == 3]):
        raise Decline("it does not pick the last token")
    keep = ir.val(LOGITS_TO_KEEP, ir.DataType.INT64, [1], const_value=ir.tensor(ints(1)))
    graph.register_initializer(keep)
    graph.inputs.append(keep)
    op = Builder(graph[0]).op
    (ids,) = (value for value in graph.inputs if value.name == "input_ids")
    count = op("Squeeze", op("Min", keep, op("Shape", ids, start=1)))
    rows = op("Range", op("Neg", count), np.int64(0), np.int64(1))
    for node in sites:
        replace(node.outputs[0], Builder(node).op("Gather", operand(node, 0), rows, axis=-2))
    narrow = {rows}
    for node in graph:
        for value in node.outputs if narrow.intersection(node.inputs) else ():
            narrow.add(value)
            value.shape = value.shape if value.is_graph_output() else None
    tidy(model)
    if _error(model, probes[0].shape(graph.outputs[0])[-1]) > _TOLERANCE:
        raise PipelineError("a later operator takes the last token for the only one")


def _error(model: ir.Model, vocabulary: int) -> float:
    """Compare the logits of steps of several tokens with those of single steps."""
    session, length = open_session(model, [], optimize=False), sum(_STEPS)
    tokens, results = np.random.default_rng(0).integers(vocabulary, size=(1, length)), []
    for steps in (_STEPS, [1] * length):
        decoding, parts = Decoding(session, 1, length, {}), np.split(tokens, np.cumsum(steps), 1)
        results.append({"": np.hstack([decoding.step(x, x.size) for x in parts[:-1]])})
    return relative_error(*results)
