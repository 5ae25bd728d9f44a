"""Finding how a live module takes a sample, by trying the likely ways."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from pipeline.core.seeding import seeded
from pipeline.data.sources.fields import Fields, arrays_in, shown
from pipeline.data.sources.layout import LABEL, SampleLayout, is_place, label_field, layouts
from pipeline.models.structured import Tensors, named_tensors
from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.errors import PipelineError, summary

# Not a usual number of channels: a convolution also takes one image without a batch axis.
_TRIED_BATCH = 5


@dataclass(frozen=True)
class Call:
    layout: SampleLayout
    form: Literal["places", "keywords", "dict", "list"]

    def __call__(self, module: Any, tensors: Tensors) -> Any:
        """Return the module's outputs but for scalars, with the class scores first."""
        if self.form == "keywords":
            output = module(**tensors)
        elif self.form == "places":
            output = module(*tensors.values())
        else:
            output = module(dict(tensors) if self.form == "dict" else list(tensors.values()))
        named = named_tensors(output, tensors)
        ordered = sorted(named, key=lambda name: name != "logits")
        return {name: named[name] for name in ordered if named[name].ndim}


def find_call(module: Any, sample: Fields, named_label: str | None) -> Call:
    problems = []
    for call in _calls(module, sample, named_label):
        try:
            return _settled(module, call, sample)
        except Exception as error:
            problems.append(str(error) if isinstance(error, PipelineError) else summary(error))
    parameters = ", ".join(list(inspect.signature(module.forward).parameters)[:6])
    raise PipelineError(
        f"data: cannot call {type(module).__name__}.forward({parameters}) with batches of "
        f"{shown(sample)}: {problems[0] if problems else 'they do not fill its parameters'}"
    )


def _calls(module: Any, sample: Fields, named_label: str | None) -> Iterator[Call]:
    every = inspect.signature(module.forward).parameters.values()
    own = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    own.sort(key=lambda p: p.default is not p.empty)
    names, required = [p.name for p in own], sum(p.default is p.empty for p in own)
    kinds, by_place = {p.kind for p in every}, all(map(is_place, sample))
    label = label_field(sample, named_label, names[:required])
    if not by_place:
        label = label or next(filter(is_place, sample), None)
    keyed = {field: field for field in arrays_in(sample) if field != label}
    numbered = [f"input_{index}" for index in range(len(sample))]
    # transformers names all of its inputs, and passes the other keywords on as options.
    if inspect.Parameter.VAR_KEYWORD in kinds and not (by_place or hasattr(module, "dummy_inputs")):
        yield Call(SampleLayout(keyed, label), "keywords")
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        names += numbered
    for layout in layouts(sample, names, required, named_label):
        is_in_order = list(layout.inputs) == names[: len(layout.inputs)]
        is_in_order &= all(p.kind != p.KEYWORD_ONLY for p in own[: len(layout.inputs)])
        if is_in_order and not by_place:
            layout = replace(layout, inputs={field: field for field in layout.inputs.values()})
        yield Call(layout, "places" if is_in_order else "keywords")
    if required == 1 and not by_place:
        yield Call(SampleLayout(keyed, label), "dict")
    elif required == 1:
        yield from (Call(x, "list") for x in layouts(sample, numbered, 2, named_label))


def _settled(module: Any, call: Call, sample: Fields) -> Call:
    """Check a call by running it, and drop the fields that the module ignores, such as an index."""
    from torch.overrides import TorchFunctionMode
    from torch.utils._pytree import tree_leaves

    used: set[int] = set()

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None):  # type: ignore[no-untyped-def]
            used.update(map(id, tree_leaves([args, kwargs])))
            return function(*args, **kwargs or {})

    row = {name: x for name, x in call.layout.row(sample).items() if name != LABEL}
    tensors = _repeated(row)
    with Watching():
        outputs = run(module, call, tensors)
    if not outputs:
        raise PipelineError("it returns no tensor with a row for each sample, such as class scores")
    if (rows := len(next(iter(outputs.values())))) != _TRIED_BATCH:
        raise PipelineError(
            f"it returns {rows} rows for {_TRIED_BATCH} samples. The batch must be the first axis "
            "of the inputs and of the first output"
        )
    others = run(module, call, _repeated(row, _TRIED_BATCH + 2))
    if others.keys() != outputs.keys():
        raise PipelineError(
            f"it returns {len(outputs)} tensors for {_TRIED_BATCH} samples and {len(others)} for "
            f"{_TRIED_BATCH + 2}. Stack a list with an item for each sample, or leave it out"
        )
    inputs = {k: field for k, field in call.layout.inputs.items() if id(tensors[k]) in used}
    lean = replace(call, layout=replace(call.layout, inputs=inputs))
    if len(inputs) < len(row) and _runs(module, lean, {name: row[name] for name in inputs}):
        call, row = lean, {name: row[name] for name in inputs}
    if MASK in row and row[MASK].ndim == 1:
        cut = {name: x[:-1] if x.shape == row[MASK].shape else x for name, x in row.items()}
        return replace(call, layout=replace(call.layout, trims=_runs(module, call, cut)))
    return call


def _runs(module: Any, call: Call, row: Arrays) -> bool:
    try:
        run(module, call, _repeated(row))
    except Exception:
        return False
    return True


def _repeated(row: Arrays, count: int = _TRIED_BATCH) -> Tensors:
    import torch

    return {name: torch.from_numpy(np.stack([x] * count)) for name, x in row.items()}


def run(module: Any, call: Call, tensors: Tensors) -> Tensors:
    import torch

    with seeded(0), torch.no_grad():
        return call(module, tensors)
