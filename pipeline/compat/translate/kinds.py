"""The kinds of value that Olive's options take, and what messages call them."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pipeline.core.options import Count, Text

Whole = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Names = list[Text]
Sizes = list[Count]
Shapes = list[Annotated[Sizes, Field(min_length=1)]]
OpenShapes = list[list[int]]
Padding = Literal[True, False, "longest", "max_length", "do_not_pad"]
Truncation = Literal[True, False, "longest_first", "only_first", "only_second", "do_not_truncate"]

# Where one of these is expected, a list holds the alternatives of a search.
SINGLE: dict[Any, str] = {
    str: "text",
    bool: "true or false",
    Count: "a whole number above 0",
    Whole: "a whole number from 0 up",
    Number: "a number",
}
WORDS: dict[Any, str] = {
    **SINGLE,
    list: "a list",
    dict: "a mapping",
    str | dict: "a name or a mapping",
    dict | list: "a mapping or a list",
    Names: "a list of names",
    Sizes: "a list of sizes",
    Shapes: "a list of sizes for each input",
    OpenShapes: "a list of sizes for each input",
    Padding: "true, false, 'longest', 'max_length' or 'do_not_pad'",
    Truncation: "true, false, 'longest_first', 'only_first', 'only_second' or 'do_not_truncate'",
}

_adapter = cache(TypeAdapter)


def is_of_kind(value: Any, kind: Any) -> bool:
    try:
        _adapter(kind).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True
