"""A newcomer's ways in: `init`, the ready recipes, and the import from sd-scripts."""

import json
import tomllib

import jsonschema
import pytest

from safelight.cli.commands.import_kohya import import_kohya
from safelight.cli.commands.init import RECIPES
from safelight.configs import UserError, load_recipe
from safelight.configs.reference import json_schema
from safelight.demo import subject
from safelight.models.info import BaseModelInfo
from safelight.tasks.engine.outcomes import Observer
from safelight.tasks.tools.first_recipe import first_recipe
from safelight.tasks.workers.process import WorkerProcess
from safelight.trainer.worker.requests import DeviceInfo

LLLITE_COMMAND = (
    "sdxl_train_control_net_lllite.py --pretrained_model_name_or_path base.safetensors --train_data_dir img "
    "--conditioning_data_dir depth --cache_latents --cache_latents_to_disk --cache_text_encoder_outputs "
    "--cache_text_encoder_outputs_to_disk --resolution 896,1152 --output_dir out --output_name depth "
    "--caption_extension .txt --save_precision bf16 --save_every_n_epochs 1 --persistent_data_loader_workers "
    "--max_data_loader_n_workers 6 --mixed_precision bf16 --full_bf16 --metadata_title depth --use_8bit_adam "
    "--xformers --save_state --save_state_on_train_end --vae_batch_size 4 --seed 1 --network_dim 64 "
    "--cond_emb_dim 64 --learning_rate 2e-4"
)


@pytest.fixture
def imported(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def run(*arguments, out="imported.toml"):
        import_kohya(list(arguments), project.root / out, answer := {})
        return tomllib.loads((project.root / out).read_text("utf-8")), answer

    return run


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_each_ready_recipe_runs_on_a_miniature(project, path):
    settings = tomllib.loads(path.read_text())
    jsonschema.validate(settings, json_schema())
    project.add_images(4)
    if "control" in settings["datasets"][0]:
        project.add_controls()
    if "caption" in settings["datasets"][0]:
        for caption in project.data.glob("*.txt"):
            caption.unlink()
    miniature = next(
        (name for name in ("sd15", "flux", "anima", "krea2", "z-image") if name in path.stem), "sdxl"
    )
    small, project.settings = project.settings, settings
    project.set(dataset=small.pop("datasets")[0], store=".safelight", export={"to": "out"})
    project.set(
        **{
            **small,
            "model": {"source": f"miniature:{miniature}", "training_adapter": None, "evaluate_on": None},
            "evaluate": {**small["evaluate"], "prompts": ["a"]},
        }
    )
    assert project.run(**({"prior": {"images": 1, "steps": 1}} if "prior" in settings else {})).exports


@pytest.mark.slow
def test_init_writes_a_recipe_that_plans_and_never_overwrites(project):
    for index in range(3):
        project.add_image(f"../my dog/{index}.jpg", index)
    project.cli("init", "my dog", "--model", "miniature:sdxl", "--out", "recipes/dog.toml")
    recipe = load_recipe(project.root / "recipes/dog.toml")
    assert recipe.datasets[0].path == str(project.root / "my dog")
    assert recipe.datasets[0].caption == "a photo of a sks my dog"
    assert project.json("plan", "recipes/dog.toml")["stages"][0]["computed"] == 3
    assert "exists already" in project.cli("init", "my dog", "--out", "recipes/dog.toml", status=2).stderr


@pytest.mark.parametrize(
    ("family", "gib", "float8", "side", "too_small"),
    [
        ("sdxl", 4, False, 1024, True),
        ("sdxl", 8, True, 1024, False),
        ("sdxl", 12, False, 1024, False),
        ("flux", 16, True, 768, False),
        ("flux", 24, True, 1024, False),
        ("anima", 8, False, 1024, False),
        ("krea2", 12, False, 1024, True),
        ("krea2", 24, True, 1024, False),
        ("z-image", 12, True, 1024, False),
    ],
)
def test_init_fits_the_recipe_to_the_card(project, monkeypatch, family, gib, float8, side, too_small):
    monkeypatch.setattr(WorkerProcess, "call", lambda *_: DeviceInfo("A card", gib, None))
    monkeypatch.setattr(BaseModelInfo, "resolution", 1024)
    for seed, caption in enumerate(["a star", None]):
        project.add_image(f"{seed}.jpg", seed, caption, (1024, 1024))
    text, found = first_recipe(str(project.data), {"source": f"miniature:{family}"}, str, None, Observer())
    recipe = load_recipe(tomllib.loads(text))
    assert (recipe.train.float8, recipe.buckets.resolution or 1024) == (float8, side)
    assert found[0].startswith("2 images, 1 with captions")
    assert any("too small" in line for line in found) == too_small


def test_an_anima_command_is_imported_with_its_files_and_a_frozen_text_encoder(imported):
    files = "--pretrained_model_name_or_path=a.safetensors", "--qwen3=q.safetensors", "--vae=v.safetensors"
    lora = "--network_module=networks.lora_anima", "--t5_max_token_length=256", "--vae_chunk_size=64"
    recipe, answer = imported(
        "anima_train_network.py", *files, *lora, "--train_data_dir=data", "--resolution=512"
    )
    assert recipe["model"] == {
        "source": "a.safetensors",
        "text_encoders": ["q.safetensors"],
        "vae": "v.safetensors",
    }
    assert recipe["captions"]["max_tokens"] == 256
    assert "text_encoders" not in recipe["method"]
    assert not answer["unsupported"]


def test_a_pasted_command_is_accounted_for_option_by_option(imported):
    settings, answer = imported(LLLITE_COMMAND)
    assert settings == imported(*LLLITE_COMMAND.split(), out="unquoted.toml")[0]
    assert settings == {
        "name": "depth",
        "seed": 1,
        "model": {"source": "base.safetensors"},
        "datasets": [{"path": "img", "control": "depth", "lines": "first"}],
        "buckets": {"resolution": [896, 1152], "single": True},
        "method": {"kind": "lllite", "rank": 64, "control_dim": 64},
        "train": {"steps": 1600, "learning_rate": 2e-4, "precision": "bfloat16", "save_every_epochs": 1},
        "export": {"to": "out", "precision": "bfloat16"},
    }
    listed = [name for kind in ("carried_over", "not_needed", "unsupported") for name in answer[kind]]
    assert sorted(listed) == sorted(word[2:] for word in LLLITE_COMMAND.split() if word.startswith("--"))
    assert not answer["unsupported"]


@pytest.mark.slow
@pytest.mark.thorough
def test_the_imported_lllite_command_learns(project, imported):
    subject.write_silhouette_pairs(project.root / "img", project.root / "depth", 256)
    project.settings, _ = imported(LLLITE_COMMAND)
    train = {"steps": 150, "batch_size": 8, "learning_rate": 2e-3, "precision": "float32"}
    stages = project.run(model={"source": "miniature:sdxl"}, buckets={"resolution": 128}, train=train)
    evaluation = stages.outcome.evaluation
    print(evaluation.message)
    assert evaluation.verdict == "learned"


def test_a_windows_batch_file_is_read_and_nothing_in_it_runs(project, imported):
    (project.root / "train.bat").write_bytes(
        b"@echo off\r\naccelerate launch --num_cpu_threads_per_process 1 C:\\sd\\train_network.py ^\r\n"
        b'  --pretrained_model_name_or_path="C:\\My Models\\a.safetensors" ^\r\n'
        b"  --train_data_dir D:\\new\\img ^\r\n"
        b'  --output_name "$(touch ran)" --enable_bucket --color_aug --clip_skip=2 ^\r\n'
        b"  --huggingface_token hf_secret ^\r\n"
        b'  --network_args "conv_dim=4" "algo=loha" --unet_lr 1e-4 --learning_rate 5e-5 ^\r\n'
        b"  --optimizer_type Lion --seed 3 > log\r\npause\r\n"
    )
    settings, answer = imported("train.bat")
    assert settings["model"]["source"] == "C:/My Models/a.safetensors"
    assert settings["datasets"][0]["path"] == "D:/new/img"
    assert settings["method"] == {
        "kind": "lora",
        "rank": 4,
        "alpha": 1,
        "conv": True,
        "text_encoders": True,
        "text_encoder_learning_rate": 5e-5,
    }
    assert (settings["train"]["learning_rate"], settings["captions"]["clip_skip"]) == (1e-4, 2)
    assert set(answer["unsupported"]) == {"color_aug", "network_args algo", "optimizer_type"}
    assert settings["seed"] == 3
    assert not (project.root / "ran").exists()
    assert "hf_secret" not in json.dumps([settings, answer]) + (project.root / "imported.toml").read_text()


def test_a_training_file_with_its_dataset_and_prompts(project, imported):
    files = {
        "train.toml": """
            [model]
            pretrained_model_name_or_path = "owner/model-xl"
            dataset_config = 'C:\\elsewhere\\dataset.toml'
            sample_prompts = "prompts.txt"
            [training]
            network_module = "networks.lora"
            network_train_unet_only = true
            max_train_epochs = 3
            max_train_steps = 9
            noise_offset = 0
            lr_scheduler = "cosine"
            optimizer_args = ["weight_decay=0.1"]
        """,
        "dataset.toml": """
            general = { shuffle_caption = true, keep_tokens = 1, caption_extension = ".txt" }
            [[datasets]]
            resolution = 768
            batch_size = 2
            enable_bucket = true
            subsets = [
                { image_dir = 'img\\a', num_repeats = 5, class_tokens = "sks dog", caption_prefix = "art," },
                { image_dir = "img/b", keep_tokens = 2, random_crop = true },
                { image_dir = "reg", is_reg = true, class_tokens = "dog" },
            ]
        """,
        "prompts.txt": "# a comment\na sks dog --n blurry --w 768 --h 1024 --d 7 --s 20 --l 6.5 --ss k_lms\n",
    }
    for name, text in files.items():
        (project.root / name).write_text(text)
    settings, answer = imported("train.toml", out="recipes/new.toml")
    assert settings["datasets"] == [
        {
            "path": "../img/a",
            "lines": "first",
            "repeats": 5,
            "caption": "sks dog",
            "template": "art, {caption}",
        },
        {"path": "../img/b", "lines": "first"},
    ]
    assert settings["model"] == {"source": "owner/model-xl"}
    assert settings["prior"] == {"prompt": "dog", "path": "../reg"}
    assert settings["train"] == {
        "learning_rate": 2e-6,
        "epochs": 3,
        "batch_size": 2,
        "schedule": "cosine",
        "weight_decay": 0.1,
    }
    prompt = {"prompt": "a sks dog", "negative": "blurry", "size": [768, 1024], "steps": 20, "guidance": 6.5}
    assert settings["evaluate"] == {"prompts": [prompt], "seeds": [7]}
    assert set(answer["unsupported"]) == {"keep_tokens = 2", "random_crop", "ss in a sample prompt"}


def test_a_rate_and_a_weight_that_are_used_are_listed_as_carried_over(imported):
    _, answer = imported(
        "train_network.py --pretrained_model_name_or_path a/b --train_data_dir img --reg_data_dir reg "
        "--text_encoder_lr 5e-5 --prior_loss_weight 0.5"
    )
    assert {"text_encoder_lr", "prior_loss_weight"} <= answer["carried_over"].keys()
    assert not answer["not_needed"]


def test_a_zero_that_differs_from_the_default_is_carried_over(project, imported):
    options = {"pretrained_model_name_or_path": "a/b", "train_data_dir": "img", "reg_data_dir": "reg"}
    zeros = dict.fromkeys(["max_grad_norm", "prior_loss_weight", "min_snr_gamma"], 0)
    (project.root / "train.json").write_text(json.dumps(options | zeros))
    settings, answer = imported("train.json")
    assert (settings["train"]["max_grad_norm"], settings["prior"]["weight"]) == (0, 0)
    assert answer["not_needed"] == {"min_snr_gamma": "it is off"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train_network.py --train_data_dir x", "name no model"),
        ("x.py --vae y", "name no images"),
        ("absent.toml", "cannot be read"),
        ("sd3_train.py --a b", "does not"),
    ],
)
def test_what_cannot_be_imported_writes_nothing(project, imported, command, message):
    with pytest.raises(UserError, match=message):
        imported(command)
    assert not (project.root / "imported.toml").exists()
