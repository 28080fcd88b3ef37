"""The text in a PNG from which A1111, Forge and Civitai read how it was generated."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import metadata

from ..trainer.protocol.samples import SampleRequest


def _quoted(value: object) -> str:
    """The last line is split at commas and colons, so a value with either goes in quotes."""
    text = str(value)
    return json.dumps(text, ensure_ascii=False) if any(mark in text for mark in ',:"\n') else text


def parameters(sample: SampleRequest, model: str, more: Mapping[str, object]) -> str:
    settings = {
        "Steps": sample.steps,
        "Sampler": "Euler",
        "CFG scale": f"{sample.guidance:g}",
        "Seed": sample.seed,
        "Size": f"{sample.width}x{sample.height}",
        "Model": model,
        **more,
        "Version": f"Safelight {metadata.version('safelight')}",
    }
    negative = [f"Negative prompt: {sample.negative}"] if sample.negative else []
    return "\n".join(
        [sample.prompt, *negative, ", ".join(f"{name}: {_quoted(v)}" for name, v in settings.items())]
    )
