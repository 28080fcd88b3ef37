"""The flags and masks of a recipe's last runs, for the images that are still the same.

One edited caption outdates the whole curate stage. Whoever mends the flagged images still needs the rest.
"""

from __future__ import annotations

from collections import defaultdict

from ...data.curation.findings import Flag
from ...data.curation.masks import GENERATED
from ...data.items import Item
from ...store.tables import rows_of
from ...tasks.engine.context import StageContext
from ...tasks.run_images import stored_table


class EarlierLooks:
    def __init__(self, context: StageContext) -> None:
        """It has only what the recipe asks for, and the context lacks."""
        self._context = context
        self._flags: dict[tuple[int, str], list[Flag]] = defaultdict(list)
        self._judged: dict[tuple[int, str], tuple[str, str]] = {}
        self._masks: dict[str, tuple[str, str]] = {}
        if context.recipe.curate and not context.has("curate"):
            for flag in self._rows("curate", "flags", *Flag._fields):
                self._flags[flag[:2]].append(Flag(*flag))
            for name in ("items", "dropped"):
                rows = self._rows("curate", name, "dataset", "path", "image", "caption")
                self._judged |= {row[:2]: row[2:] for row in rows if row[:2] in self._flags}
        if context.recipe.automask and not context.has("mask"):
            rows = self._rows("mask", "items", "image", "mask", "mask_blob")
            self._masks = {image: (mask, blob) for image, mask, blob in rows if blob.startswith(GENERATED)}

    def _rows(self, stage: str, name: str, *columns: str) -> list[tuple]:
        runs = self._context.session.journal.earlier()
        entry = next((stages[stage] for stages in runs if stage in stages and stages[stage].done), None)
        table = stored_table(self._context.store, stage, entry.key, f"{name}.arrow") if entry else None
        return [] if table is None else list(rows_of(table, columns))

    def flags(self, item: Item) -> list[Flag]:
        image, caption = self._judged.get(place := (item.dataset, item.path), ("", ""))
        if image != item.image:
            return []
        return [flag for flag in self._flags[place] if flag.flag == "stranger" or caption == item.caption]

    def masked(self, item: Item) -> Item:
        if item.mask or item.image not in self._masks:
            return item
        mask, blob = self._masks[item.image]
        return item._replace(mask=mask, mask_blob=blob)
