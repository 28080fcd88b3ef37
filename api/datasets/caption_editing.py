"""Editing the caption files beside a dataset's images: one at a time, or by find and replace."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...configs import UserError
from ...configs.text import decode_text
from ...data.item_captions import MAX_CAPTION_CHARACTERS
from ...data.readers.source import MAX_TEXT_BYTES
from ...store.keys import key_of
from ..edited_files import Changed, content_of, no_other_edit, replace_file, version_of

Check = Callable[[str], str]
"""Returns the location, or refuses it."""


@dataclass(frozen=True)
class Caption:
    text: str
    content: bytes | None
    """The file's bytes, if there is one."""
    is_generated: bool = False

    @property
    def version(self) -> str:
        return version_of(self.content)


@dataclass(frozen=True, slots=True)
class CaptionFile:
    """It need not exist yet."""

    image: str
    """The image's path."""
    location: str
    encoding: str | None
    generated: str | None
    """What a model has written for the image, which counts until the file has a text."""

    def read(self, check: Check) -> Caption:
        content = content_of(check(self.location), MAX_TEXT_BYTES)
        try:
            text = decode_text(content, self.encoding)[0].strip() if content else ""
        except ValueError as error:
            raise UserError(f"{self.location} {error}.") from None
        return Caption(text or self.generated or "", content, bool(self.generated and not text))

    def encoded(self, text: str) -> bytes:
        text = text.replace("\r\n", "\n").strip()
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise UserError(f"{self.image}: a caption has at most {MAX_CAPTION_CHARACTERS:,} characters.")
        try:
            return f"{text}\n".replace("\0", "").encode(self.encoding or "utf-8")
        except UnicodeEncodeError as error:
            raise UserError(
                f"{self.image}: the dataset's encoding has no {error.object[error.start]!r}. Leave it out."
            ) from None

    def save(self, text: str, version: str, check: Check) -> Caption:
        replace_file(check(self.location), version, self.encoded(text))
        return self.read(check)


@dataclass(frozen=True)
class Edit:
    file: CaptionFile
    before: Caption
    after: str


class Replacement:
    """What find and replace would do. It is of the files as they were when it was made."""

    def __init__(
        self, files: Iterable[CaptionFile], find: str, replace: str, *, whole_words: bool, check: Check
    ) -> None:
        """Letter case does not count, and neither text is a pattern."""
        if not find.strip():
            raise UserError("Give the text to find.")
        start = r"(?<!\w)" if whole_words and re.match(r"\w", find) else ""
        end = r"(?!\w)" if whole_words and re.match(r"\w", find[-1]) else ""
        self._pattern, self.replace = re.compile(f"{start}({re.escape(find)}){end}", re.IGNORECASE), replace
        self._check, self.edits = check, []
        for file in {file.location: file for file in files}.values():  # two images may share one
            before = file.read(check)
            if (after := self._pattern.sub(lambda _: replace, before.text)) != before.text:
                file.encoded(after)  # so that none is refused half-way
                self.edits.append(Edit(file, before, after))
        self.id = key_of([[e.file.location, e.before.version, e.after] for e in self.edits])

    def parts(self, edit: Edit) -> list[str]:
        """Its text before, cut so that every second part is one that was found."""
        return self._pattern.split(edit.before.text)

    def apply(self) -> None:
        """All of them, or none if one has changed."""
        with no_other_edit():
            for edit in self.edits:
                if edit.file.read(self._check).version != edit.before.version:
                    raise Changed(
                        f"The caption of {edit.file.image} has changed since the preview, so nothing was "
                        "replaced. Preview it again."
                    )
            for edit in self.edits:
                edit.file.save(edit.after, edit.before.version, self._check)

    def undo(self) -> list[str]:
        """Bring each file's bytes back. Returns the images whose captions were edited since, and so stay."""
        kept = []
        for edit in self.edits:
            written, location = version_of(edit.file.encoded(edit.after)), self._check(edit.file.location)
            try:
                replace_file(location, written, edit.before.content)
            except Changed:
                if edit.file.read(self._check).version != edit.before.version:
                    kept.append(edit.file.image)
        return kept
