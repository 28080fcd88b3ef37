"""What goes wrong only on CUDA, on the simulated card. The first tests show that the card itself can fail."""

import gc
import threading

import pytest
import torch
from project import daily, on_progress, same
from servers import wait_for
from standins import RECIPES

from safelight.api import runs
from safelight.configs import UserError
from safelight.configs.errors import Stopped
from safelight.models.info import BaseModelInfo
from safelight.trainer import gpu_checks, objectives
from safelight.trainer.device import Runtime, allowed_vram
from safelight.trainer.executors.forward import ForwardExecutor
from safelight.trainer.executors.graph import CudaGraphCapturer, ForwardGraphs
from safelight.trainer.families.flux import Flux
from safelight.trainer.gpu_lock import GpuLock
from safelight.trainer.sizing import GIB
from safelight.trainer.slowdown import SlowdownWatch
from safelight.trainer.worker.diagnostics import describe_machine

pytestmark = pytest.mark.usefixtures("on_flux")
CUDA = {"device": "cuda"}


def test_the_card_counts_its_memory_and_runs_out(plug_in):
    card = plug_in(gib=0.5 + 2**-10)  # a mebibyte beside the driver's own
    held = torch.zeros(2**17, device="cuda")
    assert (held[1:].device.type, torch.cuda.memory_reserved(), card.counts["allocations"]) == (
        "cuda",
        2**19,
        1,
    )
    with pytest.raises(torch.OutOfMemoryError):
        held.repeat(2)
    del held
    assert card.reserved == 0
    assert torch.zeros(2**18, device="cuda").numel()


def test_a_planted_mix_of_devices_fails(filled, plug_in, monkeypatch):
    plug_in()
    error = objectives.squared_error
    monkeypatch.setattr(objectives, "squared_error", lambda a, b, mask: error(a, b.cpu(), mask))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        filled.run("train", train=CUDA)


@pytest.mark.slow
def test_a_planted_read_back_fails_the_capture(filled, plug_in, monkeypatch):
    plug_in()
    error = objectives.squared_error
    monkeypatch.setattr(objectives, "squared_error", lambda *all: error(*all) * bool(all[0].isfinite().all()))
    stages = filled.run("train", train=CUDA | {"executor": "graph"})
    assert "CUDA graphs" not in stages["train"].details["ways"]
    assert "operation not permitted when stream is capturing" in stages.notes


def test_a_graph_that_fails_its_check_leaves_the_others_their_workspace(plug_in):
    card = plug_in()

    def wrong_for_three(inputs):
        return inputs["latents"] * (2 if card.capture and len(inputs["latents"]) == 3 else 1)

    executor, graphs, notes = (
        ForwardExecutor(wrong_for_three, None, [], 1e-3),
        ForwardGraphs(CudaGraphCapturer()),
        [],
    )
    for rows in (2, 3, 2):
        found = executor.run({"latents": torch.ones(rows, device="cuda")}, graphs, notes.append)
        assert found.tolist() == [1] * rows
        gc.collect()
    assert "without CUDA graphs" in notes[-1].message
    assert [bool(graph) for graph in graphs.by_shape.values()] == [True, False]


def test_under_windows_the_driver_is_asked_what_other_programs_hold(filled, plug_in, monkeypatch):
    card, session = plug_in(taken=7 * GIB, hides_taken=True), filled.open(train=CUDA)
    rows = [["GPU-another", "1 MiB"], ["GPU-simulated", f"{card.free // 2**20} MiB"]]
    monkeypatch.setattr(gpu_checks, "_query", lambda fields: rows)
    monkeypatch.setattr(gpu_checks, "_has_windows_driver", lambda: True)
    assert allowed_vram(Runtime.of(session.recipe, session.model).device) == pytest.approx(4.25 * GIB)


@pytest.mark.parametrize(
    ("later", "is_told"), [((5, 100), True), ((2, 100), False), ((5, 400), False), ((1, 20), False)], ids=str
)
def test_steps_that_become_far_slower_are_told_once_unless_their_size_explains_it(later, is_told):
    watch = SlowdownWatch()
    warnings = list(filter(None, (watch.warning(*step) for step in [(1, 100)] * 40 + [later] * 60)))
    assert [warning[:32] for warning in warnings] == ["Steps have become 5 times slower"] * is_told


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    daily(
        [("sd15 with text", torch.float16), ("anima", torch.float16), ("z-image", torch.float32)],
        ("anima", torch.float16),
    ),
)
def test_a_card_without_bfloat16_trains_in_what_the_family_bears(filled, plug_in, recipe, dtype):
    filled.set(**RECIPES[recipe])
    filled.run("train", store="cpu")
    expected = filled.metrics()
    plug_in(has_bfloat16=False)
    assert filled.run(train=CUDA).exports
    assert Runtime.of(filled.last.recipe, filled.last.model).dtype == dtype
    assert filled.metrics() == pytest.approx(expected, rel=0.1)


def test_z_image_in_float16_is_refused_before_any_work(filled, monkeypatch):
    monkeypatch.setattr(BaseModelInfo, "resolution", 1024)
    with pytest.raises(UserError, match=r"train\.precision: Z-Image gives NaN in float16\. Remove"):
        filled.open(model={"source": "miniature:z-image"}, train={"precision": "float16"})


@torch.no_grad()
def test_animas_residual_stream_may_outgrow_float16(filled, plug_in):
    plug_in(has_bfloat16=False)
    filled.run("text", model={"source": "miniature:anima"}, train=CUDA)
    model, sizes = filled.train_step()[0].model, []
    for block in model.denoiser.transformer_blocks:
        for branch in (block.attn1, block.ff):  # each gives nearly the most that float16 holds
            branch.register_forward_hook(lambda _, __, out: out.sign() * 6e4, prepend=True)
        block.register_forward_hook(lambda _, __, out: sizes.append(float(out.abs().max())))
    assert model.measure(filled.batches(1)[0]).isfinite().all()
    assert max(sizes) > torch.finfo(torch.float16).max


@pytest.mark.parametrize(
    ("family", "words", "is_masked"),
    [("z-image", [40], False), ("z-image", [2, 40], True), ("krea2", [3], True), ("krea2", [999], False)],
)
def test_attention_gets_a_mask_only_if_that_hides_something(project, plug_in, family, words, is_masked):
    for index, count in enumerate(words):
        project.add_image(f"{index}.png", index, "red " * count)
    card = plug_in()
    project.set(model={"source": f"miniature:{family}"}, captions={"max_tokens": 64})
    project.run("text", train=CUDA | {"batch_size": len(words)})
    model, before = project.train_step()[0].model, card.counts["masked attention"]
    (batch,) = project.batches(1)
    found = model.measure(batch)
    assert (card.counts["masked attention"] > before) == is_masked
    assert found.equal(model.measure({name: t for name, t in batch.items() if name != "all_attended"}))


def test_families_with_masks_try_cudnn_before_the_slower_kernels(filled, plug_in, monkeypatch):
    plug_in()
    orders, error = set(), objectives.squared_error

    def listing(*operands):
        orders.add(
            tuple(torch.nn.attention.SDPBackend(n).name for n in torch._C._get_sdp_priority_order()[:2])
        )
        return error(*operands)

    monkeypatch.setattr(objectives, "squared_error", listing)
    filled.run("train", model={"source": "miniature:z-image"}, train=CUDA | {"steps": 1})
    assert orders == {("FLASH_ATTENTION", "CUDNN_ATTENTION")}


def test_doctor_names_the_attention_kernel(plug_in, monkeypatch):
    plug_in()
    assert describe_machine(None, None).details["attention"] == "flash; with a mask, cuDNN"
    plug_in(has_bfloat16=False)
    with monkeypatch.context() as radeon:
        radeon.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda call: False)
        found = describe_machine(None, None)
    assert found.fault == "attention"
    assert found.details["attention"].startswith("math; with a mask, math. That kernel is many times slower")


def test_a_run_waits_for_the_gpu_says_so_and_loads_nothing_meanwhile(filled, plug_in):
    card, other = plug_in(), GpuLock()
    other.take(["simulated"], "A run of cat", pytest.fail)
    seen = []

    def finish_the_other(event):
        if event.kind == "note":
            seen.append((event.message, card.counts["allocations"], other.is_wanted))
            assert wait_for(lambda: runs(filled.write())[0].status == "queued")
            other.release()

    filled.run("latents", train=CUDA, listener=finish_the_other)
    assert seen[0][0] == "A run of cat has the GPU; waiting for it."
    assert seen[0][1] <= 1 and seen[0][2]  # one number, to see whether the card has kernels
    other.take(["simulated"], "A run of cat", pytest.fail)  # the run has let go
    other.release()


@pytest.mark.slow
@pytest.mark.thorough
def test_training_lends_the_gpu_to_brief_work_and_ends_as_it_would_have(filled, plug_in):
    plug_in()
    borrower, events = GpuLock(), []
    filled.set(train=CUDA | {"steps": 6})
    filled.run("train", store="alone")
    expected = filled.weights()

    def borrow():
        borrower.take(["simulated"], "A sample of cat", lambda _: None, borrows=True)
        events.append("lent")

    def listener(event):
        if event.kind == "step":
            events.append(event.step)
            if event.step == 1:
                thread.start()
                wait_for(lambda: filled.execution._session.worker.loaded.gpu.is_asked_to_lend)
        elif event.kind == "note" and event.message.startswith("A sample of cat has the GPU"):
            thread.join()
            events.append("given back")
            borrower.release()

    thread = threading.Thread(target=borrow)
    filled.run("train", listener=listener)
    lent = events.index("lent")
    assert (events[lent + 1], events[-1]) == ("given back", 6)
    assert same(expected, filled.weights())


def test_waiting_for_the_gpu_can_be_stopped():
    def stop(holder):
        raise Stopped

    holder, waiter = GpuLock(), GpuLock()
    holder.take(["a"], "A run of cat", pytest.fail)
    with pytest.raises(Stopped):
        waiter.take(["a"], "A run of cat", stop)
    assert not holder.is_wanted
    holder.release()


@pytest.mark.slow
@pytest.mark.thorough
def test_an_idle_worker_keeps_the_gpu_until_another_run_waits(filled, plug_in, monkeypatch):
    import simulated_gpu

    from safelight.tasks.engine.runner import run_stage
    from safelight.tasks.workers.process import WorkerProcess

    for name, value in simulated_gpu.environment().items():
        monkeypatch.setenv(name, value)
    filled.worker, waits, other = WorkerProcess, threading.Event(), GpuLock()
    with (session := filled.open(train=CUDA)).running(will_train=False):
        buckets = run_stage(session, "bucket", [scan := run_stage(session, "scan")])
        run_stage(session, "latents", [buckets])
        other.take(["simulated"], "A run of cat", lambda _: waits.set())
        other.release()
        assert waits.is_set()
        assert run_stage(session, "text", [scan]).state == "ran"


def test_a_step_that_runs_out_of_memory_is_done_again_with_less(filled, plug_in, monkeypatch):
    plug_in()
    filled.set(train=CUDA | {"steps": 3, "precision": "float32"})
    filled.run("train", store="roomy")
    expected, predict = filled.metrics("gradient_norm"), Flux.predict
    failures = []

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return predict(*arguments)

    listener = on_progress(lambda *at: at == ("train", 1) and failures.append(torch.OutOfMemoryError()))
    monkeypatch.setattr(Flux, "predict", failing)
    stages = filled.run("train", listener=listener)
    assert (
        "Memory ran out, so the steps go on with fused layers, gradient checkpointing in 12%" in stages.notes
    )
    assert filled.metrics("gradient_norm") == pytest.approx(expected, rel=1e-4)
