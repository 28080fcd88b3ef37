"""All that needs a GPU: the GPU tests, then the speed table's rows, most valuable first. Needs no Prefect.

    python benchmarks/gpu.py                  # one slice of nine minutes; the same command resumes
    python benchmarks/gpu.py --minutes 600    # all of it at once
    python benchmarks/gpu.py sdxl latents     # some rows; `tests` and `more-tests` name the two sets of tests
    python benchmarks/gpu.py --rehearse       # on the CPU, with the miniatures and the simulated GPU

Each result is saved as it comes. The exit status is 3 while work is left, then 1 if anything failed, or 0.
Safelight need not be installed, only its other dependencies and pytest.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
from results import FINISHED, Results, line_of

ROOT = Path(__file__).resolve().parents[1]
GROUPS = ("tests", "rows", "more-tests")
_IS_THOROUGH = {"tests": False, "more-tests": True}
UNFINISHED = 3
_RESTART = 10  # a group's exit status when it needs a new process for the rest


class SavingPlugin:
    """Leaves out the tests that have a result, and saves the others' as they come."""

    def __init__(self, results: Results, is_thorough: bool) -> None:
        self._results, self._is_thorough, self._own, self._reports = results, is_thorough, [], []

    def pytest_itemcollected(self, item: Any) -> None:
        """Not `-m`, which comes once a simulated GPU has made most of them thorough."""
        if bool(item.get_closest_marker("thorough")) == self._is_thorough:
            self._own.append(item)

    def pytest_collection_finish(self, session: Any) -> None:
        by_name = {item.name: item for item in self._own if item in session.items}
        session.items[:] = [by_name[name] for name in self._results.pending(list(by_name))]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._name, self._reports = nodeid.partition("::")[2], []
        self._results.add(self._name, "started")

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self) -> None:
        outcomes = {report.outcome for report in self._reports}
        state = next(state for state in ("failed", "skipped", "passed") if state in outcomes)
        detail = "\n".join(report.longreprtext for report in self._reports if not report.passed)
        self._results.add(self._name, state, detail, seconds=round(sum(r.duration for r in self._reports)))


def run_tests(args: argparse.Namespace, results: Results) -> int:
    import pytest

    # It stops at a failure: a CUDA error would fail every later test of this process.
    options = ["-k", args.k, "--exitfirst", "--tb=short", "-qq"]
    options += ["-p", "no:cacheprovider", "-o", "console_output_style=classic"]
    plugin = SavingPlugin(results, _IS_THOROUGH[args.group])
    status = pytest.main([str(ROOT / "tests/trainer/test_gpu.py"), *options], [plugin])
    return {pytest.ExitCode.TESTS_FAILED: _RESTART, pytest.ExitCode.NO_TESTS_COLLECTED: 0}.get(status, status)


def run_rows(args: argparse.Namespace, results: Results) -> int:
    import speed

    machine = speed.hardware()
    for name in results.pending([name for name in speed.ROWS if name in args.names or not args.names]):
        if args.deadline - time.time() < 60 * args.minutes / 2:  # it would probably be cut short
            return UNFINISHED
        results.add(name, "started")
        began = time.monotonic()
        try:
            state, detail = "passed", speed.measure(name, args.models, args.rehearse, args.steps)
        except Exception:
            state, detail = "failed", traceback.format_exc()
        results.add(name, state, detail, seconds=round(time.monotonic() - began), hardware=machine)
    return 0


def check_machine(args: argparse.Namespace, results: Results) -> int:
    """Fail once for a missing library or GPU, and not in each test and row."""
    import speed

    import safelight.trainer.worker.handlers  # noqa: F401

    if unknown := set(args.names) - {*speed.ROWS, *_IS_THOROUGH}:
        sys.exit(f"No such row: {', '.join(sorted(unknown))}. There are {', '.join(speed.ROWS)}.")
    if speed.DEVICE != "cuda" and not args.rehearse:
        sys.exit("torch finds no CUDA GPU here. --rehearse tries this command on the CPU.")
    print(speed.hardware(), flush=True)
    return 0


def run_until(command: Sequence[str], env: dict[str, str], is_over: Callable[[], bool]) -> int | None:
    """The command's exit status, or None if time ran out. Then it and its descendants are killed."""
    process = psutil.Popen(command, env=env, stdin=subprocess.DEVNULL)
    try:
        while not is_over():
            with contextlib.suppress(psutil.TimeoutExpired):
                return int(process.wait(0.2))
        return None
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def run_group(
    command: Sequence[str], env: dict[str, str], results: Results, is_over: Callable[[], bool]
) -> bool:
    """Whether the group got to its end. After a failure or a crash, a new process takes the rest."""
    while True:
        known = len(results.records())
        status = run_until(command, env, is_over)
        if status in (0, None, UNFINISHED):
            return status == 0
        last = (results.records()[known:] or [{"state": "queued"}])[-1]
        if last["state"] == "started":
            results.add(last["name"], "failed", f"its process ended with status {status}")
        elif last["state"] not in FINISHED:  # it got nowhere, and has said why
            sys.exit(2)


def environment(scratch: Path, rehearse: bool) -> dict[str, str]:
    """Temporary files go to `scratch`, since a killed process removes none."""
    env = {**os.environ, "TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if not importlib.util.find_spec("safelight"):
        (scratch / "site").mkdir()
        (scratch / "site/safelight").symlink_to(ROOT, target_is_directory=True)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch / "site"), env.get("PYTHONPATH")]))
    return env | ({"CUDA_VISIBLE_DEVICES": "-1"} if rehearse else {})


def run_slice(args: argparse.Namespace, results: Results) -> int:
    deadline = time.time() + 60 * args.minutes
    if args.retry:
        for name in results.having("failed"):
            results.add(name, "queued")
    named = {name if name in _IS_THOROUGH else "rows" for name in args.names}
    groups = ["machine", *(group for group in GROUPS if group in named or not named)]
    command = [sys.executable, __file__, *sys.argv[1:], f"--deadline={deadline}"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env = environment(Path(scratch), args.rehearse)
        is_complete = all(
            run_group([*command, f"--group={group}"], env, results, lambda: time.time() > deadline)
            for group in groups
        )
    print(f"\nSo far, in {results.path}:", *map(line_of, results.latest().values()), sep="\n")
    if not is_complete:
        print("There is more to do. The same command resumes.")
        return UNFINISHED
    return 1 if results.having("failed") else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="rows of speed.py, tests, or more-tests; default: all")
    parser.add_argument("--minutes", type=float, default=9, help="the length of this slice")
    parser.add_argument("--results", type=Path, help="default: build/gpu/results.jsonl, or rehearsal.jsonl")
    parser.add_argument("--models", type=Path, default=ROOT / "build/gpu/models", help="needs 45 GB")
    parser.add_argument("--retry", action="store_true", help="run again what has failed")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--steps", type=int, help="instead of each row's own number; 16 in a rehearsal")
    parser.add_argument("-k", default="", help="as pytest's")
    parser.add_argument("--group", help=argparse.SUPPRESS)
    parser.add_argument("--deadline", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.steps = args.steps or (16 if args.rehearse else None)
    results = Results(args.results or ROOT / f"build/gpu/{'rehearsal' if args.rehearse else 'results'}.jsonl")
    work = {None: run_slice, "machine": check_machine, "rows": run_rows}.get(args.group, run_tests)
    return work(args, results)


if __name__ == "__main__":
    sys.exit(main())
