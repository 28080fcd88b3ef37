"""The `demo` command: the ordinary pipeline, on a toy model and images that it generates."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text

from ...configs import UserError, load_recipe
from ...demo import subject
from ..output.shell import quoted
from ..output.terminal import out, say, table
from .run import run_recipe

_RECIPE = Path(subject.__file__).with_name("recipe.toml")


def _prepare(folder: Path) -> Path:
    recipe = folder / "recipe.toml"
    is_earlier_demo = recipe.is_file() and b"miniature:" in recipe.read_bytes()
    if folder.exists() and not is_earlier_demo and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} holds other files. Name a new folder: safelight demo FOLDER")
    folder.mkdir(parents=True, exist_ok=True)
    if not is_earlier_demo:
        shutil.copyfile(_RECIPE, recipe)
    subject.write_pictures(folder / "pictures")
    return recipe


def _show_strip(label: str, images: Sequence[Image.Image]) -> None:
    """Each character is two pixels, one above the other."""
    side = min(24, (out.width - 8) // len(images) - 1) // 2 * 2
    small = [image.resize((side, side), Image.Resampling.BOX).tobytes() for image in images]
    for y in range(0, side, 2):
        line = Text(f"{label if y == side // 4 * 2 else '':8}")
        for pixels in small:
            for x in range(side):
                upper, lower = (Color.from_rgb(*pixels[3 * (row * side + x) :][:3]) for row in (y, y + 1))
                line.append("▀", Style(color=upper, bgcolor=lower))
            line.append(" ")
        out.print(line)
    say()


def run_demo(folder: Path, overrides: Sequence[str], answer: dict[str, Any], *, quiet: bool) -> None:
    path = _prepare(folder)
    say(
        "This trains a LoRA on a toy model: SDXL's layout at a thousandth of its size, "
        "which generates only flat shapes.\n"
        f'It learns "sks star" from the twenty images in {folder / "pictures"}. Nothing is downloaded.\n'
    )
    recipe = load_recipe(path, overrides)
    outcome = run_recipe(recipe, answer, quiet=quiet)
    if not outcome.evaluation or not recipe.evaluate.prompts:
        return
    samples, seeds = Path(outcome.files["grid"]).parent, recipe.evaluate.seeds
    answer["grid"] = str(shutil.copyfile(samples / "grid.png", folder.absolute() / "before-and-after.png"))
    answer["scores"] = scores = {}
    say()
    for label, model in (("before", "base"), ("after", f"step-{outcome.evaluation.checkpoint}")):
        pictures = [
            (prompt.prompt, Image.open(samples / model / f"{row}-{seed}.png").copy())
            for row, prompt in enumerate(recipe.evaluate.prompts)
            for seed in seeds
        ]
        scores[label] = subject.score(pictures)
        if out.color_system and out.encoding.startswith("utf") and out.width >= 50 and not quiet:
            _show_strip(label, [image for _, image in pictures[:: len(seeds) + 1]][:5])
    rows = [
        (label, *(f"{s[n]} of {s['pictures']}" for n in ("subject", "background")))
        for label, s in scores.items()
    ]
    out.print(table(("", "Orange star with a blue core", "Background as asked"), rows))
    say(f"\nAll the samples: {answer['grid']}")
    say(f"Now edit the recipe or a caption, and see what would run: safelight plan {quoted(path)}")
