"""A record of each run: it explains the next run's changes, and tells `gc` what is still wanted."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from .background import heartbeat
from .keys import checksummed, key_of, verified_json
from .results import Result, Store, new_generation

_HEARTBEAT_SECONDS = 60
_LIVE_SECONDS = 10 * _HEARTBEAT_SECONDS


def records(store: Store, under: str = "runs") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each readable record with its file's name, the newest of each recipe first."""
    for name in sorted((name for name in store.folder.walk(under) if name.endswith(".json")), reverse=True):
        try:
            record = verified_json(store.folder.read(name))
        except FileNotFoundError:  # collected since the listing
            continue
        if record:
            yield name, record


def is_live(record: Mapping[str, Any]) -> bool:
    return not record["ended"] and time.time() - record["heartbeat"] < _LIVE_SECONDS


class Journal:
    """The runs of one recipe's history. It writes only inside `recording`."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._folder = f"runs/{key_of(name)}"
        self._file: str | None = None
        self._record: dict[str, Any] = {"name": name, "ended": False, "stages": {}, "memos": [], "read": []}
        self._lock = threading.Lock()

    def previous(self, stage: str) -> dict[str, Any] | None:
        """The stage's entry in the last earlier run that reached it."""
        return next((stages[stage] for stages in self.earlier() if stage in stages), None)

    def earlier(self) -> Iterator[dict[str, Any]]:
        """The stages' entries of each earlier run, the newest first."""
        return (record["stages"] for name, record in self._begun() if name != self._file)

    def _begun(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return (found for found in records(self._store, self._folder) if found[1]["stages"])

    def begin(self, stage: str, key: str, inputs: Mapping[str, Any], gc_roots: Sequence[str]) -> None:
        """`gc_roots` are the folders where the stage keeps unfinished work."""
        with self._lock:
            self._record["stages"][stage] = {"key": key, "inputs": inputs, "claims": gc_roots, "done": False}
        self._write()

    def name_job(self, key: str) -> None:
        self._record["job"] = key

    def has_just_finished(self, job: str) -> bool:
        """Whether the last run did that job to its end. Release 0.1 named none, so any counts."""
        last = next((record for _, record in self._begun()), None)
        return bool(last and last.get("job", job) == job and all(s["done"] for s in last["stages"].values()))

    def keep_memos(self, names: Sequence[str]) -> None:
        self._record["memos"] = list(names)

    def note_read(self, digests: Iterable[str]) -> None:
        """Files from outside its datasets, by which `forget` knows what the run may show."""
        with self._lock:
            self._record["read"] = sorted({*self._record["read"], *digests})

    def force(self, stages: Collection[str], generation: str) -> str:
        """Record that the stages are forced, and return the oldest generation that counts for them.

        If the last run forced the same ones and was cut short, that is its generation, so that this resumes.
        """
        last: dict[str, Any] = next((record for _, record in self._begun()), {"stages": {}})
        done = {stage: entry["done"] for stage, entry in last["stages"].items()}
        is_same = last.get("forced", {}).get("stages") == sorted(stages)
        if is_same and not all(done.values()) and not all(map(done.get, stages)):
            generation = last["forced"]["generation"]
        self._record["forced"] = {"stages": sorted(stages), "generation": generation}
        return generation

    def keep(self, result: Result) -> None:
        """Record that this run reads a result which another one made."""
        with self._lock:
            entry = {"key": result.key, "inputs": result.inputs, "claims": [], "done": True}
            self._record["stages"][result.kind] = entry

    def finish(self, stage: str) -> None:
        self._record["stages"][stage]["done"] = True
        self._write()

    def attach(self, suffix: str, data: bytes) -> str:
        """Write a file that stays for as long as this run's record. Returns its location."""
        name = str(self._file).removesuffix(".json") + suffix
        self._store.folder.write(name, data)
        return self._store.folder.location(name)

    def last_attachment(self, suffix: str) -> tuple[str, bool] | None:
        """Its name, and whether it is of the last run."""
        names = self._store.folder.walk(self._folder)
        name = max((name for name in names if name.endswith(suffix)), default=None)
        last = next((file for file, _ in self._begun()), "")
        return (name, name.removesuffix(suffix) >= last.removesuffix(".json")) if name else None

    def _write(self) -> None:
        with self._lock:
            if self._file:
                self._store.folder.write(self._file, checksummed({**self._record, "heartbeat": time.time()}))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._file = f"{self._folder}/{new_generation()}.json"
        self._write()
        try:
            with heartbeat(self._write, _HEARTBEAT_SECONDS):
                yield
        finally:
            self._record["ended"] = True
            with contextlib.suppress(Exception):  # must not hide the error that ended the run
                if self._record["stages"]:
                    self._write()
                else:
                    self._store.remove(self._file)
