"""The caption stage. Downstream, its result stands for the scan's."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...configs.errors import SafelightError, UserError, some
from ...configs.locations import is_hub_id
from ...configs.recipe import Recipe
from ...data import autocaption
from ...data.autocaption import NoCaption, Uncaptioned
from ...data.item_captions import TO_GENERATE
from ...data.scan import table_digests
from ...models.scorers import find_scorer
from ...store.background import in_threads
from ...store.keys import changes, key_of
from ...store.packs import ItemCache, ItemReader
from ...store.results import Draft, Result
from ...store.tables import table_bytes
from ...trainer.protocol.requests import CaptionImages
from ..engine.caching import CacheRequest
from ..engine.context import Pending
from ..engine.references import Reference
from ..engine.stage import Stage, Work

_CAPTION_BYTES = 300


class CaptionStage(Stage):
    name = task = "caption"
    activity = "captioning"
    reads = ("scan",)
    slot = "scan"
    _rules: dict[str, Any] | None = None

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        return recipe.autocaption is not None

    def skip_reason(self) -> str | None:
        if not self.recipe.autocaption:
            return "the items keep their own captions"
        is_needed = self.context.summary.get("uncaptioned") or "caption" in self.context.upstream.lineage
        return None if is_needed else "every image has a caption of its own"

    def skipped(self, reason: str) -> Reference:
        return self.context.upstream.model_copy(update={"state": "skipped", "reason": reason})

    def prepare(self) -> None:
        settings = self.recipe.autocaption
        assert settings
        model: Any = [settings.endpoint, settings.model]
        if not settings.endpoint:
            planning, location = self.context.session.planning, settings.local_model
            found = find_scorer(
                location, "autocaption.model", self.store.digests, None if planning else self.context
            )
            if found.missing and planning and is_hub_id(location):
                raise Pending("the captioning model has yet to be downloaded")
            if found.missing:
                raise UserError(found.missing)
            model, self._folder = found.digest, found.folder
        self._rules = {
            "version": autocaption.VERSION,
            "captioning model": model,
            "prompt": settings.prompt,
            "max_new_tokens": settings.max_new_tokens,
        }
        self._cache = ItemCache(self.store, "captions", key_of(self._rules))

    def inputs(self) -> dict[str, Any]:
        return {**(self._rules or {}), "items": self.context.summary["files"]}

    def changes_since(self, result: Result) -> list[str]:
        self.prepare()
        return changes(result.inputs, result.inputs | (self._rules or {}))

    def gc_roots(self) -> list[str]:
        return [self._cache.prefix]

    @functools.cached_property
    def uncaptioned(self) -> list[Uncaptioned]:
        items = self.context.items()
        rows = items.filter(pc.match_substring(items["caption"], TO_GENERATE)).select(Uncaptioned._fields)
        return list(map(Uncaptioned, *(column.to_pylist() for column in rows.columns)))

    @functools.cached_property
    def _request(self) -> CacheRequest:
        """An entry's key is its image's digest; the namespace stands for the model and the prompt."""
        return CacheRequest(
            self.context, self._cache, ({each.image: _CAPTION_BYTES} for each in self.uncaptioned)
        )

    def estimate(self) -> Work:
        return self._request.estimate()

    def generated(self) -> dict[str, str]:
        """The captions that the cache has for these items, by digest."""
        if not self._rules:
            return {}
        index = self._cache.index(self.context.min_generation).select(each.image for each in self.uncaptioned)
        reader = ItemReader(self.store, index)
        return {image: autocaption.from_entry(reader.read(image)) for image in index["key"].to_pylist()}

    def _captioned(self) -> tuple[pa.Table, dict[str, Any]]:
        """The items with the captions that there are, and what that changes in the summary."""
        items, generated = self.context.items(), self.generated()
        rows = zip(items["image"].to_pylist(), items["caption"].to_pylist(), strict=True)
        captions = [text.replace(TO_GENERATE, generated.get(image, TO_GENERATE)) for image, text in rows]
        items = items.set_column(
            items.column_names.index("caption"), "caption", pa.array(captions, pa.string())
        )
        lacking = sum(each.image not in generated for each in self.uncaptioned)
        return items, {**table_digests(items, self.recipe), "uncaptioned": lacking}

    def _ask_endpoint(self, entries: list[Uncaptioned]) -> list[str]:
        """Returns a line for each image that got no caption."""
        from ..workers.endpoint import Endpoint

        settings = self.recipe.autocaption
        assert settings
        sources, batch = self.context.sources(), max(settings.batch_size, settings.concurrency)
        failures, in_a_row = list[str](), 0

        def ask(entry: Uncaptioned) -> str | NoCaption:
            try:
                return endpoint.caption(entry.picture(sources))
            except NoCaption as why:
                return why

        with contextlib.closing(Endpoint(settings)) as endpoint, self._cache.writer(batch) as writer:
            endpoint.choose_model()
            with in_threads(
                ask, entries, settings.concurrency, self.context.session.end_if_stopped
            ) as answers:
                for done, (entry, answer) in enumerate(answers, 1):
                    if isinstance(answer, str):
                        writer.add(entry.image, autocaption.as_entry(answer), entry.image)
                    else:
                        failures.append(f"{entry.path}: the endpoint {answer}")
                    self.context.progress(done, len(entries))
                    in_a_row = 0 if isinstance(answer, str) else in_a_row + 1
                    if in_a_row >= batch > 1:  # so the fault is not with these images
                        break
        return sorted(failures)

    def _fill(self, missing: list[str]) -> None:
        assert self.recipe.autocaption
        known = {each.image: each for each in reversed(self.uncaptioned)}
        entries = {image: known[image] for image in missing}
        if self.recipe.autocaption.endpoint:
            failures = self._ask_endpoint(list(entries.values()))
        else:
            failures = self.context.call(CaptionImages(self._folder, key_of(self._rules), entries))
        if failures:
            raise SafelightError(
                "autocaption: these got no caption. Those that did are kept; run again, or give these a .txt "
                "file.\n  " + some(failures, 20, "\n  ")
            )

    def build(self, draft: Draft) -> Work:
        work, _ = self._request.reader(self._fill, draft)
        items, draft.info["summary"] = self._captioned()
        draft.info["entries"] = sorted(draft.entries)
        (draft.folder / "items.arrow").write_bytes(table_bytes(items))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(self.context.table("scan", "problems")))
        return work

    def outputs(self, result: Result | None) -> dict[str, Any]:
        manifest, unsaved = result and result.manifest, {}
        if result:
            summary = result.info["summary"]
        else:
            unsaved["scan/items"], summary = self._captioned()
            unsaved["scan/problems"] = self.context.table("scan", "problems")
        lineage = {**self.context.upstream.lineage, "scan": manifest, "caption": manifest}
        return {"summary": self.context.summary | summary, "unsaved": unsaved, "lineage": lineage}
