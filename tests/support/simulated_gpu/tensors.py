"""Tensors that lie in the host's memory and say that they are on `cuda:0`, and CUDA's rules for operators."""

import copy
import functools

import torch
from replay import hazard

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_DEVICE_OF = torch.ops.prim.device.default
_COPIES = {aten.copy_, aten._to_copy}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ONLY_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    card = None

    @staticmethod
    def __new__(cls, plain):
        cls.card.allocate(plain.untyped_storage())
        return torch.Tensor._make_subclass(cls, plain, dispatch_device=True, device_for_backend_keys=CUDA)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return CUDA if operator is _DEVICE_OF else _run(cls.card, operator, args, kwargs or {})

    def plain(self):
        """An ordinary tensor over the same memory."""
        with torch._C._DisableTorchDispatch():
            layout = self.storage_offset(), self.shape, self.stride()
            tensor = torch.empty(0, dtype=self.dtype).set_(self.untyped_storage(), *layout)
        torch._C._set_conj(tensor, self.is_conj())
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"CudaTensor({self.plain()!r})"

    def __deepcopy__(self, memo):
        memo[id(self)] = twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__ = copy.copy(self.__dict__)
        return twin


def _mapped(convert, value):
    if type(value) in (list, tuple):
        return type(value)(_mapped(convert, item) for item in value)
    return convert(value)


@functools.cache
def _traits(operator):
    return torch.Tag.inplace_view in operator.tags, operator.is_view, operator._schema.is_mutable


def _check(card, operator, args, kwargs, on_host):
    """Raise or wait where CUDA would. `on_host` has the operands that are not on the device."""
    packet = operator.overloadpacket
    if packet in _COPIES:
        leaves = packet is aten._to_copy and kwargs.get("device") == CPU
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        if (leaves or on_host) and (card.capture or not is_queued):
            card.wait("a copy between the host and the device")
    elif any(tensor.ndim for tensor in on_host):  # a number in a host tensor is allowed
        if packet not in _TAKE_HOST_INDICES or type(args[0]) is not CudaTensor:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}"
            )
        card.wait("indices from the host")
    elif "back to the host" in (reason := hazard(operator, args, kwargs) or ""):
        card.wait(reason)
    if packet is aten._int_mm:
        left, right = args
        if len(left) <= 16 or left.shape[1] % 8 or right.shape[1] % 8:
            raise RuntimeError(f"_int_mm takes more than 16 rows and sides in eights, not {left.shape}")
        if left.stride(1) != 1 or right.stride(0) != 1:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")


def _run(card, operator, args, kwargs):
    changes_layout, is_view, is_mutable = _traits(operator)
    if changes_layout:
        with torch._C._DisableTorchDispatch():
            return operator.redispatch(_ONLY_CPU, *args, **kwargs)
    originals, on_host = {}, []

    def for_cpu(value):
        if type(value) is CudaTensor:
            originals[id(plain := value.plain())] = value
            return plain
        if isinstance(value, torch.Tensor):
            originals[id(value)] = value
            on_host.append(value)
        return CPU if isinstance(value, torch.device) and value.type == "cuda" else value

    def for_caller(value):
        if not isinstance(value, torch.Tensor):
            return value
        if is_mutable and id(value) in originals:
            assert originals[id(value)].shape == value.shape, f"add {operator} to `register_kernels`"
            return originals[id(value)]
        return CudaTensor(value) if kwargs.get("device", CUDA).type == "cuda" else value

    own_args, own_kwargs = _mapped(for_cpu, args), {name: _mapped(for_cpu, v) for name, v in kwargs.items()}
    if operator is aten._has_compatible_shallow_copy_type.default:
        return not on_host
    if not is_view:
        _check(card, operator, args, kwargs, on_host)
        card.launch()
    run = card.capture.record if card.capture else lambda *call: operator(*own_args, **own_kwargs)
    return _mapped(for_caller, run(operator, own_args, own_kwargs))


def _made(operator, *args, **kwargs):
    card, kwargs = CudaTensor.card, {**kwargs, "device": CPU, "pin_memory": None}
    return CudaTensor(
        card.capture.record(operator, args, kwargs) if card.capture else operator(*args, **kwargs)
    )


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    """A fused kernel, which keeps no matrix of scores. torch would fall to its math one."""
    CudaTensor.card.counts["plain attention" if attn_mask is None else "masked attention"] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    operands = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *operands, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def register_kernels(library):
    """The other factories, and copies to the device, are built on these."""
    ranges = aten.arange.default, aten.arange.start, aten.arange.start_step
    for operator in (aten.empty.memory_format, aten.empty_strided.default, *ranges):
        library.impl(operator, functools.partial(_made, operator), "CUDA")
    read = aten._local_scalar_dense.default  # `torch.tensor` calls it on a list's tensors, past their class
    library.impl(read, lambda tensor: CudaTensor.__torch_dispatch__(read, (), (tensor,), {}), "CUDA")
    library.impl(aten.scaled_dot_product_attention.default, _attention, "AutogradCUDA")
