"""Scoring models for tests."""

import json
import shutil

import torch
import transformers

from safelight.models.sources import MINIATURES

VISION = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def save_scorers(folder):
    """A DINOv2 and a CLIP, small and with random weights."""
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**VISION)).save_pretrained(folder / "dino")
    transformers.BitImageProcessorPil(**CROP).save_pretrained(folder / "dino")
    text = json.loads((MINIATURES / "sd15/text_encoder/config.json").read_text()) | {"dtype": "float32"}
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=VISION)).save_pretrained(
        folder / "clip"
    )
    transformers.CLIPImageProcessorPil(**CROP).save_pretrained(folder / "clip")
    shutil.copytree(MINIATURES / "sd15/tokenizer", folder / "clip", dirs_exist_ok=True)
    return {"subject_model": str(folder / "dino"), "prompt_model": str(folder / "clip")}
