"""Export formats. A new one is a class here, and its name in `configs/method.py` and `configs/recipe.py`."""

from __future__ import annotations

from torch import Tensor

from ....configs.recipe import Recipe
from .base import Format, Weights
from .embedding import Embedding
from .full_model import Checkpoint, Pipeline
from .lllite import LLLiteFile
from .lokr import LoKrFormat
from .lora import Diffusers, Kohya, SdScripts

FORMATS: dict[str, type[Format]] = {
    "kohya": Kohya,
    "diffusers": Diffusers,
    "sd-scripts": SdScripts,
    "embedding": Embedding,
    "lllite": LLLiteFile,
    "pipeline": Pipeline,
    "checkpoint": Checkpoint,
}


def format_class(name: str, recipe: Recipe) -> type[Format]:
    """`kohya` is the file for UIs of both kinds of adapter."""
    return LoKrFormat if recipe.method.kind == "lokr" else FORMATS[name]


def as_exported(weights: Weights, recipe: Recipe) -> dict[str, Tensor]:
    """Rounded as their files will be, so that what is scored is what users load."""
    forms = {form.part: form for form in (format_class(name, recipe) for name in recipe.export.formats)}
    main = next((form for part, form in forms.items() if part != "embeddings"), Embedding)
    return {
        name: weight.to((Embedding if name.startswith("embeddings.") else main).dtype_for(recipe))
        for name, weight in weights.items()
    }
