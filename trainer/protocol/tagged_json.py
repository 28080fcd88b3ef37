"""A union of dataclasses as JSON, in which each says its class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar, Union, get_args

from pydantic import Discriminator, Tag, TypeAdapter

Member = TypeVar("Member")
adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class TaggedJson(Generic[Member]):
    def __init__(self, union: object) -> None:
        members = tuple(Annotated[member, Tag(member.__name__)] for member in get_args(union))
        self._union = Annotated[Union[members], Discriminator(lambda fields: fields["type"])]  # noqa: UP007

    def dump(self, value: Member) -> dict[str, Any]:
        return {"type": type(value).__name__, **adapter(type(value)).dump_python(value, mode="json")}

    def load(self, fields: dict[str, Any]) -> Member:
        return adapter(self._union).validate_python(fields)
