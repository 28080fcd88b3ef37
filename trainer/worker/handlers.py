"""The function that serves each request. Importing this loads torch and the model libraries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import loop, trackers
from ..encoding import caching, captioning
from ..export import exporter
from ..sampling import inference, sampler
from ..validation import scoring
from . import device_checks, diagnostics, requests

HANDLERS: dict[type, Callable[[Any, Any], Any]] = {
    requests.DescribeMachine: diagnostics.describe_machine,
    requests.DescribeDevice: device_checks.describe_device,
    requests.CheckDevice: device_checks.check_device,
    requests.CaptionImages: captioning.caption_images,
    requests.CacheLatents: caching.cache_latents,
    requests.CacheText: caching.cache_text,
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
