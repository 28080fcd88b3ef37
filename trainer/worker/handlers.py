"""The function that serves each request. Importing this loads torch and the model libraries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import loop, timeline, trackers
from ..device import free_memory
from ..encoding import caching, captioning
from ..export import exporter
from ..sampling import inference, sampler
from ..validation import scoring
from . import device_checks, diagnostics, requests
from .context import WorkerContext
from .loaded import DENOISER, SCORER, TEXT, VAE

HANDLERS: dict[type, Callable[[Any, Any], Any]] = {
    requests.Ping: lambda context, request: None,
    requests.DescribeMachine: diagnostics.describe_machine,
    requests.DescribeDevice: device_checks.describe_device,
    requests.CheckDevice: device_checks.check_device,
    requests.CaptionImages: captioning.caption_images,
    requests.CacheLatents: caching.cache_latents,
    requests.CacheText: caching.cache_text,
    requests.EncodePrompts: sampler.encode_prompts,
    requests.GenerateSamples: sampler.generate_samples,
    requests.GenerateFromExports: inference.generate_from_exports,
    requests.GenerateGrid: inference.generate_grid,
    requests.Train: loop.train,
    requests.TrackSamples: trackers.track_samples,
    requests.MeasureLosses: scoring.measure_losses,
    requests.Embed: scoring.embed,
    requests.Export: exporter.export,
    requests.TimeSteps: diagnostics.time_steps,
}
# What may stay in memory beside a request. Any other starts with nothing loaded.
_ALL = (VAE, TEXT, DENOISER, SCORER)
_KEEPS: dict[type, tuple[str, ...]] = {
    requests.CacheLatents: (VAE,),
    requests.CacheText: (VAE, TEXT),
    requests.Train: (VAE, TEXT),
    **dict.fromkeys([requests.EncodePrompts, requests.GenerateSamples, requests.MeasureLosses], _ALL),
    **dict.fromkeys([requests.Embed, requests.TrackSamples], _ALL),
}


def handle(context: WorkerContext | None, request: requests.Request[requests.Reply]) -> requests.Reply:
    if not context:
        return HANDLERS[type(request)](context, request)
    context.loaded.drop(*(kind for kind in _ALL if kind not in _KEEPS.get(type(request), ())))
    free_memory()
    with timeline.recording("") as seconds:
        reply = HANDLERS[type(request)](context, request)
    context.send(requests.Spent({activity: own for activity, own in seconds.items() if activity}))
    return reply
