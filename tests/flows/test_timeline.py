"""The timeline of a job, and the worker that starts early."""

from pathlib import Path

import pytest

from safelight.api.running import repeats_last_run
from safelight.flows.selection import chosen_stages
from safelight.trainer import timeline


def test_each_second_counts_once_towards_the_innermost_activity(monkeypatch):
    clock = [0]
    monkeypatch.setattr(timeline.time, "perf_counter", lambda: clock[0])
    with timeline.recording("rest") as seconds:
        clock[0] += 1
        with timeline.timed("steps"):
            clock[0] += 10
            with timeline.timed("checks"):
                clock[0] += 100
            timeline.reassign({"loading": 3})
    assert seconds == {"rest": 1, "steps": 7, "checks": 100, "loading": 3}


@pytest.mark.slow
@pytest.mark.thorough
def test_the_answer_and_the_report_have_the_whole_job(filled, served, scorers):
    """In a real worker, whose imports must leave both bitsandbytes and the scoring models usable."""
    filled.write(train={"sample_every": 1, "quantize": "nf4"}, evaluate={"prompts": ["a star"], **scorers})
    answer = filled.json("run", "recipe.toml")
    found = answer["timeline"]
    assert " ".join(found) == (
        "start-up loading scanning caching checks autotuning steps previews evaluation export other"
    )
    assert sum(found.values()) > sum(stage["seconds"] for stage in answer["stages"])
    assert "<td>previews</td>" in Path(answer["files"]["report"]).read_text("utf-8")


def test_the_worker_starts_early_unless_the_run_repeats_the_last(fake):
    def repeats(until=None, force=(), **changes):
        session = fake.open(**changes)
        return repeats_last_run(session, chosen_stages(session.recipe, until), force)

    assert not repeats()
    fake.run("text")
    assert (repeats("text"), repeats()) == (True, False)
    fake.run()
    assert (repeats(), repeats(seed=1), repeats(force=["train"])) == (True, False, False)
