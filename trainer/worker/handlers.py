"""The function that serves each request. Importing this loads torch and the model libraries."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from ...store.events import Note
from .. import fitting, loop, timeline, trackers
from ..context import WorkerContext
from ..device import device_of, free_memory
from ..encoding import caching, captioning, curating, masking, tagging
from ..export import exporter
from ..gpu_checks import gpu_names
from ..loaded import DENOISER, SCORER, TEXT, VAE, LoadedModels
from ..protocol import messages, requests
from ..sampling import conditions, inference, sampler
from ..validation import scoring
from . import device_checks, diagnostics

HANDLERS: dict[type, Callable[[Any, Any], Any]] = {
    requests.Ping: lambda context, request: None,
    requests.DescribeMachine: diagnostics.describe_machine,
    requests.DescribeDevice: device_checks.describe_device,
    requests.CheckDevice: device_checks.check_device,
    requests.FindFit: fitting.fitting_advice,
    requests.CaptionImages: captioning.caption_images,
    requests.TagImages: tagging.tag_images,
    requests.EmbedItems: curating.embed_items,
    requests.EncodeForMasks: masking.encode_for_masks,
    requests.OutlineSubjects: masking.outline_subjects,
    requests.CacheLatents: caching.cache_latents,
    requests.CacheText: caching.cache_text,
    requests.EncodePrompts: conditions.encode_prompts,
    requests.GenerateSamples: sampler.generate_samples,
    requests.GenerateFromExports: inference.generate_from_exports,
    requests.GenerateGrid: inference.generate_grid,
    requests.TrainRequest: loop.train,
    requests.TrackSamples: trackers.track_samples,
    requests.MeasureLosses: scoring.measure_losses,
    requests.Embed: scoring.embed,
    requests.ExportRequest: exporter.export,
    requests.WriteFiles: exporter.write_files,
    requests.WriteSnapshot: exporter.write_requested_snapshot,
    requests.TimeSteps: diagnostics.time_steps,
}
# What may stay in memory beside a request. Any other starts with nothing loaded.
_ALL = (VAE, TEXT, DENOISER, SCORER)
_KEEPS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([requests.EmbedItems, requests.EncodeForMasks, requests.OutlineSubjects], (SCORER,)),
    **dict.fromkeys([requests.CaptionImages, requests.TagImages], (SCORER,)),
    requests.CacheLatents: (VAE,),
    requests.CacheText: (VAE, TEXT),
    requests.TrainRequest: (VAE, TEXT),
    **dict.fromkeys([requests.EncodePrompts, requests.GenerateSamples, requests.MeasureLosses], _ALL),
    **dict.fromkeys([requests.Embed, requests.TrackSamples], _ALL),
}


# Flash attention takes no mask, and torch would try cuDNN's, which does, only after slower kernels.
_FOR_MASKS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_DENOISING = requests.TrainRequest | requests.TimeSteps | requests.GenerateSamples | requests.MeasureLosses
_WITHOUT_GPU = requests.DescribeDevice | requests.TrackSamples | requests.WriteFiles | requests.WriteSnapshot


def _wait_for_gpu(context: WorkerContext) -> None:
    recipe, borrows, waited = context.recipe, context.job.borrows_gpu, []

    def waiting(holder: str) -> None:
        waited.append(holder)
        context.send(Note(f"{holder} has the GPU; waiting for it.", "waiting"))
        context.end_if_stopped()

    own = f"A {'sample or export' if borrows else 'run'} of {recipe.name}"
    context.loaded.gpu.take(gpu_names(recipe.train.device), own, waiting, borrows=borrows)
    if waited:
        context.progress(0, 1, "loading")


def _attention_kernels(context: WorkerContext, request: object) -> contextlib.AbstractContextManager[None]:
    """For a whole request, since a block that is computed again must get the kernel that it had."""
    has_masks = isinstance(request, _DENOISING) and context.model.family.text.padding == "mask"
    if has_masks and device_of(context.recipe).type == "cuda":
        return sdpa_kernel(_FOR_MASKS, set_priority=True)
    return contextlib.nullcontext()


def handle(context: WorkerContext | None, request: requests.Request[requests.Reply]) -> requests.Reply:
    if not context:
        return HANDLERS[type(request)](context, request)
    context.loaded.drop(*(kind for kind in _ALL if kind not in _KEEPS.get(type(request), ())))
    free_memory()
    if isinstance(request, requests.TrainRequest) and context.loaded.gpu.is_asked_to_lend:
        unload(context.loaded, keeps_turn=True)
    if not isinstance(request, _WITHOUT_GPU):
        _wait_for_gpu(context)
    with timeline.recording("") as seconds, _attention_kernels(context, request):
        reply = HANDLERS[type(request)](context, request)
    context.send(messages.Spent({activity: own for activity, own in seconds.items() if activity}))
    return reply


def unload(loaded: LoadedModels, *, keeps_turn: bool = False) -> None:
    loaded.drop(*_ALL)
    free_memory()
    loaded.gpu.release(keeps_turn=keeps_turn)
