"""The results file of `gpu.py`. Each change of an item's state is a line of JSON, written at once."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

FINISHED = ("passed", "failed", "skipped")
_MOST_STARTS = 2  # an item that a slice's end cuts short comes first in the next, and so has all of that


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def records(self) -> list[dict[str, Any]]:
        found = []
        for line in self.path.read_text("utf-8").splitlines():
            with contextlib.suppress(ValueError):  # a kill can leave half a line
                found.append(json.loads(line))
        return found

    def add(self, name: str, state: str, detail: str = "", **more: Any) -> None:
        record = {"name": name, "state": state, "detail": detail, "time": round(time.time()), **more}
        start = "" if self.path.read_bytes()[-1:] in (b"", b"\n") else "\n"
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{start}{json.dumps(record)}\n")
        if state in FINISHED:
            print(line_of(record), flush=True)

    def latest(self) -> dict[str, dict[str, Any]]:
        """Each item's last record, in the order in which the items were first queued."""
        return {record["name"]: record for record in self.records()}

    def having(self, *states: str) -> list[str]:
        return [name for name, record in self.latest().items() if record["state"] in states]

    def pending(self, names: list[str]) -> list[str]:
        """Queue the new ones among `names`, and return those that have yet to finish."""
        latest, starts = self.latest(), dict.fromkeys(names, 0)
        for record in self.records():
            starts[record["name"]] = starts.get(record["name"], 0) + 1 if record["state"] == "started" else 0
        for name in names:
            if name not in latest:
                self.add(name, "queued")
            elif starts[name] >= _MOST_STARTS:
                self.add(name, "failed", "it was cut short twice; try --retry with more --minutes")
        unfinished = self.having("queued", "started")
        return [name for name in names if name in unfinished]


def line_of(record: dict[str, Any]) -> str:
    """Of a traceback, only the last line is shown."""
    detail = record["detail"].strip().rpartition("\n")[2]
    return f"{record['state']:8} {record['name']}{': ' if detail else ''}{detail}"
