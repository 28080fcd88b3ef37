"""The description of one base model."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .families import FAMILIES, FamilySpec
from .files.components import Component

_DISTILLED = re.compile(r"(?<!de[-_])turbo|lightning|schnell|hyper(?!.?real)|lcm|dmd2?", re.IGNORECASE)


def distilled_by_name(label: str) -> str | None:
    """The word in a model's name that says so. No single file marks a Turbo or Lightning model."""
    match = _DISTILLED.search(label.rpartition("/")[2])
    return match[0] if match else None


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
    pipeline_options: dict[str, Any] = {}
    is_distilled: bool = False
    is_distillation_guessed: bool = True
    """Whether nothing but its name says if it is distilled."""
    is_blank: bool = False
    """For trials of memory: it loads as zeros, and its files are not read."""
    training_adapter: Component | None = None
    evaluate_on: BaseModelInfo | None = None
    """This model with another denoiser, and that one's scheduler."""

    @property
    def for_samples(self) -> BaseModelInfo:
        return self.evaluate_on or self

    @property
    def family(self) -> FamilySpec:
        return FAMILIES[self.family_name]

    @property
    def is_fetched(self) -> bool:
        parts = *self.components.values(), *self.for_samples.components.values(), self.training_adapter
        return all(component.files for component in parts if component)

    @property
    def is_one_folder(self) -> bool:
        """Whether all its components come from one diffusers folder, and none is a variant such as fp16."""
        parts = self.components.values()
        is_variant = any(Path(file).name.count(".") > 1 for part in parts for file in part.files)
        return not is_variant and all(
            p.prefix is None and Path(p.folder).parent == Path(self.folder) for p in parts
        )

    @property
    def predicts_v(self) -> bool:
        return bool(self.scheduler["prediction_type"] == "v_prediction")

    @property
    def takes_guidance(self) -> bool:
        """Whether the guidance scale is an input of the denoiser."""
        return bool(self.components[self.family.denoiser].config.get("guidance_embeds"))

    def guidance_passes(self, guidance: float) -> int:
        """The denoiser's passes in a sampling step. A flow model can do without the negative prompt's."""
        return 1 if self.family.is_flow and (self.takes_guidance or guidance <= 1) else 2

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
        what = self.family.distillation(self) if self.is_distillation_guessed else None
        if not what and self.is_distilled:
            what = "is distilled"
            if self.is_distillation_guessed:
                word = distilled_by_name(self.label)
                what = (
                    f'has "{word}" in its name, so it is taken as distilled unless model.distilled is false'
                )
        if not what or self.training_adapter:
            return None
        fix = "Train on the model that it was made from, and load the result into this one."
        if adapter := self.family.training_adapter:
            fix = f'Set model.training_adapter = "{adapter}", or train on its base, with model.evaluate_on.'
        return (
            f"{self.label} {what}. Training undoes a distillation, and samples in few steps get worse. {fix}"
        )

    @property
    def distillation_doubt(self) -> str | None:
        """For a single file of a family that has a Turbo: nothing in it says which of the two it is."""
        is_single_file = self.components[self.family.denoiser].prefix is not None
        is_open = is_single_file and self.is_distillation_guessed and not self.is_distilled
        if not (is_open and self.family.training_adapter):
            return None
        return (
            f"{self.label} is taken for a base {self.family.title}, by its name alone. "
            "If it comes from Turbo, set model.distilled = true; false silences this."
        )
