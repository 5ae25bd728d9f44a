"""Finding the source that a recipe names."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from pipeline.data.options import DataOptions
from pipeline.data.sampling import PREFERRED_SPLITS, split_in_name
from pipeline.data.sources.audio_folder import audio_splits
from pipeline.data.sources.beir import beir_source
from pipeline.data.sources.captions import captioned_splits, refuse_text_files
from pipeline.data.sources.files import files_fingerprint, visible_files
from pipeline.data.sources.hook import RowsMaker, hook_source
from pipeline.data.sources.image_folder import image_splits, left_out
from pipeline.data.sources.npz import NpzSplit
from pipeline.data.sources.passages import PassageSplit
from pipeline.data.sources.source import (
    MissingSourceError,
    Source,
    Splits,
    UnreachableError,
    as_splits,
    hub_refusal,
)
from pipeline.data.sources.splits import ParquetSplit
from pipeline.data.sources.synthetic import SyntheticRows, sample_splits
from pipeline.data.sources.tables import TABLE_SUFFIXES, table_splits
from pipeline.hooks.hook import Hook
from pipeline_runtime.errors import PipelineError, listing, summary
from pipeline_runtime.modalities.audio import AudioReader
from pipeline_runtime.modalities.image import image_suffixes
from pipeline_runtime.signature import Signature

_HUB_TIMEOUT_SECONDS = 5
_NOT_ON_THE_HUB = (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError)


def builtin_sample() -> Source:
    return Source("the built-in sample", version("scikit-image"), sample_splits)


def synthetic_source(shapes: Mapping[str, tuple[int, ...]], model: Signature) -> Source:
    splits = {
        name: SyntheticRows(model, shapes, seed) for seed, name in enumerate(PREFERRED_SPLITS)
    }
    return Source("synthetic inputs", ["synthetic", shapes], lambda scratch: as_splits(splits))


def find_source(
    options: DataOptions, hook: Hook | None, ignored: set[Path], rows_maker: RowsMaker | None = None
) -> Source:
    """Find the source that the options name. ``ignored`` holds the folders that the run writes."""
    if hook:
        return hook_source(options, hook, ignored, rows_maker)
    path = Path(options.source or "")
    return _local_source(path, options, ignored) if path.is_absolute() else _hub_source(options)


def _named_splits(options: DataOptions) -> set[str]:
    return {part.split for part in (options.calibration, options.evaluation) if part.split}


def _hub_source(options: DataOptions) -> Source:
    name = str(options.source)
    try:
        info = HfApi().dataset_info(name, revision=options.revision, timeout=_HUB_TIMEOUT_SECONDS)
        if info.gated:
            HfApi().auth_check(name, repo_type="dataset")
    except Exception as error:
        cause = hub_refusal(error) or f"the hub did not serve it ({summary(error)})"
        is_unknown = isinstance(error, _NOT_ON_THE_HUB) and not isinstance(error, GatedRepoError)
        # A name without an owner is far more often a misspelt folder than a hub dataset.
        kind = MissingSourceError if is_unknown or "/" not in name else UnreachableError
        raise kind(f"{name!r} is not a local path, and {cause}") from error
    opener = partial(_load, name, options.streaming, name=options.subset, revision=info.sha)
    return Source(name, [name, info.sha, options.subset], lambda scratch: opener())


def _local_source(path: Path, options: DataOptions, ignored: set[Path]) -> Source:
    if not path.exists():
        raise MissingSourceError(f"{path} does not exist")
    suffixes = {"npz": {".npz"}, "parquet": {".parquet"}, "table": TABLE_SUFFIXES}
    suffixes["text"] = {".txt"}
    suffixes["image"] = image_suffixes() if path.is_dir() else set()
    suffixes["audio"] = {*AudioReader.suffixes} if path.is_dir() else set()

    def files(kind: str) -> Iterator[Path]:
        """List the files of one kind anew, because a million paths would fill the memory."""
        return (f for f in visible_files(path, ignored) if f.suffix.lower() in suffixes[kind])

    found = Counter(file.suffix.lower() for file in visible_files(path, ignored))
    counts = {kind: sum(found[s] for s in known) for kind, known in suffixes.items()}
    if not (any(counts.values()) or _is_saved_dataset(path)):
        raise PipelineError(
            f"data.source: {path} is not a csv, tsv, json, jsonl, parquet, npz or txt file, "
            "or a folder of those or of images in a readable format or of WAV, FLAC or MP3 files; "
            f"it holds {listing(found)}"
        )
    # Fewer images are plots beside the data.
    has_images = counts["image"] > counts["table"] + counts["npz"]

    def open_splits(scratch: Path) -> Splits:
        if _is_saved_dataset(path):
            return as_splits(datasets.load_from_disk(str(path)))
        if counts["text"] == sum(counts.values()):
            texts = _by_split(list(files("text")), _named_splits(options), are_splits=False)
            return {name: PassageSplit(some, options.max_length) for name, some in texts.items()}
        if counts["parquet"] and path.is_file():
            return {"all": ParquetSplit([str(path)], None, path.stem)}
        tables = list(files("table")) if counts["table"] else []
        has_metadata = any(file.stem == "metadata" for file in tables)
        others = counts["image"] + counts["npz"] + (0 if has_metadata else len(tables))
        if counts["audio"] > others and not counts["parquet"]:
            return audio_splits(path, files("audio"), tables, _named_splits(options), options)
        if counts["parquet"] or (has_images and has_metadata):
            return _load(str(path), bool(counts["parquet"]), name=options.subset, cache_dir=scratch)
        if has_images:
            notes = left_out(path, visible_files(path, ignored), options.skip_unreadable)
            return image_splits(path, files("image"), _named_splits(options), notes)
        if not counts["npz"]:
            return table_splits(_by_split(tables, _named_splits(options)), options)
        arrays, named = sorted(files("npz")), _named_splits(options)
        is_split = named or len(arrays) == 1 or any(map(split_in_name, arrays))
        by_split = _by_split(arrays, named) if is_split else {"all": arrays}
        return {s: NpzSplit(file, scratch / s, more) for s, (file, *more) in by_split.items()}

    def open_captioned(scratch: Path) -> Splits:
        tables, named = list(files("table")), _named_splits(options)
        listed = captioned_splits(path, files("image"), tables, named, options)
        # Tables that name no image are only notes, perhaps beside class folders.
        splits = listed if _has_more_than_images(listed) else open_splits(scratch)
        if not _has_more_than_images(splits):
            if found[".xlsx"]:
                raise PipelineError(f"data: save the workbook in {path} as CSV UTF-8")
            refuse_text_files(files("image"), files("text"), options)
        return splits

    fingerprint = [files_fingerprint(path, ignored), options.subset]
    corpus = beir_source(path, options, fingerprint)
    has_texts = counts["table"] or counts["text"] or found[".xlsx"]
    is_captioned = has_images and has_texts and not (counts["parquet"] or _is_saved_dataset(path))
    captioned = Source(str(path), [fingerprint, "texts"], open_captioned) if is_captioned else None
    return Source(str(path), fingerprint, open_splits, corpus=corpus, captioned=captioned)


def _by_split(files: list[Path], named: set[str], are_splits: bool = True) -> dict[str, list[Path]]:
    """Group files by the split that they are named after.

    A JSON file that is named after none is taken for notes, if other files are. With
    ``are_splits``, each remaining file is a split of its own; otherwise they make one together.
    """
    found: dict[str, list[Path]] = {}
    has_names = any(map(split_in_name, files))
    for file in files:
        split = file.stem if file.stem in named else split_in_name(file)
        if split or not has_names or file.suffix.lower() != ".json":
            found.setdefault(split or (file.stem if are_splits else "all"), []).append(file)
    return found


def _has_more_than_images(splits: Splits) -> bool:
    return any(len(split.columns) > 1 for split in splits.values())


def _is_saved_dataset(path: Path) -> bool:
    return any((path / name).is_file() for name in ("dataset_dict.json", "state.json"))


def _load(path: str, streaming: bool, /, **arguments: Any) -> Splits:
    builder = datasets.load_dataset_builder(path, **arguments)
    if not streaming:
        builder.download_and_prepare()
        return as_splits(builder.as_dataset())
    if builder.name == "parquet":
        files = builder.config.data_files
        return {
            str(name): ParquetSplit(files[name], builder.info.features, builder.dataset_name)
            for name in files
        }
    return as_splits(builder.as_streaming_dataset())
