"""The places that the app may read and write: its folder, and what a recipe names."""

from __future__ import annotations

import os

from ..configs import Recipe, UserError
from ..configs.locations import contains, is_url
from ..data.readers.source import is_junk
from ..data.scan import sources_of


class Places:
    def __init__(self, folder: str, recipe: Recipe) -> None:
        self._sources = sources_of(recipe, recipe.prior.path if recipe.prior else None)
        datasets = [root.url for source in self._sources for root in source.roots.values()]
        self._roots = [folder, recipe.store, recipe.export.to, *datasets]

    def checked(self, location: str) -> str:
        """Links count by where they lead."""
        if not any(contains(root, location) for root in self._roots):
            raise UserError(
                f"{location} leads outside this folder and all that the recipe names, so the app does not "
                "follow it. Put a copy in its place, or add the folder that it leads to as a dataset."
            )
        return location

    def check_links(self) -> None:
        """A scan follows the links in a dataset, so this comes before it."""
        roots = (
            root.url
            for source in self._sources
            for role, root in source.roots.items()
            if not (role == "data" and source.single)
        )
        pending, seen = [url for url in roots if not is_url(url)], set()
        while pending:
            if (real := os.path.realpath(folder := pending.pop())) in seen or not os.path.isdir(real):
                continue
            seen.add(real)
            with os.scandir(folder) as entries:
                for entry in (entry for entry in entries if not is_junk(entry.name)):
                    if entry.is_symlink() or entry.is_dir():  # Windows' junctions count as folders
                        pending.append(self.checked(entry.path))
