"""The text stage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow.compute as pc

from ...data.cache_entries import TextKeys
from ...data.captions import cached_variants
from ...data.dataset import examples_of, images_of_texts, texts_to_cache, triggered_captions
from ...store.keys import changes, key_of
from ...store.kinds import ALL_OF
from ...store.packs import ItemCache
from ...store.results import Draft, Result
from ...trainer.protocol.requests import CacheText, LatentEntry, TextEntry
from ..engine.caching import CacheStage
from ..engine.context import StageContext
from ..engine.inputs import caption_inputs
from ..engine.stage import Work
from .bucket import bucket_inputs, bucketing_of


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

    @property
    def _sees_references(self) -> bool:
        return bool(self.recipe.reference_count) and self.context.model.family.text.sees_references

    def _entries(self, sources: Mapping[str, str]) -> Iterator[tuple[str, TextEntry]]:
        """`sources` are those of the texts that stand alone."""
        items, recipe = self.context.items(), self.recipe
        alone = items.filter(pc.equal(items["references"], "")) if self._sees_references else items
        for text in texts_to_cache(alone, recipe):
            yield self._keys.of(text), TextEntry(text, sources.get(text, ""))
        if not self._sees_references:
            return
        # This stage does not wait for the buckets, which are quickly found again.
        for example in examples_of(items, bucketing_of(self.context).views):
            if not (item := example.item).references:
                continue
            texts = {*cached_variants(item.caption, recipe.captions, False)}
            texts.update([""] if recipe.captions.dropout else [])
            source = ALL_OF.join([item.image, *item.references.split()])
            for text, flip in itertools.product(sorted(texts), {False, recipe.buckets.flip}):
                given = self._keys.input_of(text, example, flip)
                seen = [LatentEntry("image", *each, flip) for each in example.references()]
                yield self._keys.of(*given), TextEntry(given.text, source, tuple(seen))

    def inputs(self) -> dict[str, Any]:
        settings = caption_inputs(self.context, "dropout", "clip_skip")
        if preservation := self.recipe.output_preservation:
            settings["class_word"] = preservation.class_word
        if self._sees_references:
            buckets = bucket_inputs(self.context) | self.recipe.buckets.keyed()
            drops = bool(self.recipe.captions.dropout)
            settings["references"] = key_of([self.context.summary.get("instructions"), buckets, drops])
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

    def keyless_details(self) -> dict[str, Any]:
        """Before the model is downloaded: the size of all the captions' encodings."""
        context = self.context
        if context.model.is_fetched or context.summary.get("uncaptioned"):
            return {}
        spec = context.model.family.text(context.model, self.recipe)
        return {"bytes": sum(map(spec.length, texts_to_cache(context.items(), self.recipe))) * spec.width * 4}

    def wanted(self) -> Iterator[dict[str, int]]:
        spec = self.context.model.family.text(self.context.model, self.recipe)
        return ({key: spec.length(entry.text) * spec.width * 4} for key, entry in self._entries({}))

    def fill(self, missing: list[str]) -> None:
        wanted = set(missing)

        def entries() -> Iterator[tuple[str, TextEntry]]:
            for key, entry in self._entries(images_of_texts(self.context.items(), self.recipe)):
                if key in wanted:
                    wanted.remove(key)
                    yield key, entry

        self.context.encode(CacheText, self.cache, entries(), len(missing))

    def build(self, draft: Draft) -> Work:
        draft.info["notes"] = notes_on_cut_captions(self.context)
        return super().build(draft)
