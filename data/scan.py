"""Scanning a recipe's datasets: one row an item, and every problem found."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..configs.data import Dataset
from ..configs.errors import UserError, some
from ..configs.recipe import Recipe
from ..store.forgotten import forgotten_images
from ..store.keys import digest_lines, key_of
from ..store.results import Store
from ..store.tables import distinct, first_rows, rows_of, table_of
from . import images
from .dataset import falls_in, is_held_out
from .duplicates import Signature, near_duplicates
from .examining import Examiner, Learnt
from .item_captions import TO_GENERATE
from .items import Item, ItemMaker, Problem, blobs_of, chosen_records, item_fields
from .readers import read_records
from .readers.source import Records, Source
from .scan_cache import ScanCache, forget_signatures, read_memo, scan_cache_name, write_memo

VERSION = 1
_READING = 2  # raise it when the same files can give other items, so that the listings alone are not trusted
_DISTRUSTED = "distrusted"
_LINES = pa.schema(
    (name, pa.large_string()) for name in ("images", "pictures", "captions", "pairs", "instructions")
)
Elsewhere = Callable[[int, pa.Table], Generator[list[Learnt], None, None]]
"""An `Examine` on other machines, for the source with that index."""


def sources_of(recipe: Recipe, class_images: str | None) -> list[Source]:
    """The recipe's datasets, then the folder of class images if there is one."""
    sources = [Source(dataset, f"datasets.{index}") for index, dataset in enumerate(recipe.datasets)]
    if recipe.prior and class_images:
        sources.append(
            Source(Dataset(path=class_images, caption=recipe.prior.prompt), "prior", is_class=True)
        )
    return sources


@dataclass(frozen=True)
class ScanResult:
    summary: dict[str, Any]
    """Counts, and the digests that later stages are keyed on. It says nothing of locations."""
    items: pa.Table
    problems: pa.Table
    opened: int
    """The items whose files had to be read."""
    near_duplicates: list[list[str]]
    """The digests in each group."""


def _decides_sides(recipe: Recipe) -> bool:
    groups = (recipe.validation.group_duplicates or recipe.reference_count) and recipe.validation.share
    return bool(groups or any(dataset.held_out for dataset in recipe.datasets))


def scan_rules(recipe: Recipe) -> dict[str, Any]:
    sides = [recipe.validation.share, recipe.validation.group_duplicates]
    return {
        **({"validation": sides} if _decides_sides(recipe) else {}),
        **({"autocaption": True} if recipe.autocaption else {}),
        **({"automask": True} if recipe.automask and any(each.mask for each in recipe.datasets) else {}),
        **({"references": True} if recipe.reference_count else {}),
        "version": VERSION,
        "decoding": images.VERSION,
        "max_pixels": recipe.scan.max_pixels,
        "controls": recipe.method.needs_control,
        "trigger": bool(recipe.captions.trigger),
    }


def items_of(table: pa.Table) -> Iterator[Item]:
    return itertools.starmap(Item, rows_of(table, item_fields(table)))


def _distrusted(store: Store) -> list[str]:
    return json.loads(read_memo(store.folder, _DISTRUSTED) or "[]")


def distrust(store: Store, location: str) -> None:
    """Make the next scan read a file again, though its fingerprint is unchanged."""
    write_memo(store.folder, _DISTRUSTED, json.dumps([*_distrusted(store), location]).encode())


class Scanner:
    def __init__(
        self,
        recipe: Recipe,
        sources: list[Source],
        store: Store,
        *,
        force: bool = False,
        compare_all: bool = False,
    ) -> None:
        """With `force`, nothing is taken from earlier scans. With `compare_all`, images that release 0.1
        scanned are decoded again, so that near-duplicates are found among them too.
        """
        self._compare_all = compare_all or (recipe.validation.group_duplicates and _decides_sides(recipe))
        self._reading = [_READING, recipe.captions.trigger, recipe.captions.keep_separator]
        self._recipe, self._sources, self._store, self._force = recipe, sources, store, force
        for source in sources:
            source.check()
        self._rules, self._distrusted = scan_rules(recipe), _distrusted(store)
        self._forgotten = forgotten_images(store)
        datasets = [(source.is_class, source.dataset.keyed()) for source in sources]
        self._memo = f"scan-{key_of([self._rules, datasets])}"
        self._fingerprint = self._listings_fingerprint()

    def _listings_fingerprint(self) -> str | None:
        listings = [source.files(root) for source in self._sources for root in source.roots]
        if not all(stat.fingerprint for listing in listings for stat in listing.values()):
            return None
        lines = [
            "\0".join(f"{name}\0{listing[name].fingerprint}" for name in sorted(listing))
            for listing in listings
        ]
        return digest_lines([*lines, *images.formats(), *sorted(self._forgotten)])

    @property
    def memos(self) -> list[str]:
        """The files in which this scan is remembered."""
        caches = (scan_cache_name(source, self._recipe.scan.max_pixels) for source in self._sources)
        return [f"memo/{name}" for name in (self._memo, *caches)]

    def unchanged_summary(self) -> dict[str, Any] | None:
        """The last scan's summary, if the listings alone show that it still holds."""
        if self._force or self._distrusted:
            return None
        memo = self._last_scan()
        return memo["summary"] if memo.get("reading") == self._reading else None

    def _last_scan(self) -> dict[str, Any]:
        """Its memo, if it was of these same files."""
        memo = json.loads(read_memo(self._store.folder, self._memo) or "{}")
        return memo if self._fingerprint and memo.get("fingerprint") == self._fingerprint else {}

    def scan(self, progress: Callable[[int, int], None], elsewhere: Elsewhere | None = None) -> ScanResult:
        tables, signatures = [], [table_of(Signature, [])]
        problems: list[Problem] = []
        datasets, opened = [], 0
        for index, source in enumerate(self._sources):
            layout, found = read_records(source)
            records = chosen_records(source, found, self._recipe)
            maker = ItemMaker(index, source, self._recipe, self._forgotten)
            tables.append(maker.items(records, self._files(index, records, progress, elsewhere)))
            skipped = [f"{problem.path} {problem.message}" for problem in maker.problems if problem.skipped]
            figures = {
                "layout": layout,
                "items": len(tables[-1]),
                "skipped": len(skipped),
                "why": skipped[:20],
            }
            datasets.append(figures | {"notes": source.notes, "offers": source.offers})
            problems += maker.problems + maker.forgotten
            opened += maker.opened
            if not source.is_class:
                signatures += maker.signatures
        items = pa.concat_tables(tables).combine_chunks()
        groups = near_duplicates(pa.concat_tables(signatures))
        problems += _duplicates(items)
        if _decides_sides(self._recipe):
            items = items.append_column("held_out", pa.array(_sides(items, groups, self._recipe)))
        lacks_caption = pc.match_substring(items["caption"], TO_GENERATE)
        summary: dict[str, Any] = {
            "datasets": datasets,
            "items": len(items),
            "rules": self._rules,
            "forgotten": len(self._forgotten),
            "trigger": self._recipe.captions.trigger
            if any("trigger" in s.offers for s in self._sources)
            else None,
            "uncaptioned": pc.sum(lacks_caption, min_count=0).as_py() if self._recipe.autocaption else 0,
            **digests_of(items, problems, _moved(items, self._recipe.validation.share)),
        }
        if self._recipe.reference_count:
            counts = (len(references.split()) for (references,) in rows_of(items, ("references",)))
            summary["most references"] = max(counts, default=0)
        summary["notes"] = [*self._corrections(summary), *_near_duplicate_notes(items, groups, self._recipe)]
        if (
            self._store.exists
            and self._fingerprint
            and not any(source.may_change for source in self._sources)
        ):
            memo = {"fingerprint": self._fingerprint, "reading": self._reading, "summary": summary}
            write_memo(self._store.folder, self._memo, json.dumps(memo).encode())
        if self._distrusted:
            self._store.folder.remove(f"memo/{_DISTRUSTED}")
        return ScanResult(summary, items, table_of(Problem, problems), opened, groups)

    def _corrections(self, summary: dict[str, Any]) -> list[str]:
        last = self._last_scan()
        if (
            not last
            or last.get("reading", [0])[0] == _READING
            or last["summary"]["pairs"] == summary["pairs"]
        ):
            return []
        return [
            f"An earlier release misread these same files, as {last['summary']['items']:,} items. They now "
            f"give {summary['items']:,}, with other images or captions, so training starts again."
        ]

    def _files(
        self, index: int, records: Records, progress: Callable[[int, int], None], elsewhere: Elsewhere | None
    ) -> pa.Table:
        source, max_pixels = self._sources[index], self._recipe.scan.max_pixels
        cache = ScanCache(source, self._store.folder, max_pixels, self._distrusted, self._compare_all)
        if self._force:
            cache.clear()

        def examine(listed: pa.Table) -> Generator[list[Learnt], None, None]:
            if elsewhere and len(listed) > self._recipe.cluster.shard_items:
                return elsewhere(index, listed)
            return Examiner(source, max_pixels, self._forgotten, cache.finder()).examine(listed)

        try:
            return cache.refresh(blobs_of(records), examine, progress)
        finally:
            if self._store.exists:  # also when interrupted, so that the next scan resumes from here
                cache.save()
                if (now := forgotten_images(self._store)) != self._forgotten:  # `forget` waits for no plan
                    forget_signatures(self._store.folder, now)


def _duplicates(items: pa.Table) -> list[Problem]:
    first = first_rows(items["image"])
    copies = items.select(["dataset", "path"]).append_column("first", items["path"].take(first))
    rows = rows_of(copies.filter(first != np.arange(len(items))), ("dataset", "path", "first"))
    return [
        Problem(dataset, path, f"is an exact duplicate of {first}; both are trained", False)
        for dataset, path, first in rows
    ]


def _origins(items: pa.Table) -> pa.ChunkedArray:
    """`Item.origin` of each."""
    first_reference = pc.replace_substring_regex(items["references"], " .*", "")
    return pc.if_else(pc.equal(first_reference, ""), items["image"], first_reference)


def _members(items: pa.Table, groups: list[list[str]]) -> dict[str, int]:
    """The first row of each image that is in a group."""
    images = [image for group in groups for image in group]
    return dict(
        zip(images, pc.index_in(pa.array(images, pa.string()), _origins(items)).to_pylist(), strict=True)
    )


def _near_duplicate_notes(items: pa.Table, groups: list[list[str]], recipe: Recipe) -> list[str]:
    if not groups:
        return []
    rows = _members(items, groups)
    shown = [some([items["path"][rows[image]].as_py() for image in group], 3, " ≈ ") for group in groups]
    note = f"Near-duplicates: {some(shown, 3, '; ')}. `safelight inspect --out FILE` shows them."
    if recipe.validation.share and not recipe.validation.group_duplicates:
        note += " Set validation.group_duplicates = true to keep each group on one side of the split."
    return [note]


def _sides(items: pa.Table, groups: list[list[str]], recipe: Recipe) -> np.ndarray:
    """Whether each item is held out. A new copy never moves an image that was trained on to validation."""
    origins, is_own = _origins(items), ~items["is_class"].to_numpy()
    datasets = [index for index, dataset in enumerate(recipe.datasets) if dataset.held_out]
    is_whole = pc.is_in(origins, origins.filter(np.isin(items["dataset"].to_numpy(), datasets))).to_numpy()
    by_share = (
        falls_in(recipe.validation.share, each) for (each,) in rows_of(pa.table([origins], ["of"]), ("of",))
    )
    held_out = is_whole | np.fromiter(by_share, bool)
    if recipe.validation.group_duplicates:
        rows = _members(items, groups)
        for own in ([rows[image] for image in group] for group in groups):
            held_out[own] = is_whole[own].any() or held_out[own].all()
    return is_own & held_out[first_rows(origins)]


def _moved(items: pa.Table, share: float) -> list[str]:
    """The images that are not on the side that `share` alone gives them."""
    if "held_out" not in items.column_names:
        return []
    by_share = is_held_out(items.drop_columns("held_out"), share)
    return sorted(set(items["image"].filter(pa.array(by_share != is_held_out(items, share))).to_pylist()))


def table_digests(items: pa.Table, recipe: Recipe) -> dict[str, str]:
    return digests_of(items, [], _moved(items, recipe.validation.share))


def _lines(item: Item) -> tuple[str, ...]:
    """Its line in each digest that `_LINES` names. Only a pair has an instruction."""
    picture = f"{item.image} {item.control} {item.control_orientation} {item.mask} {item.mask_orientation}"
    caption, instruction = f"{item.is_class:d} {item.caption}", ""
    if item.references:
        picture += f" {item.references}"
        instruction = f"{item.image} {item.references} {item.caption}"
    return item.image, picture, caption, f"{picture} {item.repeats} {caption}", instruction


def digests_of(items: pa.Table, problems: Sequence[Problem], moved: Sequence[str] = ()) -> dict[str, str]:
    """Each later stage is keyed on the one that covers what it reads, and no more."""
    rows = (item if item.references else item[:-2] for item in items_of(items))  # as release 0.2 had them
    found = {"files": digest_lines(json.dumps(row) for row in itertools.chain(rows, problems, moved))}
    lines = table_of(_LINES, map(_lines, items_of(items)))
    for name in _LINES.names:
        own = lines.select([name]).filter(pc.field(name) != "")
        own = (own if name == "pairs" else distinct(own, name)).sort_by(name)
        if len(own) or name != "instructions":
            texts = (line for (line,) in rows_of(own, (name,)))
            found[name] = digest_lines(itertools.chain(texts, moved) if name == "pairs" else texts)
    return found


def _empty(source: Source, layout: str) -> UserError:
    dataset = source.dataset
    no_images = f"the dataset {dataset.path} is empty: no images were found"
    if dataset.include or dataset.exclude:
        what = f"{no_images} that pass include and exclude. Check those."
    elif layout in ("folder", "kohya"):
        what = f"{no_images}. Add some, or correct the path."
    else:
        what = f"the {layout} in {dataset.path} is empty. Fill it, or remove it."
    return UserError(f"{source.setting}.path: {what}")


def refuse_unusable(summary: dict[str, Any], sources: Sequence[Source], recipe: Recipe) -> None:
    """Refuse a dataset that is empty, or too much of which was skipped."""
    for source, found in zip(sources, summary["datasets"], strict=True):
        total = found["items"] + found["skipped"]
        if not total:
            raise _empty(source, found["layout"])
        if not found["items"] or found["skipped"] > recipe.scan.max_skipped * total:
            remedy = "Fix or remove them" + (", or raise scan.max_skipped" if found["items"] else "")
            raise UserError(
                f"{source.setting}: {found['skipped']:,} of the {total:,} items in {source.dataset.path} "
                f"cannot be used. {remedy}.\n`safelight inspect` lists them all.\n  "
                + some(found["why"], 20, "\n  ")
            )
