"""The model in training: its networks, its trainable weights, and one update of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..configs.errors import SafelightError, UserError
from ..configs.recipe import Train
from ..store.keys import seed_of
from .executors.choosing import Choice, Options
from .executors.compiling import CompiledBlocks
from .executors.eager import EagerExecutor, attach
from .executors.graph import CudaRecorder, Recorder, max_graphs
from .executors.rounding import rounding_step
from .families.base import Batch, Family
from .fusion import fusion_of
from .job import Workspace
from .methods import Method
from .optimizers import STATE_BYTES, learning_rates, make_optimizer
from .portions import Portions
from .ranks import Ranks
from .runtime import Runtime, free_memory
from .syllabus import Lesson
from .timeline import Phase


class Update(NamedTuple):
    metrics: dict[str, float]
    is_asked_to_stop: bool
    """On any rank."""


def _recorder(train: Train, runtime: Runtime) -> Callable[[], Recorder] | None:
    return CudaRecorder if train.executor != "eager" and runtime.device.type == "cuda" else None


class Learner:
    def __init__(self, workspace: Workspace, family: Family, runtime: Runtime) -> None:
        self._workspace, self._family, self._runtime = workspace, family, runtime
        self._recipe = recipe = workspace.recipe
        self._ranks = Ranks(runtime.device)
        if self._ranks.agree(str(runtime.dtype)) != str(runtime.dtype):
            raise UserError('train.precision: "auto" differs between the nodes\' cards. Set it.')
        names = [family.denoiser, *(family.encoders if recipe.method.changes_text else [])]
        self._recorder = _recorder(recipe.train, runtime)
        wanted = recipe.train.executor != "eager" if recipe.train.fuse is None else recipe.train.fuse
        self._fuses = wanted and not recipe.method.trains_base
        # Weights that will themselves be trained must not pass through half precision.
        dtype = torch.float32 if recipe.method.trains_base else runtime.dtype
        self._networks = family.load(names, dtype, joined=self._fuses)
        self.method = Method(family, self._networks)
        self._optimizers = {
            role: make_optimizer(recipe, role, list(group.values()))
            for role, group in self.method.groups.items()
        }
        self._scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self._average: dict[str, Tensor] = {}
        self._measured = Portions()
        self._roles: list[str] = []
        self._stance: tuple[frozenset[str], bool] | None = None
        self._draws = False
        self.executor: Choice

    def start(self, weights: Mapping[str, Tensor] | None) -> None:
        if weights is None:
            self.method.start_from_files()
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
        """The ones that are evaluated and exported."""
        return self._average or self.method.weights

    def state(self) -> dict[str, Any]:
        """With `weights`, all that resuming needs."""
        return {
            "optimizers": {role: optimizer.state_dict() for role, optimizer in self._optimizers.items()},
            "scaler": self._scaler.state_dict(),
            "unaveraged": self.method.weights if self._average else {},
        }

    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.method.load(state["unaveraged"] or weights)
        if state["unaveraged"]:
            device = self._runtime.device
            self._average = {name: weights[name].to(device, copy=True) for name in self.method.weights}
        for role, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state["optimizers"][role])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _loss(self, batch: Batch, *, weighted: bool = True) -> Tensor:
        self.method.receive(batch)
        with self._runtime.autocast():
            return self._family.loss(self._networks, batch, weighted=weighted)

    @torch.no_grad()
    def measure(self, batch: Batch) -> Tensor:
        """Each sample's plain loss, without dropout."""

        def losses(rows: Sequence[int]) -> Tensor:
            part = {name: t[rows[0] : rows[-1] + 1].to(self._runtime.device) for name, t in batch.items()}
            return self._loss(part, weighted=False).cpu()

        self.method.regularise(False)
        try:
            return torch.stack(self._measured.map(losses, range(len(batch["latents"]))))
        finally:
            self.method.regularise(self._draws)

    def enter(self, phase: Phase, shapes: Callable[[], Iterable[Batch]], passes: int) -> None:
        """Train the phase's weights from now on, and no others.

        `shapes` gives a batch of each shape, the most frequent first.
        """
        if self._stance == (phase.roles, phase.regularised):
            return
        self._stance, self._roles = (phase.roles, phase.regularised), sorted(phase.roles)
        for role, group in self.method.groups.items():
            for name, weight in group.items():
                weight.requires_grad_(role in phase.roles).grad = None
                if self._average and role not in phase.roles:  # the rest must learn beside what is exported
                    weight.data.copy_(self._average[name])
        self._draws = self.method.regularise(phase.regularised)
        for optimizer in self._optimizers.values():
            optimizer.zero_grad()
        vars(self).pop("executor", None)  # its graphs must go before the next ones are captured
        free_memory()
        groups = [list(self.method.groups[role].values()) for role in self._roles]
        eager = EagerExecutor(self._loss, [weight for group in groups for weight in group])
        sizes = [sum(weight.numel() for weight in group) for group in groups]
        for role, gradients in zip(self._roles, eager.gradients.split(sizes), strict=True):
            attach(gradients, self._optimizers[role].param_groups[0]["params"])  # it may have joined them
        options = self._options()
        if options.recorder:
            self._workspace.send({"graphs": True})  # if this process now fails, the next one does without
        has_choice = options.has_budget or options.recorder or options.fusion or options.compiler
        batches = list(shapes()) if has_choice else []
        self.executor = Choice(eager, options, batches, passes, self._workspace.note)
        if options.has_budget:
            self._workspace.note(f"Steps run with {', '.join(self.executor.ways) or 'plain passes'}.")

    def _options(self) -> Options:
        train, family, dtype = self._recipe.train, self._family, self._runtime.dtype
        recorder, fuses = self._recorder, self._fuses
        compiles = bool(recorder if train.compile is None else train.compile)
        if self._draws and (recorder or fuses or compiles):
            self._workspace.note(
                "method.dropout draws inside the model, so these steps run plainly, and slower."
            )
            recorder, fuses, compiles = None, False, False
        stateless = (self.method.groups[role] for role in self._roles if not self._optimizers[role].state)
        count = sum(weight.numel() for group in stateless for weight in group.values())
        return Options(
            recorder=recorder,
            fusion=functools.partial(fusion_of, family, self._networks, dtype) if fuses else None,
            compiler=functools.partial(CompiledBlocks, self._networks[family.denoiser]) if compiles else None,
            always_compile=bool(train.compile),
            checkpointing=train.gradient_checkpointing,
            set_checkpointing=self._set_checkpointing,
            rounding_step=rounding_step(dtype, self._runtime.device),
            max_graphs=max_graphs(self._runtime.memory),
            has_budget=self._runtime.memory is not None,
            reserved=STATE_BYTES[train.optimizer] * count,
            measure=self.measure,
        )

    def _set_checkpointing(self, on: bool) -> None:
        denoiser = self._networks[self._family.denoiser]
        if on:  # without the saved generator, a recomputed block would draw another dropout mask
            recompute = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=self._draws)
            denoiser.enable_gradient_checkpointing(recompute)
        else:
            denoiser.disable_gradient_checkpointing()

    def update(self, step: int, lessons: Sequence[Lesson], rate_factor: float) -> Callable[[], Update]:
        """Start the `step`-th update, counted from 1. Nothing waits for it until the answer is called."""
        self.executor.gradients.zero_()
        scale = self._scaler.scale(torch.ones((), device=self._runtime.device))
        # The sums of the subject's and the class's losses, their counts, a stop, and the gradient's norm.
        tally = torch.zeros(6, device=self._runtime.device)
        tally[4].fill_(self._workspace.stop.is_set())
        for index, lesson in enumerate(lessons):
            if self._draws:
                torch.manual_seed(seed_of(self._recipe.seed, "dropout", step, index, self._ranks.index))
            tally[int(lesson.is_class)].add_(self.executor.backward(lesson.batch, scale * lesson.weight))
            tally[2 + lesson.is_class].add_(len(lesson.batch["latents"]))
        gradients = self._ranks.add_up(self.executor.gradients)
        optimizers = {role: self._optimizers[role] for role in self._roles}
        if self._scaler.is_enabled() and len(optimizers) > 1:
            # The scaler judges each optimizer alone, but clipping would hand one's overflow to the others.
            gradients.masked_fill_(~gradients.sum().isfinite(), math.nan)
        for optimizer in optimizers.values():
            self._scaler.unscale_(optimizer)
        if self._ranks.is_main:  # one norm for all: unlike cards sum in other orders
            tally[5].copy_(gradients.norm())
        totals = self._runtime.read_later(self._ranks.add_up(tally))
        if limit := self._recipe.train.max_grad_norm:
            gradients.mul_((limit / tally[5]).clamp(max=1))
        rates = {role: learning_rates(self._recipe)[role] * rate_factor for role in optimizers}
        for role, optimizer in optimizers.items():
            optimizer.param_groups[0]["lr"] = rates[role]
            self._scaler.step(optimizer)
        self._scaler.update()
        self.method.after_update(rates)
        self._move_average(step)
        return functools.partial(self._finished, step, totals, rates[self._roles[0]])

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
            trained = {name: w for role in self._roles for name, w in self.method.groups[role].items()}
            torch._foreach_lerp_([self._average[name] for name in trained], list(trained.values()), 1 - decay)


def diverged(step: int) -> SafelightError:
    return SafelightError(
        f"The loss became NaN or infinite at step {step}. "
        "Nothing was exported, and earlier checkpoints are kept. "
        'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
    )
