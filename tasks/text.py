"""The text stage."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ..data.corpus import texts_to_cache, triggered_captions
from ..data.entries import TextKeys
from ..store.packs import ItemCache
from ..store.results import Draft
from .cached import CacheStage
from .run import Run
from .stage import Work


def notes_on_cut_captions(run: Run) -> list[str]:
    limit = run.tokenizers.limit
    texts = triggered_captions(run.items, run.recipe)
    long = (text for text in texts if len(text.encode()) >= limit or run.recipe.method.tokens)
    lost = [count - limit for count in map(run.tokenizers.count, long) if count > limit]
    if not lost:
        return []
    return [
        f"{len(lost):,} of the captions pass captions.max_tokens = {run.recipe.captions.max_tokens}, "
        f"and lose {sum(lost):,} tokens in all."
    ]


class TextStage(CacheStage):
    name = "text"
    after = ("scan",)

    def reason_to_skip(self) -> str | None:
        if self.recipe.method.changes_text:
            what = "new tokens" if self.recipe.method.tokens else "the text encoders"
            return f"training {what} changes what captions are encoded to, so a cache would be stale"
        return None if self.recipe.cache.text else "cache.text is off"

    @functools.cached_property
    def _keys(self) -> TextKeys:
        digests = self.run.digests  # first, as it may fetch the model
        return TextKeys(self.recipe, self.run.model, digests)

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, self.name, self._keys.space)

    def inputs(self) -> dict[str, Any]:
        settings = self.recipe.captions.keyed("dropout", "clip_skip")
        return {**self._keys.rules, **settings, "captions": self.run.summary["captions"]}

    def wanted(self) -> Iterator[dict[str, int]]:
        model = self.run.model
        config = model.components[model.family.denoiser].config
        width = config.get("cross_attention_dim") or config["joint_attention_dim"]
        for text in texts_to_cache(self.run.items, self.recipe):
            yield {self._keys.of(text): self.run.tokenizers.length * self._keys.chunks(text) * width * 4}

    def fill(self, missing: list[str]) -> None:
        wanted = set(missing)
        keyed = ((self._keys.of(text), text) for text in texts_to_cache(self.run.items, self.recipe))
        self.run.encode(self._keys.space, (entry for entry in keyed if entry[0] in wanted), len(missing))

    def build(self, draft: Draft) -> Work:
        draft.info["notes"] = notes_on_cut_captions(self.run)
        return super().build(draft)
