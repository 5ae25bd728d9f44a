"""Which tower an input is for. Where a string could be a path or a text, it is refused."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

from pipeline_runtime.errors import PipelineError, listing
from pipeline_runtime.modalities.image import image_suffixes
from pipeline_runtime.paths import from_home

_LIKE_A_PATH = re.compile(
    r"""(\.{0,2}[/\\]|~\S*[/\\]|[a-z]:[/\\]|\w+://|data:\w+/).*  # it starts as one does
    | \S+\.[a-z]\w{1,4}  # one word with a suffix
    | .*\.(hei[cf]|jxl|dng|svg|pdf|npy)  # a picture that cannot be read""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_AS_TEXT = 'For a text, pass {"text": ...}, or --texts to the command.'


def sorted_out(item: Any, has_labels: bool) -> tuple[bool, Any]:
    """Return whether an input is a text, and the input as its tower takes it."""
    is_text, item = _sorted_out(item, has_labels)
    if is_text and has_labels:
        raise PipelineError("labels are for images, and this is a text")
    return is_text, item


def _sorted_out(item: Any, has_labels: bool) -> tuple[bool, Any]:
    if isinstance(item, str):
        return not (has_labels or _is_image(item)), item
    if not isinstance(item, Mapping):
        return isinstance(item, io.TextIOBase), item
    is_text = bool({"text", "input_ids"} & item.keys())
    if is_text and {"image", "pixel_values"} & item.keys():
        raise PipelineError(f"expected an image or a text, not both: {listing(item)}")
    if (key := "text" if is_text else "image") not in item:
        return is_text, item
    if is_text and not isinstance(item[key], str):
        raise PipelineError(f"expected a string as the text, not {item[key]!r:.60}")
    return is_text, item[key]


def _is_image(string: str) -> bool:
    """Tell whether a string is the path of an image, and not a text."""
    name = string.strip()
    has_suffix = name.lower().endswith((*image_suffixes(), ".npz"))
    # Unlike Path's, these do not raise for a text that is too long to be a name.
    is_file = os.path.isfile(path := from_home(name))  # noqa: PTH113
    if has_suffix and not is_file:
        raise PipelineError(f"there is no image {string!r:.200}. {_AS_TEXT}")
    is_nested = bool(path.parent.name) and os.path.isdir(path.parent)  # noqa: PTH112
    if not has_suffix and (is_file or is_nested or _LIKE_A_PATH.fullmatch(name)):
        raise PipelineError(
            f"{string!r:.200} could be a text or a path. For an image, pass a Path. {_AS_TEXT}"
        )
    return has_suffix
