"""The description of one base model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .families import FAMILIES, FamilySpec
from .files.components import Component

_DISTILLED = re.compile(r"turbo|lightning|schnell|hyper(?!.?real)|lcm|dmd2?", re.IGNORECASE)


class BaseModelInfo(BaseModel, frozen=True):
    """A base model whose files have been found and checked."""

    label: str
    family_name: str
    folder: str
    """Holds model_index.json; empty if the configs are built in."""
    components: dict[str, Component]
    tokenizers: dict[str, str]
    """The folder of each text encoder's tokenizer."""
    scheduler: dict[str, Any]
    """The noise schedule, with the prediction type settled."""
    zeroes_negative: bool
    """Whether the stock pipeline uses zeros when it is given no negative prompt."""

    @property
    def family(self) -> FamilySpec:
        return FAMILIES[self.family_name]

    @property
    def is_fetched(self) -> bool:
        return all(component.files for component in self.components.values())

    @property
    def predicts_v(self) -> bool:
        return bool(self.scheduler["prediction_type"] == "v_prediction")

    @property
    def takes_guidance(self) -> bool:
        """Whether the guidance scale is an input of the denoiser."""
        return bool(self.components[self.family.denoiser].config.get("guidance_embeds"))

    @property
    def is_toy(self) -> bool:
        return self.resolution < 256

    @property
    def vae_scale_factor(self) -> int:
        return self.family.vae_scale_factor(self.components["vae"].config)

    @property
    def latent_channels(self) -> int:
        return self.family.latent_channels(self.components["vae"].config)

    @property
    def resolution(self) -> int:
        return self.family.resolution(self)

    def tokenizer_folder(self, encoder: str) -> Path:
        return Path(self.tokenizers[encoder])

    @property
    def distillation_warning(self) -> str | None:
        """No file marks a Turbo or Lightning model, so its name is all that there is to go by."""
        what = self.family.distillation(self)
        if not what and (match := _DISTILLED.search(self.label.rpartition("/")[2])):
            what = f'has "{match[0]}" in its name, so it is probably distilled'
        if not what:
            return None
        return (
            f"{self.label} {what}. Training undoes a distillation, and samples in few steps get worse. "
            "Train on the model that it was made from, and load the result into this one."
        )
