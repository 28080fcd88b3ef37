"""The commands that write or print a recipe: `init`, `import` and `recipes`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from ...api.recipes import files
from ...configs.errors import some
from ...configs.shell import quoted
from ..output.answers import Answer
from ..output.terminal import out, say, table

if TYPE_CHECKING:
    from ...api.recipes.importing import Imported
    from ...api.recipes.init import NewRecipe


def show_new_recipe(new: NewRecipe, path: Path, answer: Answer) -> None:
    answer.give(recipe=new.recipe, notes=new.notes)
    say(new.text, "dim")
    for line in new.notes[1:]:
        say(line, "yellow")
    name = quoted(path)
    commands = f"inspect {name} --out dataset.html", f"doctor {name}", f"run {name}"
    say("\n  safelight ".join([f"Wrote {path}. Next:", *commands]))


def show_imported(imported: Imported, path: Path, answer: Answer) -> None:
    """What changes results comes first."""
    answer.give(imported)
    for title, entries in (
        ("Not carried over", imported.unsupported),
        ("Carried over", imported.carried_over),
    ):
        if entries:
            out.print(table((title, ""), entries.items()))
            say()
    by_reason = defaultdict(list)
    for option, why in imported.not_needed.items():
        by_reason[why].append(option)
    if off := by_reason.pop("it is off", []):
        say(f"Off, or without effect: {some(off, 3)}.", "dim")
    for why, options in by_reason.items():
        say(f"Not needed, as {why}: {some(options, 4)}.", "dim")
    for note in imported.notes:
        say(note, "yellow")
    say(f"Wrote {path}. Next: safelight plan {quoted(path)}")


def recipes(name: str | None) -> None:
    if name is None:
        out.print(table(("Name", "What it trains"), files.ready_recipes().items()))
    else:
        print(files.ready_recipe(name), end="")
