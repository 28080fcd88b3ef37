"""The `demo` command."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from rich.color import Color
from rich.style import Style
from rich.text import Text

from ...api.demo import grade_demo, prepare_demo
from ...api.running import run_here
from ...configs import load_recipe
from ...configs.shell import Invocation, quoted
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import out, say, table
from .run import conclude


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


def run_demo(folder: Path, overrides: Sequence[str], answer: Answer) -> None:
    path = prepare_demo(folder)
    say(
        "This trains a LoRA on a toy model: SDXL's layout at a thousandth of its size, "
        "which generates only flat shapes.\n"
        f'It learns "sks star" from the twenty images in {folder / "pictures"}. Nothing is downloaded.\n'
    )
    recipe = load_recipe(path, overrides)
    with Display("starting") as display:
        attempt = run_here(recipe, listener=display, invocation=Invocation.of(path, overrides))
    if not (graded := grade_demo(folder, recipe, conclude(attempt, str(path), overrides, answer))):
        return
    answer.give(grid=graded.grid, scores=graded.scores)
    say()
    if out.color_system and out.encoding.startswith("utf") and out.width >= 50 and not answer.is_json:
        for label, images in graded.examples.items():
            _show_strip(label, images)
    rows = [
        (label, *(f"{s[n]} of {s['pictures']}" for n in ("subject", "background")))
        for label, s in graded.scores.items()
    ]
    out.print(table(("", "Orange star with a blue core", "Background as asked"), rows))
    say(f"\nAll the samples: {graded.grid}")
    say(f"Now edit the recipe or a caption, and see what would run: safelight plan {quoted(path)}")
