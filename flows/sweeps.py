"""A sweep's variants: every combination of some settings, on one store."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..configs import Recipe, UserError, load_recipe
from ..store.keys import key_of
from ..store.promotions import Promotions, history_name
from ..store.results import Store

_MOST_RUNS = 256


class Variant(NamedTuple):
    settings: list[str]
    """What sets it apart."""
    recipe: Recipe
    origin: str
    """The history of the recipe that it varies."""
    released_name: str
    """What releases 0.1 and 0.2 called its files."""
    overrides: Sequence[str]

    def in_store(self, store: Store) -> Recipe:
        """One that an earlier release has published keeps its files' names, and so stays cached."""
        recipe, name = self.recipe, self.released_name
        old = recipe.model_copy(
            update={"name": name, "history": None if recipe.history == name else recipe.history}
        )
        current = Promotions(store, history_name(store, old)).current
        return old if current and f"{name}.md" in current.get("files", [f"{name}.md"]) else recipe


def split_values(text: str) -> list[str]:
    """Split at commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return list(dict.fromkeys(value.strip() for value in values))


def _name(recipe: Recipe, varied: Sequence[str], tag: str) -> str:
    """As in `dog-learning_rate_1e-4-rank_8`. One that had to be cut or tidied ends in the tag."""
    parts = (setting.partition("=") for setting in varied)
    told = "-".join(f"{name.strip().rpartition('.')[2]}_{value}" for name, _, value in parts)
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", told).strip("_.")[:60]
    name = f"{recipe.name}-{plain}" if plain == told else f"{recipe.name}-{plain}-{tag}"
    return name if len(name.encode()) <= 200 else f"{recipe.name[:40]}-{plain[:20]}-{tag}"


def variants_of(location: str, overrides: Sequence[str]) -> list[Variant]:
    """All are checked before any runs."""
    assignments = (override.partition("=") for override in overrides)
    choices = [[name + sign + value for value in split_values(text)] for name, sign, text in assignments]
    combinations = list(itertools.islice(itertools.product(*choices), _MOST_RUNS + 1))
    if not 1 < len(combinations) <= _MOST_RUNS:
        raise UserError(
            f"A sweep has 2 to {_MOST_RUNS} runs. "
            "List values with commas: --set train.learning_rate=1e-4,3e-4"
        )
    variants = []
    for chosen in combinations:
        recipe, tag = load_recipe(location, chosen), key_of(chosen)[:6]
        # Each has a name and a folder of its own, so that none replaces what the recipe has published.
        export = recipe.export.model_copy(
            update={"to": f"{recipe.export.to}/sweep/{tag}", "side_copy_of": None}
        )
        varied = [setting for setting, among in zip(chosen, choices, strict=True) if len(among) > 1]
        history, name = (
            f"{recipe.history} {tag}" if recipe.history else f"{recipe.name}-{tag}",
            _name(recipe, varied, tag),
        )
        names = {"name": name, "history": history, "compare_with": recipe.promoted_name}
        own = recipe.model_copy(update={**names, "export": export})
        variants.append(Variant(varied, own, recipe.history or recipe.name, f"{recipe.name}-{tag}", chosen))
    return variants
