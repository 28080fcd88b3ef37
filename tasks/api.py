"""The public tasks. Each takes a recipe and references, and returns a reference.

`recipe` is a location or a `Recipe`. A reference may also be given as its JSON, parsed or not.
`force=True` runs a stage even if its result is in the store.
"""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from .engine.context import StageContext
from .engine.references import Reference, ReferenceLike
from .engine.wrapper import RecipeLike, run_in_task, session_for, stage_task
from .stages.select import items_table


@stage_task("priors", "gpu")
def priors(recipe: RecipeLike, *, force: bool = False) -> Reference:
    """Generate the class images of prior preservation."""
    return run_in_task("priors", recipe, [], force)


@stage_task("scan", "cpu")
def scan(recipe: RecipeLike, priors: ReferenceLike | None = None, *, force: bool = False) -> Reference:
    """List, decode and hash the datasets' images, and read their captions."""
    return run_in_task("scan", recipe, [priors] if priors else [], force)


@stage_task("caption", "gpu")
def caption(recipe: RecipeLike, items: ReferenceLike, *, force: bool = False) -> Reference:
    """Generate the captions that items lack, if the recipe has `[autocaption]`."""
    return run_in_task("caption", recipe, [items], force)


@stage_task("curate", "gpu")
def curate(recipe: RecipeLike, items: ReferenceLike, *, force: bool = False) -> Reference:
    """Flag strangers and captions that do not fit, if the recipe has `[curate]`, and drop those it names."""
    return run_in_task("curate", recipe, [items], force)


@stage_task("mask", "gpu")
def mask(recipe: RecipeLike, items: ReferenceLike, *, force: bool = False) -> Reference:
    """Generate the loss masks that items lack, if the recipe has `[automask]`."""
    return run_in_task("mask", recipe, [items], force)


@stage_task("select", "cpu")
def select(recipe: RecipeLike, items: ReferenceLike, paths: Iterable[str] | pa.Table) -> Reference:
    """Keep the items with these paths, or these rows of `read_items`' table. Class images always stay."""
    return run_in_task("select", recipe, [items], False, paths=paths)


@stage_task("bucket", "cpu")
def bucket(recipe: RecipeLike, items: ReferenceLike, *, force: bool = False) -> Reference:
    """Choose each image's aspect-ratio bucket and crop."""
    return run_in_task("bucket", recipe, [items], force)


@stage_task("latents", "gpu")
def cache_latents(recipe: RecipeLike, buckets: ReferenceLike, *, force: bool = False) -> Reference:
    """Encode the crops that the latent cache lacks."""
    return run_in_task("latents", recipe, [buckets], force)


@stage_task("text", "gpu")
def cache_text(recipe: RecipeLike, items: ReferenceLike, *, force: bool = False) -> Reference:
    """Encode the captions that the text cache lacks."""
    return run_in_task("text", recipe, [items], force)


@stage_task("train", "gpu")
def train(
    recipe: RecipeLike, latents: ReferenceLike, text: ReferenceLike, *, force: bool = False
) -> Reference:
    """Train, resuming from the latest checkpoint if there is one."""
    return run_in_task("train", recipe, [latents, text], force)


@stage_task("evaluate", "gpu")
def evaluate(recipe: RecipeLike, model: ReferenceLike, *, force: bool = False) -> Reference:
    """Sample and score each kept checkpoint, and judge the gates. The reference has the `evaluation`."""
    return run_in_task("evaluate", recipe, [model], force)


@stage_task("export", "gpu")
def export(
    recipe: RecipeLike, model: ReferenceLike, evaluation: ReferenceLike, *, force: bool = False
) -> Reference:
    """Write, verify and publish the files, unless a gate fails: then raise `GateFailed`."""
    return run_in_task("export", recipe, [model, evaluation], force)


def read_items(recipe: RecipeLike, items: ReferenceLike) -> pa.Table:
    """The items as a table: `dataset`, `path`, `location`, `caption`, `width`, `height` and `digest`."""
    with session_for(recipe) as session:
        return items_table(StageContext.of(session, "select", [items]))
