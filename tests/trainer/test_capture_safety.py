"""Each family and method can be captured at full size: its pass never involves the host."""

import pytest
import torch
from architectures import build
from capture_safety import capture_safe
from full_size import batch_of, full_size_family
from replay import CaptureError
from standins import TOKENS
from torch.utils.checkpoint import checkpoint

from safelight.models.families import FAMILIES
from safelight.trainer.executors.eager import EagerExecutor
from safelight.trainer.executors.fusion import fusion_of
from safelight.trainer.methods import Trainable
from safelight.trainer.methods.embeddings import Embeddings

META = torch.device("meta")
ARCHITECTURE = {"sd1": "sd15", "sd2": "sd21"}
# Each method with all that adds operators to its pass.
WIDEST = {
    "lora": {"conv": True, "text_encoders": True},
    "textual_inversion": {"tokens": TOKENS},
    "pivotal": {"tokens": TOKENS, "conv": True, "text_encoders": True},
    "lokr": {"text_encoders": True},
    "full": {"text_encoders": True},
    "lllite": {},
}
# Between them they have every network, and every part of a method that has layers of its own.
IN_EVERY_SUITE = {("sd1", "pivotal")}
IN_EVERY_SUITE |= {(name, "lora") for name, family in FAMILIES.items() if family.is_flow}


@pytest.fixture(autouse=True)
def _embeddings_start_empty(monkeypatch):
    """Their starting values are read from the encoder, and the meta device has none."""
    monkeypatch.setattr(
        Embeddings, "_start", lambda self, token, encoder, table: table.weight[: token.vectors]
    )


def full_size_pass(name, kind, *, lean=False):
    """The executor, its batch, and its fusion if it may have one. `lean` checkpoints and quantizes."""
    is_flow, architecture = FAMILIES[name].is_flow, ARCHITECTURE.get(name, name)
    method = {"kind": kind, **({} if is_flow else WIDEST[kind])}
    train = {} if is_flow else {"min_snr_gamma": 5}
    train |= {"quantize": lean} if lean and kind != "full" else {}
    references = 2 * ("references" in FAMILIES[name].conditioning)
    family = full_size_family(architecture, META, references, method=method, train=train)
    settings = family.recipe.method
    components = {
        part: family.placed(part, build(architecture, part, "meta"), fused=not settings.trains_base)
        for part in (family.denoiser, *(family.encoders if settings.changes_text else ()))
    }
    if lean:
        components[family.denoiser].enable_gradient_checkpointing(
            lambda *arguments: checkpoint(*arguments, use_reentrant=False, preserve_rng_state=False)
        )
    with META:
        trained = Trainable(family, components)
        batch = batch_of(architecture, 1024, references)
        batch["mask"] = torch.zeros_like(batch["latents"][:, :1])
        if settings.changes_text:
            batch["ids"] = torch.zeros(1, len(family.encoders), 2, 77, dtype=torch.long)
            batch["eos_positions"] = torch.zeros(1, len(family.encoders), dtype=torch.long)

    def loss(batch):
        trained.receive(batch)
        return family.loss(components, batch)

    executor = EagerExecutor(loss, [weight.requires_grad_() for weight in trained.weights.values()])
    return executor, batch, None if settings.trains_base else fusion_of(family, components, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "lean"),
    [
        pytest.param(
            name, kind, lean, marks=[pytest.mark.thorough] * bool(lean or (name, kind) not in IN_EVERY_SUITE)
        )
        for name, family in FAMILIES.items()
        for kind in family.methods
        for lean in (False, "float8", *["int8", "nf4"] * (kind == "lora"))
    ],
)
def test_a_full_size_pass_is_safe_to_capture_plain_and_fused(name, kind, lean):
    executor, batch, fusion = full_size_pass(name, kind, lean=lean)
    for executor.optimizations in [[], [fusion]] if fusion else [[]]:
        with capture_safe() as inspection:
            executor.run(batch)
        assert inspection.operators > 3000  # so the backward pass was seen too


KEPT = []
HOST = torch.ones(())
FAULTS = {
    "takes a host tensor": lambda t: t * HOST,
    "makes a host tensor": lambda t: torch.arange(4).to(t.device),
    "tensor copies from the host": lambda t: torch.tensor([1.0], device=t.device),
    "new_tensor copies from the host": lambda t: t.new_tensor(1.0),
    "indexing with a list": lambda t: t[:, [0, 1]],
    "_local_scalar_dense.default reads a value back": lambda t: t.sum().item(),
    "index.Tensor reads a value back": lambda t: t[t > 0],
    "tolist reads a value back": lambda t: t.tolist(),
    "randn_like.default draws": torch.randn_like,
    "draws random numbers": lambda t: torch.nn.functional.dropout(t, 0.1),
    "outlives the pass": lambda t: KEPT.append(t.detach() + 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_finds_a_planted_fault(fault):
    with pytest.raises(CaptureError, match=fault), capture_safe():
        FAULTS[fault](torch.ones(2, 4, device=META))


@pytest.mark.slow
def test_the_check_finds_a_fault_in_the_backward_pass_of_a_full_size_model():
    executor, batch, _ = full_size_pass("sd1", "textual_inversion")
    executor.parameters[0].register_hook(lambda gradient: gradient * HOST)
    with pytest.raises(CaptureError, match="takes a host tensor"), capture_safe():
        executor.run(batch)
