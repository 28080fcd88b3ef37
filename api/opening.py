"""Opening a recipe with its credentials in force. The other modules take a recipe that was opened so."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar

from ..configs import Recipe, load_recipe
from ..configs.loading import Overrides, RecipeSource
from ..store.events import Event, Listener, Note, Progress
from ..trainer.protocol.messages import Message

_block_in_force: ContextVar[str | None] = ContextVar("block_in_force", default=None)


@contextlib.contextmanager
def quiet_prefect(*, locked: bool = False) -> Iterator[None]:
    """Within this, Prefect has a server, and keeps its logs off the terminal."""
    # Not by its logging level, which would empty the UI's logs too.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    logging.lastResort = logging.NullHandler()
    from .server import prefect_api

    with prefect_api(locked=locked):
        yield


@contextlib.contextmanager
def opened(source: RecipeSource, overrides: Overrides | None = None) -> Iterator[Recipe]:
    """Only a recipe that names a block makes this load Prefect."""
    recipe = load_recipe(source, overrides or ())
    with contextlib.ExitStack() as stack:
        if recipe.credentials and recipe.credentials != _block_in_force.get():
            with quiet_prefect():
                from ..tasks.engine.credentials import block_credentials

                stack.enter_context(block_credentials(recipe.credentials))
            stack.callback(_block_in_force.reset, _block_in_force.set(recipe.credentials))
        yield recipe


@dataclasses.dataclass(frozen=True)
class Reporter:
    """For work that is no run: it passes the events of the worker and of downloads on."""

    listener: Listener
    stage: str
    notes: list[str] = dataclasses.field(default_factory=list)

    def __call__(self, message: Message) -> None:
        if isinstance(message, Note):
            if message.message in self.notes:
                return
            self.notes.append(message.message)
        if isinstance(message, Event):
            self.listener(dataclasses.replace(message, stage=self.stage))

    def note(self, message: str) -> None:
        self(Note(message))

    def downloading(self, name: str, done: int, total: int) -> None:
        self(Progress(done, total, name, is_download=True))
