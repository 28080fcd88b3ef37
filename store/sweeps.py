"""Which names are the variants of a sweep. Each has only one run, so for `gc` they age as a group."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .keys import key_of
from .results import Store, new_generation


class _Sweep(NamedTuple):
    generation: str
    recipe: str
    variants: list[str]


def note_sweep(store: Store, recipe: str, variants: Sequence[str]) -> None:
    """A sweep that is run again replaces its own record, and so pushes out no other."""
    sweep = _Sweep(new_generation(), recipe, sorted(variants))
    store.folder.write(f"sweeps/{key_of(sweep[1:])}.json", json.dumps(sweep._asdict()).encode())


def _sweeps(store: Store) -> Iterator[tuple[_Sweep, str, float]]:
    """Each readable record, with its file's name and time."""
    for file, stat in store.folder.walk("sweeps").items():
        try:
            sweep = _Sweep(**json.loads(store.folder.read(file)))
        except (FileNotFoundError, ValueError, TypeError):
            continue  # its variants then count as recipes, and stay
        if file == f"sweeps/{key_of(sweep[1:])}.json":
            yield sweep, file, stat.modified


def last_sweep(store: Store, recipe: str) -> list[str]:
    """The variants of the recipe's latest sweep."""
    own = [sweep for sweep, _, _ in _sweeps(store) if sweep.recipe == recipe]
    return max(own).variants if own else []


def old_sweeps(store: Store, keep: int, recent: float) -> tuple[set[str], set[str]]:
    """The records of sweeps before each recipe's last `keep`, and the variants that only those have.

    A sweep that has run since the time `recent` is not old.
    """
    records: set[str] = set()
    old: set[str] = set()
    kept: set[str] = set()
    seen: Counter[str] = Counter()
    for sweep, file, modified in sorted(_sweeps(store), reverse=True):
        seen[sweep.recipe] += 1
        if seen[sweep.recipe] <= keep or modified > recent:
            kept.update(sweep.variants)
        else:
            records.add(file)
            old.update(sweep.variants)
    return records, old - kept
