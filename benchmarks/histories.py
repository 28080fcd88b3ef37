"""Random histories of commands by two recipes in one store, with the store's promises checked after each.

python benchmarks/histories.py --histories 2000 --seed 0
python benchmarks/histories.py --plant pruning     # puts a fault back, to show that it is found
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hypothesis
import numpy as np
import tomlkit
from fake_worker import FakeWorker
from hypothesis import stateful
from hypothesis import strategies as st
from PIL import Image

from safelight.cli.commands import lineage, store, versions
from safelight.cli.output import terminal
from safelight.configs import Recipe, UserError, load_recipe
from safelight.flows.execution import Execution
from safelight.flows.sweeps import variants_of
from safelight.models.sources import find_model
from safelight.store.compaction import caches
from safelight.store.folder import Folder
from safelight.store.keys import digest, key_of
from safelight.store.liveness import alive
from safelight.store.results import Store
from safelight.store.sweeps import note_sweep
from safelight.store.verify import verify
from safelight.tasks.engine.outcomes import Outcome
from safelight.tasks.engine.session import Session
from safelight.tasks.publish import Publisher

BASE = {
    "store": "../store",
    "model.source": "miniature:sd15",
    "datasets": [{"path": "../data"}],
    "buckets.resolution": 32,
    "train.steps": 4,
    "train.save_every": 1,
    "check.gate": False,
    "evaluate.prompts": [],
    "export.formats": ["kohya"],
}
CHANGES = {
    "seed": [0, 1],
    "train.steps": [2, 3, 4, 6],
    "train.save_every": [1, 2, None],
    "train.keep_checkpoints": [1, 2, 5],
    "train.start_from": ["base", "promoted"],
    "train.sample_every": [3, None],
    "validation.share": [0, 0.4],
    "buckets.max_aspect": [4, 5],
    "captions.trigger": ["sks", None],
    "export.checkpoint": ["recommended", "last", 2],
    "export.formats": [["kohya"], ["diffusers"], ["kohya", "diffusers"]],
}
FAULTS = {
    "pruning": ("safelight.tasks.stages.train.pinned_checkpoints", lambda store: []),
    "foreign-file": ("safelight.store.folder.Folder.rename", lambda *_: None),
    "shared-name": ("safelight.tasks.publish.history_name", lambda store, recipe: recipe.name),
    "rollback": ("safelight.tasks.publish.Publisher.settle", lambda *_, **__: None),
}
PROJECTS = st.sampled_from(["dog", "cat"])
IMAGES = st.integers(0, 4)
CHANGE = st.sampled_from([(name, value) for name, values in CHANGES.items() for value in values])
FAILURE = st.none() | st.none() | st.integers(0, 40)
"""How many writes of a command succeed before the disk fails."""
commands: Counter[str] = Counter()
_expected: dict[str, Any] = {}


def execute(recipe: Recipe, until: str | None = None, force: Sequence[str] = ()) -> Outcome:
    session = Session(recipe)
    session.worker = FakeWorker()  # type: ignore[assignment]
    return Execution(session, until, force=force).run()


def weights_in(folder: Path) -> dict[str, str]:
    """Of each exported file, and not of a foreign one."""
    files = (path for path in folder.rglob("*.safetensors") if "sweep" not in path.parts)
    texts = {path.relative_to(folder).as_posix(): path.read_text() for path in files}
    return {name: json.loads(text)["weights"] for name, text in texts.items() if text.startswith("{")}


@contextlib.contextmanager
def failing_disk(after: int | None) -> Iterator[list[bool]]:
    """Yields a list that gets an element if a write has failed."""
    count, failed = itertools.count(), []

    def guarded(original: Any) -> Any:
        def write(*arguments: Any, **options: Any) -> Any:
            if after is not None and next(count) >= after:
                failed.append(True)
                raise OSError(5, "Input/output error")
            return original(*arguments, **options)

        return write

    names = "write", "put", "remove", "rename"
    with mock.patch.multiple(Folder, **{name: guarded(getattr(Folder, name)) for name in names}):
        try:
            yield failed
        except OSError:
            if not failed:
                raise


class Histories(stateful.RuleBasedStateMachine):
    def __init__(self) -> None:
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.settings = {"dog": dict(BASE), "cat": {**BASE, "seed": 1}}
        self.foreign: dict[str, list[str]] = {"dog": [], "cat": []}
        self.own_weights: dict[str, set[str]] = {"dog": set(), "cat": set()}
        self.disturbed: set[str] = set()
        """The projects whose folder a failed write or the user has changed since their last command."""
        self.forgotten: set[str] = set()
        self.has_lost_files = False
        self._recipes: dict[str, Recipe] = {}
        for name in ("data", "dog", "cat"):
            (self.root / name).mkdir()
        for image in range(4):
            self.write_image(image, 0)

    def teardown(self) -> None:
        shutil.rmtree(self.root)

    def write_image(self, image: int, variant: int) -> None:
        pixels = np.random.default_rng([image, variant // 2]).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(self.root / f"data/{image}.bmp")
        (self.root / f"data/{image}.txt").write_text(f"star {image}, take {variant}")

    def recipe(self, project: str, *overrides: str) -> Recipe:
        if (key := json.dumps([project, self.settings[project], overrides])) not in self._recipes:
            self._write_recipe(project)
            self._recipes[key] = load_recipe(self.root / project / "recipe.toml", overrides)
        return self._recipes[key]

    def _write_recipe(self, project: str) -> None:
        given = {name: value for name, value in self.settings[project].items() if value is not None}
        tables: dict[str, Any] = {}
        for name, value in given.items():
            table, _, leaf = name.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[leaf] = value
        (self.root / project / "recipe.toml").write_text(tomlkit.dumps(tables))

    def store(self) -> Store:
        return Store(str(self.root / "store"))

    def publisher(self, project: str) -> Publisher:
        return Publisher(self.recipe(project), self.store(), print)

    def expected(self, project: str) -> Any:
        """What an empty store publishes, or None if it refuses."""
        files = sorted((path.name, digest(path.read_bytes())) for path in (self.root / "data").iterdir())
        key = json.dumps([self.settings[project], files, sorted(self.forgotten)], sort_keys=True)
        if key not in _expected:
            with tempfile.TemporaryDirectory() as scratch:
                Store(f"{scratch}/store").create()
                Path(scratch, "store/forgotten.json").write_text(json.dumps(sorted(self.forgotten)))
                recipe = self.recipe(project, f"store={scratch}/store", f"export.to={scratch}/out")
                _expected[key] = None
                with contextlib.suppress(UserError):
                    execute(recipe)
                    _expected[key] = weights_in(Path(scratch, "out"))
        return _expected[key]

    @stateful.initialize()
    def publish_once(self) -> None:
        self.run("dog", None, None, None, False, None)

    @stateful.rule(image=IMAGES, variant=st.integers(0, 3) | st.none())
    def edit_dataset(self, image: int, variant: int | None) -> None:
        commands["edit"] += 1
        if variant is None:
            (self.root / f"data/{image}.bmp").unlink(missing_ok=True)
        else:
            self.write_image(image, variant)

    @stateful.rule(project=PROJECTS, changes=st.lists(CHANGE, min_size=1, max_size=3), fail=FAILURE)
    def change_settings_and_run(self, project: str, changes: list[tuple[str, Any]], fail: int | None) -> None:
        self.settings[project].update(changes)
        self.run(project, None, None, None, False, fail)

    @stateful.rule(
        project=PROJECTS,
        change=st.none() | CHANGE,
        until=st.sampled_from([None, None, None, "latents", "train"]),
        force=st.sampled_from([None, None, "scan", "latents", "train", "export"]),
        side_copy=st.sampled_from([False, False, False, True]),
        fail=FAILURE,
    )
    def run(
        self, project: str, change: Any, until: Any, force: Any, side_copy: bool, fail: int | None
    ) -> None:
        commands["run"] += 1
        self.settings[project].update([change] if change else [])
        recipe = self.recipe(
            project, *[f"export.to={self.root}/side"] * (side_copy and bool(self.own_weights[project]))
        )
        before, outcome = len(self.publisher(project).history.versions), None
        is_continued = recipe.train.start_from == "promoted"
        with failing_disk(fail) as failed, contextlib.suppress(UserError):
            outcome = execute(recipe, until, [force] if force and not until else [])
        history = self.publisher(project).history
        if recipe.export.side_copy_of:
            assert len(history.versions) == before, "a side copy became a version"
        elif len(history.versions) > before:
            self.own_weights[project].add(history.versions[-1]["weights"])
        if failed:
            self.disturbed.add(project)
        if failed or until:
            return
        if not outcome:
            assert self.expected(project) is None or (is_continued and self.has_lost_files), "refused"
        elif outcome.exports:
            assert is_continued or weights_in(Path(recipe.export.to)) == self.expected(project), "stale"
        if outcome and not recipe.export.side_copy_of:
            self.disturbed.discard(project)

    @stateful.rule(project=PROJECTS, choice=st.integers(0, 5), fail=st.none() | st.integers(0, 4))
    def promote(self, project: str, choice: int, fail: int | None) -> None:
        commands["promote"] += 1
        if offered := self.publisher(project).restorable():
            with failing_disk(fail) as failed:
                number = offered[choice % len(offered)]["version"]
                versions.promote(self.recipe(project), number, False, answer := {})
                assert answer["current"] == number
                self.disturbed.discard(project)
            if failed:  # the next command, whichever, has to put the folder right
                versions.promote(self.recipe(project), None, False, {})
                assert not self.publisher(project).history.unfinished, "a failed rollback sticks"

    @stateful.rule(project=PROJECTS)
    def sweep(self, project: str) -> None:
        commands["sweep"] += 1
        self._write_recipe(project)
        variants = variants_of(str(self.root / project / "recipe.toml"), ["train.steps=3,5"])
        for variant in variants:
            with contextlib.suppress(UserError):
                execute(variant.recipe)
        note_sweep(self.store(), variants[0].origin, [str(variant.recipe.history) for variant in variants])

    @stateful.rule(keep=st.integers(0, 3), fail=FAILURE)
    def gc(self, keep: int, fail: int | None) -> None:
        commands["gc"] += 1
        with failing_disk(fail):
            store.collect(self.store(), keep, 0, False, {})

    @stateful.rule(project=PROJECTS, image=IMAGES)
    def forget(self, project: str, image: int) -> None:
        commands["forget"] += 1
        if (path := self.root / f"data/{image}.bmp").exists():
            lineage.forget_images(self.recipe(project), [str(path)], {})
            self.forgotten.add(digest(path.read_bytes()))

    @stateful.rule(project=PROJECTS, name=st.sampled_from(["recipe.safetensors", "recipe.md", "notes.txt"]))
    def put_a_foreign_file(self, project: str, name: str) -> None:
        commands["foreign file"] += 1
        path = self.root / project / "out" / name
        if not (path.exists() and path.read_text() in self.foreign[project]):
            path.parent.mkdir(exist_ok=True)
            self.foreign[project].append(text := f"the user's own, number {len(self.foreign[project])}")
            path.write_text(text)
            self.disturbed.add(project)

    @stateful.rule(choice=st.integers(0, 999))
    def damage_and_verify(self, choice: int) -> None:
        commands["verify"] += 1
        opened = self.store()
        needed = [n for n in sorted(alive(opened).needs(opened)) if n.startswith("packs") or n.count("/") > 3]
        newest = {r.folder for kind, key in alive(opened).results if (r := opened.latest(kind, key))}
        needed = [n for n in needed if n.startswith(("packs", *newest)) and opened.folder.stat(n)]
        if needed:
            (self.root / "store" / needed[choice % len(needed)]).write_bytes(b"rot")
            assert verify(self.store(), repair=True).problems, "verify passes a damaged store"
            self.has_lost_files = True

    @stateful.invariant()
    def promises_hold(self) -> None:
        opened = self.store()
        if not opened.exists:
            return
        assert not (problems := verify(opened).problems), list(map(str, problems))
        for cache in caches(opened) if self.forgotten else ():
            assert self.forgotten.isdisjoint(cache.index().table["source"].to_pylist()), "not forgotten"
        for project in ("dog", "cat"):
            publisher, out = self.publisher(project), self.root / project / "out"
            files = {p.relative_to(out).as_posix(): p.read_bytes() for p in out.rglob("*") if p.is_file()}
            assert all(text.encode() in files.values() for text in self.foreign[project]), "a file was lost"
            offered = publisher.restorable()
            assert {version["weights"] for version in offered} <= self.own_weights[project], (
                "another's version"
            )
            current = publisher.history.current
            if current and not self.has_lost_files:
                assert current in offered, "the published version cannot be restored"
                assert not opened.damage(opened.required(current["checkpoint"]))
                assert all(opened.folder.stat(f"{current['folder']}/{name}") for name in current["files"])
            if current and current in offered and project not in self.disturbed:
                ours = {
                    n: digest(data)
                    for n, data in files.items()
                    if not (data.startswith(b"the user") or n.startswith("sweep/"))
                }
                assert ours == current["files"], "export.to and the pointer disagree"


def try_histories(count: int, seed: int, fault: str | None = None) -> None:
    """Raises at the first broken promise, and prints the history that led to it."""
    patches = {
        "os.fsync": lambda _: None,
        "safelight.tasks.engine.session.find_model": functools.cache(find_model),
        "safelight.tasks.engine.context.component_digest": lambda component, _: key_of(component.files),
        "safelight.flows.execution.write_report": lambda *_: "",
        # A process whose disk has failed cannot say that it has ended.
        "safelight.store.leases._has_died": lambda _: True,
        "safelight.store.journal._LIVE_SECONDS": 0,
        **dict([FAULTS[fault]] if fault else []),
    }
    settings = hypothesis.settings(
        max_examples=count,
        stateful_step_count=11,  # the first publishes once
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    with contextlib.ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(mock.patch.object(terminal.out, "quiet", True))
        stack.enter_context(
            mock.patch.dict("os.environ", XDG_CACHE_HOME=stack.enter_context(tempfile.TemporaryDirectory()))
        )
        stateful.run_state_machine_as_test(hypothesis.seed(seed)(lambda: Histories()), settings=settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--histories", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plant", choices=FAULTS)
    args = parser.parse_args()
    try_histories(args.histories, args.seed, args.plant)
    print(f"No violation in {args.histories:,} histories of {commands.total():,} commands: {dict(commands)}")


if __name__ == "__main__":
    main()
