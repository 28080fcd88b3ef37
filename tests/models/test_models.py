"""Where a base model can come from."""

import diffusers
import pytest
import stock
import torch
from comfy_files import as_single_file
from project import daily, same
from safetensors.torch import load_file, save_file

from safelight.configs import UserError
from safelight.models.sources import MINIATURES


def make_sd2(project):
    pipe = stock.pipeline("sd15")
    weights = {
        n: t.flatten(1) if "proj_in.w" in n or "proj_out.w" in n else t
        for n, t in pipe.unet.state_dict().items()
    }
    pipe.unet = diffusers.UNet2DConditionModel.from_config(pipe.unet.config, use_linear_projection=True)
    pipe.unet.load_state_dict(weights)
    pipe.scheduler = diffusers.DDIMScheduler.from_config(
        pipe.scheduler.config, prediction_type="v_prediction"
    )
    pipe.save_pretrained(project.root / "sd2")
    return "sd2"


@pytest.mark.slow
@pytest.mark.parametrize("model", daily(["sd15", "sd2", "sdxl"], "sdxl"))
def test_a_single_file_trains_offline_as_its_folder_does(filled, model):
    filled.set(model={"source": make_sd2(filled) if model == "sd2" else f"miniature:{model}"})
    filled.run("train")
    expected = filled.weights()
    as_single_file(filled)
    exports = filled.run(evaluate={"prompts": ["a star"]}).exports
    assert filled.last.model.family_name == model.replace("15", "1")
    assert same(expected, filled.weights())
    assert any("proj_in" in name for name in load_file(exports["kohya"])) == (model != "sd2")


@pytest.mark.slow
def test_v_prediction_is_read_from_a_files_marks_and_cannot_be_contradicted(filled):
    as_single_file(filled, v_pred=torch.zeros(0), ztsnr=torch.zeros(0))
    stages = filled.run(method={"kind": "full"}, train={"min_snr_gamma": 5}, evaluate={"prompts": ["a"]})
    exports = stages.exports
    assert filled.last.model.predicts_v
    assert filled.last.model.scheduler["rescale_betas_zero_snr"]
    assert {"v_pred", "ztsnr"} <= load_file(exports["checkpoint"]).keys()
    pipe = diffusers.DiffusionPipeline.from_pretrained(exports["pipeline"])
    assert pipe.scheduler.config.prediction_type == "v_prediction"
    for setting, value in (("prediction", "epsilon"), ("zero_terminal_snr", False)):
        with pytest.raises(UserError, match=f"model.{setting}: the model is marked"):
            filled.open(model={setting: value})


@pytest.mark.slow
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_the_loss_is_that_of_diffusers_scheduler(filled, prediction):
    filled.run(
        "train",
        model={
            "source": "miniature:sd15",
            "prediction": prediction,
            "zero_terminal_snr": prediction != "epsilon",
        },
    )
    (batch,), pipe = filled.batches(1), stock.pipeline("sd15")
    scheduler = diffusers.DDPMScheduler.from_config(
        pipe.scheduler.config, rescale_betas_zero_snr=prediction != "epsilon"
    )
    inputs = batch["latents"], batch["noise"], (batch["quantile"] * 1000).long()
    predicted = pipe.unet(scheduler.add_noise(*inputs), inputs[2], batch["prompt_embeds"]).sample
    target = batch["noise"] if prediction == "epsilon" else scheduler.get_velocity(*inputs)
    assert filled.metrics()[0] == pytest.approx((predicted - target).square().mean().item(), rel=1e-3)


@pytest.mark.parametrize("form", ["folder", "file", "original names"])
def test_a_replacement_vae(filled, form):
    filled.run("text")
    before = filled.batches(1)
    vae = stock.pipeline("sdxl").vae
    vae.quant_conv.bias.data[:4] += 1
    vae.save_pretrained(filled.root / "vae")
    if form == "original names":
        from safelight.trainer.weights.original_names import vae_tensors

        save_file(
            vae_tensors(vae.state_dict(), vae.config), filled.root / "vae/diffusion_pytorch_model.safetensors"
        )
    stages = filled.run(
        "text", model={"vae": "vae" if form == "folder" else "vae/diffusion_pytorch_model.safetensors"}
    )
    assert stages.having("ran") == ["latents"]
    assert torch.allclose(
        filled.batches(1)[0]["latents"], before[0]["latents"] + vae.config.scaling_factor, atol=1e-5
    )


def test_a_model_at_a_url(filled):
    import fsspec

    fsspec.filesystem("memory").put(str(MINIATURES / "sdxl"), "/models/sdxl", recursive=True)
    filled.run("text")
    assert not filled.run("text", model={"source": "memory://models/sdxl"}).having("ran")


def test_bad_models_are_named(filled):
    model = filled.own_model()
    weights = model / "unet/diffusion_pytorch_model.safetensors"
    (filled.root / "a.ckpt").write_bytes(b"\x80\x02")
    (filled.root / "page.safetensors").write_text("<html>Please log in</html>")
    (filled.root / "short.safetensors").write_bytes(weights.read_bytes()[:-9])
    save_file({"lora_unet_x.alpha": torch.ones(())}, filled.root / "lora.safetensors")
    weights.rename(weights.with_suffix(".bin"))
    for source, message in {
        "nowhere": "there is no model at",
        "miniature:sd9": "there is no miniature:sd9",
        "data": "has no model_index.json",
        "a.ckpt": "is a pickle",
        "model": r"diffusion_pytorch_model\.bin is a pickle",
        "page.safetensors": "is not a safetensors file",
        "short.safetensors": "is cut short",
        "lora.safetensors": "is a LoRA",
    }.items():
        with pytest.raises(UserError, match=f"model.source: .*{message}"):
            filled.open(model={"source": source})


def test_weights_that_lack_a_tensor_are_refused(filled):
    path = filled.own_model() / "vae/diffusion_pytorch_model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "quant_conv.bias"}, path)
    with pytest.raises(UserError, match=r"the vae in .* lacks quant_conv\.bias"):
        filled.run()
