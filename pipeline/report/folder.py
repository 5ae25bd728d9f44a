"""The folders that runs and comparisons write, and reading them back."""

import json
import os
import re
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from os.path import lexists
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.core.artifact import MODEL_FILE, WEIGHTS_FILE
from pipeline.core.cache import read_json
from pipeline.core.progress import say
from pipeline.core.redaction import clean_recipe
from pipeline.models.describing.tokenizer import TOKENIZER_FILE
from pipeline.models.sentence import MODEL_SETTINGS, MODULE_FILE, MODULES_FILE
from pipeline.models.spec import COMPANION_FILES
from pipeline.report import html, markdown
from pipeline.report.cleaning import cleaned, with_short_paths
from pipeline.report.concealing import concealed
from pipeline.report.generating import GENAI_FILE
from pipeline.report.html import Previews
from pipeline.report.manifest import Serving, manifest_of, manifest_text
from pipeline.report.model import Comparison, Report
from pipeline.report.reading import load_report
from pipeline.report.replacing import finish_replacing, replacing
from pipeline.targets import TARGETS
from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.manifest import MANIFEST_FILE, Standing
from pipeline_runtime.paths import from_home
from pipeline_runtime.redaction import without_home

PREVIEWS_FILE = "previews.json"
TUNED_FILE = "tuned.json"
PREVIOUS = "previous"
"""The subfolder that keeps a model when a worse one replaces it."""
REPORT_FILES = ("report.html", "report.md", "report.json")

_EVERY_FILE = (
    *(MODEL_FILE, WEIGHTS_FILE, *COMPANION_FILES, MODULES_FILE, MODEL_SETTINGS),
    *(MANIFEST_FILE, TOKENIZER_FILE, GENAI_FILE, PREVIEWS_FILE, TUNED_FILE, *REPORT_FILES),
)
_COMPARISON_FILE = "comparison.json"
_GRAPH_FILE = re.compile(r"\w+\.onnx(\.data)?")
_IN_MODULE = re.compile(rf"((?P<target>\w+)/)??(?P<inside>\d+_\w+/{MODULE_FILE})")
_INNERMOST = re.compile(r"([\[{])((?:\n +[^\]}\s].*(?<![\[{])$)+)\n *([\]}])", re.MULTILINE)
_PATH_FIELD = re.compile(r'"\w*_(file|path|dir)"\s*:\s*"([^"\\]|\\.)*"')


@dataclass(frozen=True)
class _OwnPaths(Container[str]):
    """All that a run or a comparison may write or remove, whatever a stored file claims."""

    root: Path
    subfolders: Collection[str] = ()
    """The providers' subfolders, besides those of the targets that are known now."""

    def __contains__(self, path: Any) -> bool:
        if str(path).startswith(f"{PREVIOUS}/"):
            inner = self.root / PREVIOUS
            own = _OwnPaths(inner, {*self.subfolders, *_subfolders(inner)})
            return not inner.is_symlink() and path.removeprefix(f"{PREVIOUS}/") in own
        folder, _, name = str(path).rpartition("/")
        is_own = name in (*_EVERY_FILE, _COMPARISON_FILE) or bool(_GRAPH_FILE.fullmatch(name))
        if module := _IN_MODULE.fullmatch(str(path)):
            folder, is_own = module["target"], not _in_the_way(self.root, module[0])
        return is_own and (not folder or folder in TARGETS or folder in self.subfolders)


def _in_the_way(root: Path, path: str) -> Path | None:
    """Return any file or link where a module's folder belongs. A link's target is the user's."""
    module = _IN_MODULE.fullmatch(path)
    folders = (root / path).parents[: module["inside"].count("/")] if module else ()
    return next((f for f in folders if f.is_symlink() or f.is_file()), None)


_PREVIEWS = TypeAdapter(Previews)


def check_output_folder(folder: Path, model: Path, searches: bool = False) -> None:
    """Refuse, before any work, a folder where the run would overwrite the user's own files."""
    if model in (folder, folder / MODEL_FILE):
        raise PipelineError(f"output: {folder} holds the source model. Choose another folder.")
    _finish_replacing(folder)
    written = set(_EVERY_FILE) - (set() if searches else {TUNED_FILE})
    _refuse_to_overwrite(folder, written - _written_earlier(folder), "run")
    if not _written_earlier(folder):
        return
    if (inner := folder / PREVIOUS).is_symlink() or inner.is_file():
        _refuse_to_overwrite(folder, [PREVIOUS], "run")
    elif inner.exists():
        check_output_folder(inner, model)


def _refuse_to_overwrite(folder: Path, names: Collection[str], writer: str) -> None:
    found = (_in_the_way(folder, name) or folder / name for name in names)
    if others := sorted({path.relative_to(folder).as_posix() for path in found if lexists(path)}):
        raise PipelineError(
            f"output: {folder} holds {listing(others)}, which no earlier {writer} wrote. "
            "Move them or choose another folder."
        )
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir():
        raise PipelineError(f"output: {folder} is a file, or is inside one")
    if not os.access(nearest, os.W_OK):
        raise PipelineError(f"output: you may not write in {nearest}")


@dataclass(frozen=True)
class Output:
    """One provider's model, and what is said about it."""

    folder: Path
    files: Mapping[str, str | Path]
    """The model and what goes beside it: each one's text, or the file to copy."""
    report: Report
    previews: Previews
    tuned_recipe: Any
    serving: Serving

    def contents(self) -> dict[str, str | Path]:
        """Return the files that the report lists: for each name, a text or a file to copy."""
        report, previews = cleaned((with_short_paths(self.report), self.previews))
        tuned = json.loads(json.dumps(self.tuned_recipe, default=repr))
        assert report.signature
        texts = {
            MANIFEST_FILE: manifest_text(manifest_of(report, report.signature, self.serving)),
            "report.json": report_json(concealed(report)),
            "report.md": markdown.render(concealed(report)),
            "report.html": html.render(report, previews),
            PREVIEWS_FILE: _PREVIEWS.dump_json(previews, exclude_defaults=True).decode(),
            TUNED_FILE: json.dumps(clean_recipe(tuned), indent=2) + "\n",
        }
        # Replacing a large file takes longest, so the model goes last.
        names = sorted(self.files, key=lambda name: _size(self.files[name]))
        listed = {name: text for name, text in texts.items() if name in self.report.files}
        return {**listed, **{name: _copy_of(self.files[name], name) for name in names}}


def _size(content: str | Path) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _copy_of(file: str | Path, name: str = "config.json") -> str | Path:
    """Return a file, with home folders hidden in the path fields of a config.

    Other fields stay as they are, since a class's name may only look like a path.
    """
    if not name.endswith("config.json"):
        return file
    text = file.read_bytes().decode(errors="replace") if isinstance(file, Path) else file
    shown = _PATH_FIELD.sub(lambda field: without_home(field[0], any_home=True), text)
    return file if shown == text else shown


def write_output_folder(main: Output, others: Sequence[Output]) -> None:
    """Write the main folder, with the other providers' folders inside it, all at once."""
    root = main.folder
    new = {
        (output.folder.relative_to(root) / name).as_posix(): content
        for output in (*others, main)
        for name, content in output.contents().items()
    }
    with replacing(root, _OwnPaths(root, _subfolders(root))) as replace:
        old = _whole_run(root, main.report.other_providers)
        if is_kept := _is_worth_keeping(root, main.report):
            kept = {f"{PREVIOUS}/{name}": root / name for name in sorted(old)}
            new = {name: file for name, file in kept.items() if file.is_file()} | new
            old |= {f"{PREVIOUS}/{name}" for name in _whole_run(root / PREVIOUS)}
        # The user may have put a file here while the run was under way.
        _refuse_to_overwrite(root, new.keys() - old, "run")
        # The recipe that tuning found may be the one that is running.
        replace({**dict.fromkeys(old - new.keys() - {TUNED_FILE}), **new})
    if is_kept:
        say(f"The earlier model fared better, and is kept in {root / PREVIOUS}.", "yellow")


def _whole_run(root: Path, more_providers: Collection[str] = ()) -> set[str]:
    """Return the paths that the folder's last run wrote, with those of its other providers."""
    providers = {*_subfolders(root), *more_providers}
    inner = {f"{p}/{name}" for p in providers for name in _written_earlier(root / p)}
    return _written_earlier(root) | inner


def _is_worth_keeping(root: Path, new: Report) -> bool:
    """Tell whether the folder holds a better model than the new one, and no better one is kept."""
    old, kept = _standings(root), _standings(root / PREVIOUS)
    fit = {provider: x for provider, x in old.items() if x > Standing.MISSED}
    is_lost = any(x > new.by_provider.get(provider, new).standing for provider, x in fit.items())
    return is_lost and max(old.values()) >= max(kept.values(), default=Standing.FAILED)


def _standings(folder: Path) -> dict[str, Standing]:
    try:
        report = load_report(folder / "report.json")
    except PipelineError:
        return {}
    return {provider: item.standing for provider, item in report.by_provider.items()}


def write_comparison_folder(folder: Path, comparison: Comparison, previews: Previews) -> None:
    comparison, previews = cleaned((comparison, previews))
    texts = {
        _COMPARISON_FILE: concealed(comparison).model_dump_json(indent=2),
        "report.md": markdown.render(concealed(comparison)),
        "report.html": html.render(comparison, previews),
    }
    _finish_replacing(folder)
    is_ours = _holds_a_comparison(folder) and not (folder / "report.json").exists()
    _refuse_to_overwrite(folder.absolute(), () if is_ours else texts, "comparison")
    with replacing(folder, _OwnPaths(folder)) as replace:
        replace(texts)


def _holds_a_comparison(folder: Path) -> bool:
    try:
        return {"schema_version", "old", "new"} <= set(read_json(folder / _COMPARISON_FILE))
    except (OSError, ValueError, TypeError):
        return False


def report_json(report: Report) -> str:
    """Return indented JSON, with one line for each innermost list, object and column of samples."""
    columns = report.samples.model_dump(mode="json") if report.samples else {}
    sections = {
        "other_providers": {k: report_json(v).strip() for k, v in report.other_providers.items()},
        "samples": {k: json.dumps(v, separators=(",", ":")) for k, v in columns.items()},
    }
    sections = {name: items for name, items in sections.items() if items}
    text = report.model_dump_json(indent=2, exclude=set(sections)).removesuffix("\n}")
    text = _INNERMOST.sub(lambda x: x[1] + re.sub("\n +", " ", x[2]).strip() + x[3], text)
    for name, items in sections.items():
        body = ",\n".join(f'"{key}": {item}' for key, item in items.items())
        text += f',\n  "{name}": {{\n    ' + body.replace("\n", "\n    ") + "\n  }"
    return text + "\n}\n"


def _finish_replacing(folder: Path) -> None:
    finish_replacing(folder, _OwnPaths(folder, _subfolders(folder)))


def _written_earlier(folder: Path) -> set[str]:
    return {name for name in _listed(folder, "files") if name in _OwnPaths(folder)}


def model_files(folder: Path, report: Report) -> list[str]:
    """Return the files that the report lists, as far as a run could have written them."""
    own = (name for name in report.files if name in _OwnPaths(folder))
    return [name for name in own if "/" not in name or _IN_MODULE.fullmatch(name)]


def _subfolders(folder: Path) -> set[str]:
    """Return an earlier run's subfolders. Its script may have added a target unknown here."""
    return {
        name
        for name in _listed(folder, "other_providers")
        if name in TARGETS or (name.isidentifier() and not os.path.islink(folder / name))  # noqa: PTH114
    }


def _listed(folder: Path, key: str) -> set[str]:
    """Return the names that an earlier run's report lists under the key."""
    try:
        return {name for name in read_json(folder / "report.json")[key] if isinstance(name, str)}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def read_report(path: Path) -> Report:
    """Read the report of an output folder, or a report.json under any name."""
    path = from_home(path)
    _finish_replacing(path if path.is_dir() else path.parent)
    return load_report(path)


def read_previews(path: Path) -> Previews:
    """Read a run's previews, or return none, since a baseline need not keep them."""
    try:
        file = (path if path.is_dir() else path.parent) / PREVIEWS_FILE
        return _PREVIEWS.validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return {}
