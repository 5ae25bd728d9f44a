"""The model that each provider gets: its passes, and its place in the output folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.core.errors import listing
from pipeline.passes.chain import Pass
from pipeline.passes.options import Float16, Optimize, RewriteName, TuneRuntime
from pipeline.passes.quantize_options import Quantize
from pipeline.recipe.schema import Provider, Recipe
from pipeline.runtime.session import Precision, Settings

# remove_padding makes shapes depend on the data: CUDA would wait for the host, and TensorRT would
# split its engine. single_query takes a fused attention apart. fuse_attention needs opset 23,
# which TensorRT 10.0 does not read; it fuses the plain form itself.
_SKIPPED: dict[str, tuple[RewriteName, ...]] = {
    "cuda": ("single_query", "remove_padding"),
    "tensorrt": ("fuse_attention", "single_query", "remove_padding"),
}


@dataclass(frozen=True)
class Target:
    provider: Provider
    is_present: bool
    """Whether it is measured on its provider. If not, the CPU checks its accuracy."""
    folder: Path
    passes: Sequence[Pass]
    warnings: Sequence[str] = ()

    @property
    def runs_on(self) -> str:
        return self.provider if self.is_present else "cpu"

    def settings(self, threads: int, precision: Precision) -> Settings:
        """The CPU stands in at the provider's optimization level, so QDQ is computed as written."""
        own = Settings.suiting(self.provider, threads, precision)
        stand_in = Settings(provider="cpu", threads=threads, optimization=own.optimization)
        return own if self.is_present else stand_in


def find_targets(recipe: Recipe, passes: Sequence[Pass]) -> list[Target]:
    """The first one, which is the CPU's if there is one, has the output folder itself."""
    names = sorted(dict.fromkeys((*recipe.providers, *recipe.build_for)), key=lambda n: n != "cpu")
    root = Path(str(recipe.output))
    return [
        Target(
            name,
            name == "cpu" or name in recipe.providers,
            root / name if index else root,
            *_suited(passes, name),
        )
        for index, name in enumerate(names)
    ]


def _suited(passes: Sequence[Pass], provider: Provider) -> tuple[list[Pass], list[str]]:
    suited: list[Pass] = []
    warnings = []
    for item in passes:
        if isinstance(item, Optimize) and provider != "cpu":
            item = Optimize(skip=tuple(dict.fromkeys((*item.skip, *_SKIPPED[provider]))))
        elif isinstance(item, Quantize) and item.target == "cpu" != provider:
            item, dropped = _retargeted(item, provider)
            if dropped:
                warnings.append(
                    f"The int8 form for {provider} ignores quantize's {listing(dropped)}."
                )
        suited.append(item)
    kinds = set(map(type, suited))
    # A recipe that asks for no lower precision gets none.
    if provider == "cuda" and Quantize in kinds and Float16 not in kinds:
        suited.insert(len(suited) - (TuneRuntime in kinds), Float16())
    return suited, warnings


def _retargeted(options: Quantize, provider: Provider) -> tuple[Quantize, list[str]]:
    """With the options that the provider's form can honour, and the names of the others."""
    kept: dict[str, Any] = {"target": provider}
    dropped = []
    for name, value in options.model_dump(exclude_defaults=True).items():
        try:
            Quantize(**kept, **{name: value})
            kept[name] = value
        except ValidationError:
            dropped.append(name)
    return Quantize(**kept), dropped
