"""What a run keeps of each sample, for the gallery and for a later comparison."""

from collections.abc import Collection, Iterable, Sequence

from pipeline.data.batches import Data
from pipeline.data.origins import read_origins
from pipeline.data.store import Store
from pipeline.evaluate.metrics import ModelComparison, Scorer
from pipeline.evaluate.samples import (
    KEY_LENGTH,
    StoredSamples,
    case_key,
    cases_of,
    record_samples,
    sample_digests,
    single_samples,
)
from pipeline.report.concealing import words_in
from pipeline.report.html import Preview, Previews
from pipeline.report.model import Report
from pipeline.runner.inputs import Inputs
from pipeline.tasks import TASKS
from pipeline.verdict.baseline.pairing import check_selection, check_task, shared_samples
from pipeline_runtime.batching import Batch
from pipeline_runtime.signature import Signature


def check_baseline(baseline: Report, inputs: Inputs) -> None:
    """Refuse, before any pass runs, a baseline that cannot be compared."""
    check_task(baseline, inputs.signature.task)
    if not baseline.samples:
        check_selection(baseline, inputs.summary())
    elif not TASKS[inputs.signature.task].label_rule.case_field:
        digests, rows = sample_digests(inputs.evaluation.data), _rows(inputs)
        shared_samples(baseline, [case_key([d]) for d in digests], [*map(rows.get, digests)])


def _rows(inputs: Inputs) -> dict[str, str]:
    """Return the digest of each sample's row, under the sample's own digest."""
    return {o.sample: o.row[:KEY_LENGTH] for o in read_origins(inputs.evaluation.folder)}


def named_samples(
    comparison: ModelComparison, scorer: Scorer, final: Store, inputs: Inputs
) -> StoredSamples:
    samples = record_samples(comparison, scorer, final, _rows(inputs))
    values = (*samples.labels, *samples.reference.predictions, *samples.final.predictions)
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    used = sorted({item for item in flat if isinstance(item, int) and item >= 0})
    names = scorer.task.class_names(inputs.signature, inputs.model, used)
    return samples.model_copy(update={"class_names": {i: x for i, x in names.items() if x}})


def make_previews(
    comparison: ModelComparison,
    samples: StoredSamples,
    inputs: Inputs,
    shown: Collection[str],
    outputs: Sequence[Iterable[Batch]],
) -> Previews:
    """Return what the gallery shows of some samples. ``outputs`` has fp32's and the final ones."""
    task = TASKS[inputs.signature.task]
    data, words = inputs.evaluation.data, words_in(samples, task)
    cases = zip(samples.keys, cases_of(comparison.scores[0], data), strict=True)
    chosen = {key: case.samples for key, case in cases if key in shown}
    captions = _captions(chosen.values(), inputs)
    images = _thumbnails({indices[0] for indices in chosen.values()}, data, inputs.signature)
    whole = zip(range(max(images, default=-1) + 1), *map(task.dense_pairs, outputs), strict=False)
    overlays = {i: task.overlay(old, new) for i, (old, _), (new, _) in whole if i in images}
    return {
        key: Preview(
            caption=caption or f"Sample {index}",
            jpeg=images.get(index, ""),
            words=words.get(key),
            changed_pixels=overlays.get(index, ""),
        )
        for (key, (index, *_)), caption in zip(chosen.items(), captions, strict=True)
    }


def _captions(cases: Collection[tuple[int, ...]], inputs: Inputs) -> list[str]:
    """Return each case's caption, from a row that gave all its samples: pairs can share a text."""
    digests = sample_digests(inputs.evaluation.data)
    found: dict[str, set[str]] = {digests[index]: set() for case in cases for index in case}
    for origin in read_origins(inputs.evaluation.folder):
        found.get(origin.sample, set()).add(origin.caption)
    return [min(set.intersection(*(found[digests[i]] for i in case)), default="") for case in cases]


def _thumbnails(indices: Collection[int], data: Data, model: Signature) -> dict[int, str]:
    thumbnail, name = TASKS[model.task].input_task(model).modality.thumbnail, model.names[0]
    if len(data.store) == data.sample_count:
        return {index: thumbnail(data.store[index].arrays[name][0]) for index in indices}
    samples = enumerate(single_samples(data))
    return {index: thumbnail(sample[name][0]) for index, sample in samples if index in indices}
