"""The log of a run's events, and the record beside it."""

import itertools
import math
import random
import time

import pytest

from safelight.api import runs
from safelight.configs import load_recipe
from safelight.store.event_log import SEGMENT, EventReader, EventWriter
from safelight.store.events import Checkpoint, Note, Preview, Progress, StageChange, Step
from safelight.store.folder import Folder
from safelight.store.journal import Journal
from safelight.store.keys import checksummed
from safelight.store.results import Store
from safelight.store.run_records import log_of


@pytest.fixture
def journal(filled):
    recipe = load_recipe(filled.write())
    (store := Store(recipe.store)).create()
    return Journal(store, recipe.name, recipe)


def test_readers_get_each_event_once_and_in_order_however_writes_and_reads_interleave(tmp_path):
    rng, folder = random.Random(0), Folder(str(tmp_path))
    writer, reader = EventWriter(folder, "log"), EventReader(folder, "log")
    numbers, read = itertools.count(1), []
    for size in [SEGMENT, 0, 1, SEGMENT - 1, 2 * SEGMENT + 1, *(rng.randrange(300) for _ in range(20))]:
        for number in itertools.islice(numbers, size):
            writer.append(Step(number, 0, 0.5))
        writer.flush()
        read += itertools.islice(reader.new_events(), rng.randrange(400))
    read += reader.new_events()
    assert [event.step for event in read] == list(range(1, next(numbers)))
    assert list(EventReader(folder, "log").new_events()) == read


def test_every_kind_reads_back_as_written_and_an_unknown_one_is_passed_over(tmp_path):
    events = [
        StageChange("cached", "a\nb", 0.1, stage="scan", time=1.5),
        Progress(1, 2, "猫 \udce9\u2028.png", is_download=True),
        Step(1, 2, 0.1 + 0.2, {"gradient_norm": math.inf}),
        Preview(1, "grid.png", "samples"),
        Checkpoint(1),
        Note("\x1b[2J", "alert"),
    ]
    writer = EventWriter(folder := Folder(str(tmp_path)), "log")
    list(map(writer.append, events))
    writer.flush()
    (file,) = tmp_path.glob("log/*")
    file.write_bytes(b'{"kind": "of a later release"}\nrot\n' + file.read_bytes())
    assert list(EventReader(folder, "log").new_events()) == events


def test_the_tail_of_a_million_steps_takes_a_few_segments(filled, journal, monkeypatch):
    folder, read, names = Folder(str(filled.store)), Folder.read, []
    journal._log.written = 1_000_000 - 2 * SEGMENT  # the earlier segments are unreadable, and must be unread
    with journal.recording():
        for step in range(journal._log.written + 1, 1_000_001):
            journal.log(Step(step, 1_000_000, 0.5))
    assert len(list(folder.walk(log_of(journal.file)))) == 2
    monkeypatch.setattr(
        Folder, "read", lambda self, name, *span: names.append(name) or read(self, name, *span)
    )
    (run,) = runs(filled.write())
    assert [event.step for event in run.events(last=3)] == [999_998, 999_999, 1_000_000]
    assert run.step == 1_000_000
    assert len({name for name in names if name.startswith("events/")}) <= 2


@pytest.mark.parametrize(("silence", "status"), [(20, "running"), (59, "crashed")])
def test_a_run_on_another_machine_has_crashed_within_a_minute_of_silence(filled, journal, silence, status):
    record = journal.record.model_copy(update={"host": "elsewhere", "heartbeat": time.time() - silence})
    Folder(str(filled.store)).write(journal.file, checksummed(record.model_dump(mode="json")))
    assert runs(filled.write())[0].status == status
    assert record.is_live  # it may only be cut off, so `gc` still spares its work
