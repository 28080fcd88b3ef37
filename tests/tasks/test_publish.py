"""What `run` and `promote` do to the files in `export.to`, and whose history they add to."""

import json
import shutil

import pytest
from project import answer_of
from store_histories import failing_disk, weights_in

from safelight.api.maintenance import collect
from safelight.cli.commands.versions import promote
from safelight.configs import UserError
from safelight.configs.shell import Invocation
from safelight.flows.execution import Execution
from safelight.store.promotions import Promotions, pointer_file
from safelight.store.results import Store


def listed(project, version=None, back=False, **changes):
    answer = answer_of(promote, project.write(**changes), (), version, back)
    return answer["current"], [each["version"] for each in answer["versions"]]


def files(project):
    return sorted(
        path.relative_to(project.root / "out").as_posix() for path in (project.root / "out").rglob("*")
    )


def test_our_stale_files_go_and_foreign_ones_stay_at_every_publication(fake):
    fake.run(export={"formats": ["diffusers"]})
    (fake.root / "out/test.safetensors").write_text("mine")
    (fake.root / "out/test.md").write_text("my notes")
    fake.run(export={"formats": ["kohya"]})
    kept = [name for name in files(fake) if ".replaced-" in name]
    assert sorted((fake.root / "out" / name).read_text() for name in kept) == ["mine", "my notes"]
    assert sorted(set(files(fake)) - set(kept)) == ["test.md", "test.safetensors"]


@pytest.mark.parametrize("command", ["run", "promote"])
def test_a_publication_that_fails_at_any_write_is_settled_by_the_next_command(fake, command, monkeypatch):
    monkeypatch.setattr("safelight.store.leases.has_died", lambda *_: True)
    weights = {}
    for seed in (1, 2):
        fake.run(seed=seed)
        weights[seed] = weights_in(fake.root / "out")
    for writes in range(7):
        with failing_disk(writes):
            listed(fake, 1)
        fake.run("scan") if command == "run" else listed(fake)
        assert (
            weights_in(fake.root / "out")
            == weights[Promotions(Store(str(fake.store)), "test").current["version"]]
        )
        listed(fake, 2)


def test_promote_has_the_checks_of_run(fake):
    fake.run()
    with pytest.raises(UserError, match="inside the dataset"):
        listed(fake, 1, export={"to": "data/out"})
    assert not (fake.data / "out").exists()


def test_a_side_copy_is_no_version(fake):
    fake.run()
    fake.overrides = ["export.to=side"]
    stages = fake.run(seed=1)
    assert (stages.outcome.version, stages.outcome.published) == (None, False)
    assert weights_in(fake.root / "side") != weights_in(fake.root / "out")
    assert not fake.run(seed=1).having("ran")
    assert fake.run().outcome.version == 1
    assert listed(fake) == (1, [1])


def test_promote_offers_only_what_it_can_restore(fake):
    for seed in range(4):
        fake.run(seed=seed)
    collect(Store(str(fake.store)), 1, 0)
    assert listed(fake) == (4, [3, 4])
    assert listed(fake, back=True)[0] == 3
    with pytest.raises(UserError, match="no earlier version"):
        listed(fake, back=True)


def test_a_renamed_base_model_renews_the_files_and_makes_no_version(fake):
    folder = fake.own_model()
    fake.run()
    folder.rename(fake.root / "renamed")
    stages = fake.run(model={"source": "renamed"})
    assert (stages.having("ran"), stages.outcome.published) == (["export"], False)
    assert "'../renamed'" in (fake.root / "out/test.md").read_text()


def test_unnamed_recipes_in_one_store_stay_apart_and_keep_an_earlier_releases_history(fake):
    fake.set(name="recipe")
    fake.set(store=str(store := fake.root / "shared/store"))
    fake.run()  # filed under its name, as release 0.1 did
    pointer = json.loads((store / pointer_file("recipe")).read_text())
    (store / pointer_file("recipe")).write_text(
        json.dumps({n: pointer[n] for n in ("name", "current", "versions")})
    )
    fake.set(name=None)
    assert fake.run(seed=1).outcome.version == 2
    assert not [name for name in files(fake) if "replaced" in name]
    shutil.copytree(fake.data, fake.root / "other/data")
    fake.root /= "other"
    stages = fake.run(seed=2)
    assert stages.outcome.version == 1
    assert 'set history = "recipe"' in stages.notes
    assert listed(fake) == (1, [1])


def test_messages_about_versions_name_the_recipe_and_the_choices(fake):
    fake.run()
    session = fake.open(seed=1)
    session.invocation = Invocation("my recipe.toml")
    assert "`safelight promote 'my recipe.toml' --to 1` brings" in "".join(Execution(session).run().notes)
    with pytest.raises(UserError, match=r"no version 3 of test\. Choose among 2, 1\."):
        listed(fake, 3)
