"""Reading sd-scripts' inputs: command lines, TOML and JSON files, and files of sample prompts."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..text import decode_text

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\ (?!-)|\S)+""")
_PROMPT_FLAGS = {
    "n": "negative_prompt",
    "w": "width",
    "h": "height",
    "d": "seed",
    "s": "sample_steps",
    "l": "scale",
    "g": "guidance_scale",
    "cn": "controlnet_image",
}


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > 2**22:
            raise ValueError("is too large to hold settings")
        return decode_text(path.read_bytes())[0]
    except OSError as error:
        raise UserError(
            f"{path} cannot be read ({error.strerror}). "
            "Run this where you ran sd-scripts, or correct its path."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} {error}.") from None


def read_tables(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return dict(json.loads(text)) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not valid {path.suffix[1:].upper()}: {error}.") from None


def training_file(path: Path) -> dict[str, Any]:
    """Its sections are only for the eye."""
    options: dict[str, Any] = {}
    for name, value in read_tables(path).items():
        options.update(value if isinstance(value, dict) else {name: value})
    return options


def _unquoted(word: str) -> str:
    # Backslashes stay, as they are Windows' separators.
    return re.sub(
        r""""([^"]*)"|'([^']*)'|\\( )""", lambda match: match[1] or match[2] or match[3] or "", word
    )


def command_words(text: str) -> list[str]:
    """Of a command as a POSIX shell, cmd or PowerShell would have it, over one line or several.

    Of a script, the command with the most options, up to any pipe, redirection or comment.
    """
    joined = re.sub(r"(?<=[\s\"'])[\\^`][ \t]*\r?\n|\r?\n(?=\s*--)", " ", re.sub("[“”]", '"', text))
    lines = [line for line in joined.splitlines() if not re.match(r"\s*(#|::|rem\s)", line, re.IGNORECASE)]
    words = _WORD.findall(max(lines, key=lambda line: len(re.findall(r"\s--\w", f" {line}")), default=""))
    first = next((index for index, word in enumerate(words) if word.startswith("--")), 0)
    ends = (index for index, word in enumerate(words) if index > first and re.match(r"[|&;#]|\d?>", word))
    return [_unquoted(word.removesuffix(";")) for word in words[: next(ends, None)]]


def command_line(words: list[str]) -> tuple[str, dict[str, Any], list[str]]:
    """The script's name, its options, and the launcher's options before it."""
    at = next((index for index, word in enumerate(words) if word.endswith(".py")), -1)
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words[at + 1 :]:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            current = values[name.replace("-", "_")] = [value] if equals else []
        else:
            current.append(word)
    options = {
        name: True if not given else given[0] if len(given) == 1 else given for name, given in values.items()
    }
    script = re.split(r"[\\/]", words[at])[-1] if at >= 0 else ""
    launcher = [word.partition("=")[0][2:] for word in words[: max(at, 0)] if word.startswith("--")]
    return script, options, launcher


def sample_prompts(path: Path) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".toml":
        shared = dict(read_tables(path).get("prompt", {}))
        return [{**shared, **subset} for subset in shared.pop("subset", [])]
    prompts = []
    for line in map(str.strip, read_text(path).splitlines()):
        if line and not line.startswith("#"):
            text, *flags = line.split(" --")
            pairs = (flag.partition(" ") for flag in flags)
            options = {_PROMPT_FLAGS.get(name, name): value.strip() for name, _, value in pairs}
            prompts.append({"prompt": text.strip(), **options})
    return prompts
