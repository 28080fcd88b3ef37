"""A stand-in for CUDA graphs on the CPU: it records a pass's operators once, and replays them.

As with CUDA, a capture leaves existing tensors as they were, and a replay runs none of the pass's Python:
numbers are frozen, and tensors are found by their memory, not by their names. It is stricter than CUDA in
two ways. Every torch random draw fails the capture, since a CPU cannot tell a host draw, which CUDA freezes,
from a device draw. And a replay over freed memory raises, where CUDA would use whatever lies there.

It does not model streams, the shared memory pool, or compiled kernels. This file imports only torch.
"""

import weakref
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# On the CPU these reach no operator.
_HOST_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.cpu}


class CaptureError(RuntimeError):
    pass


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _named(operator, args, kwargs):
    """Each argument of the operator's schema, with its value in this call."""
    for index, argument in enumerate(operator._schema.arguments):
        yield argument, args[index] if index < len(args) else kwargs.get(argument.name)


def hazard(operator, args, kwargs):
    """Why this call must not be inside a graph, or None."""
    tags = operator.tags
    if operator.overloadpacket in _INDEXING:  # only a mask makes the shape depend on values
        reads = any(index.dtype == torch.bool for index in tensors_in(args[1]))
    else:
        reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    if reads:
        return f"{operator} reads a value back to the host"
    if torch.Tag.nondeterministic_seeded in tags:
        rates = [value for argument, value in _named(operator, args, kwargs) if argument.name == "dropout_p"]
        if not rates or rates[0]:  # attention is tagged for its dropout
            return f"{operator} draws random numbers"
    return None


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _HOST_READS:
            raise CaptureError(f"Tensor.{function.__name__} reads a value back to the host")
        return function(*args, **(kwargs or {}))


class _Memory:
    """One allocation that the graph uses. It keeps nothing alive between replays."""

    def __init__(self, storage):
        self.original = weakref.ref(storage)
        self.in_replay = None

    def storage(self):
        found = self.original() if self.in_replay is None else self.in_replay
        if found is None:
            raise CaptureError("a replay uses memory that was freed after the capture")
        return found

    def release(self):
        if (kept := self.original()) is not None:  # a tensor that outlived the capture gets the results
            kept.copy_(self.in_replay)
        self.in_replay = None


class _Operand(NamedTuple):
    memory: _Memory
    dtype: torch.dtype
    layout: tuple
    is_conj: bool
    """A complex tensor's conjugate is a view with this flag."""

    def tensor(self):
        tensor = torch.empty(0, dtype=self.dtype).set_(self.memory.storage(), *self.layout)
        return tensor.conj() if self.is_conj else tensor


def _mapped(kind, convert, value):
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {name: _mapped(kind, convert, item) for name, item in value.items()}
    return [_mapped(kind, convert, item) for item in value] if isinstance(value, list | tuple) else value


class Recording(TorchDispatchMode):
    """It runs each operator to learn its outputs' layout, and `undo` takes the effects back."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.last_use = {}
        """For each allocation that the pass itself makes, the index of the last call that needs it."""
        self._memories = weakref.WeakKeyDictionary()
        self._overwritten = {}

    def _operand(self, tensor):
        storage = tensor.untyped_storage()
        memory = self._memories.setdefault(storage, _Memory(storage))
        if memory in self.last_use:
            self.last_use[memory] = len(self.calls)
        return _Operand(
            memory, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.is_conj()
        )

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reason := hazard(operator, args, kwargs):
            raise CaptureError(reason)
        if operator is aten.lift_fresh.default:  # `torch.tensor(...)`: its values are frozen
            operator, operands = aten.clone.default, ([args[0].clone()], {})
        elif operator.is_view or torch.Tag.inplace_view in operator.tags:  # these launch no kernel
            return operator(*args, **kwargs)
        else:
            operands = _mapped(torch.Tensor, self._operand, (args, kwargs))
            self._keep_what_is_overwritten(operator, args, kwargs)
        outputs = operator(*args, **kwargs)
        made = {}
        for index, storage in enumerate(tensor.untyped_storage() for tensor in tensors_in(outputs)):
            if storage not in self._memories:
                made[index] = self._memories[storage] = _Memory(storage)
                self.last_use[made[index]] = len(self.calls)
        self.calls.append((operator, operands, made))
        return outputs

    def _keep_what_is_overwritten(self, operator, args, kwargs):
        for argument, value in _named(operator, args, kwargs):
            if argument.alias_info and argument.alias_info.is_write:
                for storage in (tensor.untyped_storage() for tensor in tensors_in(value)):
                    if self._memories[storage] not in self.last_use and storage not in self._overwritten:
                        self._overwritten[storage] = storage.clone()

    def undo(self):
        while self._overwritten:
            storage, before = self._overwritten.popitem()
            storage.copy_(before)
        for memory in self.last_use:
            if (kept := memory.original()) is not None:
                kept.fill_(0xFF)  # NaN: with CUDA, no kernel has written to it yet


class Replay:
    def __init__(self, recording):
        self._calls = [(*call, []) for call in recording.calls]
        for memory, index in recording.last_use.items():
            self._calls[index][-1].append(memory)

    def __call__(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # autocast's casts are in the recording
            for operator, operands, made, finished in self._calls:
                args, kwargs = _mapped(_Operand, _Operand.tensor, operands)
                outputs = tensors_in(operator(*args, **kwargs))
                for index, memory in made.items():
                    memory.in_replay = outputs[index].untyped_storage()
                for memory in finished:
                    memory.release()


class ReplayCapturer:
    """Takes the place of `CudaGraphCapturer`."""

    def warm_up(self, work):
        return work()

    def capture(self, work):
        recording = Recording()
        try:
            with NoHostReads(), recording:
                work()
        finally:
            recording.undo()
        return Replay(recording)
