"""The tables of a recipe that say how a run is watched and judged."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .data import MOST_REFERENCES
from .section import Count, Guidance, Location, Pixels, SamplerSteps, Section, Seed

ScoreName = Literal[
    "validation_loss",
    "subject_similarity",
    "color_similarity",
    "prompt_following",
    "diversity",
    "copying",
    "class_drift",
    "control_gain",
    "edit_match",
]


class Check(Section):
    """The learning check: the loss at fixed noise, against the base model's."""

    every: Count | None = None
    """Steps between checks. There is one at every checkpoint too."""
    items: Count | None = None
    """How many training images it uses when none is held out. Default: 16, or 48 with controls."""
    on_no_gain: Literal["warn", "stop"] = "warn"
    """What happens when a fifth of the steps have brought no gain. Control can set in later than that."""
    patience: Count | None = None
    """Stop after this many checks without a new lowest loss."""
    gate: bool = True
    """Fail a run that shows no learning."""


class Gate(Section):
    """A condition that the chosen checkpoint has to meet before it is published."""

    score: ScoreName
    """The score."""
    min: float | None = None
    """Its lowest allowed value."""
    max: float | None = None
    """Its highest allowed value."""
    against: Literal["absolute", "promoted"] = "absolute"
    """With `promoted`, the limits apply to this run's score minus that of the published model."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs min or max")
        return self


class Prompt(Section):
    """A prompt with settings of its own. A plain string is a prompt without any."""

    prompt: str
    """The text."""
    negative: str | None = None
    """Default: `evaluate.negative`."""
    size: tuple[Pixels, Pixels] | None = None
    """`[width, height]`. Default: the training resolution."""
    guidance: Guidance | None = None
    """Default: `evaluate.guidance`."""
    steps: SamplerSteps | None = None
    """Default: `evaluate.steps`."""
    control: Location | None = None
    """LLLite: the conditioning image. Default: one from the dataset."""
    references: Annotated[tuple[Location, ...], Field(max_length=MOST_REFERENCES)] = ()
    """The images to edit. Default: if the datasets have references, those of a held-out pair."""


def _as_prompt(value: Any) -> Any:
    return {"prompt": value} if isinstance(value, str) else value


class Evaluate(Section):
    """Samples and scores of the base model and of each kept checkpoint."""

    prompts: tuple[Annotated[Prompt, BeforeValidator(_as_prompt)], ...] | None = None
    """Default: up to four of the dataset's captions. `[]` generates no samples."""
    negative: str | None = None
    """The negative prompt."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0, 1)
    """Each prompt is sampled once at each seed."""
    steps: SamplerSteps | None = None
    """Euler sampling steps. Default: [the model's](models.md); 12 for a miniature."""
    guidance: Guidance | None = None
    """Guidance scale, where 1 is none, as in ComfyUI. Default: the model's; 2 for a miniature."""
    class_prompt: str | None = None
    """A prompt that training should leave alone, such as `a photo of a dog`. Default: `prior.prompt`."""
    adaptive: bool = False
    """Spend samples on [the checkpoints that can still be the best](evaluation.md#fewer-samples)."""
    subject_model: str = "facebook/dinov2-small"
    """The image encoder for likeness, as a hub id or a folder. `""` does without."""
    prompt_model: str = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
    """The CLIP or SigLIP model for prompt following, as a hub id or a folder. `""` does without."""
