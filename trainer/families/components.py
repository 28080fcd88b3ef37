"""Loading one component's weights, from a diffusers folder or out of a single file."""

from __future__ import annotations

import re
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm
from safetensors import safe_open
from torch import Tensor, nn

from ...configs.errors import UserError, some
from ...data.models.description import Component


def _tensors(component: Component) -> dict[str, Tensor]:
    tensors = {}
    for path in component.files:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(component.prefix or "")]  # noqa: SIM118
            tensors.update({name: file.get_tensor(name) for name in names})
    return tensors


def _from_folder(
    kind: Any, component: Component, dtype: torch.dtype, device: torch.device | None
) -> nn.Module:
    """From exactly the files that were hashed; `from_pretrained` would make its own choice."""
    tensors = _tensors(component)
    is_text = issubclass(kind, transformers.PreTrainedModel)
    with accelerate.init_empty_weights():
        config = component.config
        network = kind(kind.config_class.from_dict(config)) if is_text else kind.from_config(config)
    if is_text and not hasattr(network, "text_model"):
        tensors = {name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
    if not is_text:
        network._fix_state_dict_keys_on_load(tensors)  # old VAEs name their attention layers otherwise

    def kept(name: str, tensor: Tensor) -> Tensor:
        # T5 clamps what overflows in float16, and so would be wrong in silence.
        wide = dtype == torch.float16 and name.endswith(".wo.weight")
        # A copy, since the tensors map the file, and a checkpoint may be overwritten while it is in use.
        return tensor.to(device, torch.float32 if wide else dtype, copy=device is not None)

    network.load_state_dict({name: kept(name, t) for name, t in tensors.items()}, strict=False, assign=True)
    if hasattr(network, "shared"):  # T5 saves its embeddings once, and has them under two names
        network.encoder.embed_tokens.weight = network.shared.weight
    return network


def _from_single_file(kind: Any, component: Component, dtype: torch.dtype) -> nn.Module:
    tensors = {name: tensor.to(dtype, copy=True) for name, tensor in _tensors(component).items()}
    options = {"config": component.folder, "torch_dtype": dtype, "local_files_only": True}
    if not issubclass(kind, transformers.PreTrainedModel):
        if kind is diffusers.AutoencoderKL:
            tensors = {name.removeprefix(component.prefix or ""): tensor for name, tensor in tensors.items()}
        return kind.from_single_file(tensors, **options)
    prefix = component.prefix or ""
    if prefix.endswith("transformer."):  # some converters leave `text_model.` out
        inner = {name.removeprefix(prefix).removeprefix("text_model."): t for name, t in tensors.items()}
        tensors = {f"{prefix}text_model.{name}": tensor for name, tensor in inner.items()}
    return create_diffusers_clip_model_from_ldm(kind, tensors, **options)


def load_component(
    kind: Any, name: str, component: Component, dtype: torch.dtype, device: torch.device | None
) -> nn.Module:
    """Without a device, the weights may still be the file's own pages."""
    advice = f"does not fit {component.folder}/config.json. Check that the files belong together."
    try:
        if component.prefix is None:
            network = _from_folder(kind, component, dtype, device)
        else:
            network = _from_single_file(kind, component, dtype)
    except (ValueError, KeyError, NotImplementedError, RuntimeError) as error:
        if re.search("allocate|out of memory|CUDA", str(error)):  # the machine is at fault, not the file
            raise
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"model: the {name} in {component.files[0]} ({cause}) {advice}") from error
    if missing := [key for key, parameter in network.named_parameters() if parameter.is_meta]:
        raise UserError(f"model: the {name} in {component.files[0]} lacks {some(missing, 3)}, so it {advice}")
    return network
