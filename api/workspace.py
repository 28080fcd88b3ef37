"""A folder of recipes, as the app holds it open. It keeps in memory only what can be read again."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
from collections.abc import Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ..configs import Recipe, SafelightError, UserError, load_recipe
from ..configs.loading import parsed_toml, read_recipe
from ..configs.locations import contains
from ..store.background import heartbeat
from ..store.events import Listener, ignore
from ..store.failures import message_of
from ..store.folder import Folder
from ..tasks.engine.credentials import block_credentials
from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.preflight import dataset_folders
from ..tasks.engine.session import Session
from ..trainer.protocol.requests import DeviceInfo
from . import planning
from .datasets.browsing import DatasetView, stamp_of
from .datasets.uploads import Added, Upload, add_files
from .gpu_fit import Fit, describe_gpu, fit_on
from .opening import quiet_prefect
from .places import Places
from .run import StoredRun, runs_with_sweep
from .run_queue import Queue
from .running import EVERYTHING, Selection
from .watching import RunWatcher

_TENDING_SECONDS = 10
_KEPT = 8


@dataclass(frozen=True)
class RecipeEntry:
    file: str
    """From the folder. It names the recipe to the workspace."""
    recipe: Recipe | None
    error: str | None
    runs: list[StoredRun]
    """The newest first."""


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder, self.queue = folder, Queue(folder)
        self.closing = contextlib.ExitStack()
        self._block: str | None = None
        self._views: dict[str, DatasetView] = {}
        self._watchers: dict[tuple[str, str], RunWatcher] = {}
        self._gpus: dict[tuple[str, str], DeviceInfo] = {}
        self._scanning: dict[str, threading.Lock] = {}
        self._lock, self._asking_gpu = threading.Lock(), threading.Lock()

    # Recipes.

    def path(self, file: str) -> str:
        path = os.path.normpath(self.folder / file.replace("\0", ""))
        if not (file.lower().endswith(".toml") and contains(str(self.folder), path) and os.path.isfile(path)):
            raise UserError(f"This folder has no recipe {file[:200]}.")
        return path

    def file_of(self, location: str | Path) -> str:
        return Path(location).relative_to(self.folder).as_posix()

    def recipe(self, file: str) -> Recipe:
        """With its credentials in force. They are the process's, so the first block stays."""
        recipe = load_recipe(self.path(file))
        with self._lock:
            if recipe.credentials and not self._block:
                self.closing.enter_context(block_credentials(recipe.credentials))
                self._block = recipe.credentials
        if recipe.credentials not in (None, self._block):
            raise UserError(
                f"credentials: the app is using the block {self._block}, and can hold only one. "
                "Put this recipe in another folder, and start a second app there."
            )
        return recipe

    def is_recipe(self, file: str) -> bool:
        """A folder holds other TOML files too. One that cannot be parsed goes by how it looks."""
        try:
            text = read_recipe(self.path(file), file)[0]
        except UserError:
            return False
        with contextlib.suppress(UserError, RecursionError):
            return isinstance(model := parsed_toml(text, file).get("model"), dict) and "source" in model
        return "source" in text and "datasets" in text

    def entry(self, file: str) -> RecipeEntry:
        recipe = None
        try:
            recipe = self.recipe(file)
            return RecipeEntry(file, recipe, None, self._runs(recipe))
        except (SafelightError, OSError) as error:
            return RecipeEntry(file, recipe, message_of(error), [])

    def entries(self) -> list[RecipeEntry]:
        """Those in the folder and in the folders directly inside it."""
        found = (*self.folder.glob("*.toml"), *self.folder.glob("[!.]*/*.toml"))
        return [self.entry(file) for file in sorted(map(self.file_of, found)) if self.is_recipe(file)]

    def places(self, recipe: Recipe) -> Places:
        return Places(str(self.folder), recipe)

    def plan(self, file: str, listener: Listener = ignore) -> Outcome:
        self.places(self.recipe(file)).check_links()
        return planning.plan(file, listener=listener)

    def gpu_fit(self, file: str) -> Fit:
        session = Session(self.recipe(file), planning=True)
        if session.model.is_toy:
            return Fit(True, "A miniature trains on any machine.")
        kind = session.model.family_name, session.recipe.train.device
        with self._asking_gpu, contextlib.closing(session.worker):
            if kind not in self._gpus:
                self._gpus[kind] = describe_gpu(session)
        return fit_on(self._gpus[kind], session)

    # Datasets.

    def last_view(self, file: str) -> DatasetView | None:
        """As it was last scanned."""
        return self._views.get(file)

    def view(self, file: str, listener: Listener = ignore) -> DatasetView:
        """As it is now. It is scanned again only if something has changed."""
        with self._scanning.setdefault(self.path(file), threading.Lock()):
            try:
                recipe, view = self.recipe(file), self._views.get(file)
                places = self.places(recipe)
                places.check_links()
                if (stamp := stamp_of(recipe)) != (view and view.stamp):
                    _keep(self._views, file, DatasetView(recipe, places, stamp, listener))
            except Exception:
                self._views.pop(file, None)
                raise
            return self._views[file]

    def add_photos(self, file: str, dataset: int, uploads: Sequence[Upload]) -> Added:
        view = self.last_view(file) or self.view(file)
        if dataset not in view.open_datasets:
            raise UserError("Photos can be added to a folder of images, but not to a table or an archive.")
        settings = view.recipe.datasets[dataset]
        return add_files(settings.path, uploads, view.places.checked, settings.caption_extension)

    # Runs.

    def _runs(self, recipe: Recipe) -> list[StoredRun]:
        return sorted(map(self.queue.checked, runs_with_sweep(recipe)), key=lambda run: run.id, reverse=True)

    def watcher(self, file: str, run_id: str) -> RunWatcher:
        if not (watcher := self._watchers.get((file, run_id))):
            watcher = RunWatcher(self.run(file, run_id))
            _keep(self._watchers, (file, run_id), watcher)
        self.queue.checked(watcher.run)
        return watcher

    def run(self, file: str, run_id: str) -> StoredRun:
        if not (run := next((run for run in runs_with_sweep(self.recipe(file)) if run.id == run_id), None)):
            raise UserError("The store no longer has that run. `safelight gc` removes old ones.")
        return run

    def enqueue(
        self, file: str, recipe: Recipe | None = None, selection: Selection = EVERYTHING
    ) -> StoredRun:
        """The recipe as its file is now, unless a variant of it is given."""
        recipe = recipe or self.recipe(file)
        self.places(recipe).check_links()
        return self.queue.add(recipe, file, selection)

    def go_on(self, file: str, run_id: str) -> StoredRun:
        """With the recipe that the run had, which resumes from its last checkpoint."""
        record = self.run(file, run_id).record
        selection = Selection(record.until, None, record.forced.stages if record.forced else ())
        return self.enqueue(file, load_recipe(record.recipe) if record.recipe else None, selection)

    def new_picture(self, file: str) -> Path:
        """Where to put one more that is generated with the recipe."""
        recipe, folder = self.recipe(file), Path(self.path(file)).with_name("samples")
        if any(contains(dataset, str(folder)) for dataset in dataset_folders(recipe)):
            raise UserError(f"{folder} lies inside a dataset. Move the recipe out of the dataset's folder.")
        name = f"{recipe.name}-{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
        return Path(self.places(recipe).checked(str(folder / f"{name}.png")))

    def tried_pictures(self, file: str) -> list[str]:
        """The last few of those, the newest first."""
        recipe, folder = self.recipe(file), Path(self.path(file)).with_name("samples")
        found = sorted(map(str, folder.glob(f"{glob.escape(recipe.name)}-????????-*.png")), reverse=True)
        return [each for each in found if contains(str(self.folder), each)][:_KEPT]

    def chunks(self, file: str, location: str) -> tuple[int, Iterator[bytes]]:
        """The size and the bytes of a file that the recipe's runs have made."""
        folder, name = Folder.of_file(self.places(self.recipe(file)).checked(location))
        if not (found := folder.stat(name)):
            raise UserError(f"{location} is no longer there.")
        return found.size, folder.chunks(name)


def _keep(kept: dict, key: object, value: object) -> None:
    kept.pop(key, None)
    kept[key] = value
    for oldest in list(kept)[:-_KEPT]:
        kept.pop(oldest, None)


def made_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be used as a folder ({error.strerror}). Name another.") from None
    return folder.resolve()


@contextlib.contextmanager
def open_workspace(folder: Path) -> Iterator[Workspace]:
    """Within this, Prefect has a server, the queue is looked after, and paths start from the folder."""
    folder = made_folder(folder)
    workspace = Workspace(folder)
    with contextlib.chdir(folder), quiet_prefect(locked=True), workspace.closing:
        workspace.queue.tend()
        context = copy_context()  # which names Prefect's server
        with heartbeat(lambda: context.run(workspace.queue.tend), _TENDING_SECONDS):
            yield workspace
