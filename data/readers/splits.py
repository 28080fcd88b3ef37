"""The train, validation and test splits of a published dataset, which its files' names tell apart."""

from __future__ import annotations

import re

from ...configs.errors import UserError, some
from .source import Source

_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")
_SPLITS |= dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
_WORDS = "|".join(_SPLITS)
# Any file's folder can name its split, but only a shard's or a table's own name: test_1.png is a photo.
_FOLDER = re.compile(rf"(?:[^/]+/)??({_WORDS})\d*/", re.IGNORECASE)
_FILE = re.compile(rf"(?:.*/)?(?:[^/]*[-_. ])?({_WORDS})(?![a-z])[^/]*$", re.IGNORECASE)
_TABULAR = (".parquet", ".arrow", ".tar", ".csv", ".tsv", ".jsonl", ".ndjson")


def _split_of(name: str) -> str | None:
    match = _FOLDER.match(name) or (name.lower().endswith(_TABULAR) and _FILE.match(name))
    return _SPLITS[match[1].lower()] if match else None


def in_split(source: Source, names: list[str]) -> list[str]:
    """The files of the dataset's split, and those of none."""
    wanted, splits = source.dataset.split, [_split_of(name.removeprefix(source.base)) for name in names]
    found = sorted(set(filter(None, splits)))
    if wanted == "all" or (wanted == "train" and (wanted not in found or len(found) == 1)):
        return names
    if wanted not in found:
        raise UserError(
            f"{source.setting}.split: {source.dataset.path} has no {wanted} split"
            f"{', only ' + some(found) if found else ''}. Change or remove the setting."
        )
    if wanted == "train":
        others = [split for split in ("validation", "test") if split in found]
        source.offers["held_out"] = others[0]
        source.notes["split"] = (
            f"Only the train split is used, and not {' or '.join(others)}. To measure the validation loss on "
            f'one, add the dataset again with split = "{others[0]}" and held_out = true. '
            f'To train on everything, set {source.setting}.split = "all".'
        )
    return [name for name, split in zip(names, splits, strict=True) if split in (wanted, None)]
