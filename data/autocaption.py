"""What a captioning model is shown, and how its answers are cached."""

from __future__ import annotations

import re

import numpy as np

from ..configs.text import tidy
from ..store.packs import Arrays

VERSION = 1
_MAX_CHARACTERS = 10_000
_LEAST_TAGS = 4
_THOUGHTS = "think(?:ing)?"
# Both are how a reply opens that speaks of the request, and not of the image.
_THINKING = re.compile(
    r"(?:okay|ok|alright|hmm|so|got it),? (?:so,? )?(?:the user|let's|let me|i need)"
    r"|the user (?:wants|asks|is asking)",
    re.I,
)
_REFUSAL = re.compile(
    r"(?:i(?:['’]m| am) (?:so |very )?(?:sorry|afraid)|i apologi[sz]e|sorry|unfortunately|as an ai[^,]*)?"
    r"[,.]? ?(?:but )?"
    r"i(?: can(?:not|['’]t)| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:help|assist|describe|provide|comply|fulfil+|caption|generate|create|analy[sz]e|process|view"
    r"|see (?:any|an|the) image|do that)",
    re.I,
)
SPENT_ON_THOUGHTS = (
    "spent all of its tokens on thinking; choose a model that does not think, such as an -instruct one, "
    "or raise autocaption.max_new_tokens"
)


class NoCaption(Exception):
    """One image got none. The message goes on from "the model" or "the endpoint"."""


def caption_in(answer: str, *, is_cut: bool) -> str:
    """One line, without a reasoning model's thoughts, or a last sentence that the token limit has cut."""
    answer = answer[: 10 * _MAX_CHARACTERS]
    # Some chat templates open the thoughts themselves, so that the answer only closes them.
    said = re.split(rf"<{_THOUGHTS}>", re.split(rf"</{_THOUGHTS}>", answer)[-1])[0]
    text = tidy(re.sub("[\0-\x1f\x7f-\x9f\ud800-\ue000]|</?answer>", " ", said))[:_MAX_CHARACTERS]
    if is_cut and ((said != answer and not text) or (said == answer and _THINKING.match(text))):
        raise NoCaption(SPENT_ON_THOUGHTS)
    if _REFUSAL.match(text):
        raise NoCaption(f"refused: {text[:100]}")
    if is_cut and text and not (text := _whole_part(text)):
        raise NoCaption("was cut off in its first sentence; raise autocaption.max_new_tokens")
    if not text:
        raise NoCaption("gave an empty caption")
    return text


def _whole_part(text: str) -> str:
    """Its whole sentences, or of a list of tags all but the last."""
    if ends := list(re.finditer(r"[.!?]['\"”)]?(?= |$)|[。！？]", text)):
        return text[: ends[-1].end()]
    tags = text.split(",")[:-1]
    return ",".join(tags) if len(tags) >= _LEAST_TAGS else ""


def as_entry(caption: str) -> Arrays:
    return {"text": np.frombuffer(caption.encode(), np.uint8)}


def from_entry(entry: Arrays) -> str:
    return entry["text"].tobytes().decode()
