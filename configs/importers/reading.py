"""Reading command lines, files of settings, and sample prompts."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..text import decode_text

_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\ (?!-)|\S)+""")
_MAX_OPTIONS = 20_000
_MAX_YAML = 2**18  # its parser is slow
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
            "Run this where you ran the trainer, or correct its path."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} {error}.") from None


def _count(value: Any, left: int) -> int:
    """YAML's references can make a short file hold billions of values."""
    if not isinstance(value, dict | list):
        return left
    for item in value.values() if isinstance(value, dict) else value:
        if (left := _count(item, left - 1)) < 0:
            raise ValueError(f"it holds more than {_MAX_OPTIONS:,} values")
    return left


def read_settings(path: Path) -> Any:
    import yaml

    text, kind = (
        read_text(path),
        {".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower(), "TOML"),
    )
    try:
        if kind == "YAML" and (len(text) > _MAX_YAML or text.count("<<") > 16):
            raise ValueError("it is too long, or merges too many tables")
        parse: Any = {"JSON": json.loads, "YAML": yaml.safe_load, "TOML": tomllib.loads}[kind]
        _count(content := parse(text), _MAX_OPTIONS)
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a token
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} is not valid YAML: line {line}: {error.problem}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{path} is not valid {kind}: {error}.") from None
    return content


def read_tables(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_settings(path), dict):
        raise UserError(f"{path} holds no table of settings. Give the trainer's main file.")
    return content


def flattened(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With dotted names."""
    options: dict[str, Any] = {}
    for name, value in tables.items():
        is_table = isinstance(value, dict) and value
        options |= flattened(value, f"{prefix}{name}.") if is_table else {f"{prefix}{name}": value}
    return options


def training_file(tables: dict[str, Any]) -> dict[str, Any]:
    """The sections of sd-scripts' file are only for the eye."""
    options: dict[str, Any] = {}
    for name, value in tables.items():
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


def command_line(words: list[str]) -> tuple[str, dict[str, Any], list[str], dict[str, str]]:
    """The script's name, its options, the launcher's before it, and the options that later ones replace."""
    at = next((index for index, word in enumerate(words) if word.endswith(".py")), -1)
    values: dict[str, list[str]] = {}
    current: list[str] = []
    earlier: list[tuple[str, list[str]]] = []
    for word in words[at + 1 :]:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            earlier += [(name, values[name])] if name in values else []
            current = values[name] = [value] if equals else []
        else:
            current.append(word)
    options = {
        name: True if not given else given[0] if len(given) == 1 else given for name, given in values.items()
    }
    script = re.split(r"[\\/]", words[at])[-1] if at >= 0 else ""
    launcher = [word.partition("=")[0][2:] for word in words[: max(at, 0)] if word.startswith("--")]
    replaced = {
        f"an earlier --{name}": "only the last one counts" for name, given in earlier if given != values[name]
    }
    return script, options, launcher, replaced


def sample_prompts(path: Path) -> list[dict[str, Any]]:
    if path.suffix.lower() == ".toml":
        shared = dict(read_tables(path).get("prompt", {}))
        return [{**shared, **subset} for subset in shared.pop("subset", [])]
    if path.suffix.lower() == ".json":
        return [dict(each) if isinstance(each, dict) else {"prompt": each} for each in read_settings(path)]
    return prompt_lines(read_text(path))


def prompt_lines(lines: str) -> list[dict[str, Any]]:
    prompts = []
    for line in map(str.strip, lines.splitlines()):
        if line and not line.startswith("#"):
            text, *flags = re.split(r"\s--", line)
            pairs = (re.split(r"\s|$", flag, maxsplit=1) for flag in flags)
            options = {_PROMPT_FLAGS.get(name, name): value.strip() for name, value in pairs}
            prompts.append({"prompt": text.strip(), **options})
    return prompts
