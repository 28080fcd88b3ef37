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


def alternatives(caption: str) -> list[str]:
    return caption.split("\n")


def _tags(text: str) -> list[str]:
    return [tag for part in text.split(",") if (tag := part.strip())]


def _with_kept_tags(caption: str, settings: Captions) -> tuple[list[str], set[int]]:
    """The tags, and the positions of those that stay in place."""
    separator = settings.keep_separator
    if not separator or separator not in caption:
        return _tags(caption), set(range(settings.keep_tags))
    before, loose, *after = map(_tags, caption.split(separator))
    tags = [*before, *loose, *(tag for part in after for tag in part)]
    return tags, {*range(len(before)), *range(len(before) + len(loose), len(tags))}


def triggered(caption: str, settings: Captions, is_class: bool) -> str:
    """The first alternative. Class images must not carry the trigger: they show the class without it."""
    caption, trigger = alternatives(caption)[0], tidy(settings.trigger or "")
    if settings.keep_separator and settings.keep_separator in caption:
        caption = ", ".join(_with_kept_tags(caption, settings)[0])
    if not trigger or is_class or mentions(caption, trigger):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def varied(caption: str, settings: Captions, is_class: bool, variant: int) -> str:
    """One shuffled and thinned version. The run's seed plays no part, so a new seed encodes nothing."""
    if not settings.varies:
        return triggered(caption, settings, is_class)
    caption = alternatives(caption)[0]
    rng = random.Random(seed_of(caption, variant))
    (tags, fixed), trigger = _with_kept_tags(caption, settings), tidy(settings.trigger or "")
    fixed |= {index for index, tag in enumerate(tags) if trigger and mentions(tag, trigger)}
    loose = [tag for index, tag in enumerate(tags) if index not in fixed]
    if settings.shuffle:
        loose.sort(key=lambda _: rng.random())  # unlike `shuffle`, `random` is the same in every Python
    remaining = iter([tag if rng.random() >= settings.tag_dropout else "" for tag in loose])
    ordered = [tag if index in fixed else next(remaining) for index, tag in enumerate(tags)]
    return triggered(", ".join(filter(None, ordered)) or "".join(loose[:1]), settings, is_class)


def without_trigger(text: str, trigger: str, class_word: str) -> str:
    """A final caption with the class in the trigger's place. "A sks dog" becomes "a dog"."""
    class_word, own = tidy(class_word), placeholder_pattern(tidy(trigger))
    pattern = f"{own}(?: {placeholder_pattern(class_word)})?"
    return re.sub(pattern, lambda _: class_word, text, flags=re.IGNORECASE) or class_word


def cached_variants(caption: str, settings: Captions, is_class: bool) -> set[str]:
    variants = range(settings.variants if settings.varies else 1)
    return {varied(text, settings, is_class, n) for text in alternatives(caption) for n in variants}


def drawn(caption: str, settings: Captions, is_class: bool, seed: int, *, cached: bool) -> str:
    """The text for one sample of an item. Without a cache to limit them, variants are endless."""
    rng, texts = random.Random(seed), alternatives(caption)
    if rng.random() < settings.dropout:
        return ""
    variant = int(rng.random() * (settings.variants if cached else 2**40))
    return varied(texts[int(rng.random() * len(texts))], settings, is_class, variant)
