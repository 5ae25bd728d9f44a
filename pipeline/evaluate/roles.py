"""What each output is taken for: by the recipe, the graph, its name or the task, in that order."""

import re
from collections.abc import Mapping, Sequence

from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.signature import OutputRole, Role, Signature, TensorSpec

_EMBEDDING = re.compile("embed|hidden|pooler|pooled|feature", re.IGNORECASE)


def with_roles(
    model: Signature, found: Sequence[TensorSpec], stated: Mapping[str, OutputRole], classes: int
) -> Signature:
    """Give each output of the signature its role.

    ``found`` has the roles that the graph shows, and ``classes`` counts those in the labels.
    """
    names = [spec.name for spec in found]
    for name in stated.keys() - set(names):
        raise PipelineError(f"outputs: the model has no output {name!r}. {suggestion(name, names)}")
    scored = TASKS[model.task].scored_outputs(names)
    # Only with tokens or queries on the middle axis are the classes surely on the last.
    has_rows = "input_ids" in model.names or any(map(_are_boxes, found))
    roles = (
        stated.get(s.name) or _infer(s, s.name in scored, model, classes, has_rows) for s in found
    )
    outputs = (s.model_copy(update={"role": role}) for s, role in zip(found, roles, strict=True))
    return model.model_copy(update={"outputs": tuple(outputs)})


def _are_boxes(spec: TensorSpec) -> bool:
    return "box" in spec.name.lower() and spec.shape[-1:] == (4,)


def _infer(
    spec: TensorSpec, is_scored: bool, model: Signature, classes: int, has_rows: bool
) -> Role:
    task, is_named_scores = TASKS[model.task], "logit" in spec.name.lower()
    # A few class folders beside a wide output do not make it their scores.
    is_classified = (
        is_scored and classes > 0 and (model.class_names or 2 * classes >= (model.class_count or 0))
    )
    if _are_boxes(spec):
        return "boxes"
    if spec.role not in ("unknown", "embedding"):
        return spec.role
    if (spec.role == "embedding" or _EMBEDDING.search(spec.name)) and not (
        is_named_scores or is_classified
    ):
        return "embedding"
    if len(spec.shape) == 3 and is_named_scores and has_rows:
        return "token_scores"
    if not is_scored or (is_named_scores and task.role == "embedding"):
        return "unknown"
    return task.role_of(spec, model, classes > 0)
