"""A sweep's variants: every combination of some settings, on one store, and their ranking."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..configs import Recipe, UserError, load_recipe
from ..store.keys import key_of

_LOWER_IS_BETTER = ("validation_loss", "copying", "class_drift")
_MOST_RUNS = 256


class Variant(NamedTuple):
    settings: list[str]
    """What sets it apart."""
    recipe: Recipe
    origin: str
    """The history of the recipe that it varies."""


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
        history = recipe.history and f"{recipe.history} {tag}"
        names = {"name": f"{recipe.name}-{tag}", "history": history, "compare_with": recipe.promoted_name}
        variants.append(
            Variant(
                varied, recipe.model_copy(update={**names, "export": export}), recipe.history or recipe.name
            )
        )
    return variants


def ranking_key(run: dict[str, Any], score: str) -> tuple[bool, bool, float]:
    sign = 1 if score in _LOWER_IS_BETTER else -1
    return run["status"] != "done", score not in run["scores"], sign * run["scores"].get(score, 0)
