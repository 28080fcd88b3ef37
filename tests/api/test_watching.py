"""What the app shows of runs and of a plan, and a queued run among the other commands."""

from unittest import mock

import pytest

from safelight.api import maintenance, reports, runs
from safelight.api.comparing import compare
from safelight.api.gpu_fit import fit_on
from safelight.api.planning import plan
from safelight.api.results import checkpoint_files, publishing, results_of
from safelight.api.run import stored_runs
from safelight.api.running import new_journal
from safelight.api.watching import RunWatcher
from safelight.configs import UserError, load_recipe
from safelight.models.families.spec import Vram
from safelight.trainer.protocol.requests import DeviceInfo

pytestmark = pytest.mark.usefixtures("in_process")


def newest(project):
    return next(stored_runs(load_recipe(project.root / "recipe.toml")))


def test_a_queued_run_outlasts_gc_hides_no_result_and_is_stopped_at_once(fake):
    fake.run()
    store, journal = new_journal(recipe := load_recipe(path := fake.write()))
    journal.wait_in("a queue")
    assert reports.report(recipe).report
    maintenance.collect(store, 0, 0)
    queued = runs(path)[0]
    assert queued.status == "queued"
    queued.stop()
    assert queued.status == "stopped"


def test_a_resumed_run_shows_the_curve_and_previews_of_the_one_before(fake):
    fake.set(train={"steps": 12, "save_every": 4, "sample_every": 4}, evaluate={"prompts": ["a star"]})
    fake.stop_at(5)
    stopped = RunWatcher(newest(fake)).look()
    assert (stopped.summary.status, list(stopped.previews), stopped.stages["export"]) == (
        "stopped",
        [4],
        None,
    )
    assert stopped.stages["train"].state == "stopped"
    fake.run()
    view = RunWatcher(newest(fake)).look()
    steps = [step for step, _ in view.curves["Training loss"]]
    assert steps == sorted(steps) and steps[0] <= 2 and steps[-1] > 5
    assert list(view.previews)[:2] == [4, 8]


def test_an_earlier_run_shows_its_own_results_and_is_published_only_if_nothing_would_train(fake, tmp_path):
    fake.set(train={"steps": 4, "save_every": 2}, evaluate={"prompts": ["a star"]})
    fake.run()
    first = newest(fake)
    assert results_of(first).published in (2, 4)
    fake.run(seed=1, evaluate={"prompts": ["a moon"]})
    results = results_of(first)
    assert [row.prompt for row in results.rows] == ["a star"] and results.published is None
    assert checkpoint_files(first, 2) != checkpoint_files(newest(fake), 2)
    assert publishing(first, 2).seed == 0
    compare(
        [str(fake.root / "recipe.toml")], page := tmp_path / "a.html", run_ids=[first.id, newest(fake).id]
    )
    assert "a moon" in page.read_text() and first.id in page.read_text()
    (fake.data / "00.txt").write_text("another caption")
    with pytest.raises(UserError, match="would train again"):
        publishing(first, 2)


def test_the_plan_names_only_the_downloads_of_stages_that_would_run(fake):
    absent = {"prompts": ["a star"], "subject_model": "nobody/likeness"}
    assert plan(fake.write(evaluate=absent)).downloads == ["nobody/likeness"]
    assert plan(fake.write()).downloads == []


@pytest.mark.parametrize(
    ("gib", "settings", "fits", "words"),
    [
        (0, {}, False, "no GPU"),
        (32, {}, True, "needs 26.0 GiB"),
        (16, {}, False, 'train.quantize = "float8"'),
        (16, {"train.quantize": "float8"}, True, "needs 15.0 GiB"),
        (12, {"train.quantize": "float8"}, False, 'train.quantize = "nf4"'),
        (9, {}, False, "buckets.resolution = 512"),
        (9, {"train.quantize": "nf4", "buckets.resolution": 512}, True, "needs 8.0 GiB at 512²"),
        (32, {"buckets.resolution": 2048}, None, "at 1024²"),
        (32, {"train.memory_gib": 6}, False, "smaller model"),
    ],
)
def test_whether_a_recipe_fits_and_what_to_change(project, gib, settings, fits, words):
    model = mock.Mock(is_toy=False, resolution=1024)
    model.family.lora_vram.return_value = Vram(unquantized=26, eight_bits=15, nf4=10, least=8)
    recipe = load_recipe(project.write(), {"buckets.resolution": 1024, **settings})
    gpu = DeviceInfo("a card", gib, None)
    fit = fit_on(gpu, mock.Mock(model=model, recipe=recipe))
    assert fit.fits is fits and words in fit.message
