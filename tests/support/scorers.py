"""Vision models for tests: small ones with random weights, and real ones from the hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest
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


def save_lookers(folder):
    """What `curate` and `mask` need, small and with random weights. Returns those two tables of a recipe."""
    dino = save_scorers(folder)["subject_model"]
    text = {**VISION, "vocab_size": transformers.AutoTokenizer.from_pretrained(folder / "clip").vocab_size}
    config = transformers.SiglipConfig(text_config=text, vision_config=VISION | {"intermediate_size": 16})
    transformers.SiglipModel(config).save_pretrained(folder / "siglip")
    transformers.SiglipImageProcessorPil(size=CROP["crop_size"]).save_pretrained(folder / "siglip")
    shutil.copytree(MINIATURES / "sd15/tokenizer", folder / "siglip", dirs_exist_ok=True)
    encoder = {"output_channels": 32, "num_pos_feats": 16, "global_attn_indexes": [0], "mlp_dim": 16}
    config = transformers.SamConfig(
        vision_config=VISION | encoder,
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 8},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 16, "iou_head_hidden_dim": 16},
    )
    transformers.SamModel(config).save_pretrained(folder / "sam")
    sizes = {"size": {"longest_edge": 32}, "pad_size": CROP["crop_size"]}
    transformers.SamImageProcessorPil(**sizes).save_pretrained(folder / "sam")
    return {
        "curate": {"model": str(folder / "siglip")},
        "automask": {"model": str(folder / "sam"), "subject_model": dino},
    }


_DOWNLOAD = """
import sys
from unittest import mock
from safelight.models.scorers import _from_hub
print(_from_hub(*sys.argv[1:], mock.Mock()))
"""


def downloaded(name, setting):
    """The folder of a real model, fetched as a run fetches it. Only that process goes online."""
    command, online = (
        [sys.executable, "-P", "-c", _DOWNLOAD, name, setting],
        {**os.environ, "HF_HUB_OFFLINE": "0"},
    )
    done = subprocess.run(command, env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"the hub does not give {name}: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()
