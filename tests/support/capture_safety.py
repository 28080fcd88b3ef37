"""Finds what a CUDA graph cannot hold, in a pass on the meta device. That device stands for the GPU."""

import contextlib
import gc
import weakref
from unittest import mock

import torch
from replay import CaptureError, NoHostReads, hazard, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode

_FROM_HOST_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, torch.Tensor.new_tensor: 1}
_INDEXING = {torch.Tensor.__getitem__, torch.Tensor.__setitem__}


class _NoHostData(NoHostReads):
    """With CUDA these copy from the host. On the meta device they reach no operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _FROM_HOST_DATA and not isinstance(args[_FROM_HOST_DATA[function]], torch.Tensor):
            raise CaptureError(f"{function.__name__} copies from the host")
        if function in _INDEXING:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            if any(isinstance(index, list) for index in indices):
                raise CaptureError("indexing with a list copies from the host")
        return super().__torch_function__(function, types, args, kwargs)


class _Inspection(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = 0
        self.allocations = weakref.WeakKeyDictionary()
        """The operator that made each one that is still alive."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reason := hazard(operator, args, kwargs):
            raise CaptureError(reason)
        inputs = tensors_in((args, kwargs))
        if not all(tensor.is_meta for tensor in inputs):
            raise CaptureError(f"{operator} takes a host tensor")
        outputs, known = operator(*args, **kwargs), {tensor.untyped_storage() for tensor in inputs}
        for tensor in tensors_in(outputs):
            if not tensor.is_meta:
                raise CaptureError(f"{operator} makes a host tensor")
            if (storage := tensor.untyped_storage()) not in known:
                self.allocations[storage] = operator
        self.operators += 1
        return outputs


@contextlib.contextmanager
def capture_safe():
    """Raises at a host tensor, a value read back, a random draw, or a tensor that outlives the block."""
    # Libraries take other paths while a stream is capturing.
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)
    with capturing, _NoHostData(), _Inspection() as inspection:
        yield inspection
    if inspection.allocations:
        gc.collect()
    for operator in inspection.allocations.values():  # another graph of the pool would write over it
        raise CaptureError(f"a result of {operator} outlives the pass")
