"""``share_cache`` on one attention with grouped heads."""

import numpy as np
import onnx_ir as ir
import pytest

from pipeline.graph.probe import relative_error
from pipeline.passes.optimize import Rewrite
from pipeline.passes.optimize.apply import Rewriter
from pipeline.sessions import session_for
from pipeline_runtime.generation.rules import SHARES_CACHE
from tests.graphs import as_proto, graph, normal, operators


def attention(width):
    own, shared = (f"float[b, {heads}, s, {width}]" for heads in (4, 2))
    past, present = (f"float[b, 2, {length}, {width}]" for length in "pt")
    model = graph(
        f"""g ({own} q, {shared} k, {shared} v, float[b, 1, s, t] mask, {past} a, {past} c)
            => ({own} y, {present} keys, {present} values) {{
            y, keys, values = Attention(q, k, v, mask, a, c)
        }}""",
        opset=23,
    )
    names = {"a": "past_key_values.0.key", "c": "past_key_values.0.value"}
    for value in model.graph.input:
        value.name = names.get(value.name, value.name)
    model.graph.node[0].input[4:] = names.values()
    return model


def step(width, batch, new, past, is_causal=True):
    mask = np.triu(np.full((new, past + new), -1e30), past + 1) * is_causal
    return {
        "q": normal(batch, 4, new, width, seed=1),
        "k": normal(batch, 2, new, width, seed=2),
        "v": normal(batch, 2, new, width, seed=3),
        "mask": (mask + normal(batch, 1, new, past + new)).astype(np.float32),
        "past_key_values.0.key": normal(batch, 2, past, width, seed=4),
        "past_key_values.0.value": normal(batch, 2, past, width, seed=5),
    }


def rewritten(width, is_causal=True):
    probes = [step(width, 2, 5, 0, is_causal), step(width, 1, 3, 6, is_causal)]
    rewriter = Rewriter(ir.from_proto(attention(width)), {}, probes)
    return rewriter.attempt(Rewrite("share_cache", opset=23)), rewriter.model


def test_the_outputs_stay_the_same():
    record, model = rewritten(16)
    assert record.applied == operators(as_proto(model))["GroupQueryAttention"] == 1
    assert SHARES_CACHE in model.metadata_props
    before, after = (session_for(x.SerializeToString()) for x in (attention(16), as_proto(model)))
    for inputs in (step(16, 3, 1, 40), step(16, 3, 20, 0), step(16, 1, 7, 2)):
        assert relative_error(before.run(inputs), after.run(inputs)) < 1e-5


@pytest.mark.parametrize(
    ("width", "is_causal", "reason"), [(12, True, "multiple of 8"), (16, False, "changed the")]
)
def test_it_declines(width, is_causal, reason):
    record, model = rewritten(width, is_causal)
    assert not record.applied and reason in next(iter(record.declined))
    assert SHARES_CACHE not in model.metadata_props
