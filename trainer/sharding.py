"""A denoiser whose weights are sharded over the ranks, block by block, with FSDP2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from .device import Runtime
from .distributed import RowShare
from .methods import Trainable


class ShardedDenoiser(nn.Module):
    """FSDP's root, through which each pass has to go. Every rank has to make the same passes.

    The method's weights become this rank's rows of them, as plain tensors. So the optimizer, the moving
    average and the checkpoints treat a share as they would treat the whole.
    """

    def __init__(
        self,
        denoiser: Any,
        blocks: list[nn.Module],
        method: Trainable,
        runtime: Runtime,
        share: RowShare,
    ) -> None:
        """The denoiser is on the host, from where one block after another goes to the device."""
        super().__init__()
        self.denoiser, self._method = denoiser, method
        paths = {id(weight): path for path, weight in self.named_parameters()}
        places = {name: paths[id(weight.requires_grad_())] for name, weight in method.weights.items()}
        method.hold({})  # or the whole tensors would stay on the device beside their shards
        mesh = init_device_mesh(runtime.device.type, (share.ranks,))
        # Autocast would round the weights all the same, and this halves what the ranks send each other.
        # Not in a model that keeps some layers in float32.
        rounds = runtime.dtype == torch.bfloat16 and not denoiser._keep_in_fp32_modules
        policy = MixedPrecisionPolicy(
            torch.bfloat16 if rounds else None, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for block in reversed(blocks):
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(self, mesh=mesh, reshard_after_forward=True)  # or a check would leave stale weights
        for unit in (module for module in self.modules() if isinstance(module, FSDPModule)):
            unit.set_gradient_divide_factor(1)  # the samples' weights make the sum a mean
            unit.set_force_sum_reduction_for_comms(True)
        self._sharded: dict[str, Any] = {name: self.get_parameter(path) for name, path in places.items()}
        method.hold({name: nn.Parameter(each.detach().to_local()) for name, each in self._sharded.items()})

    def attach_gradients(self) -> None:
        """Have FSDP add each reduced gradient to the one that the method's weight has."""
        for name, weight in self._sharded.items():
            own = self._method.weights[name].grad
            assert own is not None
            weight.grad = DTensor.from_local(
                own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
            )

    def forward(self, denoise: Callable[[], Tensor]) -> Tensor:
        """Some families call the denoiser's layers themselves, so its own forward cannot be the root."""
        return denoise()
