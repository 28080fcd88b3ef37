import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import stock
import torch
from PIL import Image
from project import daily, flip_byte, same
from safetensors.torch import load_file

from safelight.configs import SafelightError
from safelight.configs.errors import Stopped
from safelight.trainer import loop

TOKENS = [{"token": "<a>", "init": "red star", "vectors": 2}]
EMBEDDINGS = {
    "tokens": TOKENS,
    "vector_shuffle": True,
    "vector_dropout": 0.3,
    "embedding_decay": 10,
    "ema": 0.9,
}
CYCLES = {"steps": 3, "cycles": 2, "train_text_encoder_cycles": 1, "warmup": 1, "schedule": "cosine"}
CASES = {
    "lora": {"train": {"accumulation": 2, "batch_size": 3, "schedule": "linear"}, "buckets": {"flip": True}},
    "text lora": {
        "method": {"text_encoders": True, "dropout": 0.2},
        "train": {**CYCLES, "gradient_checkpointing": True},
    },
    "textual inversion": {"method": {"kind": "textual_inversion", **EMBEDDINGS}},
    "pivotal": {
        "method": {"kind": "pivotal", "embedding_steps": 2, "continue_embeddings": True, **EMBEDDINGS},
        "train": CYCLES,
    },
    "full": {
        "method": {"kind": "full", "ema": 0.9, "text_encoders": True},
        "train": {"optimizer": "adafactor"},
    },
    "lllite": {"method": {"kind": "lllite", "rank": 4}},
    "prior": {"prior": {"prompt": "a star", "images": 3, "steps": 1}},
    "flux": {
        "model": {"source": "miniature:flux"},
        "dataset": {"mask": "alpha"},
        "train": {"gradient_checkpointing": True},
    },
    "lokr and muon": {
        "model": {"source": "miniature:flux"},
        "method": {"kind": "lokr"},
        "train": {"optimizer": "muon"},
    },
    "muon beside adamw": {
        "method": {"kind": "pivotal", "conv": True, **EMBEDDINGS},
        "train": {"optimizer": "muon"},
    },
    "plain": {"train": {"executor": "eager"}},
    "float8": {"train": {"float8": True}},
    "prodigy": {"train": {"optimizer": "prodigy", "learning_rate": 1}},
    "8-bit": {"train": {"optimizer": "adamw8bit"}, "method": {"rank": 64}},
    "float16": {"train": {"precision": "float16"}},
    "bfloat16": {"train": {"precision": "bfloat16"}},
}


@pytest.fixture
def tokened(filled):
    filled.set(captions={"trigger": "<a>"})
    return filled


@pytest.mark.slow
@pytest.mark.parametrize("case", daily(CASES, "lora", "flux", "lokr and muon"))
def test_a_run_stopped_twice_ends_as_an_unbroken_one(tokened, case):
    tokened.set(train={"steps": 6})
    tokened.set(**CASES[case])
    if case == "lllite":
        tokened.add_controls()
    tokened.run("train", store="unbroken")
    weights, losses = tokened.weights(), tokened.metrics()
    for step in (2, 3) if "cycles" in CASES[case].get("train", {}) else (1, 4):  # there: at both boundaries
        with pytest.raises(Stopped, match=f"step {step} of 6"):
            tokened.run(stop_at=step)
    assert tokened.run("train").counts("train") == (6 - step, step)
    assert same(weights, tokened.weights())
    assert losses == tokened.metrics()
    assert all(weight.dtype == torch.float32 for weight in weights.values())


@pytest.mark.slow
@pytest.mark.thorough
def test_more_steps_go_on_unless_the_schedule_depends_on_the_total(filled):
    filled.run("train", train={"steps": 10}, store="straight")
    expected = filled.weights()
    filled.run("train", train={"steps": 5})
    stages = filled.run("train", train={"steps": 10})
    assert stages["train"].reason == "steps 5 → 10; 10 steps, resuming from 5"
    assert same(expected, filled.weights())
    assert not filled.run("train", train={"steps": 5}).having("ran")
    filled.run("train", train={"steps": 2, "schedule": "cosine"})
    stages = filled.run("train", train={"steps": 3, "schedule": "cosine"})
    assert stages.counts("train") == (3, 0)
    assert "starts over, as the cosine schedule depends on the total" in stages["train"].reason


@pytest.mark.slow
@pytest.mark.thorough
def test_a_damaged_checkpoint_is_passed_over(filled):
    filled.set(train={"steps": 5, "save_every": 2})
    filled.run("train")
    expected = filled.weights()
    flip_byte(Path(filled.last.store.location(filled.checkpoint(), "state.safetensors")))
    assert filled.run("train").counts("train") == (1, 4)
    assert same(expected, filled.weights())


@pytest.mark.slow
def test_only_the_latest_checkpoints_are_kept(filled):
    filled.run("train", train={"steps": 7, "save_every": 1, "keep_checkpoints": 2})
    steps = {
        int(path.parts[-3][:10]) for path in filled.store.glob("results/checkpoint-*/*/*/weights.safetensors")
    }
    assert {6, 7} <= steps
    assert len(steps) <= 3


def test_a_nan_loss_fails_keeps_the_last_good_state_and_exports_nothing(filled, monkeypatch):
    monkeypatch.setattr(loop, "rate_factor", lambda settings, step, length: 1 if step < 2 else 1e23)
    with pytest.raises(SafelightError, match=r"NaN or infinite at step 4.*learning_rate") as raised:
        filled.run(train={"steps": 9, "save_every": 2})
    assert raised.value.exit_status == 1
    saved = list(filled.store.glob("results/checkpoint-*/*/*/weights.safetensors"))
    assert saved
    assert all(tensor.isfinite().all() for path in saved for tensor in load_file(path).values())
    assert not (filled.root / "out").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_accumulation_and_checkpointing_leave_the_gradient_as_it_is(filled):
    norms = []
    for train in (
        {"batch_size": 4},
        {"batch_size": 2, "accumulation": 2},
        {"batch_size": 4, "gradient_checkpointing": True},
    ):
        filled.run("train", train=train, force=["train"])
        norms.append(filled.metrics("gradient_norm"))
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    assert norms[2] == pytest.approx(norms[0], rel=1e-6)


@pytest.mark.slow
@pytest.mark.thorough
def test_checkpointing_recomputes_with_the_same_dropout_mask(filled):
    found = []
    for checkpointing in (False, True):
        filled.run(
            "train", method={"dropout": 0.5}, train={"gradient_checkpointing": checkpointing}, force=["train"]
        )
        found.append(filled.metrics("gradient_norm"))
    assert found[1] == pytest.approx(found[0], rel=1e-6)


def test_a_short_batch_weighs_each_image_as_a_full_one_does(project):
    project.add_images(5)
    project.add_image("wide.png", 9, "x", (120, 40))
    project.run("text", train={"batch_size": 4})
    _, step_loader = project.train_step()
    phase = loop.Phase(0, 3, frozenset(), True)
    micro_batches = [
        micro_batch for step in (1, 2, 3) for micro_batch in step_loader.micro_batches(phase, step)
    ]
    assert sorted(
        (len(micro_batch.batch["latents"]), micro_batch.weight) for micro_batch in micro_batches
    ) == [
        (1, 0.25),
        (1, 0.25),
        (4, 0.25),
    ]


def test_a_black_mask_stops_all_learning(filled):
    (filled.root / "masks").mkdir()
    for path in filled.data.glob("*.png"):
        Image.new("L", (64, 64)).save(filled.root / "masks" / path.name)
    filled.run("train", dataset={"mask": "masks"})
    assert filled.metrics() == filled.metrics("gradient_norm") == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [{"min_snr_gamma": 0.01}, {"noise_offset": 1}, {"timestep_range": [0, 10]}, {"timestep_bias": 9}],
)
@pytest.mark.thorough
def test_each_objective_setting_reaches_the_loss(filled, setting):
    filled.run("train")
    plain = filled.metrics()
    filled.run("train", train=setting)
    assert filled.metrics() != plain


@pytest.mark.parametrize("optimizer", ["adamw8bit", "prodigy"])
def test_an_optimizer_that_waits_for_each_tensor_gets_one_and_moves_every_weight(tokened, optimizer):
    method = {"kind": "pivotal", "tokens": TOKENS, "text_encoders": True, "continue_embeddings": True}
    tokened.run("text", method=method, train={"optimizer": optimizer, "learning_rate": 0.5})
    student, step_loader = tokened.train_step()
    for weight in student.weights.values():
        weight.data.add_(0.01)
    before = {name: weight.clone() for name, weight in student.weights.items()}
    student.set_phase(phase := loop.Phase(0, 1, frozenset(student.method.groups), True), list, 1)
    student.update(1, step_loader.micro_batches(phase, 1), 1)
    assert [len(own.state) for _, own in student._of(student._optimizers)] == [1, 1, 1]
    moved = {name for name, weight in student.weights.items() if not weight.equal(before[name])}
    pulled = {name for name, weight in student.weights.items() if weight.grad.abs().max() > 1e-6}
    assert moved >= pulled > set()


def test_textual_inversion_moves_new_rows_in_both_encoders_and_no_old_one(tokened):
    tokened.run("text", method={"kind": "textual_inversion", "tokens": TOKENS}, train={"weight_decay": 0.5})
    student, step_loader = tokened.train_step()
    phase = loop.Phase(0, 2, frozenset(["embeddings"]), True)
    before = {
        name: {key: t.clone() for key, t in net.state_dict().items()}
        for name, net in student.model.components.items()
    }
    student.set_phase(phase, list, 1)
    student.update(1, step_loader.micro_batches(phase, 1), 1)
    moved = [
        (name, key)
        for name, net in student.model.components.items()
        for key, t in net.state_dict().items()
        if not t.equal(before[name][key])
    ]
    assert [name for name, _ in moved] == ["text_encoder", "text_encoder_2"]
    assert all(key.endswith("token_embedding.rows") for _, key in moved)
    assert all(weight.grad.abs().sum(1).all() for weight in student.method.weights.values())


def test_new_tokens_start_from_their_words_and_do_not_hijack_the_pooled_state(tokened):
    tokened.run("text", method={"kind": "textual_inversion", "tokens": TOKENS})
    student, _ = tokened.train_step()
    ids, ends = (torch.from_numpy(array)[None] for array in tokened.family().text.encode("a <A> on white"))
    ours = student._family.encode_text(student.model.components, ids, ends)
    states, _, pooled, _ = stock.pipeline("sdxl").encode_prompt("a red star on white")
    assert ours["prompt_embeds"].equal(states)
    assert ours["pooled"].equal(pooled)


def test_embedding_decay_pulls_norms_to_the_target(tokened):
    method = {"kind": "textual_inversion", "tokens": TOKENS, "embedding_decay": 1000, "embedding_norm": 0.7}
    tokened.run("train", method=method)
    assert all(rows.norm(dim=1).tolist() == pytest.approx([0.7] * 2) for rows in tokened.weights().values())


def test_vector_shuffle_and_dropout_stop_with_the_regularised_cycles(tokened):
    tokened.run("text", method={"kind": "textual_inversion", **EMBEDDINGS})
    _, step_loader = tokened.train_step()

    def arrangements(regularised):
        batches = [
            step_loader.micro_batches(loop.Phase(0, 1, frozenset(), regularised), step)[0].batch
            for step in range(1, 40)
        ]
        return {tuple(ids[ids >= 627].tolist()) for ids in (batch["ids"][0, 0] for batch in batches)}

    assert arrangements(True) == {(627, 628), (628, 627), (627,), (628,)}
    assert arrangements(False) == {(627, 628)}


def moved_groups(project, first, second):
    a, b = project.weights(first), project.weights(second)
    return {name.partition(".")[0] for name in a if not a[name].equal(b[name])}


@pytest.mark.slow
@pytest.mark.parametrize("keeps_going", [False, True])
@pytest.mark.thorough
def test_pivotal_trains_embeddings_first_and_then_the_lora(tokened, keeps_going):
    method = {
        "kind": "pivotal",
        "tokens": TOKENS,
        "continue_embeddings": keeps_going,
        "embedding_learning_rate": 0.03,
    }
    tokened.run("train", method=method, train={"steps": 4, "save_every": 1})
    assert moved_groups(tokened, 0, 1) == {"embeddings"}
    assert moved_groups(tokened, 1, 3) == ({"unet", "embeddings"} if keeps_going else {"unet"})
    assert tokened.metrics("learning_rate") == [0.03, 0.03, 1e-3, 1e-3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pivotal", "full"])
@pytest.mark.thorough
def test_text_moves_in_the_first_cycles_and_not_by_one_bit_after(tokened, kind):
    extra = {"continue_embeddings": True, **EMBEDDINGS} if kind == "pivotal" else {}
    tokened.set(method={"kind": kind, "text_encoders": True, **extra})
    tokened.set(
        train={
            "cycles": 2,
            "train_text_encoder_cycles": 2,
            "save_every": 2,
            "weight_decay": 0.5,
            "schedule": "linear",
        }
    )
    tokened.run("train")
    assert tokened.run("train", train={"cycles": 3}).counts("train") == (2, 4)
    assert moved_groups(tokened, 0, 1) >= {"unet", "text_encoder", "text_encoder_2"}
    assert moved_groups(tokened, 1, 2) == {"unet"}
    assert tokened.metrics("learning_rate")[2:] == [1e-3, 5e-4] * 2


@pytest.mark.slow
@pytest.mark.thorough
def test_an_ema_is_what_is_exported(filled):
    filled.run("train", train={"save_every": 1})
    first, second = filled.weights(0), filled.weights(1)
    filled.run("train", method={"ema": 0.05})
    name = next(name for name in first if "lora_B" in name)
    assert torch.allclose(filled.weights()[name], 0.05 * 0.95 * first[name] + 0.95 * second[name], atol=1e-9)


def test_class_images_are_cached_one_by_one(filled):
    filled.set(prior={"prompt": "a star", "images": 2, "steps": 1})
    assert filled.plan()["scan"].reason == "follows priors"
    assert filled.run("latents").counts("latents") == (6, 0)
    assert filled.plan().having("cached") == ["priors", "scan", "bucket", "latents"]
    stages = filled.run("latents", prior={"images": 3})
    assert (stages.counts("priors"), stages.counts("latents")) == ((1, 2), (1, 6))


def test_all_class_images_are_used_evenly_and_weighed_apart(project):
    project.add_images(2)
    for index in range(10):
        project.add_image(f"../class/{index}.png", 50 + index)
    project.set(prior={"prompt": "a star", "path": "class", "weight": 0.5}, captions={"trigger": "sks"})
    project.run("train", train={"batch_size": 2})
    dataset = project.context().dataset
    visits = Counter(visit.row for index in range(15) for visit in dataset.class_order[index])
    assert Counter(visits.values()) == {3: 10}
    _, step_loader = project.train_step()
    micro_batches = step_loader.micro_batches(loop.Phase(0, 1, frozenset(), True), 1)
    assert [(micro_batch.is_class, micro_batch.weight) for micro_batch in micro_batches] == [
        (False, 0.5),
        (True, 0.25),
    ]
    assert all(project.metrics("class_loss"))
    items = project.inspect(validation={"share": 0.9})["items"]
    assert [(item["split"], item["caption"]) for item in items[2:]] == [("class", "a star")] * 10


@pytest.mark.slow
@pytest.mark.thorough
def test_lllite_starts_as_the_base_model_and_caches_change_nothing(filled):
    filled.add_controls()
    filled.set(method={"kind": "lllite"}, train={"steps": 4})
    filled.run("train", store="off", cache={"latents": False, "text": False})
    curves = [filled.metrics()]
    for force in ([], ["train"]):
        stages = filled.run("train", store="on", force=force)
        curves.append(filled.metrics())
    assert stages.having("ran") == ["train"]
    assert curves[0] == curves[1] == curves[2]
    student, step_loader = filled.train_step()
    batch = step_loader.micro_batches(loop.Phase(0, 1, frozenset(), True), 1)[0].batch
    plain = student._family.loss(student._family.load(["unet"], torch.float32), batch)
    assert student.model.measure(batch).equal(plain)


@pytest.mark.slow
@pytest.mark.thorough
def test_lllite_trains_on_new_pairs_under_old_names(filled):
    filled.add_controls()
    filled.set(method={"kind": "lllite"})
    filled.run("train")
    old = filled.metrics()
    for index in range(4):
        filled.add_image(f"{index:02d}.png", 200 + index)
    filled.add_controls(300)
    assert filled.run("train").counts("latents") == (4, 0)
    new = filled.metrics()
    filled.run("train", store="fresh")
    assert old != new == filled.metrics()


def test_the_loop_names_no_method_and_no_family():
    for module in (loop, sys.modules["safelight.trainer.step"]):
        assert not re.search(
            r"(?i)lora|lllite|pivotal|inversion|\.kind\b|sdxl|sd1|flux|unet",
            Path(module.__file__).read_text(),
        )


@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
def test_an_overflow_in_one_network_skips_the_update_of_all(filled, overflow):
    filled.run("latents", method={"text_encoders": True}, train={"precision": "float16", "fuse": False})
    student, step_loader = filled.train_step()
    before = {name: weight.detach().clone() for name, weight in student.weights.items()}
    student.set_phase(phase := loop.Phase(0, 1, frozenset(student.method.groups), True), list, 1)
    student._scaler = torch.amp.GradScaler("cpu", init_scale=1)  # so that nothing overflows by itself
    next(iter(student.method.groups["text"].values())).register_hook(lambda gradient: gradient + overflow)
    student.update(1, step_loader.micro_batches(phase, 1), 1)()
    assert same(before, student.weights)
