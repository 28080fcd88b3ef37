"""The family spec: all that is known of a family of models without torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...configs.errors import UserError
from ...configs.recipe import Conditioning, Recipe
from ..files.components import Component
from ..files.headers import Header, StoredTensor
from ..text import TextSpec

if TYPE_CHECKING:
    from ..info import BaseModelInfo

Config = Mapping[str, Any]
VRAM_ALLOWANCE = 1.5
"""The GiB in each figure of `Vram` that are for the driver and the allocator."""


def unsupported(setting: str, what: str) -> UserError:
    from . import FAMILIES

    *titles, last = (family.title for family in FAMILIES.values())
    return UserError(f"{setting}: {what}. Use an {', '.join(titles)} or {last} text-to-image model.")


def depth(names: Iterable[str], pattern: str) -> int:
    """The number of blocks in the list whose name matches."""
    return len({match[1] for name in names if (match := re.match(rf"(?:{pattern})\.(\d+)\.", name))})


def renamed(name: str, table: Mapping[str, str]) -> str:
    """Replace runs of a dotted name's parts, in the table's order. `^` stands for the name's start."""
    dotted = f".^.{name}."
    for old, new in table.items():
        dotted = dotted.replace(f".{old.replace('^', '^.')}.", f".{new.replace('^', '^.')}.")
    return dotted[3:-1]


def renamed_back(name: str, table: Mapping[str, str]) -> str:
    """Undo `renamed`. It takes one pass, as an original name can hold what another entry gives."""
    originals = {new.replace("^", "^."): old.replace("^", "^.") for old, new in table.items()}
    choices = "|".join(map(re.escape, sorted(originals, key=len, reverse=True))) or "(?!)"
    return re.sub(rf"(?<=\.)({choices})(?=\.)", lambda match: originals[match[1]], f".^.{name}.")[3:-1]


class Vram(NamedTuple):
    """The GiB that a LoRA's hungriest stage takes at the model's resolution, from `benchmarks/memory.py`."""

    unquantized: float = 0
    eight_bits: float = 0
    nf4: float = 0
    least: float = 0
    """The VRAM needed in nf4, at half the resolution."""
    text: float = 0
    """The text stage's, with nothing quantized."""
    reference: float = 0
    """What each reference adds to the first three."""
    quantized_text: float = 0
    """The text stage's in 8 bits, if that is above some of the first four. `with_references` counts it."""

    def with_references(self, count: int) -> Vram:
        shares = (1, 1, 1, 0.25)  # half the resolution has a quarter of the tokens
        figures = (gib + count * share * self.reference for gib, share in zip(self, shares, strict=False))
        return Vram(*(max(gib, self.quantized_text) for gib in figures))._replace(text=self.text)

    def in_float32(self, denoiser: bool, text: bool) -> Vram:
        """These figures are for 16 bits. In 32, all doubles but the quantized weights and the allowance."""

        def doubled(gib: float, quantized: float = 0) -> float:
            return gib and 2 * gib - VRAM_ALLOWANCE - quantized

        bytes_gib = self.unquantized - self.eight_bits  # of the weights that can be quantized, at one each
        quantized = [0, bytes_gib, bytes_gib / 2, bytes_gib / 2]
        figures = map(doubled, self[:4], quantized) if denoiser else self[:4]
        return Vram(*figures)._replace(text=doubled(self.text) if text else self.text)


class FamilySpec:
    """The defaults suit a flow-matching transformer with an `AutoencoderKL`, in a diffusers folder."""

    title: str
    pipeline: str
    """The class of its pipeline in diffusers."""
    pipeline_options: tuple[str, ...] = ()
    """The entries of model_index.json that change what the pipeline computes."""
    components: ClassVar[dict[str, str]]
    """The class of each component, as `library.Class`."""
    text: type[TextSpec]
    denoiser = "transformer"
    denoiser_weights = 0.0
    """How many the official denoiser has, for a plan to go by until it is downloaded."""
    is_flow = True
    patch = 1
    """The side of the square of latents that the denoiser takes as one token."""
    methods: tuple[str, ...] = ("lora", "lokr", "full")
    conditioning: tuple[Conditioning, ...] = ()
    """The kinds of image that can guide it beside the caption."""
    has_clip_skip = False
    has_scheduler_config = True
    """Whether its folders have one. If not, its pipeline makes the built-in scheduler."""
    licence = ""
    """What the model card says of the official weights' licence, if that restricts their use."""
    blocks_without_rewriting: tuple[str, ...] = ()
    """If its modular pipeline rewrites prompts: the class of its blocks, and the block that does so."""
    guidance: float
    """The default guidance scale. As in ComfyUI, 1 is no guidance."""
    guidance_argument = "guidance_scale"
    guidance_offset = 0
    """How much lower the stock pipeline's `guidance_scale` is for the same guidance."""
    training_adapter = ""
    """The `model.training_adapter` that `init` chooses for a distilled model."""
    overflows_in_float16 = False
    """Whether the denoiser gives NaN in float16."""
    vae_defaults: ClassVar[Config] = {}
    """Values that the family's own published VAE configs leave out."""

    # Layers, by their paths in the denoiser.
    quantized_layers = r"transformer_blocks\."
    """Matches the layers that `train.quantize` is for, all of which lie inside its repeated blocks."""
    large_encoders: tuple[str, ...] = ()
    """The text encoders that `cache.quantize_text` is for."""
    lora_targets: str
    """Matches the layers that a LoRA adapts by default."""
    conv_targets = ""
    """Matches the layers that `method.conv` adds."""
    qkv_groups: tuple[tuple[str, ...], ...] = ()
    """Path suffixes of layers that read one input and can be fused, in the order of their calls."""
    cross_attention_kv: tuple[str, ...] = ()
    """Path suffixes of all layers that read `encoder_hidden_states` unchanged."""
    kohya_module = "networks.lora"
    """The module of sd-scripts that reads this family's LoRA files, if there is one."""

    lora_formats: tuple[str, ...] = ()
    """The default `export.formats` of a LoRA, if not all."""
    lora_prefix = ""
    """If diffusers reads no kohya keys for it, the start of those that both it and ComfyUI read."""
    stock_reads_lokr = False
    """Whether diffusers' pipeline loads a LoKr."""

    # Single files.
    original_names: ClassVar[dict[str, str]] = {}
    """A table for `renamed`, from the denoiser's names in the original code to diffusers'."""
    prefixes: ClassVar[dict[str, str]] = {}
    """The prefix of each component's tensors in a file that holds them all; `{denoiser}` is that one's."""
    denoiser_prefix = ""
    """The prefix of the tensors in a flow model's own file of its denoiser."""
    spare_tensors = r"^model_sampling\."
    """Matches what some of the denoiser's files hold beside its weights, and no program uses."""
    configs = ""
    """The hub repository that a single file's configs and tokenizers come from, unless they are built in."""
    built_in_configs: ClassVar[dict[str, dict[str, Any]]] = {}
    tokenizers: ClassVar[dict[str, tuple[str, str]]] = {}
    """With built-in configs: an ungated hub repository and subfolder for each text encoder's tokenizer."""
    vae_name = "(?!)"
    """Matches the usual names of its VAE's file, since several families' VAEs have the same shapes."""
    vae_kernel_dimensions = 4

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.components if name.startswith("text_encoder")]

    @property
    def is_modular(self) -> bool:
        return self.pipeline.endswith("ModularPipeline")

    def quantized_encoders(self, recipe: Recipe) -> tuple[str, ...]:
        wish = recipe.cache.quantize_text
        is_on = recipe.train.quantize in ("int8", "nf4") if wish is None else wish
        return self.large_encoders if is_on else ()

    def text_quantization(self, recipe: Recipe) -> dict[str, bool]:
        """What that adds to the keys of all that depends on encoded text."""
        return {"quantize_text": True} if self.quantized_encoders(recipe) else {}

    def tokenizer_subfolder(self, encoder: str) -> str:
        return encoder.replace("text_encoder", "tokenizer")

    def vae_setting(self, config: Config, name: str) -> Any:
        if (value := config.get(name, self.vae_defaults.get(name))) is None:
            raise UserError(f"model: the VAE's config.json has no {name}. Use a VAE made for {self.title}.")
        return value

    def latent_channels(self, vae: Config) -> int:
        return int(self.vae_setting(vae, "latent_channels"))

    def vae_scale_factor(self, vae: Config) -> int:
        return int(2 ** (len(self.vae_setting(vae, "block_out_channels")) - 1))

    def denoiser_channels(self, denoiser: Config) -> int:
        """The number of latent channels that the denoiser expects."""
        return int(denoiser["in_channels"])

    def resolution(self, model: BaseModelInfo) -> int:
        """The side of the square images that the model was trained on."""
        return int(self.vae_setting(model.components["vae"].config, "sample_size"))

    def size_multiple(self, model: BaseModelInfo) -> int:
        """What the sides of its images have to be multiples of."""
        return model.vae_scale_factor * self.patch

    def max_tokens(self, model: BaseModelInfo) -> int:
        return 512

    def sampler_settings(self, model: BaseModelInfo) -> dict[str, float]:
        return {"steps": 25, "guidance": self.guidance}

    def lora_vram(self, model: BaseModelInfo) -> Vram:
        return Vram()

    def starting_limits(self, model: BaseModelInfo, gib: float) -> tuple[int, int]:
        """The largest resolution and batch size that `init` may choose for a GPU of that size."""
        return model.resolution, 1

    def is_distilled(self, denoiser: Config) -> bool | None:
        """None if the denoiser's config does not tell."""
        return None

    def why_untrainable(self, model: BaseModelInfo) -> str | None:
        """Worded to follow the model's name, with the fix."""
        return None

    def distillation(self, model: BaseModelInfo) -> str | None:
        """What in the model's config shows that it is distilled, worded to follow its name."""
        return None

    def export_metadata(self, model: BaseModelInfo) -> dict[str, str]:
        """The `ss_*` and `modelspec.*` entries that tell a UI which base model a file is for."""
        return {"modelspec.architecture": self.title.lower()}

    def hub_repository(self, model: BaseModelInfo) -> str:
        """The repository whose pipeline a model card builds around a single-file denoiser."""
        return self.configs

    def describes_folder(self, index: Config, config_of: Callable[[str], Config]) -> bool:
        """Whether a diffusers folder with that model_index.json is of this family."""
        return index.get("_class_name") == self.pipeline

    def describes_file(self, file: Path, header: Header, prefix: str) -> bool:
        """Whether the tensors under `prefix` are this family's denoiser. Raises for an unusable variant."""
        return False

    def config_repository(self, file: Path, header: Header, prefix: str) -> str:
        return self.configs

    def config_from_names(self, component: str, names: Collection[str]) -> dict[str, Any]:
        """The part of a component's config that is read from the tensors' names in a single file."""
        return {}

    def built_in_scheduler(self, denoiser: Config, is_distilled: bool) -> dict[str, Any]:
        raise NotImplementedError

    def settled_scheduler(self, config: Config, is_distilled: bool) -> dict[str, Any]:
        """A flow model's scheduler config, with what its pipeline adds or overrides."""
        return dict(config)

    def vae_tensors(self, names: Collection[str], config: Config) -> dict[str, StoredTensor] | None:
        """Where each of the VAE's parameters lies in its file. None leaves that to diffusers."""
        return None

    def denoiser_tensors(self, names: Iterable[str], config: Config) -> dict[str, StoredTensor] | None:
        """Where each of the denoiser's parameters lies in its file. None leaves that to diffusers."""
        return None

    def vae_mismatch(self, vae: Component, own: Component | None) -> str | None:
        """Why a replacement VAE of the right shapes has other latents than the model's `own`."""
        return None
