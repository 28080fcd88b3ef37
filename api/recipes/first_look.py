"""What a vision model sees in the photos that `init` is given, and the test prompts that follow from it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...configs import Recipe, load_recipe
from ...configs.errors import SafelightError, Stopped
from ...configs.locations import is_url
from ...data.captions import mentions
from ...data.curation.classes import class_of_names, with_article
from ...store.events import Event, Note
from ...store.results import Store
from ...tasks.engine.context import StageContext
from ...tasks.engine.runner import run_stage
from ...tasks.engine.session import Session

_MOST_IMAGES = 300
_PLACES = ("on a beach", "in the snow", "in a library", "on a city street at night", "in a desert")
_ARTICLES = ("a", "an", "the", "A", "An", "The")
_FILLERS = (",", "of", "on", "in", "at", "with", "and", "is")


@dataclass(frozen=True)
class FirstLook:
    model: str | None = None
    """The one that has looked, if any has."""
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
    if reference.details["flagged"]:
        notes.append(
            "Correct or remove those, or list their flags in curate.drop. Otherwise they are trained."
        )
    return FirstLook(recipe.vision_models["curate.model"], reference.details["class_word"], notes)


def _words(caption: str) -> list[str]:
    return re.findall(r"[^\s,.]+|,", caption)


def plain_prompt(captions: Sequence[str], trigger: str | None, class_word: str) -> str | None:
    """The subject alone. Without a trigger it is the words that most captions have, so any trigger too."""
    names = [name for name, word in class_of_names().items() if word == class_word]
    if trigger:
        phrase = trigger if any(mentions(trigger, name) for name in names) else f"{trigger} {class_word}"
        return f"a photo of {with_article(phrase)}"
    counts = Counter(word for caption in captions for word in set(_words(caption)))
    usual = {word for word, count in counts.items() if 2 * count > len(captions)}
    if not usual - {*_FILLERS, *_ARTICLES, *names}:
        return None
    typical = max(sorted(captions, key=len), key=lambda caption: len(usual.intersection(_words(caption))))
    words = [word for word in _words(typical) if word in usual]
    while words[-1] in (*_FILLERS, *_ARTICLES):
        words.pop()
    # What remains of "a dog on a sofa with rex" would have "on a with" in it.
    unfinished = rf"\b(?:{'|'.join(_FILLERS[1:])})(?: (?:an?|the))? (?=(?:{'|'.join(_FILLERS)})\W)"
    text = re.sub(r"(?: ,)+", ",", re.sub(unfinished, "", " ".join(words))).lstrip(", ")
    return text if any(mentions(text, name) for name in names) else f"{text} {class_word}"


def prompts_in_new_places(plain: str, captions: Sequence[str]) -> list[str]:
    """Captions test only recall. These show whether the subject can be put where it has never been."""
    new = [place for place in _PLACES if not any(mentions(text, place.split()[-1]) for text in captions)]
    return [plain, *(f"{plain.rstrip('. ')} {place}" for place in (new or _PLACES)[:2])]


def keep_vectors(scratch: Store, recipe: Recipe) -> None:
    """Hand what the look has encoded to the recipe's store, so that its first run finds it cached."""
    if is_url(recipe.store):  # its credentials may be another machine's
        return
    store = Store(recipe.store)
    store.check_place()
    store.create()
    for name in sorted(scratch.folder.walk("packs/curate"), key=lambda name: name.endswith(".arrow")):
        store.folder.write(name, scratch.folder.read(name))
