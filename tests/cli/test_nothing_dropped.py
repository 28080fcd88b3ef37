"""What the user gives is honoured, or refused by name; and messages agree with each other."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from safelight.api.doctor import diagnosis as doctor
from safelight.api.recipes.importing import import_settings
from safelight.api.recipes.init import init
from safelight.api.reports import report
from safelight.cli.main import app
from safelight.configs import UserError, load_recipe
from safelight.trainer.protocol.requests import DeviceInfo

SD_SCRIPTS = "--pretrained_model_name_or_path=miniature:sdxl", "--network_module=networks.lora"


@pytest.fixture
def started(fake, monkeypatch):
    """Runs `init`, and makes its recipe the project's."""
    monkeypatch.chdir(fake.root)
    monkeypatch.setattr(
        "safelight.tasks.workers.process.WorkerProcess.call", lambda *_: DeviceInfo("cpu", None, None)
    )

    def run(photos, caption=None):
        answer = vars(init(photos, "miniature:sd15", fake.root / "first.toml", caption=caption))
        fake.settings = tomllib.loads((fake.root / "first.toml").read_text())
        return "\n".join(answer["notes"])

    return run


@pytest.fixture
def imported(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def run(*arguments):
        answer = vars(import_settings(list(arguments), project.root / "imported.toml"))
        return tomllib.loads((project.root / "imported.toml").read_text("utf-8")), answer["unsupported"]

    return run


@pytest.mark.parametrize(
    "words",
    ["run r.toml --until scan --until text", "init a --caption x --caption=y", "gc . --keep 1 --keep 2"],
)
def test_an_option_that_takes_one_value_is_refused_twice(words):
    done = CliRunner().invoke(app, words.split())
    assert done.exit_code == 2
    assert f"{words.split()[2]} is given 2 times" in done.output


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.steps=+200", "cannot be added to"),
        ("train.steps+=200", "cannot be added to"),
        ("train.lr=1", r"Did you mean train\.learning_rate"),
        ("train.network_dim=1", r"Did you mean method\.rank"),
    ],
)
def test_an_override_that_means_something_else_is_refused(fake, assignment, message):
    with pytest.raises(UserError, match=message):
        load_recipe(fake.write(), [assignment])


def test_a_folder_in_a_recipes_place_points_to_init(fake):
    with pytest.raises(UserError, match="safelight init"):
        load_recipe(fake.data)


@pytest.mark.parametrize("folder", ["photos", "photos/3_star"])
def test_init_writes_the_caption_that_it_is_given(fake, started, folder):
    fake.add_image(f"../{folder}/a.png", 0, "its own")
    fake.add_image(f"../{folder}/b.png", 1)
    started("photos", "mine")
    assert sorted(fake.captions().values()) == ["its own", "mine"]


@pytest.mark.parametrize("name", ["mask-img", "Masks", "img_mask"])
def test_a_tree_of_masks_beside_img_is_used_as_masks(fake, started, name):
    for index, folder in enumerate(["1_a", "2_b"]):  # the same name in each
        fake.add_image(f"../project/img/{folder}/0.png", index, "a star")
        fake.add_image(f"../project/{name}/{folder}/0.png", 10 + index)
    assert "loss masks" in started("project")
    items = fake.scanned().items().to_pylist()
    assert [(item["repeats"], item["mask_blob"].split("\0")[1]) for item in items] == [
        (1, "1_a/0.png"),
        (2, "2_b/0.png"),
    ]


def test_the_only_column_with_text_is_named_or_used(fake, started):
    rows = [{"file_name": f"{n:02d}.png", "id": f"x{n}", "Feature": f"toy {n}"} for n in range(4)]
    (fake.data / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match=r'columns\.caption = "feature"'):
        fake.run("scan")
    started("data")
    assert sorted(fake.captions().values()) == [f"toy {n}" for n in range(4)]


@pytest.mark.parametrize(
    ("path", "start"), [("../set/train", "train"), ("../set", "train"), ("../set", "set/train")]
)
def test_names_from_a_folder_above_the_table_are_found(project, path, start):
    project.add_image("../set/train/a.png", 0)
    (project.root / "set/train/metadata.csv").write_text(f"file_name,text\n{start}/a.png,a star\n")
    assert list(project.captions(dataset={"path": path.removeprefix("../")}).values()) == ["a star"]


def test_a_name_from_another_folder_is_not_guessed(project):
    project.add_image("a.png", 0)
    (project.data / "metadata.csv").write_text("file_name,text\nelsewhere/a.png,a star\n")
    assert "does not exist" in project.problems()["elsewhere/a.png"]


@pytest.mark.parametrize("extension", [".caption", "TAGS"])
def test_the_chosen_caption_files_are_read(fake, imported, extension):
    for path in fake.data.glob("*.png"):
        path.with_suffix(f".{extension.lstrip('.').lower()}").write_text("chosen")
    recipe, _ = imported(*SD_SCRIPTS, "--train_data_dir=data", f"--caption_extension={extension}")
    assert set(fake.captions(datasets=recipe["datasets"]).values()) == {"chosen"}


def test_one_folder_at_several_sizes_trains_at_each(project, imported):
    block = '[[datasets]]\nresolution = {}\nbatch_size = {}\n[[datasets.subsets]]\nimage_dir = "data"\n'
    (project.root / "d.toml").write_text(block.format(512, 4) + block.format([1024, 1024], 1))
    recipe, unsupported = imported(*SD_SCRIPTS, "--dataset_config=d.toml", "--enable_bucket")
    assert (recipe["buckets"], len(recipe["datasets"])) == ({"resolution": 1024, "progressive": [512]}, 1)
    assert list(unsupported) == ["batch_size = 4"]


def test_an_option_that_a_later_one_replaces_is_named(imported):
    recipe, unsupported = imported(*SD_SCRIPTS, "--train_data_dir=data", "--seed=1", "--seed=2")
    assert (recipe["seed"], list(unsupported)) == (2, ["an earlier --seed"])


def test_a_value_of_the_wrong_shape_is_named_by_its_option(project, imported):
    (project.root / "t.toml").write_text(
        'pretrained_model_name_or_path = "m"\ntrain_data_dir = 5\nseed = 1\n'
    )
    with pytest.raises(UserError, match=r"t\.toml: train_data_dir has a value"):
        imported("t.toml")


def test_init_inspect_and_the_report_count_the_same_problems(fake, started):
    fake.add_image("copy.png", 0, "a star")
    fake.add_image("long.png", 50, "red star, " * 200)
    fake.add_image("sliver.png", 51, "a star", (640, 8))
    (fake.data / "broken.png").write_bytes(b"x")
    fake.add_image("near.jpg", 1, "a star")
    count = int(re.search(r"(\d+) problems", started("data"))[1])
    assert count == len(fake.inspect()["problems"]) >= 3
    fake.set(train={"steps": 2}, check={"gate": False}, evaluate={"subject_model": "", "prompt_model": ""})
    page = Path(fake.run().outcome.files["report"]).read_text().partition("Problems in the dataset")[2]
    assert page.partition("<h2>")[0].count("<tr>") == count
    assert "Near-duplicates" in page


def test_a_report_of_an_earlier_run_says_so(fake):
    found = []
    for until in (None, "scan"):
        fake.run(until, seed=len(found))
        answer = vars(report(load_recipe(fake.write())))
        found.append(answer["of_last_run"])
    assert found == [True, False]


def test_the_hub_matters_only_to_a_recipe_that_downloads(fake):
    assert not doctor.needs_hub(str(fake.write()), [])
    assert doctor.needs_hub(str(fake.write(evaluate={"prompts": None, "subject_model": "some/model"})), [])
