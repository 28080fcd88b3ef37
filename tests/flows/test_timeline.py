"""The timeline of a job, and the worker that starts early."""

from pathlib import Path

import pytest

from safelight.api import running, runs
from safelight.api.running import repeats_last_run
from safelight.configs import load_recipe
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


def test_a_run_with_nothing_to_do_starts_no_server_unless_one_would_record_it(fake, in_process, monkeypatch):
    def no_server(*_, **__):
        raise LookupError("it asked for Prefect")

    fake.run()
    monkeypatch.setattr(running, "quiet_prefect", no_server)
    monkeypatch.setattr(running, "has_prefect_server", lambda: False)
    outcome = running.run_here(load_recipe(fake.write())).outcome
    assert {stage.state for stage in outcome.stages} == {"cached"}
    assert outcome.exports == fake.outcome.exports
    assert [run.status for run in runs(fake.write())] == ["done", "done"]
    with monkeypatch.context() as patch:
        patch.setattr(running, "has_prefect_server", lambda: True)
        assert isinstance(running.run_here(load_recipe(fake.write())).error, LookupError)
    fake.run()
    fake.add_image("new.png", 9, "a star")
    assert isinstance(running.run_here(load_recipe(fake.write())).error, LookupError)
