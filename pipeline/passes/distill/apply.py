"""The pass from top to bottom: pair the models, train, and keep the result only if it is closer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch

from pipeline.evaluate.roles import with_roles
from pipeline.graph.files import load_model, save_model, tidy
from pipeline.passes.base import PassRun
from pipeline.passes.distill import Distill, DistillResult
from pipeline.passes.distill.objective import Objective
from pipeline.passes.distill.trainer import STEP_SAMPLES, Trainer
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.training.network import Network, best_device
from pipeline.passes.training.samples import Samples
from pipeline.sessions import session_for
from pipeline_runtime.batching import LOGITS, Arrays
from pipeline_runtime.signature import Signature, TensorSpec

_SCORES = ("class_scores", "token_scores")
_HELD_OUT_BYTES = 2**28
_EXACT = 1e-9

Outputs = Callable[[Arrays], Sequence[torch.Tensor]]


def distill(run: PassRun, options: Distill) -> DistillResult:
    """Write the trained model. If it is declined, nothing is written, and the parent's stays."""
    try:
        with best_device() as device:
            return _distill(run, options, device)
    except Decline as reason:
        return DistillResult(declined=str(reason))


def _distill(run: PassRun, options: Distill, device: torch.device) -> DistillResult:
    # An exact rewrite gives fp32's numbers sooner, and under the names that the student has.
    export, *later = run.earlier
    fp32 = [export, *takewhile(lambda artifact: artifact.result.is_exact, later)][-1]
    if fp32 is run.parent:
        raise Decline("no earlier pass has moved the model from fp32")
    samples = Samples(run.context.training, run.context.signature, options.augment)
    student, teacher = _open(run.source, device, trains=True), _open(fp32.model_path, device)
    student.check(samples.example)
    samples.size_batches_for(student)
    teacher.check(samples.example)
    teacher.check_outputs(samples.example)
    first = samples.batches(map(samples.__getitem__, samples.for_fitting[: 2 * STEP_SAMPLES]))
    scores = _logits(run.context.signature, export.result.output_specs)
    objective = Objective(student, teacher, scores, (batch for batch, _ in first))
    if objective.first_error < _EXACT:
        raise Decline("the model gives fp32's outputs already")
    ends = student.run(samples.example, [pair.own for pair in objective.outputs])
    if not any(output.requires_grad for output in ends.values()):
        raise Decline("the outputs depend on no weight that can be trained")

    held_out = _HeldOut(samples, objective, partial(_in_torch, teacher, objective))
    in_torch = partial(held_out.divergence, partial(_in_torch, student, objective))
    trainer = Trainer(student.weights, objective, samples, options)
    shown = trainer.train(in_torch, run.context.cache, run.folder.stem)
    for weight in student.weights:
        weight.write_back()
    save_model(student.model, run.output)

    before, after = (
        held_out.divergence(_in_runtime(x, objective)) for x in (run.source, run.output)
    )
    result = DistillResult(
        samples=shown,
        different=min(shown, len(samples.for_fitting)),
        held_out=held_out.count,
        measure=objective.measure,
        before=before,
        after=after,
    )
    if after < before:
        return result
    for file in run.folder.glob(f"{run.output.name}*"):
        file.unlink()
    reason = "training brought it no closer to fp32 on the held-out samples"
    return result.model_copy(update={"declined": reason, "after": before})


def _logits(signature: Signature, outputs: Sequence[TensorSpec]) -> list[str]:
    """Name the outputs that are surely class scores. No label is read to tell."""
    is_named = any(spec.name == LOGITS for spec in outputs)
    found = with_roles(signature, outputs, {}, (signature.class_count or 0) * is_named)
    return [spec.name for spec in found.outputs if spec.role in _SCORES]


def _open(path: Path, device: torch.device, trains: bool = False) -> Network:
    tidy(model := load_model(path))
    return Network(model, device, trains)


def _in_torch(network: Network, objective: Objective, batch: Arrays) -> list[torch.Tensor]:
    with torch.no_grad():
        named = {x.name: y for x, y in network.run(batch, network.model.graph.outputs).items()}
    return [named[pair.own.name].cpu() for pair in objective.outputs]


def _in_runtime(path: Path, objective: Objective) -> Outputs:
    session, names = session_for(path), [str(pair.own.name) for pair in objective.outputs]
    return lambda batch: [*map(torch.tensor, map(session.run(batch).get, names))]


class _HeldOut:
    """Samples that no weight is fitted to, with the teacher's outputs: as many as fit in memory."""

    def __init__(self, samples: Samples, objective: Objective, teacher: Outputs) -> None:
        self._objective, self._sizes, size_bytes = objective, list[int](), 0
        self._cases: list[tuple[Arrays, Sequence[torch.Tensor]]] = []
        random = np.random.default_rng(0)
        for batch, size in samples.batches(samples.varied(n, random) for n in samples.held_out):
            self._cases.append((batch, outputs := teacher(batch)))
            self._sizes.append(size)
            size_bytes += sum(x.nbytes for x in (*batch.values(), *outputs))
            if size_bytes > _HELD_OUT_BYTES:
                break
        self.count = sum(self._sizes)

    def divergence(self, model: Outputs) -> float:
        each = [self._objective.divergence(model(x), taught, x) for x, taught in self._cases]
        return float(np.average(each, weights=self._sizes))
