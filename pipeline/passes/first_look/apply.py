"""Measuring both looks on the calibration samples, choosing a size and a margin, and writing."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from pipeline.core.artifact import Artifact
from pipeline.core.progress import track
from pipeline.data.batches import Data
from pipeline.evaluate.distance import log_probabilities
from pipeline.graph.files import load_model, save_model
from pipeline.graph.probe import open_session
from pipeline.graph.roles import output_specs
from pipeline.passes.base import PassRun
from pipeline.passes.first_look import FirstLook, FirstLookResult
from pipeline.passes.first_look.cascade import LEAST_PROBABILITY, Form, Rule, cascade
from pipeline.passes.first_look.margins import DROP_PER_CHANGE, Looks
from pipeline.passes.first_look.network import Network, find_network
from pipeline.passes.optimize.rewrite import Decline
from pipeline.tasks import TASKS
from pipeline_runtime.batching import first
from pipeline_runtime.errors import PipelineError

# A smaller saving goes to what does not shrink with the image.
_MOST_WORK = 0.9


@dataclass(frozen=True)
class _Choice:
    size: int
    margin: float
    looks: Looks
    body: ir.Model
    work: float
    """The mean work of both looks, as a share of the full image's."""


def first_look(options: FirstLook, run: PassRun) -> FirstLookResult:
    model, signature, data = load_model(run.source), run.context.signature, run.context.calibration
    assert data
    try:
        if not TASKS[signature.task].is_classifier or signature.is_random:
            raise Decline("the model does not give each image one class")
        network = find_network(model)
        bodies = _bodies(network, options.size)
        full = _scores(model, data, "Looking at the full images")
        form = _form(full, model)
        choice = _choose(options, network, bodies, _logits(full, form), form, data)
    except Decline as reason:
        return FirstLookResult(declined=str(reason))
    looks, sides = choice.looks, network.sides_at(choice.size)
    rule = Rule(choice.margin, form, *looks.rescaling(choice.margin))
    worst_case = Artifact(options.name, run.folder).worst_case_path
    for path, own in ((run.output, rule), (worst_case, replace(rule, margin=np.inf))):
        save_model(cascade(model, choice.body, network.axes, sides, own), path)
    return FirstLookResult(
        size=choice.size,
        margin=rule.margin,
        scale=rule.scale,
        answered=looks.answered(rule.margin),
        changed=looks.changed(rule.margin),
        drop=DROP_PER_CHANGE * looks.changed(rule.margin),
    )


def _bodies(network: Network, size: int | None) -> dict[int, ir.Model]:
    """Return the network's form for each size that is worth trying, and that it takes."""
    if size and size >= (side := min(network.sides)):
        raise PipelineError(f"passes.first_look.size: {size} is not below the image's {side}")
    bodies, refusal = {}, Decline("the image is too small to be made smaller")
    for own in [size] if size else network.smaller_sizes:
        try:
            bodies[own] = network.taking(own)
        except Decline as reason:
            refusal = reason
    if not bodies:
        raise refusal
    return bodies


def _choose(
    options: FirstLook,
    network: Network,
    bodies: dict[int, ir.Model],
    full: np.ndarray,
    form: Form,
    data: Data,
) -> _Choice:
    """Return the size that leaves the least work, with its margin."""
    choices = []
    for size, body in bodies.items():
        alone = cascade(network.model, body, network.axes, network.sides_at(size), Rule())
        looks = Looks(_logits(_scores(alone, data, f"Looking at {size} pixels"), form), full)
        margin = options.margin
        margin = looks.least_margin(options.max_drop / 100) if margin is None else margin
        work = network.work_at(size) + 1 - looks.answered(margin)
        choices.append(_Choice(size, margin, looks, body, work))
    best = min(choices, key=lambda choice: choice.work)
    if options.margin is None and best.work > _MOST_WORK:
        raise Decline(
            f"within a drop of {options.max_drop:g} points, {best.size} pixels answer only "
            f"{best.looks.answered(best.margin):.0%} of {len(full)} calibration samples, which "
            "saves too little"
        )
    return best


def _scores(model: ir.Model, data: Data, title: str) -> np.ndarray:
    session = open_session(model, [], optimize=True)
    batches = track(data, title, data.batch_count)
    scores = np.concatenate([first(session.run(batch.arrays)) for batch in batches])
    if scores.dtype.kind != "f" or scores.ndim != 2 or scores.shape[1] < 2:
        raise Decline("the output is not a row of class scores")
    if not np.isfinite(scores).all():
        raise Decline("the scores are not finite on the calibration samples")
    return scores.astype(np.float64)


def _form(scores: np.ndarray, model: ir.Model) -> Form:
    """Tell what the scores are, so that those of the first look can be made the same."""
    role = output_specs(model.graph)[0].role
    if (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=0.01):
        return "probabilities"
    if role in ("probabilities", "embedding"):
        raise Decline("the output is not a row of class scores")
    is_normalized = np.allclose(scores, log_probabilities(scores), atol=0.01)
    return "log_probabilities" if is_normalized else "logits"


def _logits(scores: np.ndarray, form: Form) -> np.ndarray:
    return np.log(scores.clip(LEAST_PROBABILITY)) if form == "probabilities" else scores
