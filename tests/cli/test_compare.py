"""The page that compares recipes, versions or a sweep's runs."""

import pytest

from safelight.api.comparing import compare
from safelight.api.values import as_json
from safelight.configs import UserError
from safelight.flows.execution import Execution
from safelight.flows.sweeps import variants_of
from safelight.store import gc
from safelight.store.results import Store
from safelight.store.sweeps import note_sweep
from safelight.tasks.engine.session import Session


def compared(project, *recipes, versions=None, sweep=False):
    answer, page = {}, project.root / "compare.html"
    answer = as_json(
        compare([str(project.root / name) for name in recipes], page, versions=versions, sweep=sweep)
    )
    return answer, page.read_text("utf-8")


def test_recipes_and_versions_show_only_what_differs(fake):
    fake.set(evaluate={"prompts": ["<b>star"]})
    first = fake.run().outcome.evaluation
    fake.write().rename(fake.root / "first.toml")
    fake.run(train={"learning_rate": 0.5, "warmup": 1})
    differing = {"train.learning_rate": ["0.001", "0.5"], "train.warmup": ["0", "1"]}
    for answer, page in (compared(fake, "first.toml", "recipe.toml"), compared(fake, "recipe.toml")):
        assert answer["settings"] == differing
        assert answer["runs"][0]["scores"]["training_image_loss"] == first.scores["step-2"]["validation_loss"]
        assert (page.count("data:image/jpeg"), page.count("&lt;b&gt;star"), page.count("<b>star")) == (
            2,
            1,
            0,
        )
    gc.delete(store := Store(str(fake.store)), gc.garbage(store, keep=1, grace_seconds=0))
    answer, page = compared(fake, "recipe.toml", versions="1,2")
    assert answer["settings"] == differing
    assert "No samples are in the store" in page
    with pytest.raises(UserError, match="has 2 versions"):
        compared(fake, "recipe.toml", versions="3")


def test_a_sweeps_runs(fake):
    with pytest.raises(UserError, match="has had no sweep"):
        compared(fake, fake.write().name, sweep=True)
    variants = variants_of(str(fake.write()), ["method.rank=16,4,8"])
    for variant, until in zip(variants, ["evaluate", None, None], strict=True):
        session = Session(variant.recipe)
        session.worker = fake.worker()
        Execution(session, until).run()
    note_sweep(Store(str(fake.store)), "test", [variant.recipe.history for variant in variants])
    assert compared(fake, "recipe.toml", sweep=True)[0]["settings"]["method.rank"] == ["4", "8", "16"]


def test_a_sweeps_names_say_what_differs_unless_a_release_has_published_them(fake):
    overrides = ["method.rank=4,8", "train.learning_rate=1e-4,3e-4", "seed=1"]
    variant = variants_of(str(fake.write()), overrides)[-1]
    store = Store(str(fake.store))
    assert variant.in_store(store).name == "test-rank_8-learning_rate_3e-4"
    released = variant.recipe.model_copy(update={"name": variant.released_name, "history": None})
    (session := Session(released)).worker = fake.worker()
    Execution(session).run()
    assert variant.in_store(store) == released
