"""Latents of a real photo from SDXL's real VAE, which is downloaded."""

import os
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

DOWNLOAD = """
import huggingface_hub
files = ["config.json", "diffusion_pytorch_model.safetensors"]
print(huggingface_hub.snapshot_download("stabilityai/sdxl-vae", allow_patterns=files))
"""


@pytest.fixture
def sdxl_vae():
    online = {**os.environ, "HF_HUB_OFFLINE": "0"}
    done = subprocess.run([sys.executable, "-c", DOWNLOAD], env=online, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"the hub does not give stabilityai/sdxl-vae: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()


@pytest.mark.slow
@torch.no_grad()
def test_cached_latents_of_real_photos_are_those_of_stock_diffusers(project, sdxl_vae):
    photo = Image.open(get_sample_data("grace_hopper.jpg"))  # the US Navy's, in the public domain
    crops = {(256, 256): photo.crop((130, 90, 386, 346)), (320, 192): photo.crop((90, 330, 410, 522))}
    for size, crop in crops.items():
        crop.save(project.data / f"{size[0]}.png")
    project.set(
        model={"vae": sdxl_vae}, buckets={"resolution": 256, "step": 64}, dataset={"caption": "a photo"}
    )
    project.run("text")
    vae, context = diffusers.AutoencoderKL.from_pretrained(sdxl_vae), project.context()
    processor, batches = diffusers.image_processor.VaeImageProcessor(), project.batches(2)
    for example in context.dataset:
        size = example.geometry.width, example.geometry.height
        wanted = vae.encode(processor.preprocess(crops.pop(size)).contiguous()).latent_dist
        cached = context.reader("latents").read(context.latent_keys.of(example, False)["image"])
        assert np.allclose(cached["mean"], wanted.mean[0], atol=1e-3)
        assert np.allclose(cached["deviation"], wanted.std[0], rtol=1e-2, atol=1e-6)
        (fed,) = (batch["latents"] for batch in batches if batch["latents"].shape == wanted.mean.shape)
        scaled = wanted.mean * vae.config.scaling_factor
        assert (fed - scaled).norm() < 1e-3 * scaled.norm()
    assert not crops
