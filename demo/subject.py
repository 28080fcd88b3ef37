"""The demo's subject: pictures of it, and how often it shows in a model's."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from . import world

PROMPT = "a photo of a sks star on a {} background"
SUBJECT = ("star", "orange", "blue")


def as_image(picture: torch.Tensor) -> Image.Image:
    return Image.fromarray((picture.permute(1, 2, 0) * 255).round().byte().numpy())


def read_image(image: Image.Image) -> world.Reading:
    return world.read(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255)


def write_pictures(folder: Path, prompt: str = PROMPT, subject: tuple[str, str, str] = SUBJECT) -> None:
    """Twenty large ones of that shape, colour and core, four on each background. Files that exist stay."""
    rng, (shape, color, core) = random.Random(0), subject
    folder.mkdir(parents=True, exist_ok=True)
    for index, background in enumerate([*world.BACKGROUNDS] * 4):
        while (scene := world.random_scene(rng)).size != "large":
            pass
        scene = replace(scene, shape=shape, color=color, core=core, background=background)
        if not (path := folder / f"{index:02d}.png").exists():
            as_image(world.draw([scene])[0]).save(path)
        if not path.with_suffix(".txt").exists():
            path.with_suffix(".txt").write_text(prompt.format(background) + "\n")


def write_silhouette_pairs(pictures: Path, controls: Path, count: int, *, shuffled: bool = False) -> None:
    """Captioned scenes, and silhouettes under the same names. `shuffled` gives each another's."""
    rng = random.Random(0)
    scenes = [world.random_scene(rng) for _ in range(count)]
    for folder in (pictures, controls):
        folder.mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        as_image(world.draw([scene])[0]).save(pictures / f"{index:03d}.png")
        (pictures / f"{index:03d}.txt").write_text(world.describe(scene, rng))
        as_image(world.silhouettes([scenes[index - shuffled]])[0]).save(controls / f"{index:03d}.png")


def edit_pairs(count: int, seed: int) -> list[tuple[world.Scene, world.Scene]]:
    """Scenes before and after an edit that no miniature knows: the background turns brown."""
    rng = random.Random(seed)
    others = [name for name in world.BACKGROUNDS if name != "brown"]
    scenes = [replace(world.random_scene(rng), background=rng.choice(others)) for _ in range(count)]
    return [(scene, replace(scene, background="brown")) for scene in scenes]


def write_edit_pairs(before: Path, after: Path, count: int, *, shuffled: bool = False) -> None:
    """Under the same names. `shuffled` gives each another's reference."""
    pairs = edit_pairs(count, 0)
    for folder, side, shift in ((before, 0, shuffled), (after, 1, 0)):
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            as_image(world.draw([pairs[index - shift][side]])[0]).save(folder / f"{index:03d}.png")


def write_miscaptioned(folder: Path, rng: random.Random, facts: Sequence[str]) -> list[str]:
    """Forty captioned scenes. Returns the names of four, whose captions have those facts wrong."""
    folder.mkdir(parents=True, exist_ok=True)
    choices, wrong = {"color": world.COLORS, "background": world.BACKGROUNDS}, rng.sample(range(40), 4)
    for index in range(40):
        as_image(world.draw([scene := world.random_scene(rng)])[0]).save(folder / f"{index:02d}.png")
        told = {fact: getattr(scene, fact) for fact in choices}
        if index in wrong:
            for fact in facts:
                told[fact] = rng.choice([other for other in choices[fact] if other != told[fact]])
        caption = f"a {told['color']} {scene.shape} on a {told['background']} background"
        (folder / f"{index:02d}.txt").write_text(caption)
    return [f"{index:02d}.png" for index in wrong]


def is_subject(reading: world.Reading) -> bool:
    return (reading.shape, reading.color, reading.core) == SUBJECT


def score(pictures: Iterable[tuple[str, Image.Image]]) -> dict[str, int]:
    """Of (prompt, picture) pairs: how many there are, show the subject, and have the prompt's background."""
    readings = [(prompt, read_image(image)) for prompt, image in pictures]
    return {
        "pictures": len(readings),
        "subject": sum(is_subject(reading) for _, reading in readings),
        "background": sum(f"{reading.background} background" in prompt for prompt, reading in readings),
    }
