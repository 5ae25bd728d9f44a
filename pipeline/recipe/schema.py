"""What a recipe may say."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)

from pipeline.core.generation import GenerationOptions
from pipeline.core.options import Count, HookChoice, Options, Positive, Text
from pipeline.data.options import DataOptions
from pipeline.evaluate.options import LatencyOptions
from pipeline.models.checkpoints.options import WeightsChoice
from pipeline.passes import DEFAULT_PASSES, PASSES
from pipeline.passes.base import Pass, find_quantizer
from pipeline.passes.custom import HookPass
from pipeline.passes.order import in_order
from pipeline.recipe.goals import Goals
from pipeline.targets import TargetName
from pipeline.targets.base import DEFAULT_TARGET
from pipeline.tasks import TaskName
from pipeline.tasks.metrics import FIDELITY
from pipeline_runtime.signature import OutputRole

OVERRIDABLE = PASSES.built_in.keys() - DEFAULT_PASSES
"""A script's pass keeps its name when a later release adds one of the same."""

_BUILT_IN_METRICS = {metric.name for metric in FIDELITY}


def _also_by_name(schema: dict[str, Any]) -> None:
    described = {**schema, "minProperties": 1, "maxProperties": 1}
    schema.clear()
    schema["anyOf"] = [{"type": "string", "examples": list(PASSES.built_in)}, described]


_PASS_FIELDS: dict[str, Any] = {name: (kind | None, None) for name, kind in PASSES.built_in.items()}
_BuiltInPasses: Any = create_model("_BuiltInPasses", __base__=Options, **_PASS_FIELDS)


class PassChoice(_BuiltInPasses, extra="allow", json_schema_extra=_also_by_name):
    """A pass's name, or one name with its options. Other names are ``register_pass`` hooks."""

    @model_validator(mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {value: {}}
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError("write a pass as its name, or as {name: {options}}")
        ((name, options),) = value.items()
        if not isinstance(options, dict | None):
            raise ValueError(f"the options of {name!r} must be a mapping")
        return {name: options or {}}

    @model_validator(mode="wrap")
    @classmethod
    def _may_be_a_scripts(cls, value: Any, validate: Any, info: ValidationInfo) -> Any:
        """Keep options that a built-in pass refuses, since a script's pass may have its name."""
        try:
            return validate(value)
        except ValidationError:
            plain: Any = cls._one_name(value) if (info.context or {}).get("has_script") else {}  # type: ignore[operator]
            if not plain.keys() & OVERRIDABLE:
                raise
            return cls.model_construct(**plain)

    @property
    def name(self) -> str:
        return next(iter(self.model_extra or self.model_fields_set))

    @property
    def kind(self) -> type[Pass]:
        """Return the pass's class, so far as it is known before the script has run."""
        return PASSES.built_in.get(self.name, HookPass)

    @property
    def options(self) -> Any:
        return (self.model_extra or vars(self))[self.name]

    @property
    def given(self) -> dict[str, Any]:
        """Return the options that the recipe has, without a built-in pass's defaults."""
        options = self.options
        return options if isinstance(options, dict) else options.model_dump(exclude_unset=True)

    @model_serializer(mode="wrap")
    def _only_its_name(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        is_hidden = self.name in OVERRIDABLE and self.name in PASSES.added
        is_plain = is_hidden or (self.name in PASSES.built_in and isinstance(self.options, dict))
        return {self.name: self.given if is_plain else serialize(self)[self.name]}


class ReportOptions(Options):
    diagnose: Literal["auto", "always", "never"] = "auto"
    """Measure every stage and layer. auto: for small models, and when accuracy was lost."""
    gallery: Annotated[int, Field(ge=0, le=200, strict=True)] = 24
    """How many changed samples to show. With 0, no image or input text leaves the cache."""


class TuneOptions(Options):
    minutes: Positive = 20
    """How long the search may take. The recipe's own model is always tried."""
    samples: Count = 256
    """How many samples guide it. The verdict uses none of them."""
    tokens: StrictBool = True
    """Whether it may merge a vision transformer's tokens."""
    training: StrictBool = True
    """Whether it may prune layers, and distill."""
    first_look: StrictBool = True
    """Whether it may let a convolutional classifier answer from a smaller image."""


class Recipe(Options, title="pipeline recipe"):
    schema_file: Text | None = Field(None, alias="$schema", exclude=True)
    """For editors. The pipeline ignores it."""
    model: Text
    """A zoo name, a hub id, a model folder or an .onnx file."""
    task: TaskName | None = None
    """Inferred from the model when left out."""
    weights: WeightsChoice | None = None
    """A checkpoint that replaces the model's own weights."""
    trust_remote_code: StrictBool = False
    """Run the Python files that come with a hub model or a model folder."""
    user_script: Text | None = None
    """A Python file that registers hooks and zoo models. It is code, and it runs."""
    data: DataOptions
    generation: GenerationOptions = GenerationOptions()
    """For a model that generates."""
    outputs: dict[Text, OutputRole] = Field(default_factory=dict)
    """What each named output means, where that is not inferred rightly."""
    passes: tuple[PassChoice, ...] = Field(list(DEFAULT_PASSES), validate_default=True)
    metrics: tuple[HookChoice, ...] = ()
    """Metric hooks to report beside the built-in metrics."""
    providers: Annotated[tuple[TargetName, ...], Field(min_length=1)] = (DEFAULT_TARGET,)
    """Each gets the model that suits it, measured there."""
    build_for: tuple[TargetName, ...] = ()
    """Further providers, which this machine need not have. Their models are not timed."""
    threads: Count | None = None
    """ONNX Runtime's threads. One for each physical core by default."""
    latency: LatencyOptions = LatencyOptions()
    goals: Goals = Goals()
    tune: TuneOptions | None = None
    """Search for the fastest model within the goals."""
    report: ReportOptions = ReportOptions()
    output: Text | None = None
    """The output folder. By default outputs/<recipe name> in the working directory."""
    cache: Text | None = None
    """The cache folder. By default cache in the working directory."""

    @field_validator("passes")
    @classmethod
    def _in_order(
        cls, passes: tuple[PassChoice, ...], info: ValidationInfo
    ) -> tuple[PassChoice, ...]:
        if not any(item.kind.comes_first for item in passes):
            passes = (PassChoice.model_validate(DEFAULT_PASSES[0]), *passes)
        try:
            return tuple(passes[index] for index in in_order([(p.name, p.kind) for p in passes]))
        except ValueError:
            if not (info.context or {}).get("has_script"):
                raise
        # The script's passes may have these names. They are checked again once it has run.
        in_order([(p.name, HookPass if p.name in OVERRIDABLE else p.kind) for p in passes])
        return passes

    @field_validator("tune", mode="before")
    @classmethod
    def _tune_can_be_a_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _tune_has_a_quantizer(self) -> Self:
        found = find_quantizer([p.options for p in self.passes if isinstance(p.options, Pass)])
        if self.tune and not found:
            raise ValueError("tune: the search needs a 'quantize' pass")
        if self.tune and found and not found[1].is_for_default_target:
            raise ValueError("tune: the search is for the CPU, but quantize has another target")
        return self

    @model_validator(mode="after")
    def _metrics_have_their_own_names(self) -> Self:
        names = [metric.name for metric in self.metrics]
        for name in names:
            if name in _BUILT_IN_METRICS or names.count(name) > 1:
                raise ValueError(f"metrics: {name!r} is reported already")
        return self
