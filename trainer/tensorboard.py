"""Metrics for TensorBoard, if the recipe asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..configs.errors import UserError
from ..configs.recipe import Recipe


def writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("train.tensorboard needs: pip install 'safelight[tensorboard]'") from None
    return SummaryWriter


@contextlib.contextmanager
def tensorboard_log(
    recipe: Recipe, kind: str, first: int, wanted: bool
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields what logs a row of metrics. Rows that a resumed run repeats replace the old ones."""
    if not (wanted and recipe.train.tensorboard):
        yield lambda _: None
        return
    folder = f"{recipe.train.tensorboard}/{recipe.name}-{kind[-8:]}"
    with writer_class()(folder, purge_step=first + 1) as writer:

        def log(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if isinstance(value, float):
                    writer.add_scalar(name, value, row["step"])

        yield log
