"""What a run keeps so that a later one can be compared with it."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import content_digest, digest
from pipeline.data.batches import Data
from pipeline.data.origins import read_origins
from pipeline.data.store import Store
from pipeline.evaluate.metrics import Comparison, Scorer
from pipeline.evaluate.samples import (
    KEY_LENGTH,
    Samples,
    case_key,
    cases_of,
    record_samples,
    sample_digests,
    single_samples,
)
from pipeline.hooks.hook import Hook
from pipeline.recipe.hooks import Hooks
from pipeline.report.differences import merit
from pipeline.report.model import Provenance, Report
from pipeline.report.previews import Preview, Previews, thumbnail
from pipeline.runner.inputs import Inputs
from pipeline.verdict.baseline.pairing import check_selection, check_task, shared_samples

_DIGEST_LENGTH = 12
_PREVIEWS = 200
_SEVERAL_SAMPLES_A_CASE = ("embeddings", "question-answering")


def check_baseline(baseline: Report, inputs: Inputs) -> None:
    """Refuse, before any pass runs, a baseline that cannot be compared."""
    check_task(baseline, inputs.signature.task)
    if not baseline.samples:
        check_selection(baseline, inputs.summary())
    elif baseline.task not in _SEVERAL_SAMPLES_A_CASE:
        digests, rows = sample_digests(inputs.evaluation.data), _rows(inputs)
        shared_samples(baseline, [case_key([d]) for d in digests], [*map(rows.get, digests)])


def _rows(inputs: Inputs) -> dict[str, str]:
    """The digest of each sample's row, under the sample's own."""
    return {o.sample: o.row[:KEY_LENGTH] for o in read_origins(inputs.evaluation.folder)}


def named_samples(comparison: Comparison, scorer: Scorer, final: Store, inputs: Inputs) -> Samples:
    samples = record_samples(comparison, scorer, final, _rows(inputs))
    values = (*samples.labels, *samples.reference.predictions, *samples.final.predictions)
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    used = sorted({item for item in flat if isinstance(item, int) and item >= 0})
    names = dict(enumerate(inputs.signature.class_names or ()))
    if inputs.signature.task == "fill-mask" and (tokenizer := inputs.model.tokenizer):
        names = dict(zip(used, tokenizer.convert_ids_to_tokens(used), strict=True))
    return samples.model_copy(update={"class_names": {i: names[i] for i in used if names.get(i)}})


def make_previews(
    comparison: Comparison, samples: Samples, inputs: Inputs, shown: Collection[str]
) -> Previews:
    """Of the ``shown`` samples, then of wrong ones: any flip between two runs is wrong in one."""
    data = inputs.evaluation.data
    cases, evidence = cases_of(comparison.scores[0], data), samples.final.evidence
    order = sorted(
        range(len(cases)),
        key=lambda i: (samples.keys[i] not in shown, merit(evidence[i] or [1]) >= 1),
    )
    chosen = {samples.keys[i]: cases[i].samples for i in order[: max(_PREVIEWS, len(shown))]}
    captions, images = _captions(chosen.values(), inputs), {}
    if inputs.signature.task == "image-classification":
        images = _thumbnails(
            {indices[0] for indices in chosen.values()}, data, inputs.signature.names[0]
        )
    return {
        key: Preview(caption=caption or f"Sample {index}", jpeg=images.get(index, ""))
        for (key, (index, *_)), caption in zip(chosen.items(), captions, strict=True)
    }


def _captions(cases: Collection[tuple[int, ...]], inputs: Inputs) -> list[str]:
    """Each from a row that gave all of the case's samples: one text can be in several pairs."""
    digests = sample_digests(inputs.evaluation.data)
    found: dict[str, set[str]] = {digests[index]: set() for case in cases for index in case}
    for origin in read_origins(inputs.evaluation.folder):
        found.get(origin.sample, set()).add(origin.caption)
    return [min(set.intersection(*(found[digests[i]] for i in case)), default="") for case in cases]


def _thumbnails(indices: Collection[int], data: Data, name: str) -> dict[int, str]:
    if len(data.store) == data.sample_count:
        return {index: thumbnail(data.store[index].arrays[name][0]) for index in indices}
    samples = enumerate(single_samples(data))
    return {index: thumbnail(sample[name][0]) for index, sample in samples if index in indices}


def provenance(artifacts: list[Artifact], inputs: Inputs, hooks: Hooks, cache: Cache) -> Provenance:
    def build(folder: Path) -> None:
        model = content_digest(artifacts[-1].model_files)
        write_json(folder / "digests.json", [model, _weight_digests(artifacts[0])])

    entry = cache.entry("digests", [artifacts[0].key, artifacts[-1].key], build)
    model, weights = read_json(entry / "digests.json")
    used = {
        f"{kind} {hook.name}": hook.fingerprint[:_DIGEST_LENGTH]
        for kind, found in vars(hooks).items()
        for item in (found if isinstance(found, list) else [found])
        if isinstance(hook := getattr(item, "hook", item), Hook)
    }
    files = [file for file in inputs.model.companion_files if file.name != "config.json"]
    return Provenance(
        model=model,
        weights=weights,
        classes=digest(inputs.signature.class_names),
        preprocessing=content_digest(files) if files else None,
        calibration=inputs.calibration.data.store.fingerprint if inputs.calibration else None,
        hooks=used,
    )


def _weight_digests(export: Artifact) -> dict[str, str]:
    """Under the name of its layer, since exporters give a transposed weight a number."""
    from pipeline.graph.edit import is_op
    from pipeline.graph.files import load_model

    layers: dict[str, hashlib._Hash] = {}
    for name, value in load_model(export.model_path).graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1:
            products = (n.name for n in value.consumers() if is_op(n, "MatMul", "Gemm", "Conv"))
            own = name.removeprefix("model.").removesuffix(".weight").removesuffix(".bias")
            layers.setdefault(next(products, None) or own, hashlib.sha256()).update(
                tensor.tobytes()
            )
    return {name: content.hexdigest()[:_DIGEST_LENGTH] for name, content in layers.items()}
