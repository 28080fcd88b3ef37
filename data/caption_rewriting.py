"""From a model's description of an image to a caption that suits training. It knows English only."""

from __future__ import annotations

import re

from ..configs.text import tidy
from .captions import mentions
from .curation.classes import class_of_names

VERSION = 1
_IMAGE = r"(?:image|picture|photo|photograph)"
_SEEING = r"(?:(?:we|i|you|one) (?:can )?(?:also )?(?:see|observe)|there (?:is|are)|there's)"
_OPENING = re.compile(
    r"(?:^|(?<=[.!?] ))(?:"
    rf"(?:here,? )?(?:in|on) (?:the \w+ of )?(?:this|the) (?:given )?{_IMAGE},?(?: in the \w+,?)?"
    rf"(?: {_SEEING})*"
    rf"|(?:this|the) {_IMAGE} (?:shows|depicts|features|displays|captures|contains|presents|showcases"
    r"|portrays|consists of|is of)"
    rf"|(?:this is|here is|it is) an? {_IMAGE} (?:of|showing)"
    rf"|(?:here,? )?{_SEEING}(?: {_SEEING})?|this is(?= an? )|here is"
    r")(?: that(?= an? | the ))? (?!not? )(?P<next>\S)",
    re.I,
)
_SEEN_THERE = re.compile(r" (?:we|i|you) can (?:also )?see\b", re.I)
# What the subject always looks like is for the trigger to learn. Its pose and mood stay in the caption.
_LOOK = (
    r"(?:(?:light|dark|bright)[ -])?(?:black|white|gr[ae]y|brown|tan|beige|cream|golden|gold|silver|red"
    r"|orange|yellow|green|blue|purple|pink|colou?rful|colou?r(?:ed)?|small|little|tiny|large|big|cute|adorable"
    r"|fluffy|furry|young)(?:-colou?red)?"
)


def _without_openings(text: str) -> str:
    text = _OPENING.sub(lambda found: found["next"].upper() if found.start() else found["next"], text)
    return re.sub(r"^(?:A|An|The)\b", lambda found: found[0].lower(), _SEEN_THERE.sub("", text))


def _with_trigger(text: str, trigger: str, class_word: str) -> str:
    """At the first mention of the subject, by any of its class's names."""
    names = {class_word, *(name for name, word in class_of_names().items() if word == class_word.lower())}
    name = "(?:{})".format("|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))))
    looks = rf"(?:{_LOOK}(?:,? and |, | |-and-|-))*"
    subject = f"{trigger} {class_word}"

    def replacement(found: re.Match[str]) -> str:
        article = "an" if trigger[0].lower() in "aeiou" else "a"
        article = article.title() if found.start() and found[0][0] == "A" else article
        return f"{article} {subject}" if found["article"] else subject

    things = "|".join(sorted(class_of_names().keys() - {"can"}))  # "a dog bed" is no dog
    pattern = rf"(?<![\w-])(?P<article>an? )?{looks}{name}(?: {name})*(?![\w-]| (?:{things})\b)"
    return re.sub(pattern, replacement, text, count=1, flags=re.I)


def rewritten(text: str, trigger: str | None, class_word: str | None) -> str:
    """From `In this image we can see a brown dog on a sofa.` to `a sks dog on a sofa.`"""
    text, trigger = _without_openings(text), tidy(trigger or "")
    if not (trigger and class_word) or mentions(text, trigger):
        return text
    if mentions(trigger, class_word := tidy(class_word)):  # as in trigger = "sks dog"
        trigger = tidy(re.sub(rf"\b{re.escape(class_word)}$", "", trigger, flags=re.I))
    return _with_trigger(text, trigger, class_word) if trigger else text
