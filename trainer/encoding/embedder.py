"""Unit vectors of images and texts, each model used as its publisher does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from ...models.scorers import SIGLIPS, TEXT_AND_IMAGE
from ..timeline import timed
from .vision import LOCAL_ONLY, load_pretrained

_SIGLIP_TOKENS = 64


class Embedder:
    """DINOv2 or its like, CLIP or SigLIP."""

    @timed("loading")
    def __init__(self, folder: str, device: torch.device) -> None:
        self._type = transformers.AutoConfig.from_pretrained(folder, **LOCAL_ONLY).model_type
        self._model = load_pretrained(folder, device, ("pooler.",) if self._type == "vit" else ())
        self._device = device
        self._images = transformers.AutoImageProcessor.from_pretrained(folder, **LOCAL_ONLY)
        if self._type in TEXT_AND_IMAGE:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **LOCAL_ONLY)

    @torch.no_grad()
    def images(self, images: Sequence[Image.Image]) -> np.ndarray:
        inputs = self._images(images=list(images), return_tensors="pt").to(self._device)
        if self._type in TEXT_AND_IMAGE:
            return _unit(self._model.get_image_features(**inputs).pooler_output)
        output = self._model(**inputs)
        # ViT's classifier and DINO read the class token. Their pooler was never trained.
        return _unit(output.last_hidden_state[:, 0] if self._type == "vit" else output.pooler_output)

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        options = {"truncation": True, "return_tensors": "pt"}
        if self._type in SIGLIPS:
            # It was trained on lower case, padded to one length with no mask, and reads the last place.
            lower = [text.lower() for text in texts]
            padded = self._tokenizer(lower, padding="max_length", max_length=_SIGLIP_TOKENS, **options)
            inputs = {"input_ids": padded["input_ids"].to(self._device)}
        else:
            places = self._model.config.text_config.max_position_embeddings
            length = min(places, self._tokenizer.model_max_length)
            inputs = self._tokenizer(list(texts), padding=True, max_length=length, **options).to(self._device)
        return _unit(self._model.get_text_features(**inputs).pooler_output)


def _unit(features: Tensor) -> np.ndarray:
    return torch.nn.functional.normalize(features.flatten(1), dim=1).cpu().numpy()
