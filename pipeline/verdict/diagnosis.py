"""Which stage, and which layers, a loss comes from."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise

from pipeline.core.artifact import Artifact
from pipeline.core.errors import listing
from pipeline.core.redaction import clean_recipe
from pipeline.data.store import Store
from pipeline.evaluate.metrics import Comparison, Scorer
from pipeline.evaluate.output_fidelity import OutputFidelity
from pipeline.passes.base import Context, Pass, find_quantizer, plain_passes
from pipeline.report.model import Diagnosis, LayerEffect, Step

_MOST_SUGGESTED, _SUGGESTED_SHARE = 5, 0.1
_RUINED = 0.2


def compare_steps(first: Comparison, outputs: dict[Artifact, Store], scorer: Scorer) -> list[Step]:
    """Each stage against the one before it, up to the first whose outputs are not finite.

    ``first`` is the first stage against the reference, which has been measured already.
    """
    steps, scorer = [], replace(scorer, custom=())
    later = (scorer.compare(*pair) for pair in pairwise(outputs.values()))
    for artifact, result in zip(outputs, chain([first], later), strict=False):
        snr = 0.0 if result.broken_samples else result.final["snr_db"].value
        agreement = result.final.get("agreement")
        steps.append(
            Step(
                stage=artifact.name,
                drop=result.drop,
                agreement=agreement,
                snr_db=snr,
                output_error=max(map(_error, result.outputs), default=0),
            )
        )
        if result.broken_samples:
            break
    return steps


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
    """Adds the stage that lost most, and the way out if that is quantization."""
    if not diagnosis.steps:
        return diagnosis
    step = max(diagnosis.steps, key=_loss)
    if step.drop and step.drop.value > 0:
        effect = f"it alone costs {step.drop.value * 100:.2f} points"
    elif step.agreement and step.agreement.value < 1:
        effect = f"it alone changes {1 - step.agreement.value:.1%} of the predictions"
    elif step.output_error > _RUINED:
        effect = f"it alone changes an output by {step.output_error:.0%}"
    else:
        effect = f"its output is only {step.snr_db:.1f} dB above its noise"
    summary, lines = f"The loss comes from the {step.stage} stage: {effect}.", None
    quantizes = any(item.quantizer for item in passes if item.name == step.stage)
    if quantizes and (total := sum(layer.error for layer in diagnosis.layers)):
        first, *others = diagnosis.layers[:_MOST_SUGGESTED]
        worst = [first, *(layer for layer in others if layer.error >= _SUGGESTED_SHARE * total)]
        names, share = [layer.name for layer in worst], sum(x.error for x in worst) / total
        summary += f" {share:.0%} of its error comes from {listing(names)}."
        lines = _passes_keeping(names, passes)
    return diagnosis.model_copy(
        update={"cause": step.stage, "summary": summary, "passes_to_paste": lines}
    )


def _loss(step: Step) -> tuple[float, ...]:
    drop = max(step.drop.value, 0) if step.drop else 0
    # An output that no metric reads may be the one that was ruined.
    return (
        step.output_error > _RUINED,
        drop,
        -step.agreement.value if step.agreement else 0,
        -step.snr_db,
    )


def _passes_keeping(layers: list[str], passes: Sequence[Pass]) -> str:
    """As JSON, which a YAML recipe takes too."""
    kept = dict.fromkeys(layers, "float")
    changed = [item.quantizer.with_schemes(kept) if item.quantizer else item for item in passes]
    shown = clean_recipe({"passes": plain_passes(changed)})["passes"]
    lines = (json.dumps(item, default=repr) for item in shown)
    return '"passes": [\n  ' + ",\n  ".join(lines) + "\n]"
