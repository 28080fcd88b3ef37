"""What a vision model sees in the photos that `init` is given, and the test prompts that follow from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...configs import load_recipe
from ...configs.errors import SafelightError, Stopped
from ...data.captions import mentions
from ...data.curation.classes import class_of_names, with_article
from ...store.events import Event, Note
from ...tasks.engine.context import StageContext
from ...tasks.engine.runner import run_stage
from ...tasks.engine.session import Session

_MOST_IMAGES = 300
_PLACES = ("on a beach", "in the snow", "in a library", "on a city street at night", "in a desert")
_NO_TRIGGERS = ("a", "an", "the", "of", "one", "this")


@dataclass(frozen=True)
class FirstLook:
    has_looked: bool = False
    class_word: str | None = None
    notes: list[str] = field(default_factory=list)


def first_look(scanned: StageContext, trigger: str | None, overrides: Sequence[str]) -> FirstLook:
    """Run the curate stage in the scratch store of `scanned`, with its worker."""
    settings = scanned.recipe.model_dump(mode="json", exclude_unset=True)
    settings["datasets"][0]["caption"] = ""
    settings |= {"curate": {}, "captions": {"trigger": trigger}}
    own = [
        override for override in overrides if override.lstrip().startswith(("curate.model", "train.device"))
    ]
    recipe, items, notes = load_recipe(settings, own), scanned.items(), []

    def hear(event: Event) -> None:
        if not isinstance(event, Note) or event.level == "waiting":  # `init` tells the others itself
            scanned.session.listeners[0](event)

    session = Session(recipe, hear)
    session.worker = scanned.session.worker
    try:
        with session.running(will_train=False):
            reference = run_stage(session, "scan")
            if len(items) > _MOST_IMAGES:
                paths = items.sort_by("image")["path"][:_MOST_IMAGES].to_pylist()
                reference = run_stage(session, "select", [reference], paths=paths)
                notes.append(f"{_MOST_IMAGES} of the images were looked at. A run looks at all of them.")
            reference = run_stage(session, "curate", [reference])
    except Stopped:
        raise
    except SafelightError as error:
        return FirstLook(notes=[f"The pictures were not looked at, so strangers are not marked. {error}"])
    notes += StageContext.of(session, "curate", [reference]).result("curate").info["notes"]
    return FirstLook(True, reference.details["class_word"], notes)


def subject_phrase(captions: Sequence[str], trigger: str | None, class_word: str) -> str:
    """What to prompt with, such as `sks dog`. Without a trigger, it is what most of the captions have."""
    if not trigger:
        names = "|".join(name for name, word in class_of_names().items() if word == class_word)
        phrases = (re.search(rf"[\w<>-]+ (?:{names})\b", caption) for caption in captions)
        named = Counter(
            found[0] for found in phrases if found and found[0].split()[0].lower() not in _NO_TRIGGERS
        )
        first_tags = Counter(caption.partition(",")[0].strip() for caption in captions if "," in caption)
        usual = (
            text for counts in (named, first_tags) for text, n in counts.items() if 2 * n > len(captions)
        )
        trigger = next(usual, "")
    has_class = any(mentions(trigger, name) for name, word in class_of_names().items() if word == class_word)
    return trigger if has_class else f"{trigger} {class_word}".strip()


def photo_of(phrase: str) -> str:
    """A phrase that was a whole tag may have its article already."""
    if re.match(r"an? (?:photo|picture) of ", phrase, re.I):
        return phrase
    return f"a photo of {phrase if re.match('an? |the ', phrase, re.I) else with_article(phrase)}"


def prompts_in_new_places(plain: str, captions: Sequence[str]) -> list[str]:
    """Captions test only recall. These show whether the subject can be put where it has never been."""
    new = [place for place in _PLACES if not any(mentions(text, place.split()[-1]) for text in captions)]
    return [plain, *(f"{plain.rstrip('. ')} {place}" for place in (new or _PLACES)[:2])]
