"""Building blocks of the recipe's sections."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]

SWITCH_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_section_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class HookOptions(Options):
    """A hook's name. Every other key reaches the hook as a keyword argument."""

    model_config = ConfigDict(extra="allow")

    name: Text

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def shorthand(section: type[Options], field: str) -> BeforeValidator:
    """Let a text stand for a section that has only this field."""
    return BeforeValidator(
        lambda value: {field: value} if isinstance(value, str) else value,
        json_schema_input_type=str | section,
    )


HookChoice = Annotated[HookOptions, shorthand(HookOptions, "name")]
