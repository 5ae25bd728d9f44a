"""Which change a regression comes from.

Each run also scored its fp32 export. If the two exports already differ, the cause lies before the
passes, in whichever of their ingredients changed.
"""

from pipeline.report.differences import Pairs
from pipeline.report.model import Cause
from pipeline.verdict.baseline.changes import weight_changes
from pipeline.verdict.baseline.pairing import Pairing


def find_cause(pairing: Pairing) -> tuple[Cause | None, str | None]:
    if not pairing.indices:
        return None, None
    suspects = _suspects(pairing)
    in_fp32, in_all = (_loss(pairing, pairs) for pairs in (pairing.references, pairing.finals))
    if not in_all:
        # Only the final models' outputs are sketched, so a loss of cosine cannot be placed.
        changed = [f"Note that {reason}." for reason in suspects.values()]
        if own := pairing.new.diagnosis.summary:
            return "passes", " ".join([own, *changed])
        return next(iter(suspects), None), " ".join(changed) or None
    if suspects and in_fp32 >= in_all / 2:
        (cause, reason), *others = suspects.items()
        text = f"The loss is in the fp32 model already, before any pass: {reason}."
        return cause, text + "".join(f" Also, {other}." for _, other in others)
    if in_fp32 >= in_all / 2:
        return None, "The fp32 models differ already, though their weights and inputs are the same."
    diagnosis = pairing.new.diagnosis.summary or "Set report.diagnose to always to find which."
    return (
        "passes",
        f"The fp32 models do about equally well, so a pass causes the loss. {diagnosis}",
    )


def _loss(pairing: Pairing, pairs: Pairs) -> float:
    if (drop := pairing.drop(pairing.finals)) and drop.value > 0:
        return getattr(pairing.drop(pairs), "value", 0)
    agreement = pairing.agreement(pairs)
    return 1 - agreement.value if agreement else 0


def _suspects(pairing: Pairing) -> dict[Cause, str]:
    """Describe each change that could have caused the loss, the likeliest first."""
    suspects: dict[Cause, str] = {}
    total = len(pairing.finals)
    if count := pairing.preprocessed_differently:
        suspects["preprocessing"] = (
            f"the preprocessing changed, and gives other inputs for {count} of {total} samples"
        )
    for text in weight_changes(pairing):
        suspects["weights"] = f"the weights changed ({text})"
    if any(name.startswith("post_process") for name in pairing.changed_hooks):
        suspects["post_process"] = "the post-process hook or its script changed"
    if count := pairing.relabelled:
        suspects["labels"] = (
            f"the labels of {count} of {total} samples changed; check data.label_map and the "
            "model's class names"
        )
        lost = [(a, b) for a, b in pairing.references if a.evidence != b.evidence]
        if sum(a.prediction == b.prediction for a, b in lost) * 2 >= len(lost):
            return {"labels": suspects.pop("labels"), **suspects}
    return suspects
