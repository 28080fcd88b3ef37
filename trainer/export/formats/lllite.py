"""ControlNet-LLLite files, as ComfyUI's node reads them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ....configs.errors import UserError
from ...methods import Trainable
from .base import Format, Weights


class LLLiteFile(Format):
    part = "lllite"
    default_dtype = torch.float32
    kind = "/control-net-lllite"

    def write(self, weights: Weights, path: Path) -> None:
        self._save(self._cast(weights), path)

    def apply(self, pipeline: Any, path: Path) -> Trainable:
        # diffusers has no loader for these, so the stock UNet gets fresh modules, filled from the file.
        method = Trainable(self.family, {"unet": pipeline.unet}, [self.part])
        tensors = load_file(path)
        if not method.fits(tensors):
            raise UserError(f"{path} does not have this recipe's LLLite modules. Run the recipe again.")
        method.load(tensors)
        return method
