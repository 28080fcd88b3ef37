"""The text stage."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ...data.cache_entries import TextKeys
from ...data.dataset import images_of_texts, texts_to_cache, triggered_captions
from ...store.keys import changes
from ...store.packs import ItemCache
from ...store.results import Draft, Result
from ...trainer.protocol.requests import CacheText, TextEntry
from ..engine.caching import CacheStage
from ..engine.context import StageContext
from ..engine.inputs import caption_inputs
from ..engine.stage import Work


def notes_on_cut_captions(context: StageContext) -> list[str]:
    spec = context.model.family.text(context.model, context.recipe)
    texts, shortest = triggered_captions(context.items(), context.recipe), spec.limit - spec.count("")
    long = (text for text in texts if len(text.encode()) >= shortest or context.recipe.method.tokens)
    lost = [count - spec.limit for count in map(spec.count, long) if count > spec.limit]
    if not lost:
        return []
    return [
        f"{len(lost):,} of the captions pass captions.max_tokens = {context.recipe.captions.max_tokens}, "
        f"and lose {sum(lost):,} tokens in all."
    ]


class TextStage(CacheStage):
    name, task = "text", "cache_text"
    reads = ("scan",)

    def skip_reason(self) -> str | None:
        if self.recipe.method.changes_text:
            what = "new tokens" if self.recipe.method.tokens else "the text encoders"
            return f"training {what} changes what captions are encoded to, so a cache would be stale"
        return None if self.recipe.cache.text else "cache.text is off"

    @functools.cached_property
    def _keys(self) -> TextKeys:
        return TextKeys(self.recipe, self.context.model, self.context.digests)

    @property
    def cache(self) -> ItemCache:
        return ItemCache(self.store, self.name, self._keys.namespace)

    def inputs(self) -> dict[str, Any]:
        settings = caption_inputs(self.context, "dropout", "clip_skip")
        if preservation := self.recipe.output_preservation:
            settings["class_word"] = preservation.class_word
        return {**self._keys.rules, **settings, "captions": self.context.summary["captions"]}

    def spelled_inputs(self) -> dict[str, Any]:
        return {**self.inputs(), **self.recipe.captions.keyed("dropout", "clip_skip")}

    def changes_since(self, result: Result) -> list[str]:
        """A cache of more captions than the items have will do."""
        self.prepare()
        inputs = self.inputs()
        if changed := changes(result.inputs, result.inputs | self._keys.rules):
            return changed
        if not changes(result.inputs, inputs):
            return []
        cached = set(self.store.table(result, "index.arrow")["key"].to_pylist())
        return [] if all(cached.issuperset(entry) for entry in self.wanted()) else ["it lacks some captions"]

    def wanted(self) -> Iterator[dict[str, int]]:
        spec = self.context.model.family.text(self.context.model, self.recipe)
        for text in texts_to_cache(self.context.items(), self.recipe):
            yield {self._keys.of(text): spec.length(text) * spec.width * 4}

    def fill(self, missing: list[str]) -> None:
        wanted, items = set(missing), self.context.items()
        sources, texts = images_of_texts(items, self.recipe), texts_to_cache(items, self.recipe)
        keyed = ((self._keys.of(text), TextEntry(text, sources.get(text, ""))) for text in texts)
        self.context.encode(
            CacheText, self._keys.namespace, (entry for entry in keyed if entry[0] in wanted), len(missing)
        )

    def build(self, draft: Draft) -> Work:
        draft.info["notes"] = notes_on_cut_captions(self.context)
        return super().build(draft)
