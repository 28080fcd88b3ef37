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
from ..store.keys import seed_of
from .executors.eager import EagerExecutor
from .executors.graph import CudaRecorder, GraphExecutor
from .families.base import Batch, Family
from .job import Workspace
from .methods import Method
from .optimizers import learning_rates, make_optimizer
from .ranks import Ranks
from .readiness import wants_checkpointing
from .runtime import Runtime, free_memory
from .timeline import Phase


class Lesson(NamedTuple):
    """One batch of an update."""

    batch: Batch
    weight: float
    """Of each of its samples."""
    is_class: bool


class Learner:
    def __init__(self, workspace: Workspace, family: Family, runtime: Runtime) -> None:
        self._workspace, self._family, self._runtime = workspace, family, runtime
        self._recipe = recipe = workspace.recipe
        self._ranks = Ranks(runtime.device)
        if self._ranks.agree(str(runtime.dtype)) != str(runtime.dtype):
            raise UserError('train.precision: "auto" differs between the nodes\' cards. Set it.')
        names = [family.denoiser, *(family.encoders if recipe.method.changes_text else [])]
        # Weights that will themselves be trained must not pass through half precision.
        self._networks = family.load(names, torch.float32 if recipe.method.trains_base else runtime.dtype)
        self.method = Method(family, self._networks)
        self._optimizers = {
            role: make_optimizer(recipe, role, list(group.values()))
            for role, group in self.method.groups.items()
        }
        self._scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        self._average: dict[str, Tensor] = {}
        self._checkpointing = wants_checkpointing(recipe, workspace.model, runtime)
        self._roles: list[str] = []
        self._stance: tuple[frozenset[str], bool] | None = None
        self._draws = False
        self.is_asked_to_stop = False
        """As of the last update, on any rank."""
        self.executor: EagerExecutor

    def start(self, weights: Mapping[str, Tensor] | None) -> None:
        if weights is None:
            self.method.start_from_files()
        elif {n: w.shape for n, w in weights.items()} == {n: w.shape for n, w in self.method.weights.items()}:
            self.method.load(weights)
        else:
            raise UserError(
                "train.start_from: the promoted model has other weights than [method] asks "
                'for. Use "base" once.'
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
            self._average = {
                name: weights[name].to(self._runtime.device, copy=True) for name in self.method.weights
            }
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
        self.method.regularise(False)
        losses = self._loss({name: t.to(self._runtime.device) for name, t in batch.items()}, weighted=False)
        self.method.regularise(self._draws)
        return losses.cpu()

    def enter(self, phase: Phase, shapes: Callable[[], Iterable[Batch]]) -> None:
        """Train the phase's weights from now on, and no others."""
        if self._stance == (phase.roles, phase.regularised):
            return
        self._stance, self._roles = (phase.roles, phase.regularised), sorted(phase.roles)
        for role, group in self.method.groups.items():
            for name, weight in group.items():
                weight.requires_grad_(role in phase.roles).grad = None
                if self._average and role not in phase.roles:  # the rest must learn beside what is exported
                    weight.data.copy_(self._average[name])
        self._draws = self.method.regularise(phase.regularised)
        if self._checkpointing:
            # Without the saved generator, a recomputed block would draw another dropout mask.
            recompute = functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=self._draws)
            self._networks[self._family.denoiser].enable_gradient_checkpointing(recompute)
        vars(self).pop("executor", None)  # its graphs must go before the next ones are captured
        free_memory()
        self.executor = self._executor([w for role in self._roles for w in self.method.groups[role].values()])
        self.executor.prepare(shapes)

    def _executor(self, parameters: list[torch.nn.Parameter]) -> EagerExecutor:
        if self._recipe.train.executor == "eager" or self._runtime.device.type != "cuda":
            return EagerExecutor(self._loss, parameters)
        if self._draws:
            self._workspace.note(
                "method.dropout draws inside the model, so these steps run without CUDA graphs."
            )
            return EagerExecutor(self._loss, parameters)
        self._workspace.send({"graphs": True})  # if this process now fails, the next one does without
        return GraphExecutor(self._loss, parameters, CudaRecorder(), self._workspace.note)

    def update(self, step: int, lessons: Sequence[Lesson], rate_factor: float) -> dict[str, float]:
        """The `step`-th update, counted from 1. Returns its metrics."""
        self.executor.gradients.zero_()
        scale = self._scaler.scale(torch.ones((), device=self._runtime.device))
        # The sums of the subject's and the class's losses, their counts, whether to stop, and the
        # gradient's norm.
        tally = torch.zeros(6, device=self._runtime.device)
        tally[4] = self._workspace.stop.is_set()
        for index, lesson in enumerate(lessons):
            if self._draws:
                torch.manual_seed(seed_of(self._recipe.seed, "dropout", step, index, self._ranks.index))
            tally[int(lesson.is_class)] += self.executor.backward(
                {**lesson.batch, "weight": scale * lesson.weight}
            )
            tally[2 + lesson.is_class] += len(lesson.batch["latents"])
        gradients = self._ranks.add_up(self.executor.gradients)
        optimizers = {role: self._optimizers[role] for role in self._roles}
        for optimizer in optimizers.values():
            self._scaler.unscale_(optimizer)
        if self._ranks.is_main:  # one norm for all: unlike cards sum in other orders
            tally[5] = gradients.norm()
        *losses, subjects, classes, stops, norm = self._ranks.add_up(tally).tolist()
        self.is_asked_to_stop = stops > 0
        # Under loss scaling an overflow in the gradients is routine: the scaler skips the step and backs off.
        if not all(map(math.isfinite, losses)) or not (math.isfinite(norm) or self._scaler.is_enabled()):
            raise diverged(step)
        if 0 < (limit := self._recipe.train.max_grad_norm) < norm:
            gradients.mul_(limit / norm)
        rates = {role: learning_rates(self._recipe)[role] * rate_factor for role in optimizers}
        for role, optimizer in optimizers.items():
            optimizer.param_groups[0]["lr"] = rates[role]
            self._scaler.step(optimizer)
        self._scaler.update()
        if math.isfinite(norm):
            self.method.after_update(rates)
            self._move_average(step)
        means = {"loss": losses[0] / subjects, **({"class_loss": losses[1] / classes} if classes else {})}
        return {
            **means,
            "learning_rate": rates[self._roles[0]],
            "gradient_norm": norm,
        }

    @torch.no_grad()
    def _move_average(self, step: int) -> None:
        if self._average:
            # The warm-up keeps a short run's average from being mostly its starting point.
            decay = min(self._recipe.method.ema or 0, step / (step + 9))
            for role in self._roles:
                for name, weight in self.method.groups[role].items():
                    self._average[name].lerp_(weight, 1 - decay)


def diverged(step: int) -> SafelightError:
    return SafelightError(
        f"The loss became NaN or infinite at step {step}. Nothing was exported, and earlier "
        f"checkpoints are kept. "
        'Lower train.learning_rate, or set train.precision to "bfloat16" or "float32".'
    )
