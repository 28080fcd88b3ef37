"""What stand-ins are made of, and putting them in place for one forward and backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...methods.base import Slot


class ShadowWeights:
    """Trained weights of one shape, in the type and layout that a pass uses them in.

    All are cast at once before a pass, and their gradients added at once after it. Autocast and autograd
    would launch three kernels for each.
    """

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        buffer: Tensor,
        window: Callable[[Tensor], Tensor] = lambda buffer: buffer,
        scale: float = 1,
    ) -> None:
        """`window` views the places in `buffer` that hold `weights` times `scale`, in their order."""
        self._weights, self._buffer, self._window, self._scale = weights, buffer, window, scale
        self.parts = [nn.Parameter(part, weights[0].requires_grad) for part in buffer]
        """The buffer's rows. As parameters, they are alike to the compiler wherever they lie in it."""

    def _scaled(self, tensor: Tensor) -> Tensor:
        return tensor if self._scale == 1 else tensor * self._scale

    @torch.no_grad()
    def refresh(self) -> None:
        window = self._window(self._buffer)
        window.copy_(self._scaled(torch.stack(list(self._weights))).view(window.shape))

    def add_gradients(self) -> None:
        if self._weights[0].requires_grad:
            found = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parts])
            gradients = self._scaled(self._window(found).float()).reshape(-1, *self._weights[0].shape)
            sums: list[Any] = [weight.grad for weight in self._weights]
            torch._foreach_add_(sums, gradients.contiguous().unbind())


class Fusion:
    """Outside `applied` the networks are as they were, so checkpoints and exports know nothing of it."""

    name = "fused layers"

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._swaps: list[tuple[dict[str, Any], str, object, object]] = []
        self._shadow_weights: list[ShadowWeights] = []
        self._slots: list[Slot] = []
        self._openings: list[tuple[nn.Module, Callable[[dict[str, Any]], None]]] = []

    def swap(self, network: nn.Module, path: str, stand_in: nn.Module) -> None:
        parent, _, name = path.rpartition(".")
        layers = network.get_submodule(parent)._modules
        self._swaps.append((layers, name, layers[name], stand_in))

    def override(self, module: nn.Module, attribute: str, value: object) -> None:
        self._swaps.append((vars(module), attribute, vars(module)[attribute], value))

    def shadow_weights(
        self, weights: Sequence[nn.Parameter], shape: Sequence[int], **layout: Any
    ) -> list[nn.Parameter]:
        """The rows of a buffer of that shape. `ShadowWeights` explains `layout`."""
        self._shadow_weights.append(
            ShadowWeights(weights, weights[0].new_zeros(shape, dtype=self.dtype), **layout)
        )
        return self._shadow_weights[-1].parts

    def slots(self, count: int) -> list[Slot]:
        self._slots += (slots := [Slot() for _ in range(count)])
        return slots

    def before(self, network: nn.Module, work: Callable[[dict[str, Any]], None]) -> None:
        """Have `work` done first whenever the network is called. It gets the keyword arguments."""
        self._openings.append((network, work))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        hooks = [
            network.register_forward_pre_hook(lambda _, __, named, work=work: work(named), with_kwargs=True)
            for network, work in self._openings
        ]
        try:
            for namespace, name, _, stand_in in self._swaps:
                namespace[name] = stand_in
            for shadow_weights in self._shadow_weights:
                shadow_weights.refresh()
            yield
            if torch.is_grad_enabled():
                for shadow_weights in self._shadow_weights:
                    shadow_weights.add_gradients()
        finally:
            for namespace, name, original, _ in self._swaps:
                namespace[name] = original
            for hook in hooks:
                hook.remove()
            # Graphs share a memory pool, so no tensor may outlive its pass.
            for slot in self._slots:
                slot.value = None
            for part in (part for shadow_weights in self._shadow_weights for part in shadow_weights.parts):
                part.grad = None


def fill(slots: Sequence[Slot], rows: Tensor) -> None:
    """Fill the slots with copies: the compiler would tell views apart by their offsets, and compile anew."""
    for slot, row in zip(slots, torch._foreach_add(rows.unbind(), 0), strict=True):
        slot.value = row
