"""An edit's references: pairing them with their targets by name, and the size that each is trained at."""

from __future__ import annotations

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..configs.data import MOST_REFERENCES
from ..configs.errors import UserError, some
from ..configs.text import composed
from .images import Geometry, cover
from .readers.source import Blob, Record, Source, is_image, split_suffix

SHAPE_TOLERANCE = 0.02
_MULTIPLE = 32
_ONLY = -1
_NUMBERED = re.compile(r"(.*)_(\d{1,4})", re.DOTALL)

Numbered = dict[int, list[str]]
"""One target's files in a folder, by the number after their name."""


def _files_by_target(source: Source, root: str, stems: set[str]) -> dict[str, Numbered]:
    """`NAME_1` is a numbered reference of `NAME`, unless a target is itself called that."""
    found: dict[str, Numbered] = defaultdict(lambda: defaultdict(list))
    for name in sorted(filter(is_image, source.files(root))):
        stem = split_suffix(composed(name))[0]
        numbered = None if stem in stems else _NUMBERED.fullmatch(stem)
        found[numbered[1] if numbered else stem][int(numbered[2]) if numbered else _ONLY].append(name)
    return found


def pair_references(source: Source, records: Sequence[Record], chosen: Sequence[Record]) -> None:
    """Give each chosen record its references, or a fault. It needs just the numbers that most have."""
    stems = {id(record): split_suffix(composed(record.path))[0] for record in records if record.image}
    bases = Counter(map(posixpath.basename, stems.values()))

    def names(record: Record) -> list[str]:
        stem = stems[id(record)]
        base = posixpath.basename(stem)  # a flat folder for nested images
        return [stem, stem.removeprefix(source.base), *([base] if bases[base] == 1 else [])]

    known = {name for record in records if record.image for name in names(record)}
    usable = [record for record in chosen if record.image and not record.fault]
    for root in source.reference_roots:
        if source.shares_folder(root):
            raise UserError(
                f"{source.setting}.{root} is the images' own folder, so each would be its own reference. "
                "Give the folder of the images before the edit."
            )
        files, folder = _files_by_target(source, root, known), posixpath.basename(source.roots[root].url)
        found = [next((files[name] for name in names(record) if name in files), {}) for record in usable]
        counts = Counter(number for own in found for number in own)
        numbers = sorted(n for n, count in counts.items() if 2 * count >= max(counts.values())) or [_ONLY]
        for record, own in zip(usable, found, strict=True):
            for number in numbers:
                name = posixpath.basename(stems[id(record)]) + ("" if number == _ONLY else f"_{number}")
                if len(fitting := own.get(number, [])) == 1:
                    record.references += (Blob(root, fitting[0]),)
                elif fitting:
                    record.fault = f"could have any of {some(fitting)} in {folder} as its reference; keep one"
                else:
                    record.fault = f"has no reference named {name} in {folder}; add it, or remove this image"
            if spare := [name for number in own.keys() - numbers for name in own[number]]:
                record.fault = record.fault or (
                    f"has a reference in {folder}, {some(sorted(spare))}, that most others lack; "
                    "remove it, or give this pair a dataset of its own"
                )
            elif len(record.references) > MOST_REFERENCES:
                record.fault = f"has more than {MOST_REFERENCES} references"


def size_of_area(size: tuple[int, int], area: int) -> tuple[int, int]:
    """About that shape and area, as Qwen-Image's pipeline rounds them."""
    width, height = (max(1, round(side * math.sqrt(area / math.prod(size)) / _MULTIPLE)) for side in size)
    return _MULTIPLE * width, _MULTIPLE * height


def have_one_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= SHAPE_TOLERANCE


def reference_geometry(size: tuple[int, int], target_size: tuple[int, int], target: Geometry) -> Geometry:
    """One of the target's shape is cropped as that is, pixel for pixel. Others keep their own shape."""
    if have_one_shape(size, target_size):
        return target
    return cover(size, *size_of_area(size, target.width * target.height))
