"""The measurements that scores are made from: losses of checkpoints, and features of pictures and prompts."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from ..configs.errors import UserError
from ..store.packs import ItemCache, ItemReader, all_finite
from .batches import Loader
from .checkpoints import read_tensors
from .families import family_of
from .formats import as_exported
from .job import Workspace
from .learner import Learner, diverged
from .probe import Probe
from .runtime import Runtime


def measure_losses(workspace: Workspace, space: str, checkpoints: dict[str, str | None]) -> None:
    """`checkpoints` are manifests by key, with None for the base model."""
    recipe, store, runtime = workspace.recipe, workspace.store, Runtime.of(workspace.recipe)
    family = family_of(workspace.model, recipe, runtime.device)
    learner = Learner(workspace, family, runtime)
    probe = Probe(workspace, Loader(workspace, family), learner)
    base_first = sorted(checkpoints.items(), key=lambda item: bool(item[1]))
    with ItemCache(store, "losses", space).writer() as writer:
        for done, (key, manifest) in enumerate(base_first, 1):
            if checkpoint := manifest and store.required(manifest):
                learner.method.load(as_exported(read_tensors(store, checkpoint), recipe))
            losses = {name: np.array(values) for name, values in probe.measure().items()}
            if not all_finite(losses):
                raise diverged(checkpoint.info["step"] if checkpoint else 0)
            writer.add(key, losses)
            workspace.progress(done, len(checkpoints), "losses")
            workspace.end_if_stopped()


class Embedder:
    """Unit vectors from DINOv2 or its like, or from CLIP, with the model's own preprocessing."""

    def __init__(self, folder: str, device: torch.device) -> None:
        options = {"local_files_only": True, "trust_remote_code": False}
        model = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, dtype=torch.float32, **options
        )
        self._model, self._device = model.eval().to(device), device
        self._images = transformers.AutoImageProcessor.from_pretrained(folder, **options)
        self._is_clip = hasattr(model, "get_text_features")
        self._tokenizer = None
        if self._is_clip:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)

    @torch.no_grad()
    def image(self, image: Image.Image) -> np.ndarray:
        inputs = self._images(images=image, return_tensors="pt").to(self._device)
        return _unit((self._model.get_image_features if self._is_clip else self._model)(**inputs))

    @torch.no_grad()
    def text(self, text: str) -> np.ndarray:
        if self._tokenizer is None:
            raise ValueError("it has no text encoder")
        length = self._model.config.text_config.max_position_embeddings
        inputs = self._tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
        return _unit(self._model.get_text_features(**inputs.to(self._device)))


def _unit(output: Any) -> np.ndarray:
    return torch.nn.functional.normalize(output.pooler_output.flatten(), dim=0).cpu().numpy()


def embed(
    workspace: Workspace, setting: str, folder: str, space: str, samples: str, things: dict[str, list]
) -> None:
    """A thing is `["sample", KEY]` in the space `samples`, `["example", ROW]` or `["text", TEXT]`."""
    store = workspace.store
    wanted = [value for kind, value in things.values() if kind == "sample"]
    pictures = ItemReader(store, ItemCache(store, "samples", samples).survey().select(wanted))
    try:
        embedder = Embedder(folder, Runtime.of(workspace.recipe).device)
        embedder.image(Image.new("RGB", (64, 64)))
        if any(kind == "text" for kind, _ in things.values()):
            embedder.text("")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(f'{setting}: this model cannot be used ({cause}). Choose another, or "".') from None
    with ItemCache(store, "features", space).writer() as writer:
        for done, (key, (kind, value)) in enumerate(things.items(), 1):
            if kind == "text":
                vector = embedder.text(value)
            elif kind == "sample":
                vector = embedder.image(Image.fromarray(pictures.read(value)["image"]))
            else:
                (example,) = workspace.corpus.take([value])
                vector = embedder.image(Image.fromarray(workspace.pixels.of(example)))
            writer.add(key, {"vector": vector})
            workspace.progress(done, len(things), "scores")
            workspace.end_if_stopped()
