"""Which stage, and which layers, a loss comes from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise

from pipeline.core.artifact import Artifact
from pipeline.data.store import Store
from pipeline.evaluate.metrics import ModelComparison, Scorer
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.passes.base import Context, Pass, find_quantizer
from pipeline.report.model import Diagnosis, LayerEffect, StageLoss
from pipeline_runtime.errors import listing

_MOST_NAMED, _NOTABLE_SHARE = 5, 0.1
_RUINED, _LEAST_DROP = 0.2, 5e-5


def compare_steps(
    first: ModelComparison, outputs: dict[Artifact, Store], scorer: Scorer
) -> list[StageLoss]:
    """Compare each stage against the one before it, up to the first whose outputs are not finite.

    ``first`` is the first stage against the reference, which has been measured already.
    """
    steps, scorer = [], replace(scorer, custom=())
    later = (scorer.compare(*pair) for pair in pairwise(outputs.values()))
    for artifact, result in zip(outputs, chain([first], later), strict=False):
        steps.append(as_step(artifact.name, result))
        if result.broken_samples:
            break
    return steps


def as_step(stage: str, result: ModelComparison) -> StageLoss:
    return StageLoss(
        stage=stage,
        drop=result.drop,
        agreement=result.final.get("agreement"),
        snr_db=0.0 if result.broken_samples else result.final["snr_db"].value,
        output_error=max(map(_error, result.outputs), default=0),
    )


def _error(output: OutputFidelity) -> float:
    if output.broken or output.unjudged or output.skew:
        return 1
    if output.error:
        return max(
            output.error.overall.value,
            output.error.worst_channel / 3,
            output.error.worst_samples / 4,
        )
    return 1 - output.agreement.value if output.agreement else 0


def rank_layers(
    artifacts: list[Artifact], passes: Sequence[Pass], context: Context, scorer: Scorer
) -> list[LayerEffect]:
    if not (found := find_quantizer(passes)):
        return []
    index, quantizer = found
    if not (schemes := artifacts[index].result.schemes):
        return []
    effects = quantizer.layer_errors(artifacts[index - 1], context, scorer, schemes)
    ranked = (LayerEffect(name=n, activations=a, error=e) for (n, a), e in effects.items())
    return sorted(ranked, key=lambda layer: -layer.error)


def with_cause(diagnosis: Diagnosis, passes: Sequence[Pass]) -> Diagnosis:
    """Add the stage that lost most, and its worst layers if that is quantization."""
    if not diagnosis.steps:
        return diagnosis
    step = max(diagnosis.steps, key=loss_order)
    if drop := _notable_drop(step):
        effect = f"it alone costs {drop * 100:.2f} points"
    elif step.agreement and step.agreement.value < 1:
        effect = f"it alone changes {1 - step.agreement.value:.1%} of the predictions"
    elif step.output_error > _RUINED:
        effect = f"it alone changes an output by {step.output_error:.0%}"
    else:
        effect = f"its output is only {step.snr_db:.1f} dB above its noise"
    summary = f"The loss comes from the {step.stage} stage: {effect}."
    quantizes = any(item.quantizer for item in passes if item.name == step.stage)
    if quantizes and (worst := worst_layers(diagnosis)):
        share = sum(x.error for x in worst) / sum(x.error for x in diagnosis.layers)
        summary += f" {share:.0%} of its error comes from {listing([x.name for x in worst])}."
    return diagnosis.model_copy(update={"cause": step.stage, "summary": summary})


def worst_layers(diagnosis: Diagnosis) -> list[LayerEffect]:
    """Return the noisiest layer, and the next few if they have a notable share of the error."""
    if not (total := sum(layer.error for layer in diagnosis.layers)):
        return []
    first, *others = diagnosis.layers[:_MOST_NAMED]
    return [first, *(layer for layer in others if layer.error >= _NOTABLE_SHARE * total)]


def loss_order(step: StageLoss) -> tuple[float, ...]:
    """Return a key that sorts the step with the most loss last."""
    # An output that no metric reads may be the one that was ruined.
    return (
        step.output_error > _RUINED,
        _notable_drop(step),
        -step.agreement.value if step.agreement else 0,
        -step.snr_db,
    )


def _notable_drop(step: StageLoss) -> float:
    """Return the drop, or 0 for one as small as an exact rewrite's rounding leaves."""
    return step.drop.value if step.drop and step.drop.value >= _LEAST_DROP else 0
