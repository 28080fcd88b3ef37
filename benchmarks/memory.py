"""The VRAM that each stage of a LoRA takes at full size, calculated. Needs no GPU.

    python benchmarks/memory.py [sdxl flux ...]     # the figures in each family's `lora_vram`
    python benchmarks/memory.py flux3 qwen-image --references 1
    python benchmarks/memory.py --host flux krea2   # the host's peak while a denoiser loads, measured

Each figure is the peak of live tensors, plus 1.5 GiB for the driver and the allocator. The tensors are
fakes in bfloat16, put through the stages' own layers and passes: rank 16, AdamW, batch 1, the longest
caption, every block checkpointed, nothing compiled, and the VAE in its smallest tiles. With more room,
a stage takes more.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import resource
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import _support  # noqa: F401
import torch
from architectures import ARCHITECTURES, build
from full_size import TEXT, Tally, batch_of, converted, full_size_family
from speed import apart
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from safelight.models.families.spec import VRAM_ALLOWANCE
from safelight.trainer.encoding.jitter import jittered
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.fusion import fusion_of
from safelight.trainer.families import family_of
from safelight.trainer.families.base import Batch, Family
from safelight.trainer.methods import Trainable
from safelight.trainer.optimizer_specs import OPTIMIZERS

SIDES = {"sd15": 512, "sd21": 768}
CPU, HALF = torch.device("cpu"), torch.bfloat16


class Card(Tally):
    def __init__(self, name: str, quantize: str | None, divisor: int, references: int) -> None:
        super().__init__()
        self.name, self.side = name, SIDES.get(name, 1024) // divisor
        self.family = full_size_family(
            name, CPU, references, method={"kind": "lora", "rank": 16}, train={"quantize": quantize}
        )
        self.peaks: dict[str, float] = {}

    @contextlib.contextmanager
    def stage(self, title: str) -> Iterator[None]:
        self.peak = self.live
        with self:
            yield
        self.peaks[title] = max(self.peaks.get(title, 0), self.peak / 2**30 + VRAM_ALLOWANCE)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = function(*args, **(kwargs or {}))
        if not (isinstance(outputs, torch.Tensor) and outputs.device.type == "meta"):
            self.watch(outputs)
        return outputs

    def load(self, component: str, network: Any, fused: bool = False) -> Any:
        """Layer by layer, as the reader does."""

        def read(path: str) -> None:
            for layer in network.get_submodule(path).modules():
                for name, empty in list(layer.named_parameters(recurse=False)):
                    if empty.is_meta:
                        setattr(layer, name, torch.nn.Parameter(torch.empty(empty.shape, dtype=HALF), False))

        self.family._arrange(component, network, fused, read)
        read("")
        for layer in network.modules():
            for name, empty in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, torch.zeros(empty.shape, dtype=empty.dtype))
        if shared := getattr(network, "shared", None):  # T5's embeddings have two names
            network.encoder.embed_tokens = shared
        return network.eval()

    def batch(self, rows: int = 1) -> Batch:
        batch = batch_of(self.name, self.side, self.family.recipe.reference_count)
        tokens = 231 if self.name.startswith("sd") else 560 if self.name == "flux3" else 512
        batch["prompt_embeds"] = torch.zeros(1, tokens, *TEXT[self.name][1:-1])
        batch["prompt_mask"] = torch.ones(1, tokens, dtype=torch.bool)
        return {name: torch.cat([t] * rows) if t.ndim else t for name, t in batch.items()}


def _autocast() -> torch.autocast:
    return torch.autocast("cpu", HALF, cache_enabled=False)


@torch.no_grad()
def _encoders(card: Card, empty: Callable[[str], Any]) -> None:
    family = card.family
    with card.stage("latents"):
        vae = card.load("vae", empty("vae"))
        family.vae.encode(vae, torch.zeros(1, 3, card.side, card.side, dtype=HALF))
        del vae
    with card.stage("text"):
        # Fakes cannot be read, so each encoder runs by itself, and keeps every layer's states.
        encoders = [card.load(name, empty(name)) for name in family.encoders]
        for encoder in encoders:
            tokens = min(512, getattr(encoder.config, "max_position_embeddings", 512))
            sees = family.text.sees_references  # it takes the last state alone
            if sees:
                tokens += family.recipe.reference_count * (card.side // 32) ** 2
            if hasattr(encoder, "get_input_embeddings"):
                encoder = getattr(encoder, "language_model", encoder)
                encoder(torch.zeros(1, tokens, dtype=torch.long), output_hidden_states=not sees)


def _denoiser(card: Card, empty: Callable[[str], Any]) -> None:
    family, name = card.family, card.family.denoiser
    with card.stage("train"):
        components = {name: card.load(name, empty(name), fused=True)}
        components[name].enable_gradient_checkpointing(
            lambda *arguments: checkpoint(*arguments, use_reentrant=False, preserve_rng_state=False)
        )
        weights = list(Trainable(family, components).weights.values())

        def loss(batch: Batch) -> torch.Tensor:
            with _autocast():
                return family.loss(components, batch)

        executor = EagerExecutor(loss, weights)
        state = torch.empty(OPTIMIZERS["adamw"].state_bytes * len(executor.gradients), dtype=torch.uint8)
        executor.run(card.batch())  # the self-check's reference
        executor.optimizations = [fusion_of(family, components, HALF)]
        executor.run(card.batch())
    for title in ("previews", "evaluate"):
        with card.stage(title), torch.no_grad():
            batch = card.batch(1 if family.model.takes_guidance or family.spec.guidance == 1 else 2)
            with _autocast(), executor.optimizations[0].applied():
                family.prediction(components, batch)
            family.vae.enable_tiling(vae := card.load("vae", empty("vae")), 256)
            _decode_one_tile(vae, batch)
            del vae, batch
        state = None  # noqa: F841


def _decode_one_tile(vae: Any, batch: Batch) -> None:
    kind, side = type(vae).__name__, 256 // getattr(vae, "spatial_compression_ratio", 8)
    tile = batch["latents"][:1, :, :side, :side].to(HALF)
    options = {"first_chunk": True} if kind.endswith("21") else {}
    vae.decoder(tile[:, :, None] if "Qwen" in kind else tile, **options)


@torch.no_grad()
def _export(card: Card, empty: Callable[[str], Any]) -> None:
    family, name = card.family, card.family.denoiser
    with card.stage("export"):
        components = {name: card.load(name, empty(name))}
        Trainable(family, components)
        with (
            _autocast(),
            mock.patch("torch.Generator"),
            mock.patch("torch.Tensor.uniform_"),
            jittered(components.values(), 0.01),
        ):
            family.prediction(components, card.batch())


def peaks(name: str, quantize: str | None, divisor: int = 1, references: int = 0) -> dict[str, float]:
    """GiB by stage, with the model's side divided by `divisor`."""
    found: dict[str, float] = {}
    parts = [_encoders, _denoiser, _export]
    for part in parts:
        card = Card(name, quantize, divisor, references)
        wanted = ARCHITECTURES[name] if part is _encoders else [card.family.denoiser, "vae", "vae"]
        built = [(component, build(name, component, "meta")) for component in wanted]

        def empty(component: str, built: list[tuple[str, Any]] = built) -> Any:
            return built.pop([own for own, _ in built].index(component))[1]

        with FakeTensorMode(allow_non_fake_inputs=True), mock.patch("torch.nn.Module._apply", converted):
            part(card, empty)
        found |= card.peaks
    return found


def _with_blank_weights(family: Family, name: str, folder: Path) -> Family:
    """Its denoiser is a sparse file of full size, which takes no room on disk."""
    header, end = {}, 0
    for key, weight in build(name, family.denoiser, "meta").named_parameters():
        start, end = end, end + 2 * weight.numel()
        header[key] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (path := folder / "denoiser.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    parts = dict(family.model.components)
    parts[family.denoiser] = parts[family.denoiser].model_copy(update={"files": [str(path)]})
    return family_of(family.model.model_copy(update={"components": parts}), family.recipe, family.device)


def host_peak(name: str, quantize: str, device: str) -> float:
    """GB resident. The meta device stands in for a GPU; with the CPU the quantized model stays there too."""
    family = full_size_family(
        name, torch.device(device), method={"kind": "lora"}, train={"quantize": quantize}
    )
    with tempfile.TemporaryDirectory() as folder:
        _with_blank_weights(family, name, Path(folder)).load([family.denoiser], HALF, fused=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--host", action="store_true")
    parser.add_argument("--references", type=int, default=0, help="each of the target's size")
    args = parser.parse_args()
    for name in args.models:
        if args.host:
            for quantize, device in (("int8", "meta"), ("nf4", "meta"), ("int8", "cpu")):
                print(
                    f"{name} {quantize} on {device}: {apart(host_peak, name, quantize, device):.1f} GB",
                    flush=True,
                )
            continue
        # float8 takes a little less than int8.
        for quantize, divisor in ((None, 1), ("int8", 1), ("nf4", 1), ("nf4", 2)):
            found = peaks(name, quantize, divisor, args.references)
            stages = ", ".join(f"{stage} {math.ceil(10 * gib) / 10}" for stage, gib in found.items())
            print(f"{name:8} {SIDES.get(name, 1024) // divisor:4}² {quantize or '':5} {stages}", flush=True)


if __name__ == "__main__":
    main()
