"""The curate stage: it flags strangers and captions that do not fit, and drops them if asked."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...configs.errors import UserError, counted, some
from ...configs.recipe import Recipe
from ...data import images
from ...data.cache_entries import scanned_images
from ...data.curation import findings
from ...data.curation.classes import class_prompts
from ...data.curation.findings import Curator, Findings, Flag, shown_text, text_key
from ...data.dataset import MOST_SOURCES, is_held_out
from ...data.scan import table_digests
from ...store.keys import changes, key_of
from ...store.packs import ItemCache, ItemReader
from ...store.results import Draft, Result
from ...store.tables import rows_of, table_bytes, table_of
from ...trainer.protocol.requests import EmbedItems, TextEntry
from ..engine.caching import CacheRequest
from ..engine.stage import ItemsStage, Work
from .scan import check_tokens

_VECTOR_BYTES = 1536
_NOTED = 8


class CurateStage(ItemsStage):
    name = task = "curate"
    activity = "curating"

    @staticmethod
    def is_listed(recipe: Recipe) -> bool:
        return recipe.curate is not None

    def skip_reason(self) -> str | None:
        return None if self.recipe.curate else "the recipe has no [curate]"

    @property
    def _drop(self) -> list[str]:
        assert self.recipe.curate
        return sorted(set(self.recipe.curate.drop))

    def prepare(self) -> None:
        self._model, self._classes_key = self.context.vision_model("curate.model"), key_of(class_prompts())
        self._cache = ItemCache(self.store, self.name, key_of([images.VERSION, self._model.digest]))

    def _rules(self) -> dict[str, Any]:
        return {
            "version": [findings.VERSION, self._classes_key],
            "curating model": self._cache.namespace,
            "drop": self._drop,
            "trigger": self.recipe.captions.trigger,
        }

    def inputs(self) -> dict[str, Any]:
        return {**self._rules(), **self._items_inputs()}

    def changes_since(self, result: Result) -> list[str]:
        self.prepare()
        return changes(result.inputs, result.inputs | self._rules())

    def gc_roots(self) -> list[str]:
        return [self._cache.prefix]

    def _pairs(self) -> Iterator[tuple[str, str]]:
        """Each image's digest, and what the model reads of its caption."""
        for image, caption in rows_of(self._own_items(), ("image", "caption")):
            yield image, shown_text(caption, self.recipe.captions.trigger)

    def _request(self) -> CacheRequest:
        keys = ([image, text_key(text)] if text else [image] for image, text in self._pairs())
        return CacheRequest(self.context, self._cache, (dict.fromkeys(own, _VECTOR_BYTES) for own in keys))

    def estimate(self) -> Work:
        return self._request().estimate()

    def _entries(self, missing: set[str]) -> Iterator[tuple[str, Any]]:
        if self._classes_key in missing:
            yield self._classes_key, None
        for each in scanned_images(self._own_items()):
            if each.image in missing:
                missing.remove(each.image)
                yield each.image, each
        sources: dict[str, set[str]] = {}
        for image, text in self._pairs():
            if text_key(text) in missing and len(own := sources.setdefault(text, set())) <= MOST_SOURCES:
                own.add(image)
        for text, own in sources.items():
            yield text_key(text), TextEntry(text, " ".join(sorted(own)) if len(own) <= MOST_SOURCES else "")

    def _fill(self, missing: list[str]) -> None:
        request = functools.partial(EmbedItems, folder=self._model.folder)
        self.context.encode(request, self._cache, self._entries(set(missing)), len(missing))

    def _findings(self, reader: ItemReader) -> Findings:
        def vectors(keys: Sequence[str]) -> np.ndarray:
            found = dict(reader.read_many(keys))
            return np.stack([found[key]["vector"] for key in keys], dtype=np.float32)

        classes = reader.read(self._classes_key)["vector"]
        curator = Curator(self.context.items(), self.recipe.captions.trigger, vectors, classes)
        return curator.findings(lambda done, total: self.context.progress(done, total, "comparing"))

    def _set_notes(self, found: Findings) -> list[str]:
        """What a held-out dataset lacks does not matter."""
        trained = (own for index, own in found.notes.items() if not self.recipe.datasets[index].held_out)
        return [note for own in trained for note in own][:_NOTED]

    def _findings_notes(self, found: Findings) -> list[str]:
        notes = self._set_notes(found)
        for flag in list(found.flags.values())[:_NOTED]:
            notes.append(f"{flag.path} {flag.reason}{' (dropped)' if flag.flag in self._drop else ''}")
        if len(found.flags) > _NOTED:
            notes.append(f"and {len(found.flags) - _NOTED:,} more; `safelight inspect` lists them all")
        return notes

    def notes(self, result: Result) -> list[str]:
        details, notes = result.info["details"], result.info["notes"]
        if not (trained := details["flagged"] - details["dropped"]):
            return notes
        command = self.context.session.invocation.command("inspect", "--out", "dataset.html")
        advice = (
            f"{counted(trained, 'flagged image')} will be trained. Look with `{command}`. "
            'Then correct the dataset, or set curate.drop = ["stranger", "mismatch"].'
        )
        return [*notes, advice]

    def _check_rest(self, kept: pa.Table, found: Findings) -> None:
        if (kept["is_class"].to_numpy() | is_held_out(kept, 0)).all():
            flags = [f"{flag.path} {flag.reason}" for flag in found.flags.values()]
            raise UserError(
                "curate.drop would leave no image to train on. Correct the captions, or remove it.\n  "
                + some(flags, 5, "\n  ")
            )
        check_tokens(self.recipe, lambda: kept)

    def build(self, draft: Draft) -> Work:
        if "mask" in self.context.upstream.lineage:
            raise UserError("curate was given the result of mask. Call curate first, and then mask.")
        work, index = self._request().fill_missing(self._fill, draft, shared=[self._classes_key])
        found, items = self._findings(ItemReader(self.store, index)), self.context.items()
        is_dropped = np.zeros(len(items), bool)
        is_dropped[[row for row, flag in found.flags if flag in self._drop]] = True
        dropped, kept, summary = items.filter(is_dropped), items, {}
        if len(dropped):  # otherwise no later key changes
            self._check_rest(kept := items.filter(~is_dropped), found)
            summary = {"items": len(kept), **table_digests(kept, self.recipe)}
        flagged, words = len({row for row, _ in found.flags}), set(found.class_words)
        draft.info.update(summary=summary, sets=self._set_notes(found), notes=self._findings_notes(found))
        tables = {
            "index": index,
            "items": kept,
            "dropped": dropped,
            "flags": table_of(Flag, list(found.flags.values())),
            "problems": self.context.table("scan", "problems"),
        }
        for name, table in tables.items():
            (draft.folder / f"{name}.arrow").write_bytes(table_bytes(table))
        details = {
            "flagged": flagged,
            "dropped": len(dropped),
            "class_word": words.pop() if len(words) == 1 else None,
        }
        remark = f"{work.remark}; {flagged:,} flagged" + (f", {len(dropped):,} dropped" if summary else "")
        return Work(work.computed, work.reused, remark, work.details | details)

    def outputs(self, result: Result | None) -> dict[str, Any]:
        return self.new_items(result, is_open=bool(self._drop))
