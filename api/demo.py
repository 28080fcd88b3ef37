"""The demo: the ordinary pipeline, on a toy model and images that it generates."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..configs import Recipe, UserError
from ..demo import subject
from ..tasks.engine.outcomes import Outcome

_RECIPE = Path(subject.__file__).with_name("recipe.toml")


def prepare_demo(folder: Path) -> Path:
    """Write its pictures, and return its recipe."""
    recipe = folder / "recipe.toml"
    is_earlier_demo = recipe.is_file() and b"miniature:" in recipe.read_bytes()
    if folder.exists() and not is_earlier_demo and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Name a new folder: safelight demo FOLDER")
    folder.mkdir(parents=True, exist_ok=True)
    if not is_earlier_demo:
        shutil.copyfile(_RECIPE, recipe)
    subject.write_pictures(folder / "pictures")
    return recipe


@dataclass(frozen=True)
class DemoResult:
    grid: str
    scores: dict[str, dict[str, int]]
    """For `before` and `after`: of how many `pictures` the `subject` and the `background` are right."""
    examples: dict[str, list[Image.Image]]


def grade_demo(folder: Path, recipe: Recipe, outcome: Outcome) -> DemoResult | None:
    if not outcome.evaluation or not recipe.evaluate.prompts:
        return None
    samples, seeds = Path(outcome.files["grid"]).parent, recipe.evaluate.seeds
    grid = shutil.copyfile(samples / "grid.png", folder.absolute() / "before-and-after.png")
    scores, examples = {}, {}
    for label, model in (("before", "base"), ("after", f"step-{outcome.evaluation.checkpoint}")):
        pictures = [
            (prompt.prompt, Image.open(samples / model / f"{row}-{seed}.png").copy())
            for row, prompt in enumerate(recipe.evaluate.prompts)
            for seed in seeds
        ]
        scores[label] = subject.score(pictures)
        examples[label] = [image for _, image in pictures[:: len(seeds) + 1]][:5]
    return DemoResult(str(grid), scores, examples)
