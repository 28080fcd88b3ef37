"""A dataset's problems, as `init`, `inspect` and the report all count them."""

from __future__ import annotations

import functools
import json
from typing import Any

from ...data.captions import alternatives, triggered
from ...store.keys import key_of
from ..engine.context import StageContext
from ..stages.bucket import bucket_problems

Problem = dict[str, Any]


def _cut_captions(context: StageContext) -> list[Problem]:
    recipe, spec = context.recipe, context.model.family.text(context.model, context.recipe)
    count, shortest = functools.cache(spec.count), 0 if recipe.method.tokens else spec.limit - spec.count("")
    columns = context.items().select(["dataset", "path", "caption", "is_class"]).columns
    found = []
    for dataset, path, caption, is_class in zip(*(column.to_pylist() for column in columns), strict=True):
        texts = [triggered(text, recipe.captions, is_class) for text in alternatives(caption)]
        tokens = max((count(text) for text in texts if len(text.encode()) >= shortest), default=0)
        if (lost := tokens - spec.limit) > 0:
            message = (
                f"has a caption of {tokens} tokens; the last {lost} pass captions.max_tokens and are lost"
            )
            found.append({"dataset": dataset, "path": path, "message": message, "skipped": False})
    return found


def problems_of_stages(context: StageContext) -> list[Problem]:
    has_unfit = not context.has("bucket") or context.result("bucket").info["problems"]
    unfit = bucket_problems(context, context.table("bucket", "problems")) if has_unfit else []
    return context.table("scan", "problems").to_pylist() + unfit


def all_problems(context: StageContext) -> list[Problem]:
    return problems_of_stages(context) + _cut_captions(context)


def worst_problems(context: StageContext, most: int) -> tuple[list[Problem], int]:
    """So many of them, and the number of all. An unchanged run must not tokenize every caption again."""

    def cut() -> str:
        return json.dumps([len(found := _cut_captions(context)), found[:most]])

    inputs = key_of([context.summary["files"], context.result("train").key, most])
    name = f"cut captions of {context.session.history}"
    count, listed = json.loads(context.store.digests.remembered(name, inputs, cut))
    context.store.digests.save()
    others = sorted(problems_of_stages(context), key=lambda problem: not problem["skipped"])
    return (others + listed)[:most], len(others) + count
