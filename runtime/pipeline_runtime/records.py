"""The base of the parts of a manifest."""

from pydantic import BaseModel


class Record(BaseModel, frozen=True, defer_build=True):
    """Builds its own validator only once that is used, which ``load`` would have to wait for."""
