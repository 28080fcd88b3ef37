"""`torch.cuda` for a simulated card: streams, events, graphs, and the figures of its memory."""

import contextlib
import ctypes
import gc
import importlib
import types
from unittest import mock

import torch
from accelerate import PartialState
from replay import Recording, Replay

from safelight.trainer.imports import bitsandbytes

from . import prepare
from .tensors import CudaTensor, register_kernels

# Libraries must not see the card as they load, or they would look for CUDA's own files.
bitsandbytes()
importlib.import_module("safelight.trainer.worker.handlers")
gc.freeze()  # as the worker does


class Stream:
    def __init__(self):
        self.workspace = object()
        """cuBLAS's. Every graph that is captured on this stream has its address."""

    def wait_stream(self, other):
        pass


class Event:
    def __init__(self, enable_timing=False):
        self._card, self._seconds = CudaTensor.card, None

    def record(self):
        self._seconds = self._card.seconds

    def synchronize(self):
        self._card.wait("an event")

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


class Graph:
    def __init__(self):
        self._card, self._stream = CudaTensor.card, None

    @contextlib.contextmanager
    def captured(self, pool=None, stream=None, **_):
        self._card.wait("a capture")
        self._card.counts["captures"] += 1
        self.pool = self._card.pool(pool)
        self._stream, self._workspace, self._recording = stream, stream.workspace, Recording()
        try:
            with self._card.capturing(self):
                yield
        finally:
            recording, self._recording = self._recording, None
            recording.undo()
        self._replay, self._kernels = Replay(recording), len(recording.calls)

    def record(self, operator, args, kwargs):
        return self._recording.__torch_dispatch__(operator, (), args, kwargs)

    def replay(self):
        if self._workspace is not self._stream.workspace:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self._card.counts["replays"] += 1
        self._card.seconds += self._kernels * self._card.kernel_seconds
        self._replay()

    def __del__(self):
        if self._stream:  # as torch does, whatever other graphs were captured on that stream
            self._stream.workspace = object()


class _HostGenerator(type):
    def __call__(cls, device=None, real=torch.Generator):
        return real()

    def __instancecheck__(cls, value, real=torch.Generator):
        return isinstance(value, real)


def _cuda_functions(card):
    properties = types.SimpleNamespace(
        name="Simulated GPU",
        uuid="simulated",
        total_memory=card.capacity,
        major=8 if card.has_bfloat16 else 7,
        minor=6 if card.has_bfloat16 else 5,
    )
    constants = {
        **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "manual_seed_all"]),
        **dict.fromkeys(["is_available", "is_initialized"], True),
        "device_count": 1,
        "current_device": 0,
        "current_stream": Stream(),
        "get_device_properties": properties,
        "get_rng_state": torch.zeros(0),
        "set_rng_state": None,
    }
    return {
        **{name: lambda *_, value=value, **__: value for name, value in constants.items()},
        "is_bf16_supported": lambda including_emulation=True: card.has_bfloat16 or including_emulation,
        "mem_get_info": lambda _=None: (card.seems_free, card.capacity),
        "memory_reserved": lambda _=None: card.reserved,
        "max_memory_reserved": lambda _=None: card.peak,
        "reset_peak_memory_stats": lambda _=None: setattr(card, "peak", card.reserved),
        "get_per_process_memory_fraction": lambda _=None: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, _=None: setattr(card, "fraction", fraction),
        "synchronize": lambda _=None: card.wait("synchronize"),
        "is_current_stream_capturing": lambda: card.capture is not None,
        "graph_pool_handle": object,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": Graph.captured,
    }


@contextlib.contextmanager
def _switched_on(getter, setter):
    before = getter()
    setter(True)
    try:
        yield
    finally:
        setter(before)


@contextlib.contextmanager
def plugged_in(card):
    """Within this, torch finds the card as `cuda:0`."""
    flag, future = ctypes.c_bool.in_dll(prepare(), "is_plugged_in"), torch.__future__
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.multiple(torch.cuda, **_cuda_functions(card)))
        enter(mock.patch.object(CudaTensor, "card", card))
        enter(mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone))
        enter(mock.patch.object(torch, "Generator", _HostGenerator("Generator", (), {})))
        enter(
            mock.patch.multiple(
                torch.backends.cuda,
                can_use_flash_attention=lambda call: card.has_bfloat16 and call.attn_mask is None,
                can_use_cudnn_attention=lambda call: card.has_bfloat16,
                can_use_efficient_attention=lambda call: True,
            )
        )
        enter(_switched_on(lambda: flag.value, lambda on: setattr(flag, "value", on)))
        # `torch.tensor(..., device="cuda")` then copies, and `Module.to` can change a parameter's class.
        enter(_switched_on(torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors))
        enter(
            _switched_on(
                future.get_swap_module_params_on_conversion, future.set_swap_module_params_on_conversion
            )
        )
        register_kernels(enter(torch.library._scoped_library("aten", "IMPL")))
        PartialState._reset_state()  # it remembers its device
        stack.callback(PartialState._reset_state)
        stack.callback(gc.collect)
        yield card
