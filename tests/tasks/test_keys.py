"""Keys name effects: every setting is in a key, or is listed here as needing none."""

import shutil

import numpy as np
import pytest
from fake_worker import FakeWorker
from PIL import Image
from project import Project, daily, flip_byte
from safetensors.numpy import save_file

from safelight.configs import Recipe
from safelight.configs.errors import Stopped
from safelight.configs.loading import sections_in
from safelight.models.sources import MINIATURES
from safelight.store.compaction import caches
from safelight.store.results import Store

TOKEN = {"token": "<a>", "init": "star"}
PIVOTAL = {"method": {"kind": "pivotal", "tokens": [TOKEN]}, "captions": {"trigger": "<a>"}}
PRIOR = {"prior": {"prompt": "a star", "images": 1}}
PRESERVED = {"output_preservation": {"class_word": "star"}, "captions": {"trigger": "sks"}}
SHUFFLED = {"captions": {"shuffle": True}}
PROMPT = {"evaluate": {"prompts": ["a star"]}}
OWN_PROMPTS = {"evaluate": {"prompts": None}}
EDITOR = {"model": {"source": "miniature:qwen-image"}}
TABLE = {"dataset": {"path": "rows.csv", "images": "data"}}


def each(table, base=None, **values):
    return {f"{table}.{name}".lstrip("."): (base or {}, value) for name, value in values.items()}


# Each setting, with a recipe in which it has an effect, and another value for it.
KEYED = {
    **each("", name="other", seed=1),
    **each("model", source="miniature:sdxl", vae="vae", prediction="v_prediction"),
    **each("model", {"model": {"prediction": "v_prediction"}}, zero_terminal_snr=True),
    **each("datasets", path="others", template="x {caption}", lines="first", repeats=2),
    **each("datasets", include=["00*"], exclude=["00*"], mask="alpha"),
    **each("datasets", {"dataset": {"path": "bare"}, "captions": {"trigger": "x"}}, caption="y"),
    **each("datasets", {"dataset": {"path": "kohya"}}, format="folder"),
    **each("datasets", {"dataset": {"control": "others"}, "method": {"kind": "lllite"}}, control="controls"),
    **each("datasets", {"dataset": {"path": "chosen"}}, caption_extension=".caption"),
    **each("datasets", crops={"00.png": [0, 0, 40, 40]}),
    **each("datasets", {"dataset": {"path": "used", "caption": "x"}}, split="all", include_all=True),
    **each("datasets", {"dataset": {"path": "used"}}, lists="alternatives", encoding="cp1251", unescape=True),
    **each("captions", {"dataset": {"path": "used"}}, keep_separator="|||"),
    **each("datasets", TABLE, images="others"),
    **each("datasets.columns", TABLE, image="b", caption="b", mask="b"),
    **each("datasets", OWN_PROMPTS, negative="x"),
    **each("datasets.columns", TABLE | OWN_PROMPTS, negative="b"),
    **each("datasets.columns", {**TABLE, "method": {"kind": "lllite"}}, control="b"),
    **each("datasets", EDITOR | {"dataset": {"references": ["others"]}}, references=["controls"]),
    **each("datasets.columns", EDITOR | TABLE, references=["b"]),
    **each("buckets", resolution=96, step=8, min_side=64, max_side=64, max_aspect=1, single=True),
    **each("buckets", {"buckets": {"resolution": 128}}, upscale=False),
    **each("buckets", interpolation="area", flip=True, progressive=[32], background="#000000"),
    **each("captions", trigger="x", max_tokens=75, clip_skip=2, shuffle=True, tag_dropout=0.5, dropout=0.5),
    **each("captions", SHUFFLED, keep_tags=1, variants=2),
    **each("cache", precision="float16"),
    **each("method", {"method": {"kind": "lokr"}}, factor=4),
    **each("cache", {"model": {"source": "miniature:flux"}}, quantize_text=True),
    **each("train", {"model": {"source": "miniature:flux"}}, shift=2, timestep_distribution="uniform"),
    **each("model", {"model": {"source": "miniature:krea2"}}, distilled=True),
    **each("cache", SHUFFLED, text=False),
    **each("validation", share=0.5, repeats=2, max_items=1),
    **each("method", kind="full", rank=2, alpha=1, targets=["to_q"], conv=True, dropout=0.5, ema=0.5),
    **each("method", text_encoders=True, init="lora.safetensors"),
    **each("method", {"method": {"text_encoders": True}}, text_encoder_learning_rate=0.5),
    **each("method", PIVOTAL, vector_shuffle=True, vector_dropout=0.5, embedding_decay=1, embedding_norm=1),
    **each("method", PIVOTAL, embedding_steps=1, embedding_learning_rate=1, continue_embeddings=True),
    **each("method", {"dataset": {"control": "others"}, "method": {"kind": "lllite"}}, control_dim=2),
    **each(
        "method.tokens", {**PIVOTAL, "captions": {"trigger": "<a> <b>"}}, token="<b>", init="red", vectors=2
    ),
    **each("prior", PRIOR, prompt="x", images=2, path="others", weight=2, negative="x", steps=1, guidance=9),
    **each("train", steps=3, cycles=2, batch_size=2, accumulation=2, learning_rate=1, schedule="cosine"),
    **each("train", warmup=1, optimizer="adafactor", weight_decay=1, max_grad_norm=2, min_snr_gamma=5),
    **each("train", noise_offset=1, timestep_range=[1, 9], timestep_bias=2, precision="float16", float8=True),
    **each("train", save_every=1, save_every_epochs=1, keep_checkpoints=1, quantize="nf4"),
    **each("train", {"train": {"steps": None}}, epochs=1),
    **each("train", {"train": {"schedule": "linear"}}, hold=0.5),
    **each("train", PIVOTAL, train_text_encoder_cycles=1),
    **each("check", every=1, items=1, on_no_gain="stop", patience=1),
    **each("evaluate", PROMPT, negative="x", seeds=[5], steps=1, guidance=9, class_prompt="x"),
    **each("evaluate", adaptive=True),
    **each("evaluate.prompts", PROMPT, prompt="x", negative="x", size=[32, 32], guidance=9, steps=1),
    **each("export", formats=["kohya"], precision="float32"),
    **each("export", {"train": {"save_every": 1}}, checkpoint=1),
    **each("export", PIVOTAL, bundle_embeddings=True),
    **each("export", also="all"),
    **each("output_preservation", PRESERVED, class_word="x", weight=2),
    **each("cluster", processes=2),
    **each("cluster", {"cluster": {"address": "localhost:1"}}, nodes=2),
}
# The digest of what these lead to is keyed, and not their text.
KEYED_BY_CONTENT = """model.text_encoders model.configs model.revision model.variant method.tokens.file
model.training_adapter model.evaluate_on
evaluate.subject_model evaluate.prompt_model evaluate.prompts.control evaluate.prompts.references
train.start_from compare_with""".split()
# Their own tests show these to change a key: they need a vision model, a second dataset, copies or a past.
KEYED_ELSEWHERE = """autocaption.model autocaption.endpoint autocaption.prompt autocaption.max_new_tokens
autocaption.rewrite autocaption.class_word autocaption.tagger autocaption.tag_threshold
autocaption.character_threshold autocaption.exclude_tags curate.model curate.drop automask.model
automask.subject_model automask.background datasets.held_out validation.group_duplicates
train.resume_from""".split()
ROUNDING_ONLY = each(
    "train",
    executor="eager",
    fuse=False,
    compile=False,
    device="auto",
    memory_gib=8,
    gradient_checkpointing=True,
) | each("cache", latents=False)
NO_EFFECT = {
    **each("datasets", allow_outside=True),
    **each("autocaption", key_variable="A", batch_size=1, concurrency=1, timeout=1, retries=0),
    **each("cache", local_gb=1),
    **each("train", sample_every=1, tensorboard="logs", report_to=["mlflow"]),
    **each("cluster", address="localhost:1", ray="auto", shard_items=1, launcher="ray", sharding="fsdp"),
    **each("scan", max_skipped=0.9, max_pixels=10**6),
    **each("export", despite_gates=True, snapshots=True),
    **each("", credentials="secret/x"),
}
# Where and whether a result is published, which is decided anew on every run.
PUBLISHING = """store history cluster.node export.to export.side_copy_of
check.gate gates.score gates.min gates.max gates.against""".split()
PIXELS = ("buckets.interpolation", "buckets.background", "cache.precision", "model.vae", "captions.clip_skip")


def settings(section=Recipe, prefix=""):
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        yield from settings(inner[0], f"{prefix}{name}.") if inner else [prefix + name]


def test_every_setting_is_accounted_for_once():
    assert sorted(
        [*KEYED, *KEYED_BY_CONTENT, *KEYED_ELSEWHERE, *ROUNDING_ONLY, *NO_EFFECT, *PUBLISHING]
    ) == sorted(settings())


def changed(setting, value):
    *tables, name = setting.split(".")
    if tables == ["method", "tokens"]:
        return {"method": {"tokens": [{**TOKEN, name: value}]}}
    if tables == ["evaluate", "prompts"]:
        return {"evaluate": {"prompts": [{"prompt": "a star", name: value}]}}
    change = {name: value}
    for table in reversed(tables):
        change = {table.replace("datasets", "dataset"): change}
    return change


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """One store for all cases, with data in which every setting can show."""
    project = Project(tmp_path_factory.mktemp("keys"), FakeWorker)
    project.add_images(3)
    project.add_image("03.png", 3, "red, star\n" + "red " * 80, (110, 40))
    for index in range(4):
        project.add_image(
            f"../others/{index:02d}.png", 10 + index, "x", (110, 40) if index == 3 else (64, 64)
        )
    for path in project.data.glob("*.png"):
        project.add_image(f"../controls/{path.name}", 20, None, (110, 40) if path.stem == "03" else (64, 64))
    project.add_image("../bare/a.png", 0)
    glass = project.add_image("../glass/a.png", 0, "red, star", (110, 70))
    Image.merge("RGBA", [*Image.open(glass).split(), Image.open(glass).convert("L")]).save(glass)
    project.add_image("../chosen/a.png", 0, "x").with_suffix(".caption").write_text("y")
    project.add_image("../kohya/2_star/a.png", 0, "x")
    project.add_image("../used/train/a.png", 0).with_suffix(".json").write_text(
        '{"text": ["é ||| a", "\\\\(b"]}', "utf-8"
    )
    for seed, name in enumerate(["train/a-masklabel.png", "test/a.png"], 1):
        project.add_image(f"../used/{name}", seed)
    (project.root / "rows.csv").write_text("file,text,control,b\n00.png,x,00.png,01.png\n")
    save_file({"a.lora_A.weight": np.zeros((1, 1), np.float32)}, project.root / "lora.safetensors")
    shutil.copytree(MINIATURES / "sd15/vae", project.root / "vae")
    flip_byte(next((project.root / "vae").glob("*.safetensors")))
    project.set(model={"source": "miniature:sd15"})
    return project


def keys(stages):
    return {name: report.key for name, report in stages.items() if name in ("train", "evaluate", "export")}


@pytest.mark.parametrize("setting", [*KEYED, *ROUNDING_ONLY, *NO_EFFECT])
def test_a_setting_changes_a_key_unless_it_is_listed(varied, setting, monkeypatch):
    base, value = (KEYED | ROUNDING_ONLY | NO_EFFECT)[setting]
    monkeypatch.setattr("safelight.flows.execution.write_report", lambda *_: "")
    monkeypatch.setattr(varied, "settings", varied._with(base))
    if base.get("method", {}).get("kind") == "lllite":
        varied.set(model={"source": "miniature:sdxl"})
    before = varied.run()
    after = varied.plan(**changed(setting, value))
    if setting in KEYED:
        assert keys(after) != keys(before)
    else:
        assert keys(after) == keys(before)


@pytest.mark.parametrize(
    "change",
    [
        {"buckets": {"background": "#FFFFFF"}},
        {"buckets": {"min_side": 16, "max_side": 128, "max_aspect": 5, "step": 16, "single": True}},
        {"captions": {"variants": 4, "keep_tags": 1, "clip_skip": 1}},
        {"captions": {"max_tokens": 75}},
        {"validation": {"share": 1e-9}},
    ],
    ids=str,
)
def test_a_setting_that_touches_no_item_encodes_and_trains_nothing(fake, change):
    fake.run()
    stages = fake.run(**change)
    assert set(stages.having("ran")) <= {"bucket", "evaluate"}
    assert not stages.outcome.published


def entries(project, **changes):
    """Each cache's entries by their keys, as the real encoders make them in an empty store."""
    shutil.rmtree(project.root / "empty", ignore_errors=True)
    project.run("text", store="empty", **changes)
    tables = (cache.index().table.to_pydict() for cache in caches(Store(str(project.root / "empty"))))
    return {key: checksum for t in tables for key, checksum in zip(t["key"], t["checksum"], strict=True)}


@pytest.mark.parametrize(
    "setting",
    daily([name for name in KEYED if name.startswith(("buckets", "cache", "captions", "model"))], *PIXELS),
)
def test_an_entry_that_a_setting_changes_has_another_key(varied, setting, monkeypatch):
    """The key of `train` changes with each of these, and so says nothing of the caches' keys."""
    base, value = KEYED[setting]
    monkeypatch.setattr(varied, "worker", None)
    monkeypatch.setattr(varied, "settings", varied._with({**base, "dataset": {"path": "glass"}}))
    before, after = entries(varied), entries(varied, **changed(setting, value))
    assert [key for key in before.keys() & after.keys() if before[key] != after[key]] == []
    assert setting not in PIXELS or before != after


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"train": {"save_every": 2}}, {"check": {"patience": 1, "every": 1}}], ids=str
)
@pytest.mark.thorough
def test_other_checks_after_a_finished_run_give_what_an_empty_store_does(filled, changes):
    filled.set(model={"source": "miniature:flux"}, validation={"share": 0.5})
    filled.set(train={"steps": 6, "learning_rate": 0.3})
    filled.run("train")
    kept = []
    for store in (".safelight", "fresh"):
        filled.run("train", store=store, **changes)
        kept.append([(c["step"], c["weights"]) for c in filled.last.result("train").info["checkpoints"]])
    assert kept[0] == kept[1]
    assert kept[0][0][0] < 6


@pytest.mark.thorough
def test_a_forced_run_that_is_cut_short_resumes_and_a_finished_one_starts_again(filled):
    filled.set(model={"source": "miniature:flux"}, train={"steps": 4})
    with pytest.raises(Stopped):
        filled.run("train", force=["latents", "train"], stop_at=2)
    stages = filled.run("train", force=["latents", "train"])
    assert (stages.having("ran"), stages.counts("train")) == (["train"], (2, 2))
    assert filled.run("train", force=["latents", "train"]).counts("train") == (4, 0)
