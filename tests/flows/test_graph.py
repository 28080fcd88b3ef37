"""What a stage is handed, and what it refuses. Each call has a session of its own."""

import json
import time

import pytest

from safelight.configs import GateFailed, Stale, UserError, load_recipe
from safelight.data import images
from safelight.flows import selection
from safelight.flows.planning import is_all_cached
from safelight.tasks.engine.context import StageContext
from safelight.tasks.engine.references import Reference
from safelight.tasks.engine.runner import run_stage
from safelight.tasks.stages.select import items_table


@pytest.fixture
def call(filled):
    filled.set(model={"source": "miniature:flux"})

    def call(stage, *references, paths=None, **changes):
        session = filled.open(**changes)
        with session.running(will_train=True):
            options = {} if paths is None else {"paths": paths}
            made = run_stage(session, stage, [each.model_dump_json() for each in references], **options)
        assert Reference.model_validate_json(made.model_dump_json()) == made
        return made

    return call


def caches(call, items, **changes):
    return call("latents", call("bucket", items, **changes), **changes), call("text", items, **changes)


def test_until_and_only_follow_the_graph(filled, monkeypatch):
    recipe = load_recipe(filled.write())
    items = ["priors", "scan", "caption", "curate", "mask"]
    assert selection.chosen_stages(recipe, only="text") == [*items, "text"]
    assert selection.chosen_stages(recipe, until="bucket") == [*items, "bucket"]
    monkeypatch.setattr(
        selection, "pipeline", lambda r, tasks: tasks.cache_text(r, tasks.bucket(r, tasks.scan(r)))
    )
    assert selection.chosen_stages(recipe, only="text") == ["scan", "bucket", "text"]


def test_a_selection_has_the_keys_of_a_dataset_of_those_images(filled, call):
    items = call("scan")
    table = items_table(StageContext.of(filled.open(), "select", [items]))
    assert (
        table.slice(1, 1).to_pylist()[0].items()
        >= {"path": "01.png", "width": 64, "location": str(filled.data / "01.png")}.items()
    )
    chosen = call("select", items, paths=["01.png", "00.png"])
    assert call("select", items, paths=table.slice(0, 2)).key == chosen.key
    # A text cache of all the items serves a part of them.
    model = call("train", call("latents", call("bucket", chosen)), call("text", items))
    stages = filled.run("train", dataset={"include": ["00.png", "01.png"]})
    assert (stages["train"].state, stages["train"].key) == ("cached", model.key)
    assert stages["latents"].state == "cached"


@pytest.mark.parametrize(
    ("paths", "message"), [(["9.png"], "no 9.png"), ([], "no path"), ("00.png", "a list"), ([1], "a list")]
)
def test_a_wrong_selection(call, paths, message):
    with pytest.raises(UserError, match=message):
        call("select", call("scan"), paths=paths)


def test_class_images_are_neither_listed_nor_dropped(filled, call):
    filled.add_image("../class/a.png", 7)
    filled.set(prior={"prompt": "a star", "path": "class"})
    items = call("scan")
    assert len(items_table(StageContext.of(filled.open(), "select", [items]))) == 4
    assert call("select", items, paths=["00.png"]).computed == 2


def test_a_reference_that_leads_nowhere_is_named(filled, call):
    items = call("scan")
    with pytest.raises(UserError, match="latents needs the result of bucket"):
        call("latents", items)
    with pytest.raises(UserError, match="scan needs the result of priors"):
        call("scan", prior={"prompt": "a star"})
    with pytest.raises(UserError, match="no reference"):
        run_stage(filled.open(), "bucket", [{"path": "00.png"}])


def test_results_of_other_settings_are_never_keyed_on_these(filled, call):
    items = call("scan")
    latents, text = caches(call, items)
    with pytest.raises(Stale, match=r"bucket .*resolution \[64, 64\] → \[96, 96\]"):
        call("latents", call("bucket", items), buckets={"resolution": 96})
    with pytest.raises(Stale, match="flip"):
        call("train", latents, text, buckets={"flip": True})
    with pytest.raises(Stale, match="lacks some captions"):
        call("train", latents, call("text", call("select", items, paths=["00.png"])))
    assert not list(filled.store.glob("results/train"))


@pytest.mark.slow
def test_two_trainings_share_caches_and_each_exports_with_its_own_evaluation_alone(call):
    latents, text = caches(call, call("scan"))
    faster = {"train": {"learning_rate": 0.01}}
    first, second = call("train", latents, text), call("train", latents, text, **faster)
    evaluation = call("evaluate", first)
    with pytest.raises(Stale, match="learning_rate"):
        call("evaluate", second)
    with pytest.raises(Stale, match="other checkpoints"):
        call("export", second, evaluation, **faster)
    with pytest.raises(GateFailed):
        call("export", first, evaluation, gates=[{"score": "validation_loss", "max": 0}])
    exported = call("export", first, evaluation)
    assert (exported.version, exported.published) == (1, True)
    assert len(exported.model_dump_json()) < 5000
    again = call("export", first, evaluation)
    assert (again.state, again.version, again.published) == ("cached", 1, False)
    assert json.loads(again.model_dump_json())["exports"] == exported.exports


def test_a_run_whose_gate_fails_is_not_taken_for_one_with_nothing_to_do(fake):
    fake.run()
    stages = selection.ancestry(fake.open().recipe)
    assert is_all_cached(fake.open(), stages)
    session = fake.open(gates=[{"score": "validation_loss", "max": -1}])
    assert not is_all_cached(session, stages)
    assert not session.planning


def test_a_forced_scan_decodes_every_file_again(filled, monkeypatch):
    decoded, probe = [], images.probe
    monkeypatch.setattr(images, "probe", lambda *arguments: decoded.append(None) or probe(*arguments))
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 10**10)  # times are settled
    filled.run("scan")
    assert (filled.run("scan").having("ran"), len(decoded)) == ([], 4)
    assert (filled.run("scan", force=["scan"]).counts("scan"), len(decoded)) == ((4, 0), 8)
