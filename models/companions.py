"""Finding the text encoders and the VAE that go with a denoiser in a ComfyUI `models` folder."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ..configs.errors import UserError
from .files import single_files
from .files.headers import Header, read_header
from .files.quantization import quantized_weights
from .files.single_files import TextEncoder
from .sources import ModelFinder

_FOLDERS = ("text_encoders", "clip", "vae")  # `clip` is the older name of the first
_USUAL = re.compile(r"(clip_[lgh]|t5xxl|ae)\b|t5xxl_|qwen_?3|qwen_image_|flux2-vae")


def _files_near(denoiser: Path) -> Iterator[tuple[Path, Header]]:
    """Those beside the denoiser, and in the nearest folders above it that ComfyUI's layout names."""
    files = set(denoiser.parent.glob("*"))
    for parent in denoiser.parents[:4]:
        if folders := [child for child in parent.glob("*") if child.name.lower() in _FOLDERS]:
            files.update(file for folder in folders for file in folder.rglob("*"))
            break
    for file in sorted(files):
        if file.suffix.lower() in (".safetensors", ".sft"):
            with contextlib.suppress(UserError, OSError):
                yield file, read_header(file)


def is_readable(file: Path) -> bool:
    try:
        quantized_weights(file, read_header(file))
    except UserError:
        return False
    return True


def find_companions(denoiser: Path, finder: ModelFinder) -> dict[str, list[Path]]:
    """The files that fit each component that it lacks: usual names first, then the most precise.

    One that cannot be read comes last. If it is the only one, choosing it gets the user told why.
    """
    parts = finder.absent_from_source()
    files = list(_files_near(denoiser)) if parts else []

    def fits(part: str, file: Path, header: Header) -> bool:
        if part != "vae":
            is_wanted = single_files.text_encoder_in(header) == TextEncoder.of_config(finder.config(part))
            return is_wanted and not single_files.is_long_clip(header)
        is_named = bool(re.search(finder.family.vae_name, file.name.lower()))
        channels = finder.family.latent_channels(finder.config(part))
        return (
            is_named
            and single_files.latent_channels(header, "", finder.family.vae_kernel_dimensions) == channels
        )

    def preference(file: Path) -> tuple[bool, bool, int]:
        return not is_readable(file), not _USUAL.match(file.name.lower()), -file.stat().st_size

    return {
        part: sorted((f for f, header in files if fits(part, f, header)), key=preference) for part in parts
    }
