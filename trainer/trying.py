"""Drawing one picture with the published files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .encoders import ImageCoder, TextCoder, image_tensor, tensors_of
from .families import family_of
from .formats import FORMATS
from .job import Workspace
from .pictures import Picture
from .runtime import Runtime, free_memory
from .sampling import conditions_of


@torch.no_grad()
def draw_from_exports(
    workspace: Workspace, paths: dict[str, str], picture: dict[str, Any], control: str | None, out: str
) -> None:
    """The files are loaded into a stock pipeline, as their users would: one format of each part."""
    runtime, wanted = Runtime.of(workspace.recipe), Picture(**picture)
    family = family_of(workspace.model, workspace.recipe, runtime.device)
    forms = [(FORMATS[name](family, {}), Path(path)) for name, path in reversed(paths.items())]
    chosen = {form.part: (form, path) for form, path in forms}
    encoded = None
    if not workspace.recipe.method.changes_text:  # then the text encoders need not stay in memory
        coder = TextCoder(workspace)
        texts = "", wanted.prompt, wanted.negative or ""
        encoded = {text: tensors_of(coder.encode([text])[0]) for text in texts}
        del coder
        free_memory()
    first, path = next(iter(chosen.values()))
    pipeline = first.open(path, runtime.dtype)
    for form, path in chosen.values():
        if (method := form.apply(pipeline, path)) and control:
            method.receive({"control": image_tensor(np.array(Image.open(control)))[None].to(runtime.device)})
    with runtime.autocast():
        if encoded:
            latents = family.sample(pipeline.components, [wanted], conditions_of(family, [wanted], encoded))
        else:
            latents = family.stock_sample(pipeline, wanted)
    del pipeline, method
    free_memory()
    Image.fromarray(ImageCoder(workspace).decode(latents)).save(out)
