"""The base of a manifest and its parts.

A record is a frozen pydantic model without pydantic, whose import takes about as long as opening
a small model. pydantic-core checks and writes it all the same, from a schema that is built here,
so the methods are those of ``BaseModel``, and a record can be a field of one.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from operator import eq
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

_PLAIN = {Any: "any", bool: "bool", int: "int", float: "float", str: "str"}


class Check:
    """In ``Annotated``, the limits of a value as pydantic names them, and a function to apply."""

    def __init__(self, then: Callable[[Any], Any] | None = None, **limits: Any) -> None:
        self._then, self._limits = then, limits

    def __get_pydantic_core_schema__(self, kind: Any, schema_of: Callable[[Any], Any]) -> Any:
        schema = schema_of(kind) | self._limits
        after = core_schema.no_info_after_validator_function
        return after(self._then, schema) if self._then else schema


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Record:
    # pydantic-core fills these.
    __slots__ = "__dict__", "__pydantic_extra__", "__pydantic_fields_set__", "__pydantic_private__"
    __pydantic_fields_set__: ClassVar[set[str]]
    model_fields: ClassVar[dict[str, Any]]
    """The type of each field."""
    rare_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are written only where they differ from their defaults."""
    model_config: ClassVar[dict[str, Any]] = {}
    """pydantic reads this as it writes the JSON schema of a model that holds a record."""

    def __init_subclass__(cls, frozen: Literal[True] = True) -> None:
        hints = get_type_hints(cls, include_extras=True)
        cls.model_fields = {k: x for k, x in hints.items() if get_origin(x) is not ClassVar}

    def __init__(self, **fields: Any) -> None:
        self._validator().validate_python(fields, self_instance=self)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        fields = {}
        for name, kind in cls.model_fields.items():
            schema = _schema(kind)
            if hasattr(cls, name):
                schema = core_schema.with_default_schema(schema, default=getattr(cls, name))
            is_left_out = partial(eq, getattr(cls, name)) if name in cls.rare_fields else None
            fields[name] = core_schema.model_field(schema, serialization_exclude_if=is_left_out)
        content = core_schema.model_fields_schema(fields, model_name=cls.__name__)
        return core_schema.model_schema(cls, content)

    @classmethod
    @cache
    def _validator(cls) -> SchemaValidator:
        return SchemaValidator(_schema(cls), {"title": cls.__name__})

    @classmethod
    @cache
    def _serializer(cls) -> SchemaSerializer:
        return SchemaSerializer(_schema(cls))

    @classmethod
    def model_validate(cls, value: Any, **options: Any) -> Self:
        return cls._validator().validate_python(value, **options)

    @classmethod
    def model_validate_json(cls, text: str | bytes) -> Self:
        return cls._validator().validate_json(text)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return self._serializer().to_python(self, **options)

    def model_dump_json(self, **options: Any) -> str:
        return self._serializer().to_json(self, **options).decode()

    def model_copy(self, *, update: Mapping[str, Any]) -> Self:
        """Return a copy with these fields replaced, which are not checked."""
        return _restored(type(self), {**vars(self), **update}, {*self.model_fields_set, *update})

    @property
    def model_fields_set(self) -> set[str]:
        """The fields that were given, and not left to their defaults."""
        return self.__pydantic_fields_set__

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), dict(self), self.model_fields_set)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is frozen, so {name!r} cannot be set")

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(vars(self).items())

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={x!r}' for name, x in self)})"


def _restored(kind: type, fields: dict[str, Any], given: set[str]) -> Any:
    record: Any = object.__new__(kind)
    for slot, value in zip(Record.__slots__, (fields, None, given, None), strict=True):
        object.__setattr__(record, slot, value)
    return record


def _schema(kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        _, check = parts
        return check.__get_pydantic_core_schema__(parts[0], _schema)
    if origin is Literal:
        return core_schema.literal_schema([*parts])
    if origin in (Union, UnionType):
        choices = [_schema(part) for part in parts if part is not NoneType]
        schema = core_schema.union_schema(choices) if choices[1:] else choices[0]
        return core_schema.nullable_schema(schema) if NoneType in parts else schema
    if origin is tuple:
        items = [_schema(part) for part in parts if part is not ...]
        return core_schema.tuple_schema(items, variadic_item_index=0 if ... in parts else None)
    if origin is list:
        return core_schema.list_schema(_schema(*parts))
    if origin in (dict, Mapping):
        return core_schema.dict_schema(*map(_schema, parts))
    if kind in _PLAIN:
        return {"type": _PLAIN[kind]}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return core_schema.enum_schema(kind, [*kind])
    return kind.__get_pydantic_core_schema__()
