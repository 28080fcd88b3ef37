"""The caption stage."""

from __future__ import annotations

from typing import Any, NoReturn

from ...configs.recipe import Recipe
from ..engine.references import Reference
from ..engine.stage import Stage


class CaptionStage(Stage):
    """No recipe can ask for generated captions, so it always passes its items on."""

    name = task = "caption"

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        return False

    def skip_reason(self) -> str:
        return "the items keep their own captions"

    def skipped(self, reason: str) -> Reference:
        return self.context.upstream.model_copy(update={"state": "skipped", "reason": reason})

    def inputs(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError

    estimate = build = inputs
