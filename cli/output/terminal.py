"""What the terminal shows. Users' text is only ever printed as plain `Text`, never as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...configs.text import inert

out = Console(highlight=False, markup=False, emoji=False)
err = Console(highlight=False, markup=False, emoji=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    """With control characters spelt out, so that a file's name cannot drive the terminal."""
    return Text(inert(text), style)


def say(text: object = "", style: str = "", console: Console = out) -> None:
    console.print(plain(text, style), soft_wrap=True)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> Table:
    built = Table(box=None, header_style="bold", pad_edge=False)
    for head in heads:
        built.add_column(head, justify="right" if head in right else "left", overflow="fold")
    for row in rows:
        built.add_row(
            *(cell if isinstance(cell, Text) else plain(str(cell).replace("\n", "\\n")) for cell in row)
        )
    return built
