"""From an item's caption to the text that the model is shown."""

from __future__ import annotations

import random
import re

from ..configs.data import Captions
from ..configs.text import tidy
from ..models.text import placeholder_pattern
from ..store.keys import seed_of


def mentions(caption: str, word: str) -> bool:
    return bool(re.search(placeholder_pattern(word.lower()), caption.lower()))


def triggered(caption: str, settings: Captions, is_class: bool) -> str:
    """Class images must not carry the trigger: they show what the class is without it."""
    trigger = tidy(settings.trigger or "")
    if not trigger or is_class or mentions(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def varied(caption: str, settings: Captions, is_class: bool, variant: int) -> str:
    """One shuffled and thinned version. The run's seed plays no part, so a new seed encodes nothing."""
    if not settings.varies:
        return triggered(caption, settings, is_class)
    rng = random.Random(seed_of(caption, variant))
    tags = [tag for part in caption.split(",") if (tag := part.strip())]
    trigger = tidy(settings.trigger or "")
    fixed = {
        i for i, tag in enumerate(tags) if i < settings.keep_tags or (trigger and mentions(tag, trigger))
    }
    loose = [tag for index, tag in enumerate(tags) if index not in fixed]
    if settings.shuffle:
        loose.sort(key=lambda _: rng.random())  # unlike `shuffle`, `random` is the same in every Python
    remaining = iter([tag if rng.random() >= settings.tag_dropout else "" for tag in loose])
    ordered = [tag if index in fixed else next(remaining) for index, tag in enumerate(tags)]
    return triggered(", ".join(filter(None, ordered)) or "".join(loose[:1]), settings, is_class)


def cached_variants(caption: str, settings: Captions, is_class: bool) -> set[str]:
    return {
        varied(caption, settings, is_class, n) for n in range(settings.variants if settings.varies else 1)
    }


def drawn(caption: str, settings: Captions, is_class: bool, seed: int, *, cached: bool) -> str:
    """The text for one sample of an item. Without a cache to limit them, variants are endless."""
    rng = random.Random(seed)
    if rng.random() < settings.dropout:
        return ""
    return varied(caption, settings, is_class, int(rng.random() * (settings.variants if cached else 2**40)))
