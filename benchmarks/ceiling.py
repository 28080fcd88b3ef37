"""How fast can an SDXL LoRA step and a VAE encode be on one CUDA GPU?

Full-size models with random weights, and none of Safelight's own code: this is what there is to aim for.

    python benchmarks/ceiling.py step --batch 1     # plain, a CUDA graph, compiled blocks in a graph
    python benchmarks/ceiling.py buckets [--checkpointing] [--compile]     # one graph for each shape
    python benchmarks/ceiling.py encode
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import _support  # noqa: F401
import torch
from architectures import ARCHITECTURES, build
from baselines import DEVICE, TARGETS
from diffusers import UNet2DConditionModel
from peft import LoraConfig
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from safelight.models.sources import MINIATURES


def report(label: str, work: Callable[[], object], repeats: int = 12) -> None:
    times = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    print(
        f"{label:34} {statistics.median(times[3:]) * 1e3:7.1f} ms   warm-up {sum(times[:3]):5.1f} s"
        f"   peak {torch.cuda.max_memory_allocated() / 2**30:5.1f} GiB",
        flush=True,
    )
    torch.cuda.reset_peak_memory_stats()


def captured(step: Callable[[], object]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def component(name: str, is_miniature: bool) -> torch.nn.Module:
    if is_miniature:
        return ARCHITECTURES["sdxl"][name][0].from_pretrained(MINIATURES / "sdxl" / name).to(DEVICE)
    return build("sdxl", name, DEVICE)


def lora_unet(is_miniature: bool) -> tuple[UNet2DConditionModel, list[torch.Tensor]]:
    unet = component("unet", is_miniature).bfloat16().requires_grad_(False)
    with torch.device(DEVICE):
        unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=TARGETS))
    trained = [p for p in unet.parameters() if p.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    return unet, trained


def backward_pass(unet: UNet2DConditionModel, *shape: int) -> Callable[[], torch.Tensor]:
    """Forward and backward over fixed input buffers of one latent shape."""
    batch, config = shape[0], unet.config
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    with torch.device(DEVICE):
        noisy, noise = torch.randn(2, *shape)
        timesteps = torch.randint(1000, (batch,))
        context = torch.randn(batch, 77, config.cross_attention_dim).bfloat16()
        added = {"text_embeds": torch.randn(batch, pooled), "time_ids": 1024 * torch.rand(batch, 6)}
        loss = torch.zeros(())

    def run() -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            predicted = unet(noisy, timesteps, context, added_cond_kwargs=added).sample
        value = mse_loss(predicted.float(), noise)
        value.backward()
        return loss.copy_(value.detach())

    return run


def compile_blocks(unet: UNet2DConditionModel, kind: str, dynamic: bool) -> None:
    torch._dynamo.config.recompile_limit = 64
    for module in unet.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # PEFT would copy each input to float32
        if type(module).__name__ == kind:
            module.compile(dynamic=dynamic)


def probe_step(batch: int, is_miniature: bool) -> None:
    unet, trained = lora_unet(is_miniature)
    backward = backward_pass(unet, batch, 4, *[8 if is_miniature else 128] * 2)
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True, capturable=True)

    def step() -> None:
        optimizer.zero_grad()
        backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()

    with FlopCounterMode(display=False) as counter:
        step()
    print(f"batch {batch}: {counter.get_total_flops() / 1e12:.1f} TFLOP a step")
    report("plain loop", step)
    report("CUDA graph", captured(step))
    for kind in ("BasicTransformerBlock", "ResnetBlock2D"):
        compile_blocks(unet, kind, dynamic=False)
        if kind == "ResnetBlock2D":
            unet.to(memory_format=torch.channels_last)
        report(f"+ compiled {kind}", step, repeats=5)
        report("  in a CUDA graph", captured(step))


def probe_buckets(batch: int, is_miniature: bool, checkpointing: bool, compiled: bool) -> None:
    unet, trained = lora_unet(is_miniature)
    if checkpointing:
        unet.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=False, preserve_rng_state=False))
    if compiled:
        compile_blocks(unet, "BasicTransformerBlock", dynamic=True)
    # Gradients live outside the pool and are only ever added to, so graphs can replay in any order.
    gradients = torch.zeros(sum(p.numel() for p in trained), device=DEVICE)
    for parameter, part in zip(trained, gradients.split([p.numel() for p in trained]), strict=True):
        parameter.grad = part.view_as(parameter)
        parameter.data.normal_(std=0.01)
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    shapes = [(128, 128), (112, 144), (152, 104), (96, 168)]
    if is_miniature:
        shapes = [(8, 8), (4, 12), (12, 4), (4, 16)]
    passes = [backward_pass(unet, batch, 4, *shape) for shape in shapes]
    expected, graphs = [], []
    stream.wait_stream(torch.cuda.current_stream())
    start = time.perf_counter()
    with torch.cuda.stream(stream):
        for backward in passes:  # every warm-up before any capture: their memory is not the pool's
            gradients.zero_()
            backward()
            expected.append(gradients.cpu())
    warm = time.perf_counter()
    for backward in passes:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool, stream):
            backward()
    reserved = torch.cuda.memory_reserved() / 2**30
    capturing = time.perf_counter() - warm
    print(f"warm-up {warm - start:.1f} s, capture {capturing:.1f} s, {reserved:.1f} GiB reserved")
    for i in (2, 0, 3, 1):
        gradients.zero_()
        graphs[i].replay()
        error = (gradients.cpu() - expected[i]).norm() / expected[i].norm()
        report(f"{shapes[i]} gradient error {error:.0e}", graphs[i].replay)
    with torch.profiler.profile() as profile:
        graphs[0].replay()
        torch.cuda.synchronize()
    kernels = [each for each in profile.key_averages() if each.device_type == torch.profiler.DeviceType.CUDA]
    kernels.sort(key=lambda kernel: -kernel.device_time_total)
    print(sum(k.count for k in kernels), "kernels; the costliest:")
    for kernel in kernels[:14]:
        print(f"{kernel.device_time_total / 1e3:6.1f} ms {kernel.count:5} x {kernel.key[:110]}")


@torch.no_grad()
def probe_encode(batch: int, is_miniature: bool) -> None:
    encoder, side = component("vae", is_miniature).encoder, 64 if is_miniature else 1024
    pixels = torch.randn(batch, 3, side, side, device=DEVICE)
    report(f"encode {batch} float32", lambda: encoder(pixels))
    encoder, pixels = encoder.bfloat16(), pixels.bfloat16()
    report(f"encode {batch} bfloat16", lambda: encoder(pixels))
    encoder.to(memory_format=torch.channels_last).compile(dynamic=False)
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    report(f"encode {batch} bfloat16 compiled", lambda: encoder(pixels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "buckets", "encode"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--miniature", action="store_true", help="to rehearse it")
    args = parser.parse_args()
    if DEVICE != "cuda":
        raise SystemExit("This needs a CUDA GPU.")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    if args.what == "buckets":
        probe_buckets(args.batch, args.miniature, args.checkpointing, args.compile)
    else:
        {"step": probe_step, "encode": probe_encode}[args.what](args.batch, args.miniature)
