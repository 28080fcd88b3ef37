"""The caption stage. Downstream, its result stands for the scan's."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...configs.errors import SafelightError, some
from ...configs.recipe import Recipe
from ...data import autocaption, caption_rewriting, tags
from ...data.autocaption import NoCaption
from ...data.cache_entries import ScannedImage, scanned_images
from ...data.item_captions import TO_GENERATE
from ...data.scan import table_digests
from ...store.background import in_threads
from ...store.keys import changes, key_of
from ...store.packs import Arrays, ItemCache, ItemReader
from ...store.results import Draft, Result
from ...store.tables import chunks_of, distinct, rows_of, table_bytes
from ...trainer.protocol.requests import CaptionImages, TagImages
from ..engine.caching import CacheRequest
from ..engine.stage import ItemsStage, Work
from ..workers.shards import MakeRequest

_CAPTION_BYTES = 300
_computed = operator.attrgetter("computed")


class CaptionStage(ItemsStage):
    name = task = "caption"
    activity = "captioning"
    _rules: dict[str, Any] | None = None
    _sentences: ItemCache | None = None
    _tags: ItemCache | None = None

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        return recipe.autocaption is not None

    def skip_reason(self) -> str | None:
        if not self.recipe.autocaption:
            return "the items keep their own captions"
        is_needed = self.context.summary.get("uncaptioned") or "caption" in self.context.upstream.lineage
        return None if is_needed else "every image has a caption of its own"

    def prepare(self) -> None:
        settings = self.recipe.autocaption
        assert settings
        rules: dict[str, Any] = {}
        if settings.writes_sentences:
            model: Any = [settings.endpoint, settings.model]
            if not settings.endpoint:
                self._captioner = self.context.vision_model("autocaption.model")
                model = self._captioner.digest
            rules = {
                "version": autocaption.VERSION,
                "captioning model": model,
                "prompt": settings.prompt,
                "max_new_tokens": settings.max_new_tokens,
            }
            self._sentences = ItemCache(self.store, "captions", key_of(rules))
        if settings.tagger:
            self._tagger = self.context.vision_model("autocaption.tagger")
            self._tags = ItemCache(self.store, "captions", key_of([tags.VERSION, self._tagger.digest]))
            rules["tagger"] = self._tags.namespace
            rules |= settings.model_dump(
                mode="json", include={"tag_threshold", "character_threshold", "exclude_tags"}
            )
        if settings.rewrite:  # the cache has the model's own words, so this generates nothing again
            subject = settings.class_word and [self.recipe.captions.trigger, settings.class_word]
            rules["rewrite"] = [caption_rewriting.VERSION, subject]
        self._rules = rules

    def inputs(self) -> dict[str, Any]:
        return {**(self._rules or {}), "items": self.context.summary["files"], **self._sides()}

    def changes_since(self, result: Result) -> list[str]:
        self.prepare()
        given = {name: result.inputs[name] for name in result.inputs.keys() & {"items", "validation"}}
        return changes(result.inputs, (self._rules or {}) | given)

    @property
    def _caches(self) -> list[ItemCache]:
        return [cache for cache in (self._tags, self._sentences) if cache]

    def gc_roots(self) -> list[str]:
        return [cache.prefix for cache in self._caches]

    @functools.cached_property
    def _uncaptioned_items(self) -> pa.Table:
        items = self.context.items()
        return items.filter(pc.match_substring(items["caption"], TO_GENERATE))

    @property
    def uncaptioned(self) -> Iterator[ScannedImage]:
        return scanned_images(self._uncaptioned_items)

    def _request(self, cache: ItemCache) -> CacheRequest:
        """An entry's key is its image's digest; the namespace stands for the model and the prompt."""
        return CacheRequest(self.context, cache, ({each.image: _CAPTION_BYTES} for each in self.uncaptioned))

    def estimate(self) -> Work:
        return max((self._request(cache).estimate() for cache in self._caches), key=_computed)

    def _text(self, cache: ItemCache, entry: Arrays) -> str:
        settings = self.recipe.autocaption
        assert settings
        if cache is self._tags:
            return tags.caption_of_tags(entry, settings)
        text = autocaption.from_entry(entry)
        if settings.rewrite:
            return caption_rewriting.rewritten(text, self.recipe.captions.trigger, settings.class_word)
        return text

    def generated(self) -> dict[str, str]:
        """The captions that the caches have for these items, by digest. Tags come before sentences."""
        if not self._rules:
            return {}
        found: dict[str, str] | None = None
        for cache in self._caches:
            index = cache.index(self.context.min_generation).select(each.image for each in self.uncaptioned)
            entries = ItemReader(self.store, index).read_many(index["key"].to_pylist())
            texts = ((image, self._text(cache, entry)) for image, entry in entries)
            if found is not None:
                texts = (
                    (image, ", ".join(filter(None, [found[image], text])))
                    for image, text in texts
                    if image in found
                )
            found = dict(texts)
        return found or {}

    def _captioned(self) -> tuple[pa.Table, dict[str, Any]]:
        """The items with the captions that there are, and what that changes in the summary."""
        items, generated = self.context.items(), self.generated()
        rows = rows_of(items, ("image", "caption"))
        captions = (text.replace(TO_GENERATE, generated.get(image, TO_GENERATE)) for image, text in rows)
        items = items.set_column(
            items.column_names.index("caption"), "caption", pa.array(captions, pa.string(), size=len(items))
        )
        lacking = sum(each.image not in generated for each in self.uncaptioned)
        return items, {**table_digests(items, self.recipe), "uncaptioned": lacking}

    def _ask_endpoint(self, cache: ItemCache, images: Iterable[ScannedImage], total: int) -> list[str]:
        """Returns a line for each image that got no caption."""
        from ..workers.endpoint import Endpoint

        settings = self.recipe.autocaption
        assert settings
        sources, batch = self.context.sources(), max(settings.batch_size, settings.concurrency)
        failures, in_a_row = list[str](), 0

        def ask(entry: ScannedImage) -> str | NoCaption:
            try:
                return endpoint.caption(entry.picture(sources))
            except NoCaption as why:
                return why

        def answers() -> Generator[tuple[ScannedImage, str | NoCaption], None, None]:
            for chunk in chunks_of(images):
                with in_threads(ask, chunk, settings.concurrency, self.context.session.end_if_stopped) as own:
                    yield from own

        with contextlib.closing(Endpoint(settings)) as endpoint, cache.writer(batch) as writer:
            endpoint.choose_model()
            with contextlib.closing(answers()) as coming:
                for done, (entry, answer) in enumerate(coming, 1):
                    if isinstance(answer, str):
                        writer.add(entry.image, autocaption.as_entry(answer), entry.image)
                    else:
                        failures.append(f"{entry.path}: the endpoint {answer}")
                    self.context.progress(done, total)
                    in_a_row = 0 if isinstance(answer, str) else in_a_row + 1
                    if in_a_row >= batch > 1:  # so the fault is not with these images
                        break
        return sorted(failures)

    def _fill(self, cache: ItemCache, missing: list[str]) -> None:
        assert self.recipe.autocaption
        wanted = self._uncaptioned_items.filter(pc.field("image").isin(missing))
        images = scanned_images(distinct(wanted, "image"))
        if cache is self._sentences and self.recipe.autocaption.endpoint:
            failures = self._ask_endpoint(cache, images, len(missing))
        else:
            request: MakeRequest = (
                functools.partial(TagImages, folder=self._tagger.folder)
                if cache is self._tags
                else functools.partial(CaptionImages, folder=self._captioner.folder)
            )
            replies = self.context.encode(
                request, cache, ((each.image, each) for each in images), len(missing)
            )
            failures = [line for reply in replies for line in reply or ()]
        if failures:
            raise SafelightError(
                "autocaption: these got no caption. Those that did are kept; run again, or give these a .txt "
                "file.\n  " + some(failures, 20, "\n  ")
            )

    def build(self, draft: Draft) -> Work:
        works = [self._request(c).reader(functools.partial(self._fill, c), draft)[0] for c in self._caches]
        items, draft.info["summary"] = self._captioned()
        if self._tags:
            generated = self.generated()
            if bare := [each.path for each in self.uncaptioned if not generated[each.image]]:
                draft.info["notes"] = [
                    f"No tag is sure enough for {some(bare)}. Lower autocaption.tag_threshold."
                ]
        draft.info["entries"] = sorted(draft.entries)
        (draft.folder / "items.arrow").write_bytes(table_bytes(items))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(self.context.table("scan", "problems")))
        return max(works, key=_computed)

    def outputs(self, result: Result | None) -> dict[str, Any]:
        manifest, unsaved = result and result.manifest, {}
        if result:
            summary = result.info["summary"]
        else:
            unsaved["scan/items"], summary = self._captioned()
            unsaved["scan/problems"] = self.context.table("scan", "problems")
        lineage = {**self.context.upstream.lineage, "scan": manifest, "caption": manifest}
        return {"summary": self.context.summary | summary, "unsaved": unsaved, "lineage": lineage}
