"""``.npz`` files as rows, read one at a time."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.sources.pickled import read_objects
from pipeline.data.sources.sequences import SequenceSplit
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.signature import Signature, TensorSpec

_NUMBERED = re.compile(r"(?P<name>.+)[_/.-](?P<number>\d+)|\D*(?P<first>\d+)[_/.-](?P<last>.+)")
_UNNAMED = "arr"


@dataclass(frozen=True)
class _Array:
    file: Path
    objects: np.ndarray | None

    def open(self) -> np.ndarray:
        # A mapping that stayed open would keep every row read so far in memory.
        return np.load(self.file, mmap_mode="r") if self.objects is None else self.objects


class NpzSplit(SequenceSplit):
    """One file with all the samples, or several with one each."""

    def __init__(self, path: Path, scratch: Path, more: Sequence[Path] = ()) -> None:
        self._paths, self._scratch = [path, *more], scratch

    def fit_to(self, model: Signature, is_for_hook: bool) -> None:
        files = [_extract(path, self._scratch / str(i)) for i, path in enumerate(self._paths)]
        if len(files) > 1:
            self._rows = _Samples(files, self._paths[0].parent)
            return
        (arrays,), (path,) = files, self._paths
        if not is_for_hook and [*arrays] == [f"{_UNNAMED}_0"]:
            arrays = {model.names[0]: arrays[f"{_UNNAMED}_0"]}
        if not is_for_hook and (samples := _numbered(arrays, model)):
            self._rows = _Samples(samples, path)
        else:
            self._rows = _Columns(arrays, model, path)
            self.notes = self._rows.notes

    def _values(self, column: str | None) -> list[Any]:
        if column is None:
            return super()._values(None)
        return [np.squeeze(label).tolist() for label in self._rows.column(column)]


def _extract(path: Path, folder: Path) -> dict[str, _Array]:
    """NumPy can map a .npy file into memory, but not a member of an archive."""
    with failing_as(f"data: cannot read {path} as arrays"), zipfile.ZipFile(path) as archive:
        files = {
            m.removesuffix(".npy"): Path(archive.extract(m, folder)) for m in archive.namelist()
        }
        return {name: _Array(file, read_objects(file)) for name, file in files.items()}


def _plain(cell: Any) -> np.ndarray:
    array = np.array(cell)
    return np.array(array.tolist()) if array.dtype == object else array


def _numbered(arrays: Mapping[str, _Array], model: Signature) -> list[dict[str, _Array]]:
    """From names such as ``x_0``, ``0/x`` or ``arr_0``. An array without a number is in all."""
    samples: dict[int, dict[str, _Array]] = defaultdict(dict)
    shared = {}
    for key, array in arrays.items():
        if key not in model.names and (match := _NUMBERED.fullmatch(key)):
            name = match["name"] or match["last"]
            name = model.names[0] if name == _UNNAMED else name
            samples[int(match["number"] or match["first"])][name] = array
        else:
            shared[key] = array
    if not any(
        name in sample and name not in shared for sample in samples.values() for name in model.names
    ):
        return []
    return [shared | samples[number] for number in sorted(samples)]


class _Samples(Sequence[dict[str, np.ndarray]]):
    def __init__(self, samples: list[dict[str, _Array]], path: Path) -> None:
        self._samples = samples
        if names := {name for sample in samples for name in sample.keys() ^ samples[0].keys()}:
            raise PipelineError(f"data: only some samples in {path} have {listing(sorted(names))}")

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        return {name: _plain(array.open()) for name, array in self._samples[index].items()}

    def column(self, name: str) -> Iterator[np.ndarray]:
        arrays = [sample[name] for sample in self._samples]
        is_one_list = arrays[0] is arrays[-1] and arrays[0].open().shape[:1] == (len(self),)
        return iter(arrays[0].open()) if is_one_list else (array.open() for array in arrays)


class _Columns(Sequence[dict[str, np.ndarray]]):
    """Each array has the samples on one of its axes, or is the same for them all."""

    def __init__(self, arrays: Mapping[str, _Array], model: Signature, path: Path) -> None:
        specs = {spec.name: spec for spec in model.inputs}
        shapes = {name: array.open().shape for name, array in arrays.items()}
        choices = {
            name: [0]
            if array.objects is not None and array.objects.ndim == 1
            else _sample_axes(shapes[name], specs.get(name), model.inputs[0])
            for name, array in arrays.items()
        }
        counts = [
            shapes[n][axis] for n, axes in choices.items() for axis in axes if axis is not None
        ]
        layouts = {}
        for count in sorted(counts, key=lambda count: count == 1):
            fitting = {
                name: [axis for axis in axes if axis is None or shapes[name][axis] == count]
                for name, axes in choices.items()
            }
            if all(fitting.values()):
                layouts[count] = {name: axes[0] for name, axes in fitting.items()}
        if not layouts:
            raise PipelineError(
                f"data: the arrays in {path} must all have their samples on axis 0 or on the "
                f"model's batch axis, or be one value for all, but their shapes are {shapes}"
            )
        self._arrays, (self._length, self._axes) = arrays, next(iter(layouts.items()))
        self.notes = [
            f"Array {name!r} was read as {self._length} samples on axis {axis}, the model's batch "
            "axis. If they are on axis 0, swap the two."
            for name, axis in self._axes.items()
            if axis and any(other[name] == 0 for other in layouts.values())
        ]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return {name: self._cell(name, index) for name in self._arrays}

    def _cell(self, name: str, index: int) -> np.ndarray:
        array, axis = self._arrays[name].open(), self._axes[name]
        if axis is None:
            return _plain(array)
        return _plain(array.take([index], axis) if axis else array[index])

    def column(self, name: str) -> Iterator[np.ndarray]:
        array = self._arrays[name].open()
        return iter(array if self._axes[name] == 0 else [array] * len(self))


def _sample_axes(
    shape: tuple[int, ...], spec: TensorSpec | None, main: TensorSpec
) -> list[int | None]:
    """Where an array may have its samples, likeliest first. ``None`` if they all share it."""
    if not shape:
        return [None]
    if spec is None:
        return [0]
    rank, axis = len(spec.shape), spec.batch_axis
    if shape[0] == 1 and not axis:
        return [0, None]
    if len(shape) > rank or not spec.has_rank:
        return [0] if shape[0] > 1 else [0, None]
    if len(shape) < rank:
        return [0, None] if spec is not main else [0]
    if axis is None:
        return [None] if spec.fits(shape) else [0]
    if axis == 0:
        is_own = spec.shape[:1] != main.shape[:1] and not spec.is_batch_first
        return [0, None] if is_own and spec.fits(shape) else [0]
    others = spec.model_copy(update={"shape": spec.shape[:axis] + spec.shape[axis + 1 :]})
    axes: list[int | None] = [axis] if others.fits(shape[:axis] + shape[axis + 1 :]) else []
    axes += [0] if others.fits(shape[1:]) or not axes else []
    return [*axes, None] if shape[axis] == 1 and spec.fits(shape) else axes
