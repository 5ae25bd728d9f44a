"""The recipe's ``weights`` section."""

import re
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from pipeline.core.options import Options, Text, shorthand


class WeightsOptions(Options):
    source: Text
    """A safetensors or PyTorch file, a save_pretrained or distributed folder, or a file's URL."""
    sha256: str | None = None
    """The file's checksum. A URL needs one."""
    key_map: dict[Text, str | None] = Field(default_factory=dict)
    """Regular expressions and their replacements, applied in order. null drops the key."""

    @property
    def is_url(self) -> bool:
        return self.source.lower().startswith(("http://", "https://"))

    @field_validator("sha256")
    @classmethod
    def _is_a_checksum(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", value):
            raise ValueError("must be 64 hexadecimal digits")
        return value and value.lower()

    @field_validator("key_map")
    @classmethod
    def _rules_compile(cls, rules: dict[str, str | None]) -> dict[str, str | None]:
        for pattern, replacement in rules.items():
            try:
                re.sub(pattern, replacement or "", "")
            except (re.error, IndexError) as error:
                raise ValueError(f"bad rule for {pattern!r}: {error}") from error
        return rules

    @model_validator(mode="after")
    def _url_can_be_fetched_and_checked(self) -> Self:
        if "://" in self.source and not self.is_url:
            raise ValueError("a URL must start with http:// or https://")
        if self.is_url and not self.sha256:
            raise ValueError("a URL needs the file's sha256")
        return self


WeightsChoice = Annotated[WeightsOptions, shorthand(WeightsOptions, "source")]
