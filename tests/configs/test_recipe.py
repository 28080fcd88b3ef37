import codecs

import pytest

from safelight.configs import Recipe, UserError, load_recipe

MINIMAL = '[model]\nsource = "miniature:sdxl"\n\n[[datasets]]\npath = "phötos"\n'


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "my-dog.toml"
    path.write_text(MINIMAL, "utf-8")
    return path


def test_paths_start_from_the_recipe(recipe, monkeypatch):
    monkeypatch.chdir("/")
    loaded = load_recipe(recipe)
    assert loaded.name == "my-dog"
    assert (loaded.store, loaded.export.to) == (str(recipe.parent / ".safelight"), str(recipe.parent / "out"))
    assert loaded.datasets[0].path == str(recipe.parent / "phötos")
    assert load_recipe(loaded) == loaded


def test_a_hub_id_stays_unless_it_is_a_folder(recipe):
    assert load_recipe(recipe, ["model.source=owner/name"]).model.source == "owner/name"
    (recipe.parent / "owner/name").mkdir(parents=True)
    assert load_recipe(recipe, ["model.source=owner/name"]).model.source == str(recipe.parent / "owner/name")


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + MINIMAL.encode(),
        MINIMAL.encode("utf-16"),
        MINIMAL.encode("cp1252"),
        MINIMAL.replace("\n", "\r\n").encode(),
    ],
)
def test_any_editors_encoding(recipe, raw):
    expected = load_recipe(recipe)
    recipe.write_bytes(raw)
    assert load_recipe(recipe) == expected


def test_overrides(recipe):
    overrides = [
        "train.steps=9",
        "train.epochs=5",
        "datasets.0.caption=a dog, 1=1",
        "buckets.resolution=[896, 1152]",
    ]
    loaded = load_recipe(recipe, overrides)
    assert (loaded.train.steps, loaded.train.epochs) == (None, 5)
    assert loaded.datasets[0].caption == "a dog, 1=1"
    assert loaded.buckets.size == (896, 1152)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learnig_rate=1", "train.learnig_rate: unknown setting. Did you mean train.learning_rate?"),
        ("train.rank=4", "Did you mean method.rank?"),
        ("datasets.0.captoin=x", "Did you mean datasets.caption?"),
        ("train.steps=0", "train.steps: should be greater than or equal to 1, not 0"),
        ("train.steps=true", "train.steps: cannot be true or false"),
        ("train.learning_rate=nan", "train.learning_rate: should be a finite number"),
        ("buckets.resolution=big", "buckets.resolution: should be a whole number"),
        ("method.kind=dora", "method.kind: should be 'lora'"),
        ("method.control_dim=8", "has no use for control_dim"),
        ("method.kind=textual_inversion", "needs tokens"),
        ("datasets.0.control=depth", "would ignore control"),
        ("datasets.3.path=x", "no such place"),
        ("datasets={path='x'}", r"\[\[datasets\]\]"),
        ("export.formats=['lllite']", "exported as kohya or diffusers"),
        ("name=../x", "becomes a file name"),
        ("train.steps", "SETTING=VALUE"),
    ],
)
def test_a_mistake_is_named(recipe, override, message):
    with pytest.raises(UserError, match=message) as raised:
        load_recipe(recipe, [override])
    assert "\n" not in str(raised.value)


def test_a_windows_path_in_double_quotes_gets_a_hint(recipe):
    recipe.write_text(MINIMAL.replace("phötos", "C:\\Users\\me"))
    with pytest.raises(UserError, match=r"line 5.*single quotes"):
        load_recipe(recipe)


def test_credentials_are_refused_and_not_repeated(recipe):
    with pytest.raises(UserError, match="store: the URL holds credentials") as raised:
        load_recipe(recipe, ["store=s3://name:hunter2@bucket/store"])
    assert "hunter2" not in str(raised.value)


def test_a_setting_at_its_default_is_in_no_key():
    settings = {"model": {"source": "a/b"}, "datasets": [{"path": "x"}]}
    assert Recipe(**settings, train={"warmup": 0}).train.keyed() == Recipe(**settings).train.keyed() == {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"store": "data/cache"}, "store: .* inside the dataset"),
        ({"export": {"to": "data"}}, "export.to: .* inside the dataset"),
        ({"export": {"to": "data/../recipe.toml/out"}}, "export.to: .* not a folder"),
        ({"store": "."}, "inside the store"),
        ({"buckets": {"resolution": 100}}, "multiples of buckets.step"),
        ({"captions": {"clip_skip": 2}}, "SDXL always uses one fixed layer"),
        ({"model": {"source": "miniature:sd15"}, "method": {"kind": "lllite"}}, "does not work with SD1"),
        ({"dataset": {"path": "nowhere"}}, "datasets.0.path: .*nowhere does not exist"),
        ({"train": {"executor": "graph"}}, "needs a CUDA device"),
        ({"method": {"kind": "pivotal", "tokens": [{"token": "<x>", "init": "star"}]}}, "no caption has <x>"),
    ],
)
def test_refused_before_anything_is_encoded(filled, changes, message):
    with pytest.raises(UserError, match=message):
        filled.run(**changes)
    assert not filled.packs("latents")


def test_a_store_does_not_move_in_with_other_files(filled):
    (filled.root / "notes/results").mkdir(parents=True)
    (filled.root / "notes/results/mine.txt").write_text("mine")
    with pytest.raises(UserError, match="holds other files"):
        filled.run(store="notes")
