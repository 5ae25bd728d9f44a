"""Samples from a DataLoader, a dataset or any iterable, whatever order it gives them in.

Rows that have numbers are drawn by number. Those of a stream are ranked by a hash of their content,
which is as good as a draw and does not depend on a shuffle.
"""

import heapq
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pipeline.core.fingerprint import described, digest
from pipeline.core.progress import say, step
from pipeline.core.run_scope import scratch_folder
from pipeline.core.seeding import seeded
from pipeline.data.options import DataOptions
from pipeline.data.sampling import Subset, calibration_share, choose_splits
from pipeline.data.sources.fields import Fields, arrays_in, fields_of, is_raw, length_of, samples_in
from pipeline.data.sources.layout import LABEL, SampleLayout, raw_row
from pipeline.hooks.faults import user_code
from pipeline_runtime.errors import PipelineError, listing

_STREAM_SAMPLES = 4096
_SAMPLER_ROWS = 5_000_000
_SHUFFLED_ROWS = 1_000_000


class StoredRows(Sequence[Fields]):
    """Keeps each row in a file, so that memory stays flat."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        return pickle.loads(self.files[index].read_bytes())


@dataclass(frozen=True)
class LoaderRows:
    """Holds the rows that a run needs from its loaders, which may be readable only once."""

    splits: Mapping[Subset, StoredRows]
    layout: SampleLayout | None
    """``None`` for texts and pictures, which the model's own processor prepares."""
    class_names: Mapping[str, list[str]]
    """The names that a column's numbers stand for."""
    notes: Sequence[str]

    @property
    def fingerprint(self) -> str:
        # Each file is named after its row's content.
        content = {role: [file.name for file in rows.files] for role, rows in self.splits.items()}
        return digest([content, self.class_names, self.notes, self.layout is None])


def read_loaders(
    data: Any, options: DataOptions, spare: int, fit: Callable[[Fields], SampleLayout]
) -> LoaderRows:
    """Read a loader, or a dict of them by split, with ``spare`` more rows to tune or train on.

    ``fit`` returns how the model takes a sample, or raises ``PipelineError``.
    """
    parts = {str(name): part for name, part in data.items()} if _has_splits(data) else {"all": data}
    chosen = choose_splits(list(parts), options, lenient=True)
    loaders = {id(parts[name]): parts[name] for name in chosen.values()}
    readers = [_LoaderReader(_as_iterable(part), options.seed) for part in loaders.values()]
    first, last = readers[0], readers[-1]
    is_batched, layout = last.fitting(fit)
    as_row = layout.row if layout else partial(raw_row, named_label=options.label_column)
    for_calibration, for_evaluation = options.calibration.size + spare, options.evaluation.size
    with step(f"Reading the {options.source}"):
        if first is last:
            rows = last.read(is_batched, as_row, for_calibration + for_evaluation)
            start = calibration_share(len(rows), options)
            end = start + for_evaluation
            calibration, evaluation = rows[:start] + rows[end:], rows[start:end]
        else:
            evaluation = last.read(is_batched, as_row, for_evaluation)
            calibration = first.read(first.fitting(fit)[0], as_row, for_calibration)
    if layout:
        field = layout.label or layout.dense
        label = f"the label is {field!r}" if field else "there is no label"
        say(f"Of each sample, the model gets {listing(layout.inputs.values())}; {label}", "dim")
    label_field = layout.label if layout else "1"
    return LoaderRows(
        {"calibration": StoredRows(calibration), "evaluation": StoredRows(evaluation)},
        layout,
        {LABEL if field == label_field else field: x for field, x in last.class_names.items()},
        last.notes,
    )


def _has_splits(data: Any) -> bool:
    return isinstance(data, Mapping) and not _is_one_batch(data)


def _is_one_batch(data: Any) -> bool:
    """Tell whether the data is one batch, such as ``(inputs, labels)`` or a tokenizer's result."""
    parts = data.values() if isinstance(data, Mapping) else data if type(data) is tuple else ()
    return bool(parts) and all(hasattr(part, "dtype") and part.ndim > 0 for part in parts)


def _as_iterable(data: Any) -> Any:
    from torch.utils.data import StackDataset

    if not _is_one_batch(data):
        return data
    parts = data.values() if isinstance(data, Mapping) else data
    if len(lengths := {len(part) for part in parts}) > 1:
        raise PipelineError(f"data: the arrays must have as many samples, not {sorted(lengths)}")
    return StackDataset(**data) if isinstance(data, Mapping) else StackDataset(*data)


class _LoaderReader:
    def __init__(self, data: Any, seed: int) -> None:
        from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

        self.notes: list[str] = []
        self._data, self._seed, self._collate = data, seed, None
        is_loader = isinstance(data, DataLoader)
        samplers = [data.sampler, getattr(data.batch_sampler, "sampler", None)] if is_loader else []
        generators = (getattr(owner, "generator", None) for owner in (data, *samplers))
        self._generators = [item for item in generators if hasattr(item, "manual_seed")]
        self._dataset = data.dataset if is_loader else data
        # A subclass may do more to a batch than collate it.
        is_plain = type(data).__iter__ is DataLoader.__iter__ if is_loader else True
        has_batches = is_loader and data.batch_sampler is not None
        self._is_numbered = (
            all(hasattr(self._dataset, name) for name in ("__getitem__", "__len__"))
            and not isinstance(self._dataset, IterableDataset)
            and (is_plain and has_batches if is_loader else not isinstance(data, list | tuple))
        )
        if is_loader and self._is_numbered and data.collate_fn is not default_collate:
            self._collate = data.collate_fn
        with self._reading(), seeded(seed, self._generators):
            self._items = self._numbered_items() if self._is_numbered else map(fields_of, data)
            first = next(self._items, None)
        if not first:
            raise PipelineError(
                f"data: the {type(data).__name__} is empty. A generator can be read only once."
            )
        self._first: Fields = first
        if has_batches:
            self._guesses = [not self._is_numbered]
        else:
            self._guesses = _batched_or_not(first, isinstance(data, Dataset) or self._is_numbered)

    @property
    def class_names(self) -> dict[str, list[str]]:
        """Return the names that each field's numbers stand for, where the dataset says."""
        import torch

        dataset = self._dataset
        while isinstance(dataset, torch.utils.data.Subset):
            dataset = dataset.dataset
        if self._collate or getattr(dataset, "target_transform", None):
            return {}
        # torchvision's rows are pairs.
        found = {"1": getattr(dataset, "classes", None)}
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            found = {field: getattr(kind, "names", None) for field, kind in features.items()}
        return {
            field: names
            for field, names in found.items()
            if isinstance(names, list) and len({x for x in names if type(x) is str}) == len(names)
        }

    def fitting(self, fit: Callable[[Fields], SampleLayout]) -> tuple[bool, SampleLayout | None]:
        """Return whether the loader's items are batches, and how the model takes a sample."""
        ways = [
            (is_batched, sample)
            for is_batched in self._guesses
            for sample in (samples_in(self._first)[:1] if is_batched else [self._first])
        ]
        if not ways:
            raise PipelineError(
                "data: a batch must hold tensors with the samples on the first axis"
            )
        problems = []
        for is_batched, sample in ways:
            try:
                return is_batched, fit(sample).with_dense_label(sample)
            except PipelineError as error:
                problems.append(error)
        is_batched, sample = ways[0]
        if is_raw(sample):
            return is_batched, None
        raise problems[0]

    def read(self, is_batched: bool, as_row: Callable[[Fields], Fields], count: int) -> list[Path]:
        """Save up to ``count`` rows, each in a file. Asking for more gives the same ones first."""
        items = chain([self._first], self._items)
        rows = map(as_row, chain.from_iterable(map(samples_in, items)) if is_batched else items)
        folder = scratch_folder()
        # With the first item's seed, a random stream would give that item again.
        with self._reading(), seeded(self._seed + 1, self._generators):
            if self._is_numbered:
                return [_save(row, folder / _key(row)) for row in islice(rows, count)]
            return self._lowest_hashes(rows, count, folder)

    def _lowest_hashes(self, rows: Iterator[Fields], count: int, folder: Path) -> list[Path]:
        limit = None if isinstance(self._data, list | tuple) else max(count, _STREAM_SAMPLES)
        kept: list[tuple[int, Path]] = []
        read = 0
        for row in islice(rows, limit):
            read, key = read + 1, digest([self._seed, _key(row)])
            rank, file = -int(key, 16), folder / key
            if (len(kept) < count or rank > kept[0][0]) and not file.exists():
                heapq.heappush(kept, (rank, _save(row, file)))
                if len(kept) > count:
                    heapq.heappop(kept)[1].unlink()
        if read == limit:
            self.notes.append(
                f"The samples come from the first {read} of the stream. Shuffle it if it is sorted."
            )
        return [file for _, file in sorted(kept, reverse=True)]

    def _numbered_items(self) -> Iterator[Fields]:
        """Yield rows in a seeded order, each collated alone so that no other sets its padding."""
        numbers = self._numbers()
        for index in _shuffled(len(numbers), self._seed):
            number = numbers[index]
            with seeded(int(digest([self._seed, number]), 16)):
                row = self._dataset[number]
                if not self._collate:
                    samples = [fields_of(row)]
                else:
                    # Twice, since a collate function may squeeze an axis of length 1 away.
                    samples = samples_in(fields_of(self._collate([row, copy(row)])))
                    samples = samples[: len(samples) // 2]
            yield from samples

    def _numbers(self) -> Sequence[Any]:
        """Return the numbers of the rows that the sampler gives.

        The others may be training data.
        """
        from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

        if self._data is self._dataset:
            return range(len(self._dataset))
        batches = self._data.batch_sampler
        # Its sampler also has the rows that drop_last leaves out.
        given = batches.sampler if type(batches) is BatchSampler else chain.from_iterable(batches)
        if type(given) in (RandomSampler, SequentialSampler):
            return range(len(given.data_source))  # type: ignore[union-attr]
        rows = islice(given, min(_SAMPLER_ROWS, 20 * len(self._dataset)))
        return sorted({row.item() if hasattr(row, "item") else row for row in rows})

    def _reading(self) -> Any:
        dataset = type(self._dataset)
        code = getattr(dataset, "__getitem__", None) or dataset.__iter__
        return user_code(f"data: the {type(self._data).__name__}", code)


def _shuffled(length: int, seed: int) -> Iterator[int]:
    random = np.random.default_rng(seed)
    if length <= _SHUFFLED_ROWS:
        yield from map(int, random.permutation(length))
        return
    # A permutation of them all might not fit in memory.
    seen: set[int] = set()
    while len(seen) < length:
        if (number := int(random.integers(length))) not in seen:
            seen.add(number)
            yield number


def _batched_or_not(item: Fields, is_dataset: bool) -> list[bool]:
    lengths = set(map(length_of, item.values()))
    if len(lengths) > 1 or None in lengths:
        return [False] if not any(lengths) or is_dataset else [False, True]
    arrays = list(arrays_in(item).values())
    # One row of features or of token ids, and not one number for each of several samples.
    is_flat = len(arrays) == len(item) and all(array.ndim == 1 for array in arrays)
    is_one = is_flat and (arrays[0].dtype.kind == "f" or len(item) == 1 or "input_ids" in item)
    return [False, True] if is_dataset or is_one else [True, False]


def _key(row: Fields) -> str:
    pixels = {k: np.asarray(v) for k, v in row.items() if isinstance(v, Image.Image)}
    return digest(described(row | pixels))


def _save(row: Fields, file: Path) -> Path:
    file.write_bytes(pickle.dumps(row))
    return file
