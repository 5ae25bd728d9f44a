"""Things of one kind, under the names that recipes know them by."""

import pkgutil
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, Field, ValidationInfo

from pipeline_runtime.errors import PipelineError, suggestion

Item = TypeVar("Item")


class Named:
    """A class that is told its name when it is registered."""

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    """Other words that people try for it. They are answered with its name."""


class Catalog(Mapping[str, Item]):
    """Holds the built-in and the user's items of one kind, by name.

    Every module of ``package`` is imported, so a new built-in needs no entry in any list. A user's
    item hides a built-in of the same name.
    """

    def __init__(self, package: str | None = None) -> None:
        self._package = package
        self._own: dict[str, Item] = {}
        self.added: dict[str, Item] = {}
        self.added_by: set[str] = set()
        """The modules whose import added an item."""

    @cached_property
    def built_in(self) -> dict[str, Item]:
        folders = import_module(self._package).__path__ if self._package else []
        for module in pkgutil.iter_modules(folders, f"{self._package}."):
            import_module(module.name)
        return dict(sorted(self._own.items()))

    def add(self, name: str, item: Item) -> None:
        is_own = str(getattr(item, "__module__", "")).startswith(f"{self._package}.")
        (self._own if is_own else self.added)[name] = item
        if not is_own:
            frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "<module>")
            self.added_by.update(frame.f_globals.get("__name__", "") for frame in frames)

    def __getitem__(self, name: str) -> Item:
        return self.added[name] if name in self.added else self.built_in[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.built_in | self.added)

    def __len__(self) -> int:
        return len(self.built_in | self.added)

    def find(self, name: str, field: str) -> Item:
        """Return the named item, or raise an error about the recipe's ``field`` that names it."""
        if name not in self:
            raise PipelineError(f"{field}: {self._refusal(name)}")
        return self[name]

    def name_type(self) -> Any:
        """Return the type of a recipe field that names an item.

        A script may yet register the name, so ``find`` checks it again.
        """

        def check(name: str, info: ValidationInfo) -> str:
            if name not in self and not (info.context or {}).get("has_script"):
                raise ValueError(self._refusal(name))
            return name

        def list_names(schema: dict[str, Any]) -> None:
            schema["examples"] = list(self.built_in)

        return Annotated[str, AfterValidator(check), Field(json_schema_extra=list_names)]

    def _refusal(self, name: str) -> str:
        meant = (own for own in self if name.lower() in getattr(self[own], "aliases", ()))
        return f"{name!r} is not valid. {suggestion(next(meant, name), self)}"


CATALOGS: dict[str, Catalog[Any]] = {
    **{kind: Catalog() for kind in ("dataset", "pre_process", "dataloader", "post_process")},
    "metric": Catalog(),
    "pass": Catalog("pipeline.passes"),
    "task": Catalog("pipeline.tasks"),
    "target": Catalog("pipeline.targets"),
}
