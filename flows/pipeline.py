"""The pipeline's graph. `finetune` runs it, and `plan`, `--until` and `--only` are derived from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import tasks as public_tasks

if TYPE_CHECKING:
    from ..configs import Recipe
    from ..tasks.engine.references import Reference


def pipeline(recipe: Recipe, tasks: Any = public_tasks) -> Reference:
    """`tasks` is `safelight.tasks`, or a stand-in with its names that traces, plans or leaves out stages."""
    items = tasks.caption(recipe, tasks.scan(recipe, tasks.priors(recipe)))
    items = tasks.mask(recipe, tasks.curate(recipe, items))
    buckets = tasks.bucket(recipe, items)
    latents, text = tasks.cache_latents(recipe, buckets), tasks.cache_text(recipe, items)
    model = tasks.train(recipe, latents, text)
    return tasks.export(recipe, model, tasks.evaluate(recipe, model))
