"""Text files as people's editors save them."""

from __future__ import annotations

import codecs
import unicodedata

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode_text(raw: bytes) -> tuple[str, str | None]:
    """The text with plain line ends, and a warning if its encoding had to be guessed.

    Raises ValueError for bytes that are not text.
    """
    marked = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    candidates: list[tuple[str, str | None]]
    if marked:
        candidates = [(marked, None)]
    elif len(raw) % 2 == 0 and 8 * (start := raw[:4096].rstrip(b"\0")).count(0) > len(start):
        little = raw[1::2].count(0) > raw[::2].count(0)
        candidates = [("utf-16-le" if little else "utf-16-be", "UTF-16")]
    else:
        candidates = [("utf-8", None), ("cp1252", "Windows-1252")]
    for encoding, guess in candidates:
        try:
            text = raw.decode(encoding).rstrip("\0\x1a")  # padding, and DOS's end-of-file mark
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            warning = guess and f"is not UTF-8 and was read as {guess}; save it as UTF-8 if it looks wrong"
            return text.replace("\r\n", "\n").replace("\r", "\n"), warning
    if b"\0" in raw and not marked:
        line = raw.count(b"\n", 0, raw.index(0)) + 1
        raise ValueError(f"has a NUL character on line {line}; remove it, and save the file as UTF-8")
    raise ValueError("is not text in a known encoding; save it as UTF-8")


def composed(text: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    """One line with single spaces and composed accents: all that a tokenizer would tell apart."""
    return " ".join(composed(text).replace("\ufeff", "").replace("\u200b", "").split())
