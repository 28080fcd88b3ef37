"""Export formats. A new one is a class here, and its name in `configs/method.py` and `configs/recipe.py`."""

from __future__ import annotations

from .base import Format
from .embedding import Embedding
from .lllite import LLLite
from .lora import Diffusers, Kohya
from .whole import Checkpoint, Pipeline

FORMATS: dict[str, type[Format]] = {
    "kohya": Kohya,
    "diffusers": Diffusers,
    "embedding": Embedding,
    "lllite": LLLite,
    "pipeline": Pipeline,
    "checkpoint": Checkpoint,
}
