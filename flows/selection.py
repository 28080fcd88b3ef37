"""Walking the graph: its stages and edges, and the part of it that `--until` and `--only` choose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

from ..configs import Recipe, UserError
from ..models.scorers import check_model_type
from ..tasks.evaluation.prompts import check_guides
from ..tasks.stages import STAGES
from .pipeline import pipeline


def walk(recipe: Recipe, visit: Callable[[str, Sequence[Any]], Any]) -> dict[str, Any]:
    """Call `visit(stage, inputs)` in place of each task. Returns each stage's output, in their order."""
    outputs: dict[str, Any] = {}

    def call(stage: str, _: Recipe, *inputs: Any) -> Any:
        outputs[stage] = visit(stage, inputs)
        return outputs[stage]

    stand_ins = {stage.task: functools.partial(call, name) for name, stage in STAGES.items()}
    pipeline(recipe, SimpleNamespace(**stand_ins))
    return outputs


def ancestry(recipe: Recipe) -> dict[str, set[str]]:
    """For each stage in order, itself and all stages upstream of it."""
    return walk(recipe, lambda stage, inputs: {stage}.union(*inputs))


def listed_stages(recipe: Recipe) -> list[str]:
    """The stages that an outcome lists: not the optional ones that the recipe does not ask for."""
    return [name for name in ancestry(recipe) if STAGES[name].is_listed(recipe)]


def chosen_stages(
    recipe: Recipe, until: str | None = None, only: str | None = None, force: Collection[str] = ()
) -> list[str]:
    """Check the flags, and return the stages to go through. With `only`, all but the last must be cached."""
    upstream, listed = ancestry(recipe), listed_stages(recipe)
    for flag, name in (("--until", until), ("--only", only), *(("--force", name) for name in force)):
        if name not in (None, "caption", "curate", "mask", *listed):
            raise UserError(f"{flag}: this recipe has no stage {name!r}. Choose from {', '.join(listed)}.")
    if until and only:
        raise UserError("--until and --only cannot go together. Keep one.")
    names = list(upstream)
    chosen = (
        [n for n in names if n in upstream[only]] if only else names[: names.index(until or names[-1]) + 1]
    )
    if idle := [name for name in force if name not in ([only] if only else chosen)]:
        raise UserError(
            f"--force {idle[0]}: that stage is not among those to run. Remove the one or the other flag."
        )
    check_guides(recipe)
    for setting, location in recipe.vision_models.items():
        check_model_type(location, setting)
    return chosen
