"""What each output is taken for: by the recipe, the graph, its name or the task, in that order."""

import re
from collections.abc import Mapping, Sequence

from pipeline.core.errors import PipelineError, suggestion
from pipeline.core.signature import OutputRole, Role, Signature, TensorSpec
from pipeline.tasks import TASKS

_EMBEDDING = re.compile("embed|hidden|pooler|pooled|feature", re.IGNORECASE)
_SCORES = re.compile("logit", re.IGNORECASE)
_BOXES = re.compile("box", re.IGNORECASE)


def with_roles(
    model: Signature,
    found: Sequence[TensorSpec],
    stated: Mapping[str, OutputRole],
    has_labels: bool,
) -> Signature:
    """``found`` has the roles that the graph shows."""
    names = [spec.name for spec in found]
    for name in stated.keys() - set(names):
        raise PipelineError(f"outputs: the model has no output {name!r}. {suggestion(name, names)}")
    scored = TASKS[model.task].scored_outputs(names)
    roles = (stated.get(s.name) or _infer(s, s.name in scored, model, has_labels) for s in found)
    outputs = (s.model_copy(update={"role": role}) for s, role in zip(found, roles, strict=True))
    return model.model_copy(update={"outputs": tuple(outputs)})


def _infer(spec: TensorSpec, is_scored: bool, model: Signature, has_labels: bool) -> Role:
    task, is_named_scores = TASKS[model.task], bool(_SCORES.search(spec.name))
    if _BOXES.search(spec.name) and spec.shape[-1:] == (4,):
        return "boxes"
    # Some classifiers end in a normalization.
    is_classified = is_scored and (has_labels or is_named_scores)
    if spec.role != "unknown" and not (spec.role == "embedding" and is_classified):
        return spec.role
    if _EMBEDDING.search(spec.name) and not (
        is_named_scores or (is_classified and model.class_names)
    ):
        return "embedding"
    if len(spec.shape) == 3 and is_named_scores:
        return "token_scores"
    if not is_scored:
        return "unknown"
    if not task.is_classifier:
        return task.role
    # A classifier is guessed from the inputs alone, so something else has to bear that out.
    is_row = (model.class_count or 0) > 1 and len(spec.shape) in (0, 2)
    is_borne_out = has_labels or model.class_names or is_named_scores
    return "class_scores" if is_row and is_borne_out else "unknown"
