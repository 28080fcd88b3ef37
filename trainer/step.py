"""The train step: the optimizers, and one update of the model's trainable weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configs.errors import SafelightError, UserError
from ..store.keys import seed_of
from .context import WorkerContext
from .device import Runtime, free_memory, is_out_of_memory
from .distributed import ProcessGroup, RowShare
from .executors.autotune import Autotuner, Options
from .executors.compile import CompiledBlocks, has_triton, resnets_of
from .executors.eager import EagerExecutor, attach
from .executors.fusion import fusion_of
from .executors.graph import GraphExecutor, max_graphs
from .executors.memory_plan import hungriest
from .families.base import Batch, Family
from .fitting import try_sampling, try_training
from .loading.step_loader import MicroBatch
from .model import TunedModel
from .optimizer_specs import OPTIMIZERS
from .optimizers import learning_rates, make_optimizers
from .protocol.messages import UsingGraphs
from .schedule import Phase
from .timeline import timed
from .weights.quantized import widened


class Update(NamedTuple):
    metrics: dict[str, float]
    is_asked_to_stop: bool
    """Whether any rank was asked to stop."""


class TrainStep:
    def __init__(self, context: WorkerContext, family: Family, runtime: Runtime) -> None:
        self._context, self._family, self._runtime = context, family, runtime
        self._recipe = recipe = context.recipe
        self._ranks = ProcessGroup(runtime.device)
        if self._ranks.broadcast(str(runtime.dtype)) != str(runtime.dtype):
            raise UserError('train.precision: "auto" differs between the nodes\' GPUs. Set it.')
        is_sharded = recipe.cluster.is_sharded and self._ranks.count > 1
        self.share = RowShare(self._ranks.index, self._ranks.count) if is_sharded else None
        """If the weights are sharded: which of their rows, and of their state's, this rank has."""
        self.model = TunedModel(context, family, runtime, share=self.share)
        self.method = self.model.method
        self._optimizers = {
            param_group: make_optimizers(recipe, param_group, group)
            for param_group, group in self.method.groups.items()
        }
        self._scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self._average: dict[str, Tensor] = {}
        self._param_groups: list[str] = []
        self._phase: tuple[frozenset[str], bool] | None = None
        self.executor: Autotuner

    def start(self, weights: Mapping[str, Tensor] | None) -> None:
        if weights is None:
            self.model.start_from_files()
        elif self.method.fits(weights):
            self.method.load(weights)
        else:
            raise UserError(
                "train.start_from: the promoted model has other weights than [method] asks for. "
                'Use "base" once.'
            )
        if self._recipe.method.ema:
            self._average = {name: weight.detach().clone() for name, weight in self.method.weights.items()}

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The weights that are evaluated and exported."""
        return self._average or self.method.weights

    def state(self) -> dict[str, Any]:
        """The state that resuming needs beside `weights`."""
        return {
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._of(self._optimizers)},
            "scaler": self._scaler.state_dict(),
            "unaveraged": self.method.weights if self._average else {},
        }

    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.method.load(state["unaveraged"] or weights)
        if state["unaveraged"]:
            device = self._runtime.device
            self._average = {name: weights[name].to(device, copy=True) for name in self.method.weights}
        for key, optimizer in self._of(self._optimizers):
            if saved := state["optimizers"].get(key):
                own = {name: v for name, v in optimizer.param_groups[0].items() if name == "weight_decay"}
                optimizer.load_state_dict(saved)
                optimizer.param_groups[0].update(own)  # which `resume_from` may have changed
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _of(self, param_groups: Iterable[str]) -> list[tuple[str, torch.optim.Optimizer]]:
        """Their optimizers, each with its name."""
        return [named for param_group in param_groups for named in self._optimizers[param_group].items()]

    def _state_to_come(self, param_groups: Iterable[str]) -> int:
        """The bytes of their optimizers' state that are not allocated yet."""
        stateless = (optimizer for _, optimizer in self._of(param_groups) if not optimizer.state)
        count = sum(weight.numel() for each in stateless for weight in each.param_groups[0]["params"])
        return OPTIMIZERS[self._recipe.train.optimizer].state_bytes * count

    @timed("autotuning")
    def try_every_phase(self, batches: Iterable[Batch]) -> None:
        """Raise now if a later phase would run out of memory. It comes before the first `set_phase`."""
        if largest := hungriest(list(batches)):  # a rank's share of every batch can be empty
            try_training(self._context, self.model, largest, self._state_to_come(self.method.groups))

    @timed("autotuning")
    def set_phase(
        self,
        phase: Phase,
        shapes: Callable[[], Iterable[Batch]],
        passes: int,
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Train the phase's weights from now on, and no others.

        `shapes` gives a batch of each shape, the most frequent first. `Options` explains `announce`.
        """
        if self._phase == (phase.param_groups, phase.regularised):
            return
        self._phase, self._param_groups = (phase.param_groups, phase.regularised), sorted(phase.param_groups)
        for param_group, group in self.method.groups.items():
            for name, weight in group.items():
                weight.requires_grad_(param_group in phase.param_groups).grad = None
                if (
                    self._average and param_group not in phase.param_groups
                ):  # the rest must learn beside what is exported
                    weight.data.copy_(self._average[name])
        self.model.draws = self.method.regularise(phase.regularised)
        for _, optimizer in self._of(self._optimizers):
            optimizer.zero_grad()
        vars(self).pop("executor", None)  # its graphs must go before the next ones are captured
        free_memory()
        groups = [list(self.method.groups[param_group].values()) for param_group in self._param_groups]
        eager = EagerExecutor(self.model.loss, [weight for group in groups for weight in group])
        sizes = [sum(weight.numel() for weight in group) for group in groups]
        for param_group, gradients in zip(self._param_groups, eager.gradients.split(sizes), strict=True):
            first, *others = self._optimizers[param_group].values()
            if not others:  # it may have joined them
                attach(gradients, first.param_groups[0]["params"])
        if self.model.sharded:
            self.model.sharded.attach_gradients()

        def announce_and_tell(what: str) -> None:
            if (
                what == GraphExecutor.name
            ):  # and no sooner, or a recipe that does not fit would be blamed on them
                self._context.send(UsingGraphs())
            announce(what)

        options = self._options(announce_and_tell)
        has_choice = options.has_budget or any(
            [options.capturer, options.fusion, options.compiler, options.widened]
        )
        batches = list(shapes()) if has_choice else []
        self.executor = Autotuner(eager, options, batches, passes)
        if options.has_budget:
            self._context.note(f"Steps run with {', '.join(self.executor.optimizations) or 'eager passes'}.")

    def _options(self, announce: Callable[[str], None]) -> Options:
        train, model, dtype = self._recipe.train, self.model, self._runtime.dtype
        capturer, fuses, is_cuda = model.capturer, model.fuses, self._runtime.device.type == "cuda"
        compiles = bool(capturer and has_triton() if train.compile is None else train.compile)
        if self.model.draws and (capturer or fuses or compiles):
            self._context.note(
                "method.dropout draws inside the model, so these steps run eagerly, and slower."
            )
            capturer, fuses, compiles = None, False, False
        checkpointing, has_budget = train.gradient_checkpointing, self._runtime.memory is not None
        if self.share:  # a rank cannot try a pass by itself, so nothing is tuned
            self._context.note(
                f"The weights are sharded over {self.share.ranks} processes, "
                "so these steps run without CUDA graphs, fused layers or compiled blocks."
            )
            checkpointing = has_budget if checkpointing is None else checkpointing
            compiles = has_budget = False
        blocks = self._family.blocks(model.denoiser)
        return Options(
            capturer=capturer,
            fusion=functools.partial(fusion_of, self._family, model.components, dtype) if fuses else None,
            compiler=functools.partial(CompiledBlocks, model.denoiser, blocks) if compiles else None,
            always_capture=train.executor == "graph",
            always_compile=bool(train.compile),
            has_resnets=is_cuda and bool(resnets_of(model.denoiser)),
            checkpointing=checkpointing,
            set_checkpointing=model.set_checkpointing,
            rounding_step=model.rounding_step,
            widened=functools.partial(widened, model.denoiser) if train.quantize == "int8" else None,
            max_graphs=max_graphs(self._runtime.memory),
            has_budget=has_budget,
            reserved=self._state_to_come(self._param_groups),
            measure=model.measure,
            rehearse=functools.partial(try_sampling, self._context, model),
            has_previews=bool(train.sample_every),
            announce=announce,
            note=self._context.note,
            alert=self._context.alert,
        )

    def _backward(self, step: int, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Fill the gradients, and return the tally.

        It has the sums of the subject's and the class's losses, their counts, a stop, and the norm's place.
        """
        self.executor.gradients.zero_()
        scale = self._scaler.scale(torch.ones((), device=self._runtime.device))
        tally = torch.zeros(6, device=self._runtime.device)
        tally[4].fill_(self._context.stop.is_set())
        for index, micro_batch in enumerate(micro_batches):
            if self.model.draws:
                torch.manual_seed(seed_of(self._recipe.seed, "dropout", step, index, self._ranks.index))
            batch = micro_batch.batch
            batch = batch | {"target": self.model.base_prediction(batch)} if "target" in batch else batch
            loss = self.executor.backward(batch, scale * micro_batch.weight)
            if micro_batch.images:
                tally[int(micro_batch.is_class)].add_(loss)
                tally[2 + micro_batch.is_class].add_(micro_batch.images)
        return tally

    def _backward_with_room(self, step: int, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """The memory plan has been tried, but holes in the VRAM, or a shape that comes late, can undo it."""
        while True:
            try:
                return self._backward(step, micro_batches)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if not (self.executor.make_room() or self.model.sampling_executor.unfuse()):
                    raise
            free_memory()

    def update(
        self, step: int, micro_batches: Sequence[MicroBatch], rate_factor: float
    ) -> Callable[[], Update]:
        """Start the `step`-th update, counted from 1. Nothing waits for it until the answer is called."""
        tally = self._backward_with_room(step, micro_batches)
        gradients, optimizers = self.executor.gradients, dict(self._of(self._param_groups))
        if not self.share:  # FSDP has summed its own
            self._ranks.all_reduce(gradients)
        if self._scaler.is_enabled() and (len(optimizers) > 1 or self.share):
            # The scaler judges each optimizer alone, but clipping would hand one's overflow to the others.
            gradients.masked_fill_(~self._ranks.all_reduce(gradients.sum()).isfinite(), math.nan)
        for optimizer in optimizers.values():
            self._scaler.unscale_(optimizer)
        totals = self._runtime.read_later(self._summed(tally, gradients))
        if limit := self._recipe.train.max_grad_norm:
            gradients.mul_((limit / tally[5]).clamp(max=1))
        rates = {name: learning_rates(self._recipe)[name] * rate_factor for name in self._param_groups}
        for param_group, rate in rates.items():
            for optimizer in self._optimizers[param_group].values():
                optimizer.param_groups[0]["lr"] = rate
                self._scaler.step(optimizer)
        self._scaler.update()
        self.method.after_update(rates)
        self._move_average(step)
        return functools.partial(self._finished, step, totals, rates[self._param_groups[0]])

    def _summed(self, tally: Tensor, gradients: Tensor) -> Tensor:
        """Put the gradients' norm into the tally, and sum that over the ranks."""
        if self.share:
            tally[5].copy_(gradients.norm().square())
            self._ranks.all_reduce(tally)[5].sqrt_()
            return tally
        if self._ranks.is_main:  # one norm for all: unlike GPUs sum in other orders
            tally[5].copy_(gradients.norm())
        return self._ranks.all_reduce(tally)

    def _finished(self, step: int, totals: Callable[[], list[float]], rate: float) -> Update:
        *losses, subjects, classes, stops, norm = totals()
        # Under loss scaling an overflow in the gradients is routine: the scaler skips the step and backs off.
        if not all(map(math.isfinite, losses)) or not (math.isfinite(norm) or self._scaler.is_enabled()):
            raise diverged(step)
        means = {"loss": losses[0] / subjects, **({"class_loss": losses[1] / classes} if classes else {})}
        return Update({"step": step, **means, "learning_rate": rate, "gradient_norm": norm}, stops > 0)

    @torch.no_grad()
    def _move_average(self, step: int) -> None:
        if self._average:
            # The warm-up keeps a short run's average from being mostly its starting point.
            decay = min(self._recipe.method.ema or 0, step / (step + 9))
            trained = {
                name: w
                for param_group in self._param_groups
                for name, w in self.method.groups[param_group].items()
            }
            torch._foreach_lerp_([self._average[name] for name in trained], list(trained.values()), 1 - decay)


def diverged(step: int) -> SafelightError:
    return SafelightError(
        f"The loss became NaN or infinite at step {step}. "
        "Nothing was exported, and earlier checkpoints are kept. "
        'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
    )
