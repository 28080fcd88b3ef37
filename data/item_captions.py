"""An item's caption: its own text or a fallback, with the dataset's rules applied."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from ..configs.errors import UserError, some
from ..configs.recipe import Recipe
from ..configs.text import tidy
from .readers.rows import as_caption, as_text, candidates, column_name, json_row
from .readers.source import Record, Source, Unusable, split_suffix

MAX_CAPTION_CHARACTERS = 20_000
TO_GENERATE = "\ue000"  # a private-use character, which the caption stage replaces
_SENTENCE_WORDS = 4
_TRIGGER = "[trigger]"  # ai-toolkit's placeholder
_ESCAPED = re.compile(r"\\([()])")


class ItemCaptions:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._source, self._dataset, self._settings = source, source.dataset, recipe.captions
        self._generates = bool(recipe.autocaption) and not source.is_class
        self._lists = source.dataset.lists
        self._paths: dict[str, list[str]] = defaultdict(list)
        """The items that there is something to say about, by topic."""

    def read_sidecar(self, record: Record, text: str | None) -> None:
        """Most JSON files beside photos hold no caption, and then do not count."""
        with contextlib.suppress(ValueError):
            row = json_row(text or "")
            # A downloader's tags are a site's keywords, unless the recipe names them.
            names = [
                n for n in candidates(self._source, "caption") if n != "tags" or self._dataset.columns.caption
            ]
            record.caption = next(filter(None, (as_caption(row, name) for name in names)), None)
            record.fields = row if self._dataset.template else {}

    def weigh_lists(self, records: Iterable[Record]) -> None:
        """Decide once for the dataset whether its lists hold tags or whole captions."""
        lists = (r.caption for r in records if type(r.caption) is tuple and len(r.caption) > 1)
        if self._lists == "auto" and (words := [len(str(each).split()) for own in lists for each in own]):
            are_whole = sum(words) >= _SENTENCE_WORDS * len(words)
            self._lists, other = ("alternatives", "tags") if are_whole else ("tags", "alternatives")
            how = "one is drawn at each step" if are_whole else "they are joined with commas"
            self._source.notes["lists"] = (
                f"Its lists of captions are read as {self._lists}: {how}. "
                f'For the other reading, set {self._source.setting}.lists = "{other}".'
            )

    def _alternatives(self, own: str | tuple[str, ...] | None) -> list[str]:
        if isinstance(own, tuple) and self._lists == "alternatives":
            texts = list(own)
        else:
            text = (as_text(own) or "").strip()
            lines = text.split("\n")
            texts = {"join": [text], "first": lines[:1], "alternatives": lines}[self._dataset.lines]
        return list(filter(None, map(tidy, texts)))

    def of(self, record: Record, own: str | tuple[str, ...] | None, notes: list[str]) -> str:
        dataset, texts = self._dataset, self._alternatives(own)
        fallback = record.fallback if dataset.caption is None else dataset.caption
        if not texts and self._generates:
            texts = [TO_GENERATE]
        elif not texts:
            texts = [tidy(fallback or "")]
            self._paths["fallback"].append(record.path)
        text = "\n".join(self._finished(record, text) for text in texts)
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise Unusable(f"has a caption longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters")
        if re.search("[\ud800-\udfff]", text + (record.negative or "")):
            raise Unusable("has a caption that is not valid Unicode")
        if control := re.search("[\0-\t\v-\x1f\x7f-\x9f]", text):
            notes.append(f"has the control character U+{ord(control[0]):04X} in its caption; remove it")
        if not text and fallback is None and not self._settings.trigger:
            self._paths["uncaptioned" if own is None else "blank"].append(record.path)
            notes.append("has an empty caption, and is trained without one")
        return text

    def _finished(self, record: Record, text: str) -> str:
        if self._dataset.template:
            text = self._templated(self._dataset.template, record, text)
        if _TRIGGER in text:
            self._paths["trigger"].append(record.path)
            if trigger := self._settings.trigger:
                text = tidy(text.replace(_TRIGGER, "" if self._source.is_class else trigger))
        if self._dataset.unescape:
            text = _ESCAPED.sub(r"\1", text)
        elif "\\" in text and _ESCAPED.search(text):
            self._paths["unescape"].append(record.path)
        if "|||" in text and not self._settings.keep_separator:
            self._paths["keep_separator"].append(record.path)
        return text

    def _templated(self, template: str, record: Record, caption: str) -> str:
        folder, name = posixpath.split(record.path)
        known = {"stem": split_suffix(name)[0], "folder": posixpath.basename(folder), **record.fields}
        known["caption"] = caption

        def value(match: re.Match[str]) -> str:
            if (name := column_name(match[1])) not in known:
                raise UserError(
                    f"{self._source.setting}.template: {record.path} has no {match[0]}, "
                    f"only {some(sorted(filter(None, known)), 12)}. Correct the template."
                )
            return as_text(known[name]) or ""

        # One pass, and no str.format: braces in a caption are text.
        return tidy(re.sub(r"\{([\w -]+)\}", value, template)).strip(", ")

    def conclude(self, items: int) -> None:
        """Refuse a dataset that lacks captions, and note what else was found in them."""
        source, paths, setting = self._source, self._paths, self._source.setting
        if lacking := paths["uncaptioned"] + (paths["blank"] if len(paths["blank"]) == items else []):
            if "columns" in source.notes:
                raise UserError(
                    f"{setting}: there is no caption for {some(lacking)}. {source.notes['columns']}"
                )
            raise UserError(
                f"{setting}: there is no caption for {some(lacking)}. "
                "Give each one, as a .txt file of the same name or in the table, "
                'add caption = "a photo of ..." to the dataset, or add [autocaption] to have them written.'
            )
        if 0 < len(paths["fallback"]) < items:
            source.notes["fallback"] = (
                f"Unlike the others, these have no caption of their own: {some(paths['fallback'], 10)}."
            )
        advice = {
            "trigger": f"have {_TRIGGER} in them, which is trained as it stands. Set captions.trigger",
            "unescape": "have \\( in them. The backslash is trained, but ComfyUI strips it from prompts. "
            f"Set {setting}.unescape = true",
            "keep_separator": 'have ||| in them, which is trained. Set captions.keep_separator = "|||"',
        }
        for topic, text in advice.items():
            if paths[topic]:
                source.offers[topic] = True
                if not (topic == "trigger" and self._settings.trigger):
                    source.notes[topic] = (
                        f"The captions of {some(list(dict.fromkeys(paths[topic])), 3)} {text}."
                    )
