"""An edit's whole run: what is cached, judged, shown and forgotten of its references."""

import json
from pathlib import Path

import numpy as np
import pytest
import stock
from PIL import Image
from project import daily, picture, same
from safetensors.torch import load_file

from safelight.api import sample
from safelight.api.lineage import forget_images, seen_by
from safelight.api.recipes.init import init
from safelight.configs import UserError, load_recipe
from safelight.store.results import Store
from safelight.store.verify import verify
from safelight.tasks.evaluation.choice import Evidence
from safelight.tasks.evaluation.edits import edit_match, edit_verdict
from safelight.tasks.evaluation.prompts import rows_of
from safelight.trainer.device import Runtime
from safelight.trainer.families import family_of
from safelight.trainer.loading.collator import Collator
from safelight.trainer.loading.step_loader import StepLoader
from safelight.trainer.schedule import phases
from safelight.trainer.validation.statistics import Verdict, verdict

FAMILIES = ["flux3", "qwen-image"]


@pytest.fixture(params=FAMILIES)
def edit(filled, request):
    filled.add_references()
    filled.set(model={"source": f"miniature:{request.param}"}, evaluate={"prompts": ["make it red"]})
    return filled


@pytest.mark.slow
def test_a_whole_run_shows_reference_result_and_target_and_its_file_edits_alike(edit, in_process):
    edit.set(
        train={"learning_rate": 0.02, "sample_every": 1, "batch_size": 2}, export={"precision": "float32"}
    )
    stages = edit.run()
    own, *_, row = json.loads(edit.last.store.read(edit.last.result("evaluate"), "gallery.json"))
    assert (own["prompt"], own["target"]) == ("make it red", None)
    report = Path(stages.outcome.files["report"]).read_text("utf-8")
    assert 0 < report.index(row["photos"][0]) < report.index(row["thumbnails"]["step-2"][0])
    assert report.index(row["thumbnails"]["step-2"][0]) < report.index(row["target"])
    assert stages.outcome.evaluation.scores["base"].keys() == {"validation_loss", "edit_match"}
    card = (edit.root / "out/test.md").read_text("utf-8")
    assert all(words in card for words in ("image-to-image", "official weights' licence", "1 reference"))
    (example,) = edit.last.dataset().take(edit.last.dataset().training_rows[:1].tolist())
    reference, (base, tuned) = edit.root / "before" / example.item.path, stock.samples(edit)
    assert abs(base - tuned).max() > 10
    for options in ({}, {"checkpoints": [2]}):
        made = sample(edit.write(), "make it red", edit.root / "a.png", references=[reference], **options)
        assert abs(np.array(Image.open(made.picture), int) - tuned).max() <= 1
    with pytest.raises(UserError, match="Give the image to edit with --reference"):
        sample(edit.write(), "make it red", edit.root / "a.png")


@pytest.mark.slow
def test_a_changed_reference_encodes_its_own_pair_alone(edit):
    edit.set(buckets={"flip": True}, captions={"dropout": 0.5})
    edit.run("text")
    edit.run("latents")
    edit.add_image("../before/01.png", 999)
    latents, text = edit.run("latents").counts("latents"), edit.run("text").counts("text")
    assert latents == (2, 14)
    assert text == ((4, 13) if "qwen" in edit.settings["model"]["source"] else (0, 5))


@pytest.mark.slow
@pytest.mark.parametrize("edit", daily(FAMILIES, "qwen-image"), indirect=True)
def test_lineage_and_forget_know_a_reference(edit):
    edit.run()
    recipe, file = load_recipe(edit.write()), str(edit.root / "before/01.png")
    seen = seen_by(recipe, file)
    assert seen.versions[0].use_of(seen.digests) == "trained on it as a reference"
    context = edit.context()
    (example,) = (each for each in context.dataset if each.item.path == "01.png")
    keys = {context.latent_keys.of(example.references()[0], False)["image"]}
    if (given := context.text_keys.input_of(example.item.caption, example, False)).images:
        keys.add(context.text_keys.of(*given))

    def cached():
        names = (
            name for kind in ("latents", "text") for pack in edit.packs(kind) for name in load_file(pack)
        )
        return {key for name in names for key in keys if key in name}

    assert cached() == keys
    Path(file).unlink()  # so it is found by its path
    forget_images(recipe, [file])
    assert not cached()
    assert not edit.packs("samples")
    assert not verify(Store(str(edit.store))).problems
    edit.add_image("../before/01.png", 201)
    stages = edit.run("train")
    assert "has a reference, 01.png, that was forgotten" in stages.notes
    assert stages.counts("latents") == (0, 6)


@pytest.mark.slow
@pytest.mark.parametrize("edit", daily(FAMILIES, "flux3"), indirect=True)
def test_unlike_references_and_captions_share_a_step_as_if_each_came_alone(edit):
    edit.add_image("../before/00.png", 7, size=(128, 32))
    edit.add_image("01.png", 1, "red " * 90)
    edit.add_image("../plain/a.png", 8, "a star")
    edit.set(datasets=[*edit.settings["datasets"], {"path": "plain"}], train={"steps": 1})
    edit.run("train", train={"batch_size": 1, "accumulation": 5, "executor": "eager"})
    expected = edit.metrics("gradient_norm")
    assert edit.run("train", train={"batch_size": 5})["train"].details["ways"] == ["fused layers"]
    assert edit.metrics("gradient_norm") == pytest.approx(expected, rel=1e-4)
    context = edit.context()
    runtime = Runtime.of(context.recipe, context.model)
    collator = Collator(context, family_of(context.model, context.recipe, runtime.device))
    (phase,), ranks = phases(context.recipe, 1), [slice(rank, None, 2) for rank in range(2)]
    shares = [StepLoader(context, collator, runtime, rank).micro_batches(phase, 1) for rank in ranks]
    noise = [[float(n.sum()) for part in share for n in part.batch["noise"]] for share in shares]
    assert (*map(len, noise), len({*noise[0], *noise[1]})) == (3, 2, 5)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["lora", "lokr"])
def test_it_resumes_exactly_and_starts_from_its_own_file(edit, kind):
    edit.set(method={"kind": kind}, train={"steps": 3, "quantize": "nf4"}, export={"precision": "float32"})
    edit.run("train", train={"steps": 1})
    file, weights = edit.run().exports["kohya"], edit.weights()
    edit.run("train", store="unbroken")
    assert same(weights, edit.weights())
    edit.run("train", method={"init": file}, train={"learning_rate": 1e-30}, export={"to": "other"})
    assert same(weights, edit.weights())


def test_init_writes_an_edits_recipe_and_asks_for_its_instruction(project, in_process):
    for index in range(12):
        project.add_image(f"{index}.png", index)
    project.add_references()
    arguments = str(project.data), "miniature:flux3", project.root / "edit.toml"
    with pytest.raises(UserError, match="12 images of this edit would have no instruction"):
        init(*arguments, references=[str(project.root / "before")])
    text = init(*arguments, references=[str(project.root / "before")], caption="make it red").text
    assert 'references = ["before"]' in text
    recipe = load_recipe(project.root / "edit.toml")
    assert (recipe.validation.share, recipe.evaluate.prompts) == (0.2, None)


def test_the_match_is_one_for_the_target_and_zero_for_a_copy():
    before, after = np.array(picture(0)) // 2, np.array(picture(0)) // 2 + 100
    found = [edit_match(before, result, after) for result in (after, before, before + 50)]
    assert found == pytest.approx([1, 0, 2 * 0.5 / (0.25 + 1)], abs=0.01)


def test_the_verdict_needs_a_lead_on_the_base_model_and_on_a_copy():
    def state(base, tuned):
        values = ({str(n): value + n / 1000 for n in range(8)} for value in (base, tuned))
        return edit_verdict(Verdict("learned", ""), *values, 200).state

    assert [state(0.1, 0.7), state(0.7, 0.7), state(-0.5, -0.1)] == ["learned", "none", "none"]


def test_a_cleaner_result_is_best_though_both_match_nearly():
    matches = {"base": 0.0, "step-60": 0.97, "step-120": 0.99}
    measured = {
        "scores": {label: {"edit_match": dict.fromkeys("abcd", match)} for label, match in matches.items()},
        "losses": {label: {"loss": [1.1 - match] * 4} for label, match in matches.items()},
    }
    assert Evidence(measured, True).best()[0] == 120


def test_a_lower_loss_is_no_edit_if_any_reference_would_do():
    base, tuned = {"loss": [1.0] * 6}, {"loss": [0.5] * 6, "paired": [0.5] * 6}
    assert verdict(base, tuned | {"swapped": [0.49, 0.51] * 3}, 200, True).state == "none"
    assert verdict(base, tuned | {"swapped": [0.7, 0.9] * 3}, 200, True).state == "learned"
    assert verdict(base, tuned | {"swapped": [0.51] * 5 + [2]}, 200, True).state == "learned"


def test_only_held_out_pairs_are_judged_also_among_plain_images(filled):
    filled.add_references()
    for index in range(9):
        filled.add_image(f"../plain/{index}.png", 500 + index, "a plain one")
    filled.add_image("../test/a.png", 600, "held out")
    filled.add_image("../test-before/a.png", 601)
    datasets = [{"path": "data", "references": ["before"]}, {"path": "plain"}]

    def judged(*more):
        filled.run("bucket", model={"source": "miniature:flux3"}, datasets=[*datasets, *more])
        return [row.samples[0].prompt for row in rows_of(filled.last) if row.target]

    filled.set(evaluate={"prompts": ["make it red"]})
    assert len(judged()) == 4
    assert judged({"path": "test", "references": ["test-before"], "held_out": True}) == ["held out"]
