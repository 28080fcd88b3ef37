"""What the app does to a user's recipe, captions and photos."""

import io
import time
import tomllib
from pathlib import Path

import pytest
from browser_app import png, zipped

from safelight.api.datasets.uploads import Upload, add_files
from safelight.api.edited_files import Changed
from safelight.api.recipes.editing import RecipeFile, by_setting, leave_out, turn_on
from safelight.api.workspace import Workspace
from safelight.configs import UserError, form, load_recipe


@pytest.fixture
def workspace(fake, monkeypatch):
    monkeypatch.chdir(fake.root)
    fake.write()
    return Workspace(fake.root)


@pytest.mark.parametrize(
    "ready", sorted(Path(form.__file__).with_name("recipes").glob("*.toml")), ids=lambda path: path.stem
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_every_field_written_back_as_it_is_shown_changes_no_setting_and_no_comment(ready, line_end, tmp_path):
    text = ready.read_text("utf-8")
    (path := tmp_path / "recipe.toml").write_bytes(text.replace("\n", line_end).encode())
    file = RecipeFile.open(str(path))
    kinds = {field.name: field.kind for group in file.groups() for field in group.fields}
    texts = {name: text for name, text in file.texts().items() if kinds[name] != "table"}
    file.save_texts(texts, file.version)
    saved = path.read_bytes().decode()
    assert len(texts) > 2 and tomllib.loads(saved) == tomllib.loads(text)
    assert all(line[line.index("#") :] in saved for line in text.splitlines() if "#" in line)
    assert saved.count("\n") == saved.count(line_end)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *(
            ("text", each)
            for each in ("", " padded ", '"quoted"', "12", "true", "a\nb", "C:\\new", "{a}", "[]")
        ),
        *(("value", each) for each in (1e-4, [512, 768], "best", {"a b": [1]}, False)),
        *(("lines", each) for each in ([], ["", "[]", "a, b"], [{"prompt": "a", "seed": 1}, "b"])),
    ],
)
def test_a_value_comes_back_from_its_fields_text(kind, value):
    assert form.value_of(kind, form.text_of(kind, value)) == value


def test_each_setting_has_a_field_with_help():
    fields = {field.name: field for group in form.groups(2) for field in group.fields}
    assert {*form.COMMON, "datasets.1.columns.image", "gates", "autocaption"} <= fields.keys()
    assert not [name for name, field in fields.items() if not field.help and field.kind != "table"]


@pytest.mark.parametrize(
    ("texts", "at"),
    [
        ({"train.steps": "-1", "method.rank": "wide"}, {"train.steps", "method.rank"}),
        ({"datasets.0.repeats": "0.5"}, {"datasets.0.repeats"}),
        ({"evaluate.seeds": "[1, 'a']"}, {"evaluate.seeds"}),
        ({"train.optimizer": "fastest"}, {"train.optimizer"}),
        ({"model.source": ""}, {"model.source"}),
    ],
)
def test_a_refusal_is_told_at_its_fields_and_writes_nothing(project, texts, at):
    before, file = (path := project.write()).read_bytes(), RecipeFile.open(str(path))
    with pytest.raises(UserError) as refusal:
        file.save_texts(texts, file.version)
    assert by_setting(str(refusal.value), list(texts)).keys() == at and path.read_bytes() == before


def test_a_removed_settings_comment_stays_and_a_strings_hash_is_none(project):
    (path := project.write()).write_text(path.read_text() + "seed = 3  # lucky\ncaptions.trigger = '#1'\n")
    file = RecipeFile.open(str(path))
    file.save_texts({"seed": "", "captions.trigger": "sks"}, file.version)
    assert path.read_text().endswith("captions.trigger = 'sks'\n\n# seed = 3  # lucky\n")


def test_a_recipe_that_has_changed_is_not_written(project):
    file = RecipeFile.open(str(project.write()))
    theirs = project.write(seed=5).read_bytes()
    with pytest.raises(Changed):
        file.save_texts({"train.steps": "9"}, file.version)
    assert (project.root / "recipe.toml").read_bytes() == theirs


def test_leaving_out_an_image_leaves_out_no_other(project):
    names = ["a[1].png", "a1.png", "A[1].png", "sub/a[1].png", "café.png"]
    for seed, name in enumerate(names):
        project.add_image(name, seed, "a star")
    path = str(project.write())
    for name, is_out in [("a[1].png", True), ("cafe\u0301.png", True), ("a1.png", True), ("a1.png", False)]:
        leave_out(path, 0, name, is_out=is_out)
    left = project.captions(dataset={"exclude": load_recipe(path).datasets[0].exclude})
    assert left.keys() == {"a1.png", "A[1].png", "sub/a[1].png"}


@pytest.mark.parametrize(
    ("stage", "table"), [("caption", "autocaption"), ("curate", "curate"), ("mask", "automask")]
)
def test_turning_on_a_stage_adds_its_table_once(project, stage, table):
    turn_on(str(path := project.write()), stage)
    once = path.read_bytes()
    turn_on(str(path), stage)
    assert getattr(load_recipe(path), table) and path.read_bytes() == once


def test_a_replacement_is_all_or_nothing_and_its_undo_spares_later_edits(workspace, fake):
    def replacement():
        return workspace.view("recipe.toml").replacement("red", "blue", whole_words=True)

    previewed = replacement()
    (fake.data / "03.txt").write_text("a red one, edited")
    with pytest.raises(Changed, match=r"03\.png"):
        previewed.apply()
    assert not any("blue" in caption for caption in fake.captions().values())
    (applied := replacement()).apply()
    (fake.data / "01.txt").write_text("a blue one, edited")
    assert applied.undo() == ["01.png"]
    assert [name for name, caption in fake.captions().items() if "blue" in caption] == ["01.png"]


@pytest.mark.parametrize("names", [["a.png", "a.jpg"], ["a.png"], ["10_star/a.png"], ["sub/a b.PNG"]])
@pytest.mark.parametrize("extension", [None, "caption"])
def test_a_caption_written_for_an_image_is_the_one_it_trains_with(workspace, fake, names, extension):
    for path in list(fake.data.iterdir()):
        path.unlink()
    for seed, name in enumerate(names):
        fake.add_image(name, seed)
    fake.set(dataset={"caption_extension": extension})
    fake.write()
    view = workspace.view("recipe.toml")
    assert view.counts["uncaptioned"] == len(names)
    for card in view.cards.values():
        card.caption_file.save(f"of {card.item.path}", "absent", view.places.checked)
    assert fake.captions() == {name: f"of {name}" for name in names}
    assert not workspace.view("recipe.toml").refusal


def test_the_dataset_is_scanned_again_only_when_it_has_changed(workspace, fake):
    time.sleep(0.05)  # until then a file is too new for its times to vouch for it
    first = workspace.view("recipe.toml")
    assert workspace.view("recipe.toml") is first
    for number in range(4, 50):
        fake.add_image(f"{number:02d}.png", number, "new")
    view = workspace.view("recipe.toml")
    assert [card.item.path for card in view.page(number=9).cards] == ["48.png", "49.png"]


def add(folder, files):
    return add_files(str(folder), [Upload(name, io.BytesIO(data)) for name, data in files.items()], str)


def test_an_upload_replaces_nothing_and_keeps_each_caption_with_its_image(tmp_path):
    add(tmp_path, first := {"a.png": png(0), "a.txt": b"first"})
    assert add(tmp_path, first).there_already == 2
    assert add(tmp_path, {"A.jpg": png(1), "A.txt": b"second"}).renamed == ["A (2).jpg"]
    assert add(tmp_path, {"a.txt": b"third"}).passed_over == ["a.txt"]
    assert {path.name: path.read_text() for path in tmp_path.glob("*.txt")} == {
        "a.txt": "first",
        "A (2).txt": "second",
    }


def test_a_zip_as_people_make_it_gives_its_images(tmp_path):
    entries = {"Rex\\5_dog\\con.png": png(0), "Rex/5_dog/b?.png": png(1), "__MACOSX/Rex/._b.png": b"x"}
    assert add(tmp_path, {"REX.ZIP": zipped(entries | {"Rex/.DS_Store": b"x"})}).images == 2
    assert {path.name for path in (tmp_path / "5_dog").iterdir()} == {"_con.png", "b_.png"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped({"a.png": png(0), "/etc/b.png": b"x"}), "outside"),
        (zipped({"a.png": png(0), "C:\\b.png": b"x"}), "outside"),
        (zipped({"a.png": png(0), "x\\..\\..\\b.png": b"x"}), "outside"),
        (zipped({"a/" * 11 + "b.png": b"x"}), "folders deep"),
        (zipped({"a.png": png(0)})[:-30], "damaged"),
        (zipped({"a.png": png(0)}).replace(b"IHDR", b"XXXX"), "damaged"),
    ],
    ids=["root", "drive", "backslashes", "deep", "cut", "flipped"],
)
def test_a_bad_zip_adds_nothing(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        add(tmp_path, {"good.png": png(1), "bad.zip": content})
    assert not list(tmp_path.iterdir())
