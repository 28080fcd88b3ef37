"""Random histories of commands by two recipes in one store, with the store's promises checked after each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hypothesis
import numpy as np
import tomlkit
from fake_worker import AUTOCAPTION, Captioner, FakeWorker, RealWorker, save_stand_ins, seen_by
from hypothesis import stateful
from hypothesis import strategies as st
from PIL import Image
from pydantic import TypeAdapter

from safelight.api import checkpoints, lineage, maintenance, reports, versions
from safelight.api.run import stored_runs
from safelight.api.running import new_journal
from safelight.configs import Recipe, SafelightError, Stopped, UserError, load_recipe
from safelight.configs.locations import parent
from safelight.data.examining import FileInfo
from safelight.data.readers.source import Source
from safelight.flows.execution import Execution
from safelight.flows.sweeps import variants_of
from safelight.models.sources import find_model
from safelight.store.compaction import caches
from safelight.store.events import Step
from safelight.store.folder import Folder
from safelight.store.forgotten import forgotten_images
from safelight.store.keys import digest, key_of
from safelight.store.kinds import Holds, kind_of
from safelight.store.liveness import alive
from safelight.store.results import Store
from safelight.store.run_records import read_record
from safelight.store.sweeps import note_sweep
from safelight.store.tables import table_from
from safelight.store.verify import verify
from safelight.tasks.engine.outcomes import Outcome
from safelight.tasks.engine.session import Session
from safelight.tasks.lineage import PICTURES, Lineages
from safelight.tasks.publish import Publisher

BASE = {
    "store": "../store",
    "model.source": "miniature:sd15",
    "buckets.resolution": 32,
    "method.targets": ["attn1.to_q"],
    "train.steps": 4,
    "train.save_every": 1,
    "validation.repeats": 1,
    "check.items": 1,
    "check.gate": False,
    "scan.max_skipped": 0.9,
    "autocaption": AUTOCAPTION,
    "evaluate.prompts": [],
    "evaluate.steps": 1,
    "evaluate.seeds": [0],
    "evaluate.subject_model": "",
    "evaluate.prompt_model": "",
    "export.formats": ["kohya"],
}
DATASET = {"path": "../data", "caption": "a star"}
LLLITE = {"method.kind": "lllite", "model.source": "miniature:sdxl", "export.formats": None}
EDIT = {"model.source": "miniature:qwen-image", "method.targets": ["to_q"], "autocaption": None}
EMBEDDING = {
    "method.kind": "textual_inversion",
    "method.tokens": [{"token": "<star>", "init": "star"}],
    "captions.trigger": "<star>",
    "export.formats": None,
    "export.to": "../common",
}
OTHER_METHODS = {"lllite": LLLITE, "embedding": EMBEDDING, "edit": EDIT | {"export.formats": None}}
CHANGES = {
    "seed": [0, 1],
    "train.steps": [2, 3, 4, 6],
    "train.save_every": [1, 2, None],
    "train.keep_checkpoints": [1, 2, 5],
    "train.start_from": ["base", "promoted"],
    "train.sample_every": [2, 3, None],
    "validation.share": [0, 0.4],
    "buckets.max_aspect": [4, 5],
    "captions.trigger": ["sks", None],
    "autocaption": [AUTOCAPTION, None],
    "evaluate.prompts": [[], ["a star"], None],
    "curate": [{"model": "../../siglip"}, {"model": "../../siglip", "drop": ["stranger"]}, None],
    "automask": [{"model": "../../sam", "subject_model": "../../dinov2"}] * 2 + [None],
    "masked": [True, True, False],
    "export.snapshots": [True, True, False],
    "export.checkpoint": ["recommended", "last", 2],
    "export.formats": [["kohya"], ["diffusers"], ["kohya", "diffusers"]],
}


def _as_if_the_store_were_its_own(location: str) -> Any:
    """A recipe beside its store is filed under its bare name."""
    return parent(location) if location.endswith(".toml") else mock.ANY


FAULTS = {
    "pruning": ("safelight.tasks.stages.train.pinned_checkpoints", lambda store: []),
    "foreign-file": ("safelight.store.folder.Folder.rename", lambda *_: None),
    "shared-name": ("safelight.configs.loading.parent", _as_if_the_store_were_its_own),
    "rollback": ("safelight.tasks.publish.Publisher.settle", lambda *_, **__: None),
    "lost-captions": ("safelight.store.results.Store.leave_remnant", Store.remove_generations),
    "forgotten-control": ("safelight.tasks.forget._Traces._keys_of_other_views", lambda *_: _Everything()),
    "remembered-failure": ("safelight.data.examining._passing", lambda why: FileInfo("lasting", fault=why)),
    "unfiled-snapshot": ("safelight.tasks.checkpoint_files.CheckpointFiles.record", lambda *_: None),
    "shared-embedding": ("safelight.tasks.publish.Publisher.embeddings_folder", lambda _: "embeddings"),
}
FOLDERS = st.sampled_from(["data", "data", "control", "mask"])
PROJECTS = st.sampled_from(["dog", "cat"])
IMAGES = st.integers(0, 4)
CHANGE = st.sampled_from([(name, value) for name, values in CHANGES.items() for value in values])
FAILURE = st.none() | st.none() | st.integers(0, 40)
"""How many writes of a command succeed before the disk fails."""
commands: Counter[str] = Counter()
_expected: dict[str, Any] = {}
_captioner, _worker = Captioner(), FakeWorker


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


def execute(recipe: Recipe, until: str | None = None, force: Sequence[str] = (), stop_at: int = 0) -> Outcome:
    session = Session(
        recipe, lambda event: isinstance(event, Step) and event.step == stop_at and session.journal.stop.set()
    )
    session.worker = _worker()  # type: ignore[assignment]
    with _captioner.serving():
        return Execution(session, until, force=force).run()


def weights_of(path: Path) -> str | None:
    """Of an exported file, whose metadata differs from one writing to the next. None for a foreign one."""
    if (data := path.read_bytes()).startswith(b"the user"):
        return None
    is_fake = data.startswith(b'{"weights"')
    return json.loads(data)["weights"] if is_fake else digest(data[8 + int.from_bytes(data[:8], "little") :])


def weights_in(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*.safetensors") if not {"sweep", "snapshots"} & set(path.parts))
    return {path.relative_to(folder).as_posix(): found for path in files if (found := weights_of(path))}


def short_report(context: Any, _: Outcome) -> str:
    """In place of the page, which is slow to draw. Like that, it shows the run's captions."""
    shown = [context.result("evaluate").key, context.items()["caption"].to_pylist()]
    return context.session.journal.attach(".html", json.dumps(shown).encode())


@contextlib.contextmanager
def unreadable(name: str) -> Iterator[None]:
    def read(source: Source, blob: Any, original: Any = Source.read) -> bytes:
        if (blob.root, blob.file) == ("data", name):
            raise PermissionError(13, "Access Denied")
        return original(source, blob)

    with mock.patch.object(Source, "read", read):
        yield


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
    def __init__(self, scratch: Path) -> None:
        super().__init__()
        (root := scratch / "now").mkdir()
        self.root, self._start = root, scratch / "start"
        self.settings = {"dog": dict(BASE), "cat": {**BASE, "seed": 1}}
        self.foreign: dict[str, list[str]] = {"dog": [], "cat": []}
        self.own_weights: dict[str, set[str]] = {"dog": set(), "cat": set()}
        self.disturbed: set[str] = set()
        """The projects whose folder a failed write or the user has changed since their last command."""
        self.forgotten: set[str] = set()
        self.traces: list[bytes] = []
        """Pixels and generated captions of the forgotten images."""
        self.embeddings: dict[str, tuple[Path, str | None]] = {}
        self.queued: dict[str, Any] = {}
        self.has_changed = False
        self.has_lost_files = False
        self._recipes: dict[str, Recipe] = {}
        for name in ("data", "control", "mask", "dog", "cat"):
            (self.root / name).mkdir()
        for image in range(5):
            self.write_image("control", image, 0)
            self.write_image("mask", image, 0)
        for image in range(4):
            self.write_image("data", image, image % 2)

    def teardown(self) -> None:
        shutil.rmtree(self.root)

    def write_image(self, folder: str, image: int, variant: int) -> None:
        """Each variant has another caption or none, and every second one other pixels."""
        pixels = np.random.default_rng([len(folder), folder == "data", image, variant // 2])
        Image.fromarray(pixels.integers(0, 256, (32, 32, 3), np.uint8)).save(
            self.root / f"{folder}/{image}.bmp"
        )
        if folder == "data":
            (text := self.root / f"data/{image}.txt").write_text(f"star {image}, take {variant}")
            if variant % 2:
                text.unlink()

    def recipe(self, project: str, *overrides: str, also: dict[str, Any] | None = None) -> Recipe:
        if (key := json.dumps([project, self.settings[project], overrides, also])) not in self._recipes:
            self._recipes[key] = load_recipe(self._write_recipe(project, also), overrides)
        return self._recipes[key]

    def _write_recipe(self, project: str, also: dict[str, Any] | None = None) -> Path:
        settings = self.settings[project] | (also or {})
        dataset = DATASET | ({"mask": "../mask"} if settings.pop("masked", False) else {})
        dataset |= {"control": "../control"} if settings.get("method.kind") == "lllite" else {}
        dataset |= {"references": ["../control"]} if settings["model.source"] == EDIT["model.source"] else {}
        tables: dict[str, Any] = {"datasets": [dataset]}
        for name, value in settings.items():
            table, _, leaf = name.rpartition(".")
            if value is not None:
                (tables.setdefault(table, {}) if table else tables)[leaf] = value
        (path := self.root / project / "recipe.toml").write_text(tomlkit.dumps(tables))
        return path

    def store(self) -> Store:
        return Store(str(self.root / "store"))

    def publisher(self, project: str) -> Publisher:
        return Publisher(self.recipe(project), self.store(), print)

    def expected(self, project: str, also: dict[str, Any] | None = None) -> Any:
        """What an empty store publishes, or None if it refuses."""
        paths = (path for folder in ("data", "control", "mask") for path in (self.root / folder).iterdir())
        files = sorted((path.parent.name, path.name, digest(path.read_bytes())) for path in paths)
        key = key_of([self.settings[project], also, files, sorted(self.forgotten), _worker.__name__])
        if key not in _expected:
            with tempfile.TemporaryDirectory() as scratch:
                Store(f"{scratch}/store").create()
                Path(scratch, "store/forgotten.json").write_text(json.dumps(sorted(self.forgotten)))
                recipe = self.recipe(project, f"store={scratch}/store", f"export.to={scratch}/out", also=also)
                _expected[key] = None
                with contextlib.suppress(UserError):
                    execute(recipe)
                    _expected[key] = weights_in(Path(scratch, "out"))
        return _expected[key]

    def count(self, command: str) -> None:
        commands[command] += 1
        self.has_changed = True

    def queue(self, project: str) -> None:
        """As the app does. It waits for the rest of the history, and must hinder nothing."""
        journal = new_journal(self.recipe(project))[1]
        journal.wait_in("a queue")
        self.queued[journal.file] = journal.record.recipe

    @stateful.initialize()
    def publish_once(self) -> None:
        """Every history begins alike, so only the first has to run this."""
        if not self._start.exists():
            self.run("dog", None, None, None, False, None)
            shutil.copytree(self.root, self._start)
        shutil.copytree(self._start, self.root, dirs_exist_ok=True)
        self.own_weights["dog"].add(self.publisher("dog").history.versions[0]["weights"])
        self.has_changed = True  # also where it is a copy, or a replay would skip the check that failed

    @stateful.rule(folder=FOLDERS, image=IMAGES, variant=st.integers(0, 3) | st.none())
    def edit_dataset(self, folder: str, image: int, variant: int | None) -> None:
        commands["edit"] += 1
        if variant is None and folder == "data":
            (self.root / f"data/{image}.bmp").unlink(missing_ok=True)
        else:
            self.write_image(folder, image, variant or 0)

    @stateful.rule(project=PROJECTS, image=IMAGES, is_caption=st.booleans())
    def run_after_a_passing_failure(self, project: str, image: int, is_caption: bool) -> None:
        """A new image cannot be read, or its caption comes out as thoughts. Then all is well again."""
        self.count("passing failure")
        self.write_image("data", image, 5)
        time.sleep(0.025)  # until then a file is too new to be remembered at all
        trouble = mock.patch.object(_captioner, "thinks", True) if is_caption else unreadable(f"{image}.bmp")
        with trouble, contextlib.suppress(SafelightError):
            execute(self.recipe(project), "caption" if self.settings[project]["autocaption"] else "scan")
        self.run(project, None, None, None, False, None)

    @stateful.rule(project=PROJECTS, step=st.integers(1, 3), mask=st.none() | IMAGES)
    def resume_with_another_rate(self, project: str, step: int, mask: int | None) -> None:
        self.count("resume")
        if mask is not None:
            self.write_image("mask", mask, 6)
        also = {"train.resume_from": step, "train.learning_rate": 1e-3, "train.start_from": None}
        with contextlib.suppress(UserError):
            self.published(project, lambda: execute(self.recipe(project, also=also)))
            self.disturbed.discard(project)

    @stateful.rule(
        project=PROJECTS, name=st.sampled_from(["one", "two"]), kind=st.sampled_from(list(OTHER_METHODS))
    )
    def run_another_method(self, project: str, name: str, kind: str) -> None:
        """As recipes of their own. Those of the embedding have one token, and publish to one folder."""
        self.count("other method")
        place = {} if kind == "embedding" else {"name": f"{project}-{kind}", "export.to": kind}
        own = OTHER_METHODS[kind] | place
        also = {"name": f"{project}-{name}", "method.targets": None, "train.start_from": None, **own}
        with contextlib.suppress(UserError):
            (path,) = map(Path, execute(self.recipe(project, also=also)).exports.values())
            assert [weights_of(path)] == list(self.expected(project, also).values()), "stale"
            if kind == "embedding":
                self.embeddings[also["name"]] = path, weights_of(path)

    @stateful.rule(project=PROJECTS, step=st.integers(1, 2), seed=st.integers(0, 3), goes_on=st.booleans())
    def stop_and_export(self, project: str, step: int, seed: int, goes_on: bool) -> None:
        self.count("stop")
        self.settings[project] |= {"seed": seed, "export.snapshots": True}
        recipe = self.recipe(project)
        try:
            execute(recipe, "train", stop_at=step)
        except Stopped:
            run, file = next(stored_runs(recipe)), self.root / project / "try.safetensors"
            last = max(saved := run.checkpoints())
            assert (run.record.status, run.step()) == ("stopped", last), "the record is untrue"
            checkpoints.export_checkpoint(run, last, str(file))
            for path in (self.root / project).glob(f"out/snapshots/*-{last:06d}.safetensors"):
                is_written = "kohya" in recipe.export.formats
                assert not is_written or weights_of(path) == weights_of(file), "another training's snapshot"
            known = Lineages(self.store()).parents({}, [digest(file.read_bytes())])
            assert known, "no lineage"
            assert known[0].version["weights"] == saved[last].files["weights.safetensors"], (
                "another's lineage"
            )
        except UserError:
            return
        if goes_on:
            self.run(project, None, None, None, False, None)

    def published(self, project: str, work: Callable[[], Any]) -> Any:
        """Do some work, and note the version that it publishes, if any."""
        before = len(self.publisher(project).history.versions)
        try:
            return work()
        finally:
            for version in self.publisher(project).history.versions[before:]:
                self.own_weights[project].add(version["weights"])
                assert self.forgotten.isdisjoint(seen_by.get(version["weights"], ())), "it has learnt again"

    def check_shown(self, recipe: Recipe, outcome: Outcome) -> None:
        """The report and the samples that are shown as this run's are this run's."""
        found = reports.report(recipe)
        (key,) = (stage.key for stage in outcome.stages if stage.name == "evaluate")
        assert found.of_last_run and json.loads(Path(found.report).read_text())[0] == key, "old report"
        assert next(stored_runs(recipe)).outcome() == TypeAdapter(Outcome).validate_python(
            json.loads(json.dumps(dataclasses.asdict(outcome)))
        )
        if "samples" in outcome.files:
            made = {p.read_bytes() for p in Path(outcome.files["grid"]).parent.glob("*/*.png")}
            last = max(Path(outcome.files["samples"]).glob("*.png"))
            assert last.read_bytes() in made, "another run's samples"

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
        self.count("run")
        self.settings[project].update([change] if change else [])
        recipe = self.recipe(
            project, *[f"export.to={self.root}/side"] * (side_copy and bool(self.own_weights[project]))
        )
        before, outcome = len(self.publisher(project).history.versions), None
        is_continued = recipe.train.start_from == "promoted"
        with failing_disk(fail) as failed, contextlib.suppress(UserError):
            outcome = self.published(
                project, lambda: execute(recipe, until, [force] if force and not until else [])
            )
        if recipe.export.side_copy_of:
            assert len(self.publisher(project).history.versions) == before, "a side copy became a version"
        if failed:
            self.disturbed.add(project)
        if failed or until:
            return
        if not outcome:
            assert self.expected(project) is None or (is_continued and self.has_lost_files), "refused"
        elif outcome.exports and not is_continued:
            found, expected = weights_in(Path(recipe.export.to)), self.expected(project)
            if recipe.export.side_copy_of:  # both recipes copy there, and neither removes the other's files
                found = {name: found.get(name) for name in expected}
            assert found == expected, "stale"
        if outcome:
            self.check_shown(recipe, outcome)
        if outcome and not recipe.export.side_copy_of:
            self.disturbed.discard(project)

    @stateful.rule(project=PROJECTS, choice=st.integers(0, 5), fail=st.none() | st.integers(0, 4))
    def promote(self, project: str, choice: int, fail: int | None) -> None:
        self.count("promote")
        if offered := self.publisher(project).restorable():
            with failing_disk(fail) as failed:
                number = offered[choice % len(offered)]["version"]
                assert versions.promote(self.recipe(project), number).current == number
                self.disturbed.discard(project)
            if failed:  # the next command, whichever, has to put the folder right
                versions.promote(self.recipe(project))
                assert not self.publisher(project).history.unfinished, "a failed rollback sticks"

    @stateful.rule(project=PROJECTS)
    def sweep(self, project: str) -> None:
        self.count("sweep")
        variants = variants_of(str(self._write_recipe(project)), ["train.steps=3,5"])
        for variant in variants:
            with contextlib.suppress(UserError):
                execute(variant.recipe)
        note_sweep(self.store(), variants[0].origin, [str(variant.recipe.history) for variant in variants])

    @stateful.rule(keep=st.integers(0, 3), fail=FAILURE)
    def gc(self, keep: int, fail: int | None) -> None:
        self.count("gc")
        self.queue("dog")
        with failing_disk(fail):
            maintenance.collect(self.store(), keep, 0)

    @stateful.rule(project=PROJECTS, folder=FOLDERS, image=IMAGES, fail=FAILURE)
    def forget(self, project: str, folder: str, image: int, fail: int | None) -> None:
        """Then `gc`, after which the other images' work must still be cached."""
        self.count("forget")
        if not (path := self.root / f"{folder}/{image}.bmp").exists():
            return
        recipe = self.recipe(project)
        with contextlib.suppress(UserError):
            execute(recipe, "text")
        self.queue(project)
        with failing_disk(fail) as failed:
            lineage.forget_images(recipe, [str(path)])
        if failed:
            lineage.forget_images(recipe, [str(path)])
        self.forgotten.add(digest(path.read_bytes()))
        with Image.open(path) as picture:
            weights = (np.asarray(picture)[..., 0] / 255).reshape(4, 8, 4, 8).mean((1, 3)).astype(np.float32)
            self.traces += [picture.tobytes(), weights.tobytes(), Captioner.caption(picture).encode()]
        maintenance.collect(self.store(), 1, 0)
        with contextlib.suppress(UserError):
            stages = execute(recipe, "text").stages
            # Without the image, others may be strangers no more, and their masks are drawn anew.
            changed = {"mask", "latents", "text"} if recipe.curate and recipe.curate.drop else set()
            changed |= {"latents"} if recipe.automask else set()
            cached = {"caption", "curate", "mask", "latents", "text"} - changed
            assert not [stage for stage in stages if stage.name in cached and stage.computed], "work lost"

    @stateful.rule(project=PROJECTS, name=st.sampled_from(["recipe.safetensors", "recipe.md", "notes.txt"]))
    def put_a_foreign_file(self, project: str, name: str) -> None:
        self.count("foreign file")
        path = self.root / project / "out" / name
        if not (path.exists() and path.read_bytes().startswith(b"the user")):
            path.parent.mkdir(exist_ok=True)
            self.foreign[project].append(text := f"the user's own, number {len(self.foreign[project])}")
            path.write_text(text)
            self.disturbed.add(project)

    @stateful.rule(choice=st.integers(0, 999))
    def damage_and_verify(self, choice: int) -> None:
        self.count("verify")
        opened = self.store()
        needed = [n for n in sorted(alive(opened).needs(opened)) if n.startswith("packs") or n.count("/") > 3]
        newest = {r.folder for kind, key in alive(opened).results if (r := opened.latest(kind, key))}
        needed = [n for n in needed if n.startswith(("packs", *newest)) and opened.folder.stat(n)]
        if needed:
            (self.root / "store" / needed[choice % len(needed)]).write_bytes(b"rot")
            assert verify(self.store(), repair=True).problems, "verify passes a damaged store"
            self.has_lost_files = True

    def check_forgotten(self, opened: Store) -> None:
        assert self.forgotten <= forgotten_images(opened)
        for cache in caches(opened):
            assert self.forgotten.isdisjoint(cache.index().table["source"].to_pylist()), "not forgotten"
        for name in (name for name in opened.folder.walk() if kind_of(name).holds is not Holds.WEIGHTS):
            data = opened.folder.read(name)
            data = str(table_from(data).to_pydict()).encode() if name.startswith("lineage/") else data
            assert not any(trace in data for trace in self.traces), f"{name} holds a forgotten image"

    def check_lineages(self, opened: Store) -> None:
        lineages = Lineages(opened)
        for _, version in lineages.published:
            if (seen := seen_by.get(version["weights"])) is not None:
                images = lineages.of(version).images
                cells = (cell for name in (*PICTURES, "references") for cell in images[name].to_pylist())
                assert {each for cell in cells for each in cell.split()} == seen, "untrue lineage"
                assert version["saw_forgotten"] == bool(seen & self.forgotten)

    @stateful.invariant()
    def promises_hold(self) -> None:
        if not self.has_changed:
            return
        opened, self.has_changed = self.store(), False
        assert not (problems := verify(opened).problems), list(map(str, problems))
        self.check_lineages(opened)
        if self.forgotten:
            self.check_forgotten(opened)
        for file, frozen in self.queued.items():
            record = read_record(opened, file)
            assert record and (record.status, record.recipe) == ("queued", frozen), "a queued run was lost"
        for path, weights in self.embeddings.values():
            assert weights_of(path) == weights, "a recipe has replaced another's file"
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
                    if not (data.startswith(b"the user") or n.startswith(("sweep/", "snapshots/")))
                }
                assert ours == current["files"], "export.to and the pointer disagree"


def try_histories(count: int, seed: int, fault: str | None = None, *, real: bool = False) -> None:
    """Raises at the first broken promise, and prints the history that led to it."""
    patches = {
        "safelight.data.examining._THREADS": 1,
        "os.fsync": lambda _: None,
        "os.path.realpath": lambda path, **_: os.path.abspath(path),  # there are no links here
        "safelight.tasks.engine.session.find_model": functools.cache(find_model),
        "safelight.tasks.engine.context.component_digest": lambda component, _: key_of(component.files),
        "safelight.flows.execution.write_report": short_report,
        f"{__name__}._worker": RealWorker if real else FakeWorker,
        # A process whose disk has failed cannot say that it has ended.
        "safelight.store.leases.has_died": lambda *_: True,
        "safelight.store.run_records._LIVE_SECONDS": 0,
        "safelight.tasks.engine.session.WorkerProcess": RealWorker if real else FakeWorker,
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
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.dict("os.environ", XDG_CACHE_HOME=str(scratch / "cache")))
        if real:
            from scorers import save_lookers

            save_lookers(scratch)
            (scratch / "dino").rename(scratch / "dinov2")
        else:
            save_stand_ins(scratch)
        machine = hypothesis.seed(seed)(lambda: Histories(scratch))
        stateful.run_state_machine_as_test(machine, settings=settings)
