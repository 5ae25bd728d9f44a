"""What a gallery shows of a sample."""

from typing import Annotated

from pydantic import BaseModel, Field


class Preview(BaseModel, frozen=True):
    caption: str
    jpeg: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")] = ""
    """In base64."""


Previews = dict[str, Preview]
