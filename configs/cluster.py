"""The `[cluster]` table: where the work runs."""

from __future__ import annotations

import os
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .section import Count, Section


class Cluster(Section):
    """More than one GPU or machine. Every machine needs the same store, dataset and model."""

    processes: Annotated[int, Field(ge=1, le=64)] = 1
    """Training processes on each node, one for each GPU. Each takes `train.batch_size` images."""
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """Machines that train together."""
    launcher: Literal["local", "ray"] = "local"
    """`ray` has Ray Train place and restart the processes. With `local`, each node runs the command."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` gives each process a share of the denoiser's weights, gradients and optimizer state."""
    node: Annotated[int, Field(ge=0)] = 0
    """This machine's number. Node 0 runs every stage; the others only join in training."""
    address: Annotated[str, Field(pattern=r"^[^@/\s]+:\d{1,5}$")] | None = None
    """`HOST:PORT` of node 0, where the others reach it."""
    ray: Annotated[str, Field(pattern=r"^[^@?\s]+$")] | None = None
    """A running Ray cluster: `auto`, or its address. Without it, `launcher = "ray"` starts a local one."""
    shard_items: Count = 4096
    """How many images or captions one task takes."""

    @property
    def size(self) -> int:
        return self.processes * self.nodes

    @property
    def is_sharded(self) -> bool:
        """One process has nothing to share with."""
        return self.sharding == "fsdp" and self.size > 1

    @property
    def uses_ray(self) -> bool:
        return bool(self.ray) or self.launcher == "ray"

    @property
    def ray_address(self) -> str | None:
        """None for a cluster that has yet to be started here."""
        return self.ray or os.environ.get("RAY_ADDRESS")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.launcher == "ray" and (self.node or self.address):
            raise ValueError('Ray places the processes, so remove node and address; its own is ray = "auto"')
        if self.node >= self.nodes:
            raise ValueError("node counts from 0 and must be below nodes")
        if self.nodes > 1 and not self.address and self.launcher == "local":
            raise ValueError('several nodes need address = "HOST:PORT" of node 0, or launcher = "ray"')
        return self
