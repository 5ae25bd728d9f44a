"""Cached calibration and evaluation data that share no sample."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pipeline.core.cache import Cache, read_json
from pipeline.data.batches import Data, SamplePairs
from pipeline.data.origins import read_origins
from pipeline.data.preprocessing.hook_results import checked_batches, one_by_one
from pipeline.data.preprocessing.label_rule import LabelRule
from pipeline.data.preprocessing.preprocessor import FACTS_FILE, Preprocessor
from pipeline.data.sampling import Subset
from pipeline.data.store import Store, arrays_digest, write_batches
from pipeline_runtime.batching import MASK, Batch, join, sample_at, unpadded
from pipeline_runtime.errors import PipelineError

_MOST_TRAINING_BYTES = 2**31
_MOST_SPARED = 512


@dataclass(frozen=True)
class Prepared:
    data: Data
    samples: Data
    """The same, before any dataloader hook."""
    folder: Path
    """Of the samples and their origins."""
    duplicates: int
    """Samples left out because calibration holds the same content."""
    repeats: int
    """Copies of other samples, which were left out too."""
    split: str
    columns: Sequence[str]
    class_names: Mapping[str, str]
    """The data's, under the numbers of the model's classes."""
    label_match: str
    """How labels were matched to classes: synset, name, index, label_map, hook or none."""
    skipped: Sequence[str]
    """The images that could not be read."""
    warnings: Sequence[str]
    fits_processor: bool
    """Whether the samples are as the model's own processor makes them, so far as that shows."""


@dataclass(frozen=True)
class DataPlan:
    evaluation: Preprocessor
    calibration: Preprocessor
    """The same config, unless calibration has data of its own."""
    cache: Cache

    def prepare(self, calibrate: bool) -> tuple[Prepared | None, Prepared]:
        """Return the calibration data, if needed, and evaluation data that shares none of it."""
        config, other = self.evaluation, self.calibration
        evaluation = self._samples(config, "evaluation")
        if not calibrate:
            return None, self._batches(config, "evaluation", evaluation, ())
        calibration = self._batches(other, "calibration", self._samples(other, "calibration"), ())
        seen = set(calibration.samples.store.digests)
        if other is not config:
            # Prepared in two ways, one row gives two different samples.
            seen |= _samples_of_rows(evaluation, [calibration])
        return calibration, self._batches(config, "evaluation", evaluation, seen)

    def prepare_unseen(
        self, size: int, calibration: Prepared, evaluation: Prepared, *others: Prepared
    ) -> Prepared | None:
        """Draw rows of the evaluation's split that the verdict does not use, if enough are left.

        Unlike those of the calibration split, the model has presumably not been trained on them.
        """
        config, options = self.evaluation, self.evaluation.options
        is_apart = calibration.split != evaluation.split and not config.label_rule.has_corpus
        # Where a hook hides the rows, new samples could be made of the verdict's.
        rows = {origin.row for origin in read_origins(evaluation.folder)}
        if not is_apart or len(rows) + len(evaluation.skipped) < options.evaluation.size:
            return None
        larger = options.evaluation.model_copy(update={"size": options.evaluation.size + size})
        config = replace(config, options=options.model_copy(update={"evaluation": larger}))
        samples = self._samples(config, "evaluation")
        seen = _held_by([calibration, evaluation, *others], samples)
        if len(Store(samples).without(seen)) < size / 2:
            return None
        return self._batches(config, "evaluation", samples, seen)

    def prepare_search(
        self, size: int, calibration: Prepared, evaluation: Prepared, *others: Prepared
    ) -> Prepared | None:
        """Draw more of the calibration split for tuning, without any row that those hold.

        Return ``None`` if too few are left.
        """
        config, samples = self._more(size)
        seen = _held_by([calibration, evaluation, *others], samples)
        least = min(size, self.calibration.options.calibration.size) / 2
        is_unsafe = self._may_hide_overlap(samples, calibration, evaluation)
        if is_unsafe or len(Store(samples).without(seen)) < least:
            return None
        return self._batches(config, "evaluation", samples, seen)

    def prepare_training(
        self, size: int, calibration: Prepared, evaluation: Prepared
    ) -> Prepared | None:
        """Draw about ``size`` samples of the calibration split, without any row of the evaluation.

        The first rows after calibration's own are spared for ``prepare_search``, whether or not a
        search follows, so that a tuned recipe trains on the same samples without it.
        """
        store = calibration.samples.store
        total = sum(x.nbytes for sample in store for x in sample.arrays.values())
        config, samples = self._more(
            min(size, _MOST_TRAINING_BYTES * len(store) // total) + _MOST_SPARED
        )
        if self._may_hide_overlap(samples, calibration, evaluation):
            samples = calibration.folder
        excluded, known = _held_by([evaluation], samples), _held_by([calibration], samples)
        fresh = Store(samples).without(excluded | known).digests
        excluded |= {*fresh[: min(len(fresh) // 4, _MOST_SPARED)]}
        if not len(Store(samples).without(excluded)):
            return None
        return self._batches(config, "training", samples, excluded)

    def _may_hide_overlap(self, samples: Path, calibration: Prepared, evaluation: Prepared) -> bool:
        """Tell whether a hook hides which rows samples come from, and some may be the verdict's."""
        is_traced = all(next(read_origins(x), None) for x in (samples, evaluation.folder))
        is_apart = self.evaluation.shares_source and calibration.split != evaluation.split
        return not (is_traced or is_apart)

    def _more(self, size: int) -> tuple[Preprocessor, Path]:
        """Draw the calibration's rows, and this many after them."""
        options = self.calibration.options
        larger = options.calibration.model_copy(update={"size": options.calibration.size + size})
        config = replace(
            self.calibration, options=options.model_copy(update={"calibration": larger})
        )
        return config, self._samples(config, "calibration")

    def _samples(self, config: Preprocessor, role: Subset) -> Path:
        return self.cache.entry("samples", config.key(role), partial(config.write, role))

    def _batches(
        self,
        config: Preprocessor,
        role: Subset | Literal["training"],
        samples: Path,
        excluded: Collection[str],
    ) -> Prepared:
        everything, size = Store(samples), config.options.batch_size
        model = config.model.fed_with(everything.shapes())
        rule, pairs = config.label_rule, zip(everything.digests, everything.labels, strict=True)
        is_searched = role != "training"
        kept = [
            index
            for index, (content, label) in enumerate(pairs)
            if content not in excluded or (is_searched and rule.is_document(label))
        ]
        store = everything.part(kept)
        if not len(store):
            raise PipelineError(
                f"data: every evaluation sample from {config.maker} is also a calibration sample. "
                "Use different splits."
            )
        duplicates = len(everything) - len(store)
        if role != "calibration":
            store = _first_of_each(store, rule)
        repeats = len(everything) - duplicates - len(store)
        # Padding would end up in the calibration statistics, or in a recording's transcript.
        is_harmful = role != "evaluation" or model.inputs[0].role == "audio"
        group = 1 if is_harmful and MASK in model.names else size
        group = 1 if model.runs_singly else model.fixed_batch or group
        data = unbatched = Data(store, group, model.padding, config.maker)
        if hook := config.batcher:

            def build(folder: Path) -> None:
                batches = hook(SamplePairs(store, rule.missing), batch_size=size)
                checked = checked_batches(hook, batches, model, rule)
                checked = one_by_one(checked) if model.runs_singly else checked
                is_counted = role == "evaluation" and not rule.case_field
                write_batches(folder, _without_copies(checked) if is_counted else checked)

            key = [samples.name, data.fingerprint, hook.fingerprint, size, role]
            data = Data(Store(self.cache.entry("batches", key, build)), maker=str(hook))
        return Prepared(
            data, unbatched, samples, duplicates, repeats, **read_json(samples / FACTS_FILE)
        )


def _samples_of_rows(samples: Path, others: Collection[Prepared]) -> set[str]:
    """Return the digests of the stored samples whose row is in one of ``others``."""
    rows = set()
    for part in others:
        held = set(part.samples.store.digests)
        rows |= {origin.row for origin in read_origins(part.folder) if origin.sample in held}
    return {origin.sample for origin in read_origins(samples) if origin.row in rows}


def _held_by(others: Collection[Prepared], samples: Path) -> set[str]:
    """Return the digests of the others' samples, and of the stored ones that share their rows."""
    own = {digest for part in others for digest in part.samples.store.digests}
    return own | _samples_of_rows(samples, others)


def _first_of_each(store: Store, rule: LabelRule) -> Store:
    """Leave out copies of samples, which are no further evidence.

    Where several samples get one prediction, a copy has to repeat them all.
    """
    digests, labels, field, documents = store.digests, store.labels, rule.case_field, []
    cases: dict[Any, list[int]] = defaultdict(list)
    for index, label in enumerate(labels):
        if rule.is_document(label):
            documents.append(index)
        else:
            cases[(label[field],) if field and isinstance(label, dict) else index].append(index)

    def content(case: list[int]) -> tuple[str, ...]:
        """Identify a case. The same query with other judgements is another case."""
        label = labels[case[0]] if rule.has_corpus else None
        return str(label and label | {field: None}), *(digests[index] for index in case)

    firsts = {content(case): case for case in reversed(cases.values())}
    return store.part(sorted(chain(documents, *firsts.values())))


def _without_copies(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Leave out the samples that a dataloader hook's batches repeat."""
    seen = set()
    for batch in batches:
        fresh = []
        for index in range(len(batch.labels)):
            if (content := arrays_digest(unpadded(sample_at(batch.arrays, index)))) not in seen:
                seen.add(content)
                fresh.append(index)
        if len(fresh) == len(batch.labels):
            yield batch
        elif fresh:
            arrays = join([sample_at(batch.arrays, index) for index in fresh])
            yield Batch(arrays, [batch.labels[index] for index in fresh])
