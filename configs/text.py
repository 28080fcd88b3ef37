"""Text files as people's editors save them."""

from __future__ import annotations

import re
import unicodedata

# Left open, chardet takes short Western captions for other encodings.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_GUESSED = {"Windows-1252": "Windows-1252", "utf-16-le": "UTF-16", "utf-16-be": "UTF-16"}
_ACTIVE = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def decode_text(raw: bytes, given: str | None = None) -> tuple[str, str | None]:
    """The text with plain line ends, and a warning if its encoding had to be guessed.

    Raises ValueError for bytes that are not text.
    """
    import chardet

    encoding = given or (
        chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=len(raw) + 1)["encoding"] or "utf-8"
    )
    try:
        text = raw.decode(encoding).rstrip("\0\x1a")  # padding, and DOS's end-of-file mark
    except UnicodeDecodeError:
        raise ValueError(f"is not text in {given or 'a known encoding'}; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"has a NUL character on line {line}; remove it, and save the file as UTF-8")
    guess = None if given else _GUESSED.get(encoding)
    warning = guess and f"is not UTF-8 and was read as {guess}; save it as UTF-8 if it looks wrong"
    return text.replace("\r\n", "\n").replace("\r", "\n"), warning


def composed(text: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    """One line with single spaces and composed accents: all that a tokenizer would tell apart."""
    return " ".join(composed(text).replace("\ufeff", "").replace("\u200b", "").split())


def inert(text: object) -> str:
    """The text with control and direction characters spelt out, so that they cannot act on what shows it."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))
