"""A scanned dataset, kept in memory to be leafed through."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ...configs import Recipe, UserError
from ...configs.text import composed
from ...data.cache_entries import PixelReader
from ...data.dataset import Example
from ...data.images import BadImage, decode_image, room_to_decode, thumbnail_jpeg
from ...data.readers import read_records
from ...data.readers.source import Blob, Source, is_image
from ...data.scan import sources_of
from ...store.events import Listener
from ...store.folder import Folder
from ...store.keys import digest, digest_lines
from ...tasks.engine.context import StageContext
from ...tasks.engine.session import Session
from ...tasks.stages.scan import ScanStage
from ..places import Places
from ..recipes.editing import left_out
from ..run import stored_runs
from .caption_editing import CaptionFile, Replacement
from .caption_files import NewCaptionFiles, caption_stage
from .earlier_looks import EarlierLooks
from .inspection import described, scanned
from .items import InspectedItem
from .page import marks_of, shown_crop

PAGE_SIZE = 48
_SIDE = 384
FILTERS = {
    "all": "All",
    "stranger": "Strangers",
    "mismatch": "Wrong captions",
    "duplicate": "Duplicates",
    "uncaptioned": "No caption",
    "cropped": "Much cut off",
    "upscaled": "Upscaled",
    "masked": "Masked",
    "validation": "Held out",
    "dropped": "Dropped",
    "class": "Class images",
}
_SPLITS = {"validation": "held out", "dropped": "dropped by curate.drop", "class": "class image"}


@dataclass(frozen=True, slots=True)
class Card:
    id: str
    item: InspectedItem
    example: Example
    marks: dict[str, str]
    """By the filter that each belongs to."""
    caption_file: CaptionFile | None
    """None for an image from a table or an archive."""

    @property
    def place(self) -> tuple[int, str]:
        """As `left_out` has it."""
        return self.item.dataset, composed(self.item.path)

    @property
    def look(self) -> str:
        """Differs whenever its thumbnail does."""
        item, geometry = self.example
        return digest(f"{item.image} {item.mask} {geometry}{item.references}".encode())


@dataclass(frozen=True)
class Page:
    cards: list[Card]
    number: int
    pages: int
    total: int
    digest: str
    """Of all that it shows."""


def stamp_of(recipe: Recipe) -> str:
    """Differs whenever a scan could. It lists the files, and opens none."""
    lines = [recipe.model_dump_json()]
    for source in sources_of(recipe, recipe.prior.path if recipe.prior else None):
        source.check()
        lines += (f"{name} {stat}" for role in source.roots for name, stat in source.files(role).items())
    for run in stored_runs(recipe):
        entries = (run.record.stages.get(name) for name in ("priors", "caption", "curate", "mask"))
        lines += (entry.key for entry in entries if entry and entry.done)
    return digest_lines(sorted(set(lines)))


def _scanned(recipe: Recipe, listener: Listener) -> tuple[ScanStage, StageContext]:
    session = Session(recipe, listener, planning=True)
    session.store.create()  # so that the next scan opens only what is new
    return scanned(session)


class DatasetView:
    def __init__(self, recipe: Recipe, places: Places, stamp: str, listener: Listener) -> None:
        self.recipe, self.places, self.stamp = recipe, places, stamp
        self.refusal: str | None = None
        """Why a run would be refused."""
        try:
            scan, context = _scanned(recipe, listener)
        except UserError as error:  # if it is for want of captions, this is the place to write them
            datasets = tuple(
                each.model_copy(update={"caption": each.caption or ""}) for each in recipe.datasets
            )
            scan, context = _scanned(recipe.model_copy(update={"datasets": datasets}), listener)
            self.refusal = str(error)
        found = described(scan, context, None)
        try:
            scan.check_data()
        except UserError as error:
            self.refusal = str(error).partition("\n")[0] if found.items or found.problems else None
        self.notes, self.problems = [*scan.findings()], found.problems
        self.notes += context.result("curate").info["sets"] if context.has("curate") else []
        self.layouts = found.layouts[: len(recipe.datasets)]
        self.outdated = [
            n for n in ("curate", "mask") if n in context.upstream.lineage and not context.has(n)
        ]
        """The stages that have not seen the images as they are now."""
        self._sources, self._scale = context.sources(), context.model.vae_scale_factor
        self._pixels = PixelReader(context.recipe, self._sources, self._scale)
        self.cards = self._cards(scan, context, found.items)
        self._filtered = {name: [c for c in self.cards.values() if name in c.marks] for name in FILTERS}
        self._filtered["all"] = list(self.cards.values())
        self._filtered["duplicate"].sort(key=lambda card: card.item.duplicate_group or 0)
        self.counts = {name: len(cards) for name, cards in self._filtered.items()}
        self.thumbnail = functools.lru_cache(512)(self._thumbnail)

    def _cards(self, scan: ScanStage, context: StageContext, items: list[InspectedItem]) -> dict[str, Card]:
        generated = caption_stage(scan).generated() if self.recipe.autocaption else {}
        new_files, earlier, cards = NewCaptionFiles(scan, self._sources), EarlierLooks(context), {}
        own_files = [
            _caption_files(source, layout)
            for source, layout in zip(self._sources, self.layouts, strict=False)
        ]
        for shown, (item, geometry) in zip(items, context.dataset(), strict=True):
            name = digest(f"{item.dataset} {item.path} {item.image_blob} {item.image}".encode())[:16]
            if name in cards:  # a smaller size of `buckets.progressive`
                continue
            for flag in earlier.flags(item):
                shown.flags.append(flag.flag)
                shown.reasons.append(flag.reason)
            item, source, file = earlier.masked(item), self._sources[item.dataset], None
            marks = marks_of(shown, item.path in source.dataset.crops)
            if not item.is_class and (new := new_files.name(item.dataset, Blob.decode(item.image_blob))):
                own = own_files[item.dataset].get(item.path, "")
                location = source.roots["data"].location(own or new)
                file = CaptionFile(item.path, location, source.dataset.encoding, generated.get(item.image))
                if item.path not in own_files[item.dataset] and not file.generated:
                    marks["uncaptioned"] = "no caption"
            marks |= {"masked": "masked"} if item.mask else {}
            marks |= {shown.split: _SPLITS[shown.split]} if shown.split in _SPLITS else {}
            cards[name] = Card(name, shown, Example(item, geometry), marks, file)
        return cards

    def card(self, name: str) -> Card:
        if name not in self.cards:
            raise UserError("That image is no longer in the dataset. Reload the page.")
        return self.cards[name]

    def page(self, filter: str = "all", search: str = "", number: int = 1) -> Page:
        """`search` is looked for in paths and captions, whatever the case."""
        cards = self._filtered.get(filter, [])
        if search := search.strip().casefold():
            cards = [card for card in cards if search in f"{card.item.path}\n{card.item.caption}".casefold()]
        pages = max(1, math.ceil(len(cards) / PAGE_SIZE))
        number = min(max(1, number), pages)
        shown = cards[(number - 1) * PAGE_SIZE : number * PAGE_SIZE]
        facts: list[object] = [
            self.counts,
            self.notes,
            self.refusal,
            self.outdated,
            len(self.problems),
            left_out(self.recipe),
        ]
        facts += [(card.id, card.look, card.marks, card.item.caption) for card in shown]
        return Page(shown, number, pages, len(cards), digest_lines(map(ascii, facts)))

    def _thumbnail(self, name: str, masked: bool) -> bytes:
        """A JPEG of the crop that is trained."""
        item, geometry = self.card(name).example
        source = self._sources[item.dataset]
        for each in (item, *item.reference_items()):
            if (blob := Blob.decode(each.image_blob)).root:  # or the recipe allows what lies outside
                self.places.checked(source.location(blob))
        example = Example(item if masked else item._replace(mask=""), geometry)
        return thumbnail_jpeg(shown_crop(self._pixels, example, self._scale), _SIDE)

    @functools.cached_property
    def open_datasets(self) -> list[int]:
        """Those that are plain folders, to which files can be added."""
        folders = (n for n, layout in enumerate(self.layouts) if layout in ("folder", "kohya"))
        return [n for n in folders if not any(".zip/" in name.lower() for name in self._sources[n].files())]

    def replacement(self, find: str, replace: str, *, whole_words: bool) -> Replacement:
        files = (card.caption_file for card in self.cards.values() if card.caption_file)
        return Replacement(files, find, replace, whole_words=whole_words, check=self.places.checked)

    def left_out_thumbnail(self, dataset: int, path: str) -> bytes | None:
        """Of the whole image, if that is a file."""
        if (dataset, path) not in left_out(self.recipe) or not is_image(path):
            return None
        folder, name = Folder.of_file(
            self.places.checked(self._sources[dataset].roots["data"].location(path))
        )
        try:
            with room_to_decode(data := folder.read(name)):
                return thumbnail_jpeg(np.asarray(decode_image(data, "#ffffff")), _SIDE)
        except (OSError, BadImage):
            return None


def _caption_files(source: Source, layout: str) -> dict[str, str]:
    """By the path of each image that has a caption, its file. That is "" if a JSON file may hold it."""
    if layout not in ("folder", "kohya"):
        return {}
    return {
        record.path: record.caption.file if isinstance(record.caption, Blob) else ""
        for record in read_records(source)[1]
        if record.caption or record.sidecar
    }
