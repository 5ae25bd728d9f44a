"""Running an output folder or a package on a user's inputs, with the code that evaluation used."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from pipeline.core.batching import unpadded
from pipeline.core.disk import from_home
from pipeline.core.errors import PipelineError, listing
from pipeline.core.redaction import clean_errors
from pipeline.core.verbosity import quiet_datasets
from pipeline.data.store import Batch
from pipeline.evaluate.hooks import post_processed
from pipeline.evaluate.inference import run_batch
from pipeline.hooks.faults import noting
from pipeline.runtime.generator import Generator
from pipeline.runtime.session import Session
from pipeline.serve.bundle import MANIFEST_FILE, Bundle
from pipeline.serve.inputs import Preparer
from pipeline.serve.script import Script
from pipeline.serve.stored import UNFIT, StoredRun
from pipeline.tasks import TASKS
from pipeline.tasks.generative import written
from pipeline.tasks.results import Answer


class Model:
    """What ``load`` returns."""

    def __init__(
        self, run: Bundle, script: Script, provider: str | None, threads: int | None
    ) -> None:
        self._script = script
        with script.running():
            self._task = TASKS.find(run.manifest.signature.task, "task")
            self._inputs = Preparer(run, self._task, script)
            settings, self._run = run.settings(provider, threads), run
            rules = self._inputs.signature.generation
            self._model = (
                Generator(run.graphs, rules, settings, run.model.decode)
                if rules
                else Session(run.model_path, settings)
            )
            self._post_process = script.hook("post_process")
        self.task: str = self._task.name

    def predict(self, inputs: Iterable[Any], *, prompt: str | None = None) -> list[Any]:
        """A result for each input: a text or a pair, a path, a PIL image or a dict of arrays.

        ``prompt`` names one of the run's prompts, such as ``"query"``.
        """
        if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
            raise PipelineError("predict takes a list of inputs. Put a single one in a list.")
        results, doubts = [], defaultdict(list)
        with clean_errors(), quiet_datasets(), self._script.importing():
            for number, item in enumerate(inputs, 1):
                with noting(partial("input {}".format, number)):
                    found: list[str] = []
                    results.append(self._result(item, prompt, found))
                for doubt in dict.fromkeys(found):
                    doubts[doubt].append(number)
        for doubt, numbers in doubts.items():
            warnings.warn(
                f"Input{'s' * (len(numbers) > 1)} {listing(numbers)}: {doubt}", stacklevel=2
            )
        return results

    def _result(self, item: Any, prompt: str | None, doubts: list[str]) -> Any:
        row, samples = self._inputs.prepare(item, prompt, doubts)
        outputs = list(map(self._outputs, samples))
        signature, processor = self._inputs.signature, self._inputs.processor
        hooks = bool(self._post_process), self._inputs.hook
        return self._task.result(Answer(row, samples, outputs, signature, processor, *hooks))

    def _outputs(self, sample: Batch) -> dict[str, Any]:
        if isinstance(self._model, Generator):
            tokens = self._model.generate(unpadded(sample.arrays))
            return written(tokens, self._run.model.decode)
        outputs = run_batch(self._model, sample, self._inputs.signature)
        if self._post_process:
            return post_processed(self._post_process, outputs, sample, self._task)
        return self._task.keep(outputs, sample)


def load(
    folder: str | os.PathLike[str],
    *,
    provider: str | None = None,
    threads: int | None = None,
    user_script: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Open an output folder or a package, by default with the provider that it was measured on.

    A folder never runs code by itself. Name the ``user_script`` that has the run's hooks, if any.
    """
    with clean_errors():
        with quiet_datasets():
            path = from_home(folder)
            if (path / MANIFEST_FILE).is_file() and not (path / "report.json").exists():
                bundle = Bundle.of_package(path, trust_remote_code)
            else:
                bundle = StoredRun.read(path, provider).bundle(trust_remote_code)
            script = Script(bundle, from_home(user_script).resolve() if user_script else None)
            model = Model(bundle, script, provider, threads)
        if reason := UNFIT.get(bundle.manifest.standing):
            warnings.warn(f"The model in {bundle.folder} {reason}.", stacklevel=2)
        for doubt in script.doubts:
            warnings.warn(doubt, stacklevel=2)
    return model
