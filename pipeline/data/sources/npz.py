"""``.npz`` files as rows, read one at a time."""

import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.sources.splits import SequenceSplit
from pipeline_runtime.errors import PipelineError, failing_as, listing
from pipeline_runtime.signature import Signature, TensorSpec

_NUMBERED = re.compile(r"(?P<name>.+)[_/.-](?P<number>\d+)|\D*(?P<first>\d+)[_/.-](?P<last>.+)")
_UNNAMED = "arr"
_ARRAY_PARTS = ("_reconstruct", "ndarray", "dtype", "scalar")


@dataclass(frozen=True)
class _Array:
    file: Path
    objects: np.ndarray | None

    def open(self) -> np.ndarray:
        # A mapping that stayed open would keep every row read so far in memory.
        return np.load(self.file, mmap_mode="r") if self.objects is None else self.objects


class NpzSplit(SequenceSplit):
    """Reads one file with all the samples, or several files with one each."""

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
    """Unpack an archive, because NumPy can map a .npy file into memory but not a member of one."""
    with failing_as(f"data: cannot read {path} as arrays"), zipfile.ZipFile(path) as archive:
        files = {
            m.removesuffix(".npy"): Path(archive.extract(m, folder)) for m in archive.namelist()
        }
        return {name: _Array(file, _read_objects(file)) for name, file in files.items()}


def _plain(cell: Any) -> np.ndarray:
    array = np.array(cell)
    return np.array(array.tolist()) if array.dtype == object else array


def _numbered(arrays: Mapping[str, _Array], model: Signature) -> list[dict[str, _Array]]:
    """Group arrays with names such as ``x_0``, ``0/x`` or ``arr_0`` into samples.

    An array without a number belongs to every sample.
    """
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
    """Reads rows from arrays that have the samples on one axis, or are the same for them all."""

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
    """Return the axes that may hold an array's samples, the likeliest first.

    ``None`` means that all samples share the whole array.
    """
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


class _Described:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in _ARRAY_PARTS:
            raise ValueError(f"it holds a {module}.{name}; save arrays, lists or texts")
        return lambda *arguments: _Described(*arguments)


def _read_objects(path: Path) -> np.ndarray | None:
    """Read a ``.npy`` file of objects, or return ``None`` for one of plain values.

    NumPy saves samples of unlike lengths so. The file is a pickle, which could run any code, so
    nothing that it names is called: it may only describe arrays, which are built from their bytes.
    """
    with path.open("rb") as file:
        formats = np.lib.format
        is_first = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        return _built(_ArrayUnpickler(file).load()) if header(file)[2].hasobject else None


def _built(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [*map(_built, item)]
    if not isinstance(item, _Described):
        return item
    _, shape, kind, is_fortran, content = item.state or (1, (), *_number(*item.arguments))
    if isinstance(content, list):
        return np.fromiter(map(_built, content), object, len(content)).reshape(shape)
    dtype = np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")


def _number(kind: _Described, content: bytes) -> tuple[_Described, bool, bytes]:
    return kind, False, content
