"""The `[method]` table: what is trained."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .section import Count, Location, Rate, Section, Share

Rank = Annotated[int, Field(ge=1, le=1024)]


@dataclass(frozen=True)
class MethodKind:
    """What is known of a method without torch."""

    parts: tuple[str, ...]
    formats: tuple[str, ...]
    learning_rate: float
    optional_formats: tuple[str, ...] = ()

    @property
    def all_formats(self) -> tuple[str, ...]:
        return self.formats + self.optional_formats


KINDS = {
    "lora": MethodKind(("lora",), ("kohya", "diffusers"), 1e-4, ("sd-scripts",)),
    "lokr": MethodKind(("lokr",), ("kohya",), 1e-4),
    "textual_inversion": MethodKind(("embeddings",), ("embedding",), 5e-3),
    "pivotal": MethodKind(("embeddings", "lora"), ("kohya", "diffusers", "embedding"), 1e-4),
    "full": MethodKind(("full",), ("pipeline", "checkpoint"), 5e-6),
    "lllite": MethodKind(("lllite",), ("lllite",), 2e-4),
}

# The parts that each setting needs. Settings that are not listed suit every method.
_NEEDS = {
    ("lora",): "alpha conv dropout",
    ("lokr",): "factor",
    ("lora", "lokr"): "targets init",
    ("lora", "lllite"): "rank",
    ("lora", "lokr", "full"): "text_encoders text_encoder_learning_rate",
    ("lllite",): "control_dim",
    ("embeddings",): "tokens vector_shuffle vector_dropout embedding_decay embedding_norm",
}
_PIVOTAL_ONLY = ("embedding_steps", "embedding_learning_rate", "continue_embeddings")


class Token(Section):
    """A new word to learn."""

    token: Annotated[str, Field(pattern=r"^[^\s,]{1,64}$")]
    """How captions spell it, such as `<dog>`."""
    init: str | None = None
    """Words whose embeddings it starts from."""
    file: Location | None = None
    """An embedding file to start from instead."""
    vectors: Annotated[int, Field(ge=1, le=75)] | None = None
    """How many vectors stand for it. Default: as many as `file` has, or 1."""

    @property
    def stem(self) -> str:
        """The name of its exported file, which is also the word that UIs trigger on."""
        return re.sub(r"[^\w-]+", "_", self.token).strip("_") or "token"

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if bool(self.init and self.init.strip()) == bool(self.file):
            raise ValueError('give either init, a word to start from such as "dog", or file')
        return self


class Method(Section):
    """What is trained."""

    kind: Literal["lora", "lokr", "textual_inversion", "pivotal", "full", "lllite"] = "lora"
    """The method."""
    rank: Rank | None = None
    """The width of a LoRA (default 16) or of an LLLite module (default 64)."""
    alpha: Rate | None = None
    """A LoRA's change is scaled by alpha / rank. Default: the rank."""
    factor: Annotated[int, Field(ge=2, le=1024)] | None = None
    """LoKr: the side of its small factor, at most. The file shrinks with its square. Default: 8."""
    targets: tuple[str, ...] = ()
    """Ends of layer names, such as `to_q`. Default: every projection in the transformer blocks."""
    conv: bool = False
    """Also adapt the resnets and the up- and downsamplers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on a LoRA's input. Steps with dropout run without CUDA graphs."""
    init: Location | None = None
    """A kohya or diffusers LoRA file to start from, or for a LoKr a LoKr file."""
    text_encoders: bool = False
    """Train the text encoders too."""
    text_encoder_learning_rate: Rate | None = None
    """Default: `train.learning_rate`."""
    tokens: tuple[Token, ...] = ()
    vector_shuffle: bool = False
    """Shuffle a token's vectors while training."""
    vector_dropout: Share = 0.0
    """The chance that one of a token's vectors is left out while training. One always stays."""
    embedding_decay: Annotated[float, Field(ge=0)] = 0.0
    """After each update a vector's norm moves toward `embedding_norm` by this times the learning rate."""
    embedding_norm: Rate = 0.4
    """The norm that decay moves toward."""
    embedding_steps: Count | None = None
    """Pivotal: the first steps, which train the embeddings alone. Default: half of `train.steps`."""
    embedding_learning_rate: Rate | None = None
    """Pivotal: the embeddings' rate. Default: 5e-3."""
    continue_embeddings: bool = False
    """Pivotal: keep training the embeddings beside the LoRA."""
    control_dim: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = 32
    """LLLite: the width of the control image's embedding."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Export a moving average of the trained weights, with this decay."""

    @property
    def parts(self) -> tuple[str, ...]:
        return KINDS[self.kind].parts

    @property
    def adapter(self) -> str | None:
        """The kind of file that `init` takes, for a method that changes single layers."""
        return "LoKr" if "lokr" in self.parts else "LoRA" if "lora" in self.parts else None

    @property
    def changes_text(self) -> bool:
        """Whether training changes what a caption is encoded to."""
        return self.text_encoders or bool(self.tokens)

    @property
    def trains_base(self) -> bool:
        """Whether the base model's own weights change."""
        return "full" in self.parts

    @property
    def needs_control(self) -> bool:
        return "lllite" in self.parts

    @model_validator(mode="after")
    def _settings_suit_the_kind(self) -> Self:
        given = self.keyed()
        unused = [name for name in _PIVOTAL_ONLY if name in given and len(self.parts) == 1]
        for parts, names in _NEEDS.items():
            if not set(parts) & set(self.parts):
                unused += [name for name in names.split() if name in given]
        if unused:
            raise ValueError(f'kind = "{self.kind}" has no use for {", ".join(unused)}; remove it')
        if "embeddings" in self.parts and not self.tokens:
            raise ValueError(f'kind = "{self.kind}" needs tokens = [{{ token = "<dog>", init = "dog" }}]')
        if len({token.stem.lower() for token in self.tokens}) < len(self.tokens):
            raise ValueError("two tokens differ only in case or punctuation; rename one")
        if self.text_encoder_learning_rate and not self.text_encoders:
            raise ValueError("text_encoder_learning_rate needs text_encoders = true")
        return self


def formats_for_uis(formats: tuple[str, ...]) -> tuple[str, ...]:
    """Without those that only hold the same weights for another program."""
    usual = {"diffusers": "kohya", "sd-scripts": "kohya", "pipeline": "checkpoint"}
    return tuple(name for name in formats if usual.get(name) not in formats)


def numbered_path(path: str, name: str, step: int) -> str:
    """A path within the export's folder, as `export.also` has it for the checkpoint of that step."""
    if path.startswith((f"{name}-diffusers", f"{name}-pipeline")):
        return f"{name}-{step:06d}{path.removeprefix(name)}"
    return re.sub(r"(?=\.safetensors$)", f"-{step:06d}", path)


EMBEDDINGS, SNAPSHOTS, EARLIER_SNAPSHOTS = "embeddings", "snapshots", "snapshots/earlier"


def export_path(format_name: str, name: str, method: Method, embeddings: str = EMBEDDINGS) -> str:
    """The file or folder that a user loads, within the export's folder."""
    if format_name == "embedding":
        return f"{embeddings}/{method.tokens[0].stem}.safetensors" if len(method.tokens) == 1 else embeddings
    folders = {
        "diffusers": f"{name}-diffusers/pytorch_lora_weights.safetensors",
        "pipeline": f"{name}-pipeline",
        "sd-scripts": f"{name}-sd-scripts.safetensors",
    }
    return folders.get(format_name, f"{name}.safetensors")
