"""Scanning a recipe's datasets: one row an item, and every problem found."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

import pyarrow as pa

from ..configs.data import Dataset
from ..configs.errors import UserError, some
from ..configs.recipe import Recipe
from ..store.forgotten import forgotten_images
from ..store.keys import digest_lines, key_of
from ..store.results import Store
from . import images
from .dataset import falls_in, is_held_out
from .duplicates import near_duplicates
from .item_captions import TO_GENERATE
from .items import Item, ItemMaker, Problem, blobs_of, chosen_records, item_fields
from .readers import read_records
from .readers.source import Source
from .scan_cache import ScanCache, forget_signatures, read_memo, scan_cache_name, write_memo

VERSION = 1
_READING = 2  # raise it when the same files can give other items, so that the listings alone are not trusted
_DISTRUSTED = "distrusted"
_TYPES = {int: pa.int64(), str: pa.string(), bool: pa.bool_()}


def table_of(kind: type[NamedTuple], rows: Sequence[Any]) -> pa.Table:
    hints = get_type_hints(kind)
    columns = zip(*rows, strict=True) if rows else [()] * len(hints)
    return pa.table(
        {
            name: pa.array(column, _TYPES[hint])
            for (name, hint), column in zip(hints.items(), columns, strict=True)
        }
    )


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


def items_of(table: pa.Table) -> list[Item]:
    return list(map(Item, *(column.to_pylist() for column in table.select(item_fields(table)).columns)))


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

    def scan(self, progress: Callable[[int, int], None]) -> ScanResult:
        items: list[Item] = []
        problems: list[Problem] = []
        datasets, opened, signatures = [], 0, dict[str, bytes]()
        for index, source in enumerate(self._sources):
            layout, maker, read = self._scan_source(index, source, progress, signatures)
            skipped = [f"{problem.path} {problem.message}" for problem in maker.problems if problem.skipped]
            counts = {
                "layout": layout,
                "items": len(maker.items),
                "skipped": len(skipped),
                "why": skipped[:20],
            }
            datasets.append(counts | {"notes": source.notes, "offers": source.offers})
            items += maker.items
            problems += maker.problems + maker.forgotten
            opened += read
        problems += _duplicates(items)
        table, groups = table_of(Item, items), near_duplicates(signatures)
        if _decides_sides(self._recipe):
            table = table.append_column("held_out", pa.array(_sides(items, groups, self._recipe), pa.bool_()))
        summary: dict[str, Any] = {
            "datasets": datasets,
            "items": len(items),
            "rules": self._rules,
            "forgotten": len(self._forgotten),
            "trigger": self._recipe.captions.trigger
            if any("trigger" in s.offers for s in self._sources)
            else None,
            "uncaptioned": sum(TO_GENERATE in i.caption for i in items) if self._recipe.autocaption else 0,
            **digests_of(items, problems, _moved(table, self._recipe.validation.share)),
        }
        if self._recipe.reference_count:
            summary["most references"] = max((len(item.references.split()) for item in items), default=0)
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
        return ScanResult(summary, table, table_of(Problem, problems), opened, groups)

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

    def _scan_source(
        self, index: int, source: Source, progress: Callable[[int, int], None], signatures: dict[str, bytes]
    ) -> tuple[str, ItemMaker, int]:
        layout, found = read_records(source)
        records, max_pixels = chosen_records(source, found, self._recipe), self._recipe.scan.max_pixels
        cache = ScanCache(
            source, self._store.folder, max_pixels, self._distrusted, self._forgotten, self._compare_all
        )
        if self._force:
            cache.clear()
        try:
            opened = cache.refresh(list(blobs_of(records)), progress)
        finally:
            if self._store.exists:  # also when interrupted, so that the next scan resumes from here
                cache.save()
                if (now := forgotten_images(self._store)) != self._forgotten:  # `forget` waits for no plan
                    forget_signatures(self._store.folder, now)
        changed = {
            record.path for record in records if opened and any(b in opened for b, _ in blobs_of([record]))
        }
        maker = ItemMaker(index, source, cache, self._recipe, self._forgotten)
        maker.add_all(records)
        if not source.is_class:
            signatures.update(maker.signatures)
        return layout, maker, sum(item.path in changed for item in maker.items)


def _duplicates(items: Iterable[Item]) -> list[Problem]:
    first: dict[str, Item] = {}
    message = "is an exact duplicate of {}; both are trained"
    return [
        Problem(item.dataset, item.path, message.format(first[item.image].path), False)
        for item in items
        if first.setdefault(item.image, item) is not item
    ]


def _near_duplicate_notes(items: Sequence[Item], groups: list[list[str]], recipe: Recipe) -> list[str]:
    if not groups:
        return []
    paths = {item.origin: item.path for item in reversed(items)}
    shown = [some([paths[image] for image in group], 3, " ≈ ") for group in groups]
    note = f"Near-duplicates: {some(shown, 3, '; ')}. `safelight inspect --out FILE` shows them."
    if recipe.validation.share and not recipe.validation.group_duplicates:
        note += " Set validation.group_duplicates = true to keep each group on one side of the split."
    return [note]


def _sides(items: Sequence[Item], groups: list[list[str]], recipe: Recipe) -> list[bool]:
    """Whether each item is held out. A new copy never moves an image that was trained on to validation."""
    whole = {item.origin for item in items if not item.is_class and recipe.datasets[item.dataset].held_out}
    held_out = whole | {item.origin for item in items if falls_in(recipe.validation.share, item.origin)}
    if recipe.validation.group_duplicates:
        for group in groups:
            if not whole.isdisjoint(group):
                held_out.update(group)
            elif not held_out.issuperset(group):
                held_out.difference_update(group)
    return [not item.is_class and item.origin in held_out for item in items]


def _moved(items: pa.Table, share: float) -> list[str]:
    """The images that are not on the side that `share` alone gives them."""
    if "held_out" not in items.column_names:
        return []
    by_share = is_held_out(items.drop_columns("held_out"), share)
    return sorted(set(items["image"].filter(pa.array(by_share != is_held_out(items, share))).to_pylist()))


def table_digests(items: pa.Table, recipe: Recipe) -> dict[str, str]:
    return digests_of(items_of(items), [], _moved(items, recipe.validation.share))


def digests_of(
    items: Sequence[Item], problems: Sequence[Problem], moved: Sequence[str] = ()
) -> dict[str, str]:
    """Each later stage is keyed on the one that covers what it reads, and no more."""
    pictures = [
        f"{item.image} {item.control} {item.control_orientation} {item.mask} {item.mask_orientation}"
        + (item.references and f" {item.references}")
        for item in items
    ]
    rows = (item if item.references else item[:-2] for item in items)  # as release 0.2 had them
    captions = [f"{item.is_class:d} {item.caption}" for item in items]
    pairs = (f"{p} {item.repeats} {c}" for item, p, c in zip(items, pictures, captions, strict=True))
    edits = {f"{item.image} {item.references} {item.caption}" for item in items if item.references}
    return {
        "files": digest_lines(json.dumps(row) for row in itertools.chain(rows, problems, moved)),
        "images": digest_lines(sorted({item.image for item in items})),
        "pictures": digest_lines(sorted(set(pictures))),
        "captions": digest_lines(sorted(set(captions))),
        "pairs": digest_lines([*sorted(pairs), *moved]),
        **({"instructions": digest_lines(sorted(edits))} if edits else {}),
    }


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
