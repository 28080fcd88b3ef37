"""What the worker sends while it serves a request: the run's own events, and some for its parent alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...store.events import Event
from ...store.results import Result
from .tagged_json import TaggedJson


@dataclass
class LibraryWarning:
    message: str


@dataclass
class Previewed:
    """The samples of the weights with that digest are in the cache, and so are the base model's."""

    step: int
    weights: str


@dataclass
class Saved:
    """The checkpoint is in the store."""

    step: int
    checkpoint: Result
    snapshot: str | None = None
    """The local folder of its files for the UIs, if they were asked for."""


@dataclass
class Spent:
    seconds: dict[str, float]
    """By activity."""


@dataclass
class UsingGraphs:
    """If the worker fails after this, the next one does without CUDA graphs."""


@dataclass
class Done:
    reply: Any


@dataclass
class Refusal:
    """A `SafelightError`, as the name of its class and its arguments."""

    kind: str
    arguments: list[Any]


@dataclass
class Failure:
    """Any other error, classified in the worker, where its type is known."""

    message: str
    traceback: str
    out_of_memory: bool
    maybe_gpu: bool
    in_allocator: bool


Message = Event | LibraryWarning | Previewed | Saved | Spent | UsingGraphs | Done | Refusal | Failure
"""`Done`, `Refusal` and `Failure` end a request."""
Receiver = Callable[[Message], None]
MESSAGES: TaggedJson[Message] = TaggedJson(Message)
