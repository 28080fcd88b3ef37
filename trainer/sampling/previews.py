"""Previews: samples from the weights in training, between two steps and from the same loaded model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor

from ...configs.errors import Stopped
from ...data.grids import image_grid
from ...store.keys import digest
from ...store.packs import ItemCache
from ..context import WorkerContext
from ..model import on_host
from ..protocol.messages import Previewed
from ..protocol.requests import PreviewPlan
from ..step import TrainStep
from ..timeline import timed
from .conditions import cached, pixels_in
from .sampler import Sampler

_CELL = 384


class Previews:
    """They are keyed as evaluation keys a checkpoint's samples, so it finds those of a saved step cached."""

    def __init__(self, context: WorkerContext, plan: PreviewPlan) -> None:
        """Construct it before the denoiser is loaded, as it may need the text encoders."""
        self._context, self._plan = context, plan
        self._samples = [sample for row in plan.rows for sample in row]
        has_encoders = context.recipe.method.changes_text
        self._cache = ItemCache(context.store, "samples", plan.namespace)
        self._pixels = pixels_in(self._cache, self._samples)
        self._encoded = None if has_encoders else cached(context, self._samples, self._pixels)
        self._cached = set(self._cache.repair(context.job.min_generation).keys())

    @timed("previews")
    def generate(self, step: int, train_step: TrainStep) -> np.ndarray | None:
        """Returns a grid of the step's samples, unless some were cached or the run is being stopped."""
        context, plan, model = self._context, self._plan, train_step.model
        sampler = Sampler(context, model, self._encoded, self._pixels)
        sampler.graphs = lambda: train_step.executor.forward_graphs
        sampler.make_room = train_step.executor.release_graphs
        sampler.before_pass = context.end_if_stopped
        trained = on_host(model.method.weights)
        weights = on_host(train_step.weights) if context.recipe.method.ema else trained
        identity = [digest(save(weights)), *plan.tuned]
        try:
            self._fill(sampler, plan.base, None)
            images = self._fill(sampler, identity, weights)
        except Stopped:
            return None
        finally:
            model.load(trained)
            context.loaded.offload_vae()
        if context.stop.is_set():
            return None
        context.send(Previewed(step, identity[0]))
        keys = [[sample.key(plan.namespace, identity) for sample in row] for row in plan.rows]
        if not context.recipe.train.report_to or any(key not in images for row in keys for key in row):
            return None
        side = min(_CELL, max(max(pixels.shape) for pixels in images.values()))
        labels = [[row[0].prompt] for row in plan.rows]
        return image_grid([[images[key] for key in row] for row in keys], side, labels=labels)

    def _fill(
        self, sampler: Sampler, identity: Any, weights: Mapping[str, Tensor] | None
    ) -> dict[str, np.ndarray]:
        keyed = {sample.key(self._plan.namespace, identity): sample for sample in self._samples}
        missing = {key: sample for key, sample in keyed.items() if key not in self._cached}
        if not missing or self._context.stop.is_set():
            return {}
        sampler.load(weights)
        images = dict(sampler.images(missing))
        with self._cache.writer() as writer:
            for key, pixels in images.items():
                writer.add(key, {"image": pixels})
        self._cached.update(images)
        return images
