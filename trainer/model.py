"""The base model with a method attached: what training updates, and what evaluation measures and samples."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .context import WorkerContext
from .device import Runtime, free_memory
from .distributed import RowShare
from .executors import graph
from .executors.compile import set_memory_format
from .executors.forward import ForwardExecutor
from .executors.fusion import fusion_of
from .executors.rounding import rounding_step
from .families import family_of
from .families.base import Batch, Family
from .loaded import DENOISER, TEXT
from .loading.batching import AdaptiveBatcher
from .methods import Trainable
from .timeline import timed
from .weights.merged_lora import MergedLora

if TYPE_CHECKING:
    from .sharding import ShardedDenoiser


def on_host(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.detach().to("cpu", copy=True).contiguous() for name, weight in weights.items()}


def _key(context: WorkerContext, tuned: bool) -> object:
    return context.recipe, context.model, context.job.digests, tuned


class TunedModel:
    """Every user gets the same layout, so a stage gives the same result whether or not it had to load."""

    @timed("loading")
    def __init__(
        self,
        context: WorkerContext,
        family: Family,
        runtime: Runtime,
        tuned: bool = True,
        *,
        trains: bool = True,
        share: RowShare | None = None,
    ) -> None:
        """Without `tuned` it is the base model alone. With a `share`, it is sharded."""
        context.loaded.drop(TEXT, DENOISER)
        context.loaded.offload_vae()
        free_memory()
        self.family, self.runtime = family, runtime
        train, method = context.recipe.train, context.recipe.method
        self.encodes_text, trains_base = tuned and method.changes_text, tuned and method.trains_base
        self.capturer = graph.capturer_for(train, runtime)
        self.fuses = (train.executor != "eager" if train.fuse is None else train.fuse) and not trains_base
        if share:
            self.capturer, self.fuses = None, False
        self.rounding_step = rounding_step(runtime.dtype, runtime.device, train.quantization)
        # Weights that will themselves be trained must not pass through half precision.
        # A model that takes sharding to train may not fit on one GPU in float32, so it is evaluated in less.
        is_wide = trains_base and (trains or context.recipe.cluster.sharding == "none")
        dtype = torch.float32 if is_wide else runtime.dtype
        names = [family.denoiser, *(family.encoders if self.encodes_text else [])]
        loader = family_of(context.model, context.recipe, torch.device("cpu")) if share else family
        self.components = loader.load(names, dtype, fused=self.fuses, training=tuned)
        self.denoiser = self.components[family.denoiser]
        merged = family.training_adapter(self.denoiser) if tuned else {}
        self._training_adapter = MergedLora(self.denoiser, merged, runtime.device, runtime.dtype)
        self.method = Trainable(family, self.components, None if tuned else ())
        self._from_files: dict[str, Tensor] = {}
        self.sharded = self._shard(share) if share else None
        self._start = on_host(self.method.weights)
        self._batcher, self._block_order = AdaptiveBatcher(), dict[int, int]()
        self.draws = False
        """Whether a training pass draws random numbers."""
        self.losses: dict[tuple[str, int] | None, dict[str, list[float]]] = {}
        """What the learning check has measured, by a checkpoint's kind and step; None is the base model."""

    def _shard(self, share: RowShare) -> ShardedDenoiser:
        from .sharding import ShardedDenoiser  # torch's FSDP takes a second to import

        method = self.method
        if self.family.recipe.method.init:  # a file fills whole tensors
            blank = on_host(method.weights)
            method.start_from_files()
            self._from_files = on_host({name: w[share.of(len(w))] for name, w in method.weights.items()})
            method.load(blank)
        return ShardedDenoiser(self.denoiser, self.family.blocks(self.denoiser), method, self.runtime, share)

    def start_from_files(self) -> None:
        if self._from_files:
            self.method.load(self._from_files)
        else:
            self.method.start_from_files()

    def _pass(self, denoise: Callable[[], Tensor]) -> Tensor:
        with self.runtime.autocast():
            return self.sharded(denoise) if self.sharded else denoise()

    @classmethod
    def of(cls, context: WorkerContext, tuned: bool = True) -> TunedModel:
        """The one that an earlier request has left in memory, at whatever weights, or else a new one."""
        runtime = Runtime.of(context.recipe, context.model)

        def load() -> TunedModel:
            family = family_of(context.model, context.recipe, runtime.device)
            return cls(context, family, runtime, tuned, trains=False)

        return context.loaded.get(DENOISER, _key(context, tuned), load)

    def keep(self, context: WorkerContext) -> None:
        """Undo what training has set up, and leave the model in memory for the next request."""
        for weight in self.method.weights.values():
            weight.requires_grad_(True).grad = None
        self.draws = self.method.regularise(False)
        self.set_checkpointing(0)
        set_memory_format(self.denoiser, torch.contiguous_format)
        context.loaded.drop(TEXT)
        context.loaded.put(DENOISER, _key(context, True), self)

    def load(self, weights: Mapping[str, Tensor] | None) -> None:
        """None makes it the base model."""
        self.method.load(self._start if weights is None else weights)

    def set_checkpointing(self, share: float) -> None:
        """Compute that share of the denoiser's blocks again in the backward pass, evenly spread."""

        def run(block: Any, *arguments: Any) -> Any:
            index = self._block_order.setdefault(id(block), len(self._block_order))
            if math.ceil((index + 1) * share) == math.ceil(index * share):
                return block(*arguments)
            # Without the saved generator, a recomputed block would draw another dropout mask.
            return checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=self.draws)

        if share:
            self.denoiser.enable_gradient_checkpointing(run)
        else:
            self.denoiser.disable_gradient_checkpointing()

    def loss(self, batch: Batch, *, weighted: bool = True) -> Tensor:
        self.method.receive(batch)
        return self._pass(lambda: self.family.loss(self.components, batch, weighted=weighted))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout or gradients."""
        self.method.regularise(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self.method.regularise(self.draws)

    def _in_parts(self, work: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """In as many parts as memory takes."""

        def part(rows: Sequence[int]) -> Tensor:
            return work({n: t[rows[0] : rows[-1] + 1].to(self.runtime.device) for n, t in batch.items()})

        rows = range(len(batch["latents"]))
        with self.evaluating():
            if self.sharded:  # whose ranks must all make the same passes, so these are as large as a step's
                size = self.family.recipe.train.batch_size
                return torch.cat([part(rows[start : start + size]) for start in rows[::size]])
            return torch.stack(self._batcher.map(part, rows))

    def measure(self, batch: Batch) -> Tensor:
        """Each sample's unweighted loss."""
        return self._in_parts(lambda part: self.loss(part, weighted=False).cpu(), batch)

    def base_prediction(self, batch: Batch) -> Tensor:
        def prediction(part: Batch) -> Tensor:
            self.method.receive(part)
            family, components = self.family, self.components
            return self._pass(
                lambda: family.prediction(components, family.with_text(components, part))
            ).float()

        self.method.set_strength(0)
        try:
            return self._in_parts(prediction, batch)
        finally:
            self.method.set_strength(1)

    def sampling_pass(self, inputs: Batch) -> Tensor:
        """The denoiser as users will run it, on `latents` at `timesteps`."""
        self.method.receive(inputs)
        with self.runtime.autocast(), self._training_adapter.subtracted():
            return self.family.predict(self.components, inputs["latents"], inputs["timesteps"], inputs)

    @functools.cached_property
    def sampling_executor(self) -> ForwardExecutor:
        denoiser = {self.family.denoiser: self.denoiser}
        fusion = functools.partial(fusion_of, self.family, denoiser, self.runtime.dtype)
        fuses = self.fuses and not self._training_adapter.layers  # fused layers would pass its hooks by
        weights = [] if self.family.recipe.method.trains_base else list(self.method.weights.values())
        return ForwardExecutor(self.sampling_pass, fusion if fuses else None, weights, self.rounding_step)

    @functools.cached_property
    def sampling_graphs(self) -> graph.ForwardGraphs | None:
        """Those of evaluation. Previews have theirs in the memory pool of training's."""
        return graph.ForwardGraphs(self.capturer()) if self.capturer else None

    def release_sampling_graphs(self) -> None:
        vars(self)["sampling_graphs"] = None
