"""Sending a command's results to the terminal, standard output and the files that CI reads."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Self

from pipeline.core.redaction import without_quoted_texts
from pipeline.recipe.text import SUFFIXES
from pipeline.report import junit, markdown, terminal
from pipeline.report.cleaning import cleaned, with_short_paths
from pipeline.report.gate import answer, gate
from pipeline.report.model import Report
from pipeline.report.tables import Result
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.paths import from_home

_NEVER_A_PAGE = {*SUFFIXES, ".py", ".onnx"}


class Publisher:
    def __init__(
        self,
        as_json: bool,
        markdown_file: Path | None,
        junit_file: Path | None,
        is_gated: bool = False,
        is_strict: bool = False,
    ) -> None:
        self._is_gated, self._is_strict = is_gated, is_strict
        self._as_json, self._stack = as_json, ExitStack()
        renderers: tuple[tuple[Path | None, Callable[..., str]], ...] = (
            (markdown_file, markdown.render_all),
            (junit_file, partial(junit.render, is_gated=is_gated, is_strict=is_strict)),
        )
        self._files = {from_home(file): render for file, render in renderers if file}
        self._results: dict[str, Result] = {}
        for file in self._files:
            if file.is_dir():
                raise PipelineError(f"{file} is a folder; name a file to write")
            if file.exists() and file.suffix.lower() in _NEVER_A_PAGE:
                raise PipelineError(
                    f"{file} would be overwritten: --markdown and --junit take the file to write"
                )
            file.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(file if file.exists() else file.parent, os.W_OK):
                raise PipelineError(f"you may not write {file}")

    @property
    def answers(self) -> dict[str, str]:
        """Return the word that decides the exit code, for each result."""
        return {
            name: "error" if isinstance(x, str) else answer(x, self._is_gated, self._is_strict)
            for name, x in self._results.items()
        }

    def __enter__(self) -> Self:
        if self._as_json:
            # A hook's print() would otherwise corrupt the JSON.
            self._stack.enter_context(redirect_stdout(sys.stderr))
        return self

    def add(self, name: str, result: Result) -> None:
        result = with_short_paths(result) if isinstance(result, Report) else result
        name, result = cleaned((name, result))
        self._results[name] = result
        terminal.show(name, result, self._is_gated)
        if self._is_gated and not isinstance(result, str):
            terminal.show_gate(*gate(result, self._is_strict))

    def __exit__(self, error: object, *_: object) -> None:
        with self._stack:
            if error:
                return
            if len(self._results) > 1:
                terminal.show_summary(self._results, self.answers if self._is_gated else None)
        # An error may quote the sample that it is about, and these files are for posting.
        results = {
            name: without_quoted_texts(result) if isinstance(result, str) else result
            for name, result in self._results.items()
        }
        for file, render in self._files.items():
            file.write_text(render(results), encoding="utf-8")
        if self._as_json:
            content = {
                name: {"verdict": "error", "summary": result}
                if isinstance(result, str)
                else result.model_dump(mode="json")
                for name, result in results.items()
            }
            print(json.dumps(content if len(content) > 1 else next(iter(content.values()))))
