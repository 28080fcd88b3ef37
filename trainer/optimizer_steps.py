"""Steps for the two optimizers whose own wait for the GPU. Each keeps its library's state, name for name."""

from __future__ import annotations

import math
import types
from typing import Any

import torch

_PRODIGY_SCALARS = ("d", "d_max", "d_numerator")


@torch.no_grad()
def _adamw8bit_step(optimizer: Any) -> None:
    """bitsandbytes synchronizes after each tensor, which only its paged optimizers need."""
    if not optimizer.initialized:
        type(optimizer).step(optimizer)
        return
    (group,) = optimizer.param_groups
    for index, parameter in enumerate(group["params"]):
        optimizer.update_step(group, parameter, 0, index)


@torch.no_grad()
def _prodigy_step(optimizer: Any) -> None:
    """Algorithm 4 of Mishchenko and Defazio 2024, with the estimate d of the distance kept on the device.

    It has the options that `OPTIMIZERS` lists. The library takes the first step, which makes the state.
    """
    (group,) = optimizer.param_groups
    if not group["k"]:
        type(optimizer).step(optimizer)
        return
    parameters, (beta1, beta2), count = group["params"], group["betas"], group["k"] + 1
    d, d_max, numerator = (
        value if isinstance(value, torch.Tensor) else parameters[0].new_full((), value, dtype=torch.float64)
        for value in map(group.get, _PRODIGY_SCALARS)
    )
    beta3, growth = math.sqrt(beta2), d / group["d0"]
    rate = d * (group["lr"] * math.sqrt(1 - beta2**count) / (1 - beta1**count))
    progress, denominator = torch.zeros_like(d), torch.zeros_like(d)
    for parameter in parameters:
        state, flat = optimizer.state[parameter], parameter.grad.flatten()
        progress += flat.dot(state["p0"] - parameter.flatten())
        denominator += state["s"].mul_(beta3).addcmul_(flat, growth * d).norm(1)
        scaled = parameter.grad * d
        state["exp_avg"].lerp_(scaled, 1 - beta1)
        state["exp_avg_sq"].lerp_(scaled.square_(), 1 - beta2)
        state["step"] += 1
    numerator = beta3 * numerator + growth * rate * progress
    d = torch.fmax(d_max, numerator / denominator)
    for parameter in parameters:
        state = optimizer.state[parameter]
        direction = state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(d * group["eps"])
        parameter.addcmul_(direction.add_(parameter, alpha=group["weight_decay"]), -rate)
    group.update(d=d, d_max=d, d_numerator=numerator, k=count)


def _with_plain_numbers(optimizer: Any, state: dict[str, Any]) -> None:
    for group in state["param_groups"]:
        group.update({name: float(group[name]) for name in _PRODIGY_SCALARS})


def adamw8bit_without_waiting(optimizer: Any) -> None:
    optimizer.step = types.MethodType(_adamw8bit_step, optimizer)


def prodigy_without_waiting(optimizer: Any) -> None:
    optimizer.step = types.MethodType(_prodigy_step, optimizer)
    optimizer.register_state_dict_post_hook(_with_plain_numbers)
