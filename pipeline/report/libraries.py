"""What other libraries need to run a finished model. The defaults are for one call of one graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.models.sentence.drop_in import Files
from pipeline.models.spec import ModelSpec
from pipeline.recipe.schema import Recipe
from pipeline.report.model import Execution
from pipeline.report.usage import usage
from pipeline_runtime.batching import Arrays
from pipeline_runtime.signature import Signature


@dataclass(frozen=True)
class Libraries:
    final: Artifact
    execution: Execution
    signature: Signature
    recipe: Recipe
    cache: Cache

    suits_transformers_js: ClassVar[bool] = True
    """Whether a ``pipeline`` of transformers.js takes such a model's graphs."""

    @staticmethod
    def instructions(model: Signature) -> list[str]:
        """Return a card's sentences on how to use the model as it was judged."""
        return []

    @property
    def notes(self) -> list[str]:
        """Notes on where a library would not do what was judged."""
        return []

    def files(self, others: Mapping[str, str | Path], model: ModelSpec) -> Files:
        """Return the files that the output folder gains, or that replace some of the others."""
        return {}

    def usage(self, files: Mapping[str, str | Path], batch: Arrays) -> dict[str, str]:
        """Return lines of code under the name of each library. ``batch`` shows the shapes."""
        sets_threads = self.recipe.threads is not None
        return usage(
            self.final, self.execution, self.signature, batch, files, sets_threads, self.cache
        )
