"""A recipe's published versions, and going back to one."""

from __future__ import annotations

from dataclasses import dataclass

from pydantic import JsonValue

from ..configs import Recipe, UserError
from ..store.events import Listener, ignore
from ..store.results import Store
from ..tasks.evaluation.scores import overall
from ..tasks.publish import Publisher
from .opening import Reporter

_OWN = ("version", "time", "step", "scores", "withdrawn")


@dataclass(frozen=True)
class Version:
    version: int
    time: str
    step: int
    scores: dict[str, float]
    withdrawn: bool
    stored: dict[str, JsonValue]
    """The rest of its entry in the store, which `--json` shows."""


@dataclass(frozen=True)
class Versions:
    current: int
    versions: list[Version]
    """Those that can be restored."""
    gone: int
    """How many no longer can."""


def published_files(recipe: Recipe) -> list[str]:
    """The locations of the published version's weights."""
    store = Store(recipe.store)
    return Publisher(recipe, store, ignore).weight_files() if store.exists else []


def promote(
    recipe: Recipe, number: int | None = None, back: bool = False, listener: Listener = ignore
) -> Versions:
    """Without `number` or `back` it only lists them."""
    publisher = Publisher(recipe, Store(recipe.store), Reporter(listener, "export").note)
    if back and number is not None:
        raise UserError("--back and --to cannot go together. Keep one.")
    publisher.settle()
    if (current := publisher.history.current) is None:
        raise UserError(f"{recipe.name} has not been published yet. Run the recipe.")
    offered = {each["version"]: each for each in publisher.restorable()}
    if back:
        earlier = (n for n, each in offered.items() if n < current["version"] and not each["withdrawn"])
        if (number := max(earlier, default=None)) is None:
            raise UserError(f"{recipe.name} has no earlier version in the store to go back to.")
    if number is not None:
        publisher.promote(number)
    history = publisher.history
    assert history.current
    versions = [
        Version(
            each["version"],
            each["time"],
            each["step"],
            {name: overall(name, values) for name, values in each["scores"].items()},
            each["withdrawn"],
            {name: value for name, value in each.items() if name not in _OWN},
        )
        for each in history.versions
        if each["version"] in offered
    ]
    return Versions(history.current["version"], versions, len(history.versions) - len(versions))
