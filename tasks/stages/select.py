"""The select stage, for a filter of the user's own. Downstream, its result stands for the scan's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...configs.errors import UserError, some
from ...data.item_captions import TO_GENERATE
from ...data.readers.source import Blob
from ...data.scan import table_digests
from ...store.results import Draft, Result
from ...store.tables import table_bytes
from ..engine.context import StageContext
from ..engine.stage import ItemsStage, Work
from .scan import check_tokens

_COLUMNS = {"caption": "caption", "original_width": "width", "original_height": "height", "image": "digest"}


def items_table(context: StageContext) -> pa.Table:
    """The items as users see them, without class images. One inside an archive has no location."""
    items, sources = context.items(), context.sources()
    items = items.filter([not is_class for is_class in items["is_class"].to_pylist()])
    blobs = zip(items["dataset"].to_pylist(), map(Blob.decode, items["image_blob"].to_pylist()), strict=True)
    locations = [
        None if blob.size >= 0 or sources[index].zip_member(blob) else sources[index].location(blob)
        for index, blob in blobs
    ]
    columns = {
        "dataset": items["dataset"],
        "path": items["path"],
        "location": pa.array(locations, pa.string()),
    }
    columns |= {shown: items[name] for name, shown in _COLUMNS.items()}
    return pa.table(columns | {"caption": pc.replace_substring(items["caption"], TO_GENERATE, "")})


class SelectStage(ItemsStage):
    name = task = "select"

    def __init__(self, context: StageContext, paths: Iterable[str] | pa.Table) -> None:
        super().__init__(context)
        self._columns = ["dataset", "path"] if "dataset" in getattr(paths, "column_names", ()) else ["path"]
        try:
            if isinstance(paths, str):
                raise TypeError
            if not isinstance(paths, pa.Table):
                paths = pa.table({"path": pa.array(paths, pa.string())})
            self._wanted = set(self._rows(paths))
        except (TypeError, KeyError, pa.ArrowException):
            raise UserError(
                "select: paths should be a list of texts, or rows of `read_items`' table."
            ) from None

    def _rows(self, table: pa.Table) -> list[tuple]:
        return list(zip(*(table[name].to_pylist() for name in self._columns), strict=True))

    def prepare(self) -> None:
        items = self.context.items()
        rows, classes = self._rows(items), items["is_class"].to_pylist()
        if unknown := self._wanted - {
            row for row, is_class in zip(rows, classes, strict=True) if not is_class
        }:
            listed = some(sorted(str(row[-1]) for row in unknown), 3)
            raise UserError(f"select: the items have no {listed}. Use the `path` column of `read_items`.")
        if not self._wanted:
            raise UserError("select: no path was given, so nothing would be trained. Loosen the filter.")
        self._items = items.filter(
            [keep or row in self._wanted for row, keep in zip(rows, classes, strict=True)]
        )
        check_tokens(self.recipe, lambda: self._items)
        digests = table_digests(self._items, self.recipe)
        self._summary = {**self.context.summary, "items": len(self._items), **digests}

    def inputs(self) -> dict[str, Any]:
        return {"scan": self.context.summary["files"], "files": self._summary["files"], **self._sides()}

    def estimate(self) -> Work:
        return Work(len(self._items), 0, f"{len(self._items):,} of {self.context.summary['items']:,} items")

    def build(self, draft: Draft) -> Work:
        (draft.folder / "items.arrow").write_bytes(table_bytes(self._items))
        (draft.folder / "problems.arrow").write_bytes(table_bytes(self.context.table("scan", "problems")))
        return self.estimate()

    def outputs(self, result: Result | None) -> dict[str, Any]:
        return {"summary": self._summary}
