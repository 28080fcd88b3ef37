"""Importing other trainers' settings."""

import json
import tomllib

import pytest
from project import answer_of

from safelight.api.recipes.importing import import_settings
from safelight.cli.commands.init import show_imported
from safelight.configs import UserError
from safelight.demo import subject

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
        answer = answer_of(
            show_imported, import_settings(list(arguments), project.root / out), project.root / out
        )
        return tomllib.loads((project.root / out).read_text("utf-8")), answer

    return run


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
        "datasets": [{"path": "img", "control": "depth", "lines": "first", "caption_extension": ".txt"}],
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
            "caption_extension": ".txt",
        },
        {"path": "../img/b", "lines": "first", "caption_extension": ".txt"},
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


def test_a_dataset_file_s_repeats_are_not_multiplied_by_the_folder_s(project, imported):
    project.add_image("10_toy/a.png", 0, "sks ||| a")
    subset = 'image_dir = "data/10_toy", num_repeats = 10, keep_tokens_separator = "|||"'
    (project.root / "d.toml").write_text(f"datasets = [{{ resolution = 64, subsets = [{{ {subset} }}] }}]")
    project.settings, _ = imported("d.toml", "--pretrained_model_name_or_path", "miniature:sd15")
    assert [(item["repeats"], item["caption"]) for item in project.inspect()["items"]] == [(10, "sks, a")]


@pytest.mark.parametrize("name", ["t.toml", "t.sh"])
def test_flags_after_a_file_win_and_what_is_off_takes_one_line(project, imported, name, capsys):
    off = [f"option_{n}" for n in range(50)]
    options = {"pretrained_model_name_or_path": "a/b", "network_dim": 8, "seed": 1, "color_aug": 1}
    options |= {"sample_prompts": "gone.txt"} | dict.fromkeys(off, 0)
    line = "{} = {}\n" if name == "t.toml" else "--{} {} "
    (project.root / name).write_text("".join(line.format(k, json.dumps(v)) for k, v in options.items()))
    settings, answer = imported(name, "--train_data_dir", "img", "--seed=2")
    assert (settings["seed"], settings["method"]["rank"], settings["datasets"][0]["path"]) == (2, 8, "img")
    assert "gone.txt is not there" in answer["notes"][0]
    shown = "".join(capsys.readouterr())
    assert shown.index("color_aug") < shown.index("network_dim") < shown.index("and 47 more")


def test_a_flux_command_gives_its_files_and_only_settings_that_flux_takes(imported):
    settings, answer = imported(
        "flux_train_network.py --pretrained_model_name_or_path f.safetensors --clip_l m/c.safetensors "
        "--t5xxl t.safetensors --ae ae.safetensors --train_data_dir img --network_module networks.lora_flux "
        "--min_snr_gamma 5 --max_token_length 225 --resolution 512,650 --optimizer_type DAdaptAdam "
        "--learning_rate 1",
        out="r/r.toml",
    )
    assert settings["model"]["text_encoders"] == ["../m/c.safetensors", "../t.safetensors"]
    assert (settings["model"]["vae"], settings["buckets"]["resolution"]) == ("../ae.safetensors", [512, 640])
    assert (settings["train"]["optimizer"], "captions" in settings) == ("prodigy", False)
    assert set(answer["unsupported"]) == {"min_snr_gamma", "optimizer_type", "a resolution of [512, 650]"}


GUI = {
    "LoRA_type": "Standard",
    "sdxl": True,
    "max_resolution": "768,768",
    "enable_bucket": True,
    "epoch": 6,
    "optimizer": "Prodigy",
    "optimizer_args": '"weight_decay=0.3" decouple=True d_coef=2',
    "conv_dim": 1,
    "learning_rate": 1.0,
    "unet_lr": "1",
    "text_encoder_lr": 0,
    "network_dim": 24,
    "network_alpha": 12,
    "max_train_steps": 0,
    "max_train_epochs": "",
    "max_timestep": 0,
    "lr_scheduler": "cosine",
    "lr_warmup": 10,
    "t5xxl_max_token_length": 512,
    "factor": -1,
    "wandb_api_key": "secret",
    "train_data_dir": "",
    "sample_prompts": "a toy --w 640 --h 512\na hat",
    "additional_parameters": "--seed 7",
}


def test_the_guis_json(project, imported):
    (project.root / "g.json").write_text(json.dumps(GUI))
    settings, answer = imported("g.json")
    assert settings["method"] == {"kind": "lora", "rank": 24, "alpha": 12}
    train = {
        "learning_rate": 1,
        "epochs": 6,
        "optimizer": "prodigy",
        "weight_decay": 0.3,
        "schedule": "cosine",
    }
    assert (settings["train"], settings["seed"], settings["buckets"]) == (train, 7, {"resolution": 768})
    assert settings["evaluate"]["prompts"] == [{"prompt": "a toy", "size": [640, 512]}, {"prompt": "a hat"}]
    assert set(answer["unsupported"]) == {"optimizer_args d_coef", "lr_warmup_steps"}
    assert ("-xl-" in settings["model"]["source"], len(answer["notes"])) == (True, 2)
    assert "secret" not in json.dumps(answer) + (project.root / "imported.toml").read_text()
    (project.root / "g.json").write_text(json.dumps(GUI | {"max_train_steps": "900", "optimizer": "Lion"}))
    settings, answer = imported("g.json", out="second.toml")
    assert settings["train"] == {"steps": 900, "warmup": 90, "weight_decay": 0.3, "schedule": "cosine"}
    assert {"optimizer_type", "unet_lr"} <= answer["unsupported"].keys()


JOB = """
job: extension
config:
  name: hat
  process:
    - type: sd_trainer
      trigger_word: zwx
      network: {type: lora, linear: 8, linear_alpha: 2}
      datasets:
        - {folder_path: data, resolution: [128, 64], caption_dropout_rate: 0.1, num_repeats: 3, flip_y: true}
      train: {steps: 700, lr: 2e-4, optimizer: adafactor, gradient_accumulation: 2, dtype: bf16}
      model: {name_or_path: "miniature:flux", arch: flux, quantize: true}
      sample: {prompts: ["[trigger] on a shelf"], width: 64, height: 128, seed: 5}
"""


def test_an_ai_toolkit_job(project, imported):
    project.add_images(2)
    (project.root / "job.yaml").write_text(JOB)
    project.settings, answer = settings, _ = imported("job.yaml", "--train.steps", "800")
    assert settings["method"] == {"kind": "lora", "rank": 8}
    assert settings["train"] == {
        "learning_rate": 2e-4,
        "steps": 800,
        "optimizer": "adafactor",
        "weight_decay": 0,
        "accumulation": 2,
        "precision": "bfloat16",
        "float8": True,
        "shift": 1,
    }
    assert settings["buckets"] == {"resolution": 128, "progressive": [64]}
    assert settings["captions"] == {"trigger": "zwx", "dropout": 0.1}
    assert settings["evaluate"]["prompts"] == [{"prompt": "zwx on a shelf", "size": [64, 128]}]
    assert set(answer["unsupported"]) == {"datasets.flip_y"}
    assert project.plan()["train"].details["views_per_image"] == 800


def test_a_onetrainer_config_with_its_concepts(project, imported):
    project.add_image("a.png", 0, "one\ntwo")
    project.add_image("deeper/b.png", 1, "x")
    project.add_image("../check/c.png", 2, "y")
    concepts = [
        {"path": "data", "balancing": 2.0, "text": {"enable_tag_shuffling": True}, "loss_weight": 0.5},
        {"path": "check", "type": "VALIDATION"},
        {"path": "absent", "enabled": False},
    ]
    config = {
        "training_method": "LORA",
        "base_model_name": "miniature:sd15",
        "resolution": "64",
        "lora_rank": 8,
        "optimizer": {"optimizer": "PRODIGY", "d_coef": 1.0, "split_groups": True},
        "learning_rate": 1,
        "text_encoder": {"train": False},
        "concept_file_name": "c.json",
        "epochs": 30,
        "mae_strength": 0.5,
        "output_model_destination": "models/hat.safetensors",
        "secrets": {"huggingface_token": "secret"},
    }
    for name, content in (("c.json", concepts), ("config.json", config)):
        (project.root / name).write_text(json.dumps(content))
    project.settings, answer = settings, _ = imported("config.json")
    assert settings["method"] == {"kind": "lora", "rank": 8, "alpha": 1, "conv": True}
    train = {"epochs": 30, "learning_rate": 1, "warmup": 200, "optimizer": "prodigy", "weight_decay": 0}
    assert (settings["train"], settings["name"], settings["export"]) == (train, "hat", {"to": "models"})
    assert set(answer["unsupported"]) == {"mae_strength", "concepts.loss_weight"}
    found = [(i["path"], i["repeats"], i["split"], i.get("alternatives")) for i in project.inspect()["items"]]
    assert found == [("a.png", 2, "train", ["one", "two"]), ("c.png", 1, "validation", None)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", JOB.replace("arch: flux", "arch: wan21"), "train wan21, which Safelight does not"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "not valid YAML: line 1"),
        (
            "a.yaml",
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "20,000",
        ),
        ("a.yaml", "config: {process: 3}", "config.process has a value"),
        ("a.json", '{"training_method": "LORA", "model_type": "SANA"}', "train SANA"),
        ("a.json", '{"training_method": "lora"}', "training_method is 'lora'. Safelight imports LORA,"),
        ("a.json", '{"training_method": "LORA", "lora_alpha": "n/a"}', "lora_alpha is 'n/a'.* a number"),
        ("a.yaml", JOB.replace("width: 64", "width: wide"), "sample.width is 'wide'.* a whole number"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", "[]", "no table of settings"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_imported_is_refused_with_its_cause(project, imported, name, text, message):
    (project.root / name).write_text(text)
    with pytest.raises(UserError, match=message):
        imported(name)


@pytest.mark.parametrize(
    ("network", "factor", "lost"),
    [
        ("--network_module=lycoris.kohya --network_args algo=lokr factor=8 full_matrix=True", 8, []),
        ("--network_module=networks.lokr --network_dim=100000 --network_args factor=-1", 1024, []),
        (
            "--network_module=networks.lokr --network_dim=8 --network_args factor=4",
            4,
            ["network_dim"],
        ),
    ],
)
def test_a_lokr_and_muon_are_carried_over(imported, network, factor, lost):
    common = "--pretrained_model_name_or_path=a.safetensors --train_data_dir=data --resolution=512"
    recipe, answer = imported(f"train_network.py {common} --optimizer_type=Muon {network}")
    assert recipe["method"] == {"kind": "lokr", "factor": factor, "text_encoders": True}
    assert recipe["train"]["optimizer"] == "muon"
    assert list(answer["unsupported"])[:1] == lost


def test_ai_toolkits_control_paths_become_references_in_their_order(project, imported):
    def job(arch, **dataset):
        process = {
            "type": "sd_trainer",
            "model": {"arch": arch},
            "network": {"type": "lokr", "lokr_factor": 4},
        }
        process["datasets"] = [{"folder_path": "after", **dataset}]
        process["sample"] = {"samples": [{"prompt": "a sketch", "ctrl_img_1": "a.png"}]}
        (project.root / "job.json").write_text(json.dumps({"config": {"process": [process]}}))
        return imported("job.json", out=f"{arch}.toml")

    recipe, _ = job("qwen_image_2", control_path_2="b", control_path_1="a")
    assert (recipe["model"]["source"], recipe["method"]["kind"]) == ("Qwen/Qwen-Image-2.1", "lokr")
    assert recipe["datasets"][0]["references"] == ["a", "b"]
    assert recipe["evaluate"]["prompts"][0]["references"] == ["a.png"]
    assert job("flux3", control_path="before")[0]["datasets"][0]["references"] == ["before"]
    assert "datasets.control_path" in job("krea2", control_path="before")[1]["unsupported"]
    with pytest.raises(UserError, match="skip a number"):
        job("flux3_klein", control_path_2="b")
