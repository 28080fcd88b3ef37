"""Loading one component, tensor by tensor, from exactly the files that were hashed."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import accelerate
import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils
from safetensors import safe_open
from torch import Tensor, nn

from ...configs.errors import UserError, some
from ...models.files.headers import StoredTensor, read_header
from ...models.files.quantization import (
    BLOCKS,
    Quantization,
    is_bookkeeping,
    quantized_weights,
    unpacked_shape,
)
from ...models.info import BaseModelInfo
from .dequantize import dequantized
from .lora_files import LoraLayer
from .original_names import OPEN_CLIP

Shapes = Mapping[str, list[int]]
_T5_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight")


def empty_network(model: BaseModelInfo, name: str) -> nn.Module:
    """The component's model, with its parameters on the meta device."""
    component, (library, kind_name) = model.components[name], model.family.components[name].split(".")
    kind = getattr(importlib.import_module(library), kind_name)
    try:
        with accelerate.init_empty_weights():
            if issubclass(kind, transformers.PreTrainedModel):
                sees = "vision_config" in kind.config_class.sub_configs
                config = component.config if sees else component.config.get("text_config", component.config)
                return kind(kind.config_class.from_dict(config))
            network = kind.from_config(component.config)
            for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
                for statistic in ("running_mean", "running_var"):  # as parameters, they are read and checked
                    setattr(norm, statistic, nn.Parameter(getattr(norm, statistic), False))
            return network
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"model: {component.folder}/config.json describes no {name} ({cause}). Download it again."
        ) from error


def _renamed_by(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], shapes: Shapes
) -> dict[str, StoredTensor]:
    """Follow the names through a converter of diffusers', with a one-element tensor standing for each."""
    names = list(shapes)
    marks = {name: torch.full([1] * len(shapes[name]), index) for index, name in enumerate(names)}
    return {name: StoredTensor(names[int(mark)]) for name, mark in convert(marks).items() if mark is not None}


def _clip_tensors(network: Any, shapes: Shapes) -> dict[str, StoredTensor]:
    width, found = network.config.hidden_size, {}
    for parameter, _ in network.named_parameters():
        name = original = parameter.removeprefix("text_model.")
        for ours, theirs in OPEN_CLIP.items():
            original = original.replace(ours, theirs)
        candidates = [StoredTensor(f"text_model.{name}"), StoredTensor(name), StoredTensor(original)]
        if match := re.fullmatch(r"(.*)([qkv])_proj\.(\w+)", original):
            start = "qkv".index(match[2]) * width
            candidates.append(StoredTensor(f"{match[1]}in_proj_{match[3]}", (slice(start, start + width),)))
        elif name == "text_projection.weight":
            candidates.append(StoredTensor("text_projection", transposed=True))
        if stored := next((stored for stored in candidates if stored.name in shapes), None):
            found[parameter] = stored
    return found


def _locate(network: Any, shapes: Shapes) -> dict[str, StoredTensor]:
    """Where each parameter lies, whether the file has diffusers' names or those of the original code."""
    if isinstance(network, transformers.T5EncoderModel):  # its embeddings have two names, and are saved once
        saved = next((name for name in _T5_EMBEDDINGS if name in shapes), None)
        found = {name: StoredTensor(name) for name in shapes if name not in _T5_EMBEDDINGS}
        return found | ({"shared.weight": StoredTensor(saved)} if saved else {})
    if isinstance(network, transformers.CLIPPreTrainedModel):
        return _clip_tensors(network, shapes)
    if isinstance(network, transformers.PreTrainedModel):
        # It may have been saved with a head or a vision tower.
        own = "language_model." if hasattr(network, "visual") else ""
        bare = {re.sub(r"^(model\.)?(language_model\.)?", "", name): name for name in shapes}
        return {n if n.startswith("visual.") else own + n: StoredTensor(name) for n, name in bare.items()}
    config = network.config

    def convert(marks: dict[str, Tensor]) -> Mapping[str, Tensor]:
        if "input_blocks.0.0.weight" in marks:
            whole = {f"model.diffusion_model.{name}": mark for name, mark in marks.items()}
            return single_file_utils.convert_ldm_unet_checkpoint(whole, config)
        if "encoder.norm_out.weight" in marks:
            # FLUX.2's has these layers inside its halves, and statistics beside them.
            marks = {re.sub(r"^\w+\.(?=(post_)?quant_conv\.)", "", name): m for name, m in marks.items()}
            statistics = {name: mark for name, mark in marks.items() if name.startswith("bn.")}
            return single_file_utils.convert_ldm_vae_checkpoint(marks, config) | statistics
        network._fix_state_dict_keys_on_load(marks)  # old VAEs name their attention layers otherwise
        return marks

    return _renamed_by(convert, shapes)


def _cut(tensor: Tensor, stored: StoredTensor) -> Tensor:
    tensor = torch.cat([tensor[rows] for rows in stored.rows]) if stored.rows else tensor
    return tensor.T if stored.transposed else tensor


def _without_flat_axes(shape: torch.Size) -> list[int]:
    """A 1×1 convolution in one code base is a linear layer in the other, and an image's kernel a video's."""
    return [*shape[:2], *(side for side in shape[2:] if side > 1)]


class BlankReader:
    """Fills an empty network with zeros."""

    def __init__(self, network: Any) -> None:
        self._network = network
        of_diffusers = isinstance(network, diffusers.ModelMixin)
        self._float32_modules = set((of_diffusers and network._keep_in_fp32_modules) or ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _weight(self, name: str, shape: torch.Size) -> Tensor:
        return torch.zeros(())

    def load(self, path: str, dtype: torch.dtype, device: torch.device) -> None:
        """Read those parameters of the module at `path` that are still empty."""
        network = self._network
        for name, empty in list(network.get_submodule(path).named_parameters(path)):
            if empty.is_meta and name != _T5_EMBEDDINGS[1]:
                # T5 clamps what overflows in float16, and so would be wrong in silence.
                is_wide = dtype == torch.float16 and name.endswith(".wo.weight")
                is_wide |= not self._float32_modules.isdisjoint(name.split("."))
                tensor = torch.empty(empty.shape, dtype=torch.float32 if is_wide else dtype, device=device)
                tensor.copy_(self._weight(name, empty.shape))
                owner, _, leaf = name.rpartition(".")
                network.get_submodule(owner).register_parameter(leaf, nn.Parameter(tensor, False))
        if not path and isinstance(network, transformers.T5EncoderModel):
            network.encoder.embed_tokens.weight = network.shared.weight


class ComponentReader(BlankReader):
    """Fills an empty network. The constructor checks the files' names and shapes, and reads no weights."""

    def __init__(
        self, network: Any, model: BaseModelInfo, name: str, merged: Mapping[str, LoraLayer] | None = None
    ) -> None:
        """The LoRA layers in `merged` are added to their weights, before any rounding."""
        self._merged = merged or {}
        self._spec, component = model.family, model.components[name]
        super().__init__(network)
        self._name, self._component = name, component
        self._prefix = prefix = component.prefix or ""
        self._paths: dict[str, str] = {}
        self._formats: dict[str, Quantization] = {}
        self.spare: list[str] = []
        """The known tensors that the files hold beside the weights, and that are passed over."""
        shapes = {}
        for path in component.files:
            header = read_header(path)
            self._formats |= quantized_weights(path, header, prefix=prefix)
            for key in (key for key in header.tensors if key.startswith(prefix)):
                self._paths[own_name := key.removeprefix(prefix)] = path
                if name == self._spec.denoiser and re.search(self._spec.spare_tensors, own_name):
                    self.spare.append(own_name)
                elif not is_bookkeeping(key):
                    shapes[own_name] = unpacked_shape(header, key)
        try:
            own = {self._spec.denoiser: self._spec.denoiser_tensors, "vae": self._spec.vae_tensors}.get(name)
            self._stored = (own and own(shapes, network.config)) or _locate(network, shapes)
        except KeyError as error:
            raise self._misfit(f"lacks {error.args[0]}") from None
        self._check(shapes)
        self._files: dict[str, Any] = {}
        self._closing = contextlib.ExitStack()
        self._last: tuple[str, Tensor] | None = None

    def _misfit(self, fault: str) -> UserError:
        component = self._component
        config = (
            f"{component.folder}/config.json" if component.folder else f"{self._spec.title}'s architecture"
        )
        return UserError(
            f"model: the {self._name} in {component.files[0]} {fault}, so it does not fit {config}. "
            "Check that the files belong together."
        )

    def _check(self, shapes: Shapes) -> None:
        wanted = {name: p for name, p in self._network.named_parameters() if name != _T5_EMBEDDINGS[1]}
        if missing := [name for name in wanted if name not in self._stored]:
            raise self._misfit(f"lacks {some(missing, 3)}")
        for name, parameter in wanted.items():
            stored = self._stored[name]
            shape = _cut(torch.empty(shapes[stored.name], device="meta"), stored).shape
            is_flat = shape == (parameter.numel(),)  # as Krea 2 stores its modulation tables
            if is_flat or self._is_padded(stored, shape, parameter.shape):
                continue
            if _without_flat_axes(shape) != _without_flat_axes(parameter.shape):
                raise self._misfit(f"has {name} of shape {list(shape)} for {list(parameter.shape)}")
        # Many transformers are FLUX.1's with layers added, which must not be dropped in silence.
        is_strict = self._name == "transformer" and self._component.prefix is not None
        if is_strict and (extra := [s.name for name, s in self._stored.items() if name not in wanted]):
            raise self._misfit(f"also has {some(extra, 3)}")

    def _is_padded(self, stored: StoredTensor, shape: torch.Size, wanted: torch.Size) -> bool:
        quantization = self._formats.get(self._prefix + stored.name)
        block = quantization and BLOCKS.get(quantization.format)
        return bool(block and list(shape) == [side + -side % block for side in wanted])

    def __enter__(self) -> Self:
        for path in self._component.files:
            # Read, not mapped: mapped pages count against Windows' commit limit, and a file can change.
            self._files[path] = self._closing.enter_context(safe_open(path, "pt", backend="pread"))
        return self

    def __exit__(self, *_: object) -> None:
        self._last = None
        self._closing.close()

    def _read(self, name: str) -> Tensor:
        return self._files[self._paths[name]].get_tensor(self._prefix + name)

    def _dequantized(self, name: str) -> Tensor:
        def beside(leaf: str) -> Tensor | None:
            other = name.removesuffix("weight") + leaf
            return self._read(other) if other in self._paths else None

        if not (self._last and self._last[0] == name):  # the parts of a fused tensor follow one another
            self._last, tensor = None, self._read(name)
            if quantization := self._formats.get(self._prefix + name):
                tensor = dequantized(tensor, quantization, beside)
            self._last = name, tensor
        return self._last[1]

    def _weight(self, name: str, shape: torch.Size) -> Tensor:
        stored = self._stored[name]
        weight = _cut(self._dequantized(stored.name), stored)
        if self._is_padded(stored, weight.shape, shape):
            weight = weight[: shape[0], : shape[1]]
        lora = self._merged.get(name)
        return weight.float().reshape(shape) + lora.change().view(shape) if lora else weight.reshape(shape)
