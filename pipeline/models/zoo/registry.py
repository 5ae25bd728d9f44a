"""Named models: a factory, example inputs and an output transform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from pipeline_runtime.errors import PipelineError


@dataclass
class ModelAttribute:
    has_control_flow: bool = False
    has_stochastic_depth_prob: bool = False


class ZooEntry(NamedTuple):
    model_fn: Callable[[], Any]
    data_gen_fn: Callable[[], Any]
    output_transform_fn: Callable[[Any], Any]
    loss_fn: Callable[[Any], Any] | None
    model_attribute: ModelAttribute | None


class ModelZooRegistry(dict[str, ZooEntry]):
    def register(
        self,
        name: str,
        model_fn: Callable[[], Any],
        data_gen_fn: Callable[[], Any],
        output_transform_fn: Callable[[Any], Any],
        loss_fn: Callable[[Any], Any] | None = None,
        model_attribute: ModelAttribute | None = None,
    ) -> None:
        """Add or replace a model, used as ``output_transform_fn(model_fn()(**data_gen_fn()))``."""
        self[name] = ZooEntry(model_fn, data_gen_fn, output_transform_fn, loss_fn, model_attribute)

    def get_sub_registry(
        self,
        keyword: str | Sequence[str],
        exclude: str | Sequence[str] | None = None,
        allow_empty: bool = False,
    ) -> dict[str, ZooEntry]:
        """Return the entries whose name contains a keyword and nothing that is excluded."""
        found = {
            name: entry
            for name, entry in self.items()
            if _contains(name, keyword) and not _contains(name, exclude or ())
        }
        if not found and not allow_empty:
            raise AssertionError(f"no zoo model matches {keyword!r}")
        return found


def _contains(name: str, parts: str | Sequence[str]) -> bool:
    return any(part in name for part in ([parts] if isinstance(parts, str) else parts))


@dataclass(frozen=True)
class Pretrained:
    """A factory for a hub model. The pipeline reads ``hub_id`` and needs torch only to export."""

    hub_id: str
    revision: str | None = None
    inputs: tuple[str, ...] = ()
    """Which of its inputs the graph takes, if not the usual ones."""
    outputs: tuple[str, ...] = ()
    """Other names for its first outputs."""

    def __call__(self) -> Any:
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.hub_id)
        return getattr(transformers, config.architectures[0]).from_pretrained(self.hub_id)


class Package(NamedTuple):
    name: str
    install: str


@dataclass(frozen=True)
class Untrained:
    """A factory for a model with random weights, whose accuracy would mean nothing."""

    build: Callable[[], Any]
    needs: Package | None = None
    tokenizer: str | None = None
    """The hub id of a tokenizer that fits it."""

    @property
    def missing(self) -> str | None:
        """What to install first, if anything."""
        if self.needs is None or find_spec(self.needs.name):
            return None
        return f"needs {self.needs.name}: {self.needs.install}"

    def __call__(self) -> Any:
        if self.missing:
            raise PipelineError(f"model: this zoo entry {self.missing}")
        return self.build()


model_zoo = ModelZooRegistry()
