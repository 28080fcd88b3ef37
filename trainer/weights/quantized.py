"""Frozen linear layers in eight or four bits.

Every parameter has a row for each output, so that a fused layer can be split into views of it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..imports import bitsandbytes

_FLOAT8 = torch.float8_e4m3fn
_NF4_BLOCK = 64
# CUDA's integer product needs more than 16 rows and sides in eights. Some versions need rows in 32s.
_FEW_ROWS, _SIDE_MULTIPLE, _ROW_MULTIPLE = 16, 8, 32
_OUTLIER_CHANNELS = 32
INT8_STEP = 2**-7
"""The gap between neighbouring values of a row in int8, relative to its largest."""


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _row_scale(rows: Tensor, limit: float) -> Tensor:
    return (rows.abs().amax(-1, keepdim=True) / limit).clamp(min=torch.finfo(rows.dtype).tiny)


def _to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = _row_scale(weight, 127)
    return (weight.float() / scale).round_().clamp_(-127, 127).to(torch.int8), scale


class _Product(torch.autograd.Function):
    """Left to itself, autograd would keep each dequantized weight until the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, kind: Any
    ) -> Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.kind, ctx.width = kind, inputs.shape[-1]
        return kind.output(inputs, codes, scale, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        codes, scale = ctx.saved_tensors
        return ctx.kind.input_gradient(gradient, codes, scale)[..., : ctx.width], None, None, None, None


class QuantizedLinear(nn.Linear):
    """Its `weight` is of an integer type, which libraries neither cast nor give to an adapter."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.scale = map(_frozen, self.quantized(layer.weight.detach()))
        self.bias = layer.bias

    @property
    def codes(self) -> Tensor:
        return self.weight

    @staticmethod
    def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @staticmethod
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def output(cls, inputs: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(inputs, cls.dequantized(codes, scale)[:, : inputs.shape[-1]], bias)

    @classmethod
    def input_gradient(cls, gradient: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        # Transposed, or the compiler would see the forward pass's dequantizing again, and keep its result.
        return gradient @ cls.dequantized(codes.T, scale.T).T

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs.to(self.scale.dtype), self.codes, self.scale, self.bias, type(self))


class Float8Linear(QuantizedLinear):
    """Each row has a scale of its own. Nothing is computed in eight bits, so any GPU will do."""

    @staticmethod
    def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
        scale = _row_scale(weight, limit := torch.finfo(_FLOAT8).max)
        return (weight.float() / scale).clamp(-limit, limit).to(_FLOAT8).view(torch.uint8), scale

    @staticmethod
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        return codes.view(_FLOAT8).to(scale.dtype) * scale


class Int8WeightLinear(QuantizedLinear):
    """Only the weights are in int8. It is for language models, whose activations have large outliers."""

    quantized = staticmethod(_to_int8)

    @staticmethod
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        return codes.to(scale.dtype) * scale


def _integer_product(inputs: Tensor, codes: Tensor) -> Tensor:
    """`inputs @ codes.T` in float32, with each row of the inputs rounded to int8."""
    rows, scale = _to_int8(inputs.flatten(0, -2).float())
    count = rows.shape[0]
    # cuBLAS multiplies integers only with the left side by rows, and the right one by columns.
    rows = pad(rows, (0, 0, 0, -count % _ROW_MULTIPLE)).contiguous()
    sums = torch._int_mm(rows, codes.contiguous().T)[:count]
    return (sums * scale).unflatten(0, inputs.shape[:-1])


def _mixed_product(inputs: Tensor, codes: Tensor) -> Tensor:
    """`inputs @ codes.T` in float32: in integers, but for the channels with the largest values.

    A few channels that are 100 times the rest would take a token's whole range (Dettmers et al. 2022).
    Their number is fixed, so that no shape depends on a value. Rotating, as ConvRot does, would spread
    them over the others, and still lose a tenth of those beside outliers of 300.
    """
    rows, count = inputs.flatten(0, -2).float(), min(_OUTLIER_CHANNELS, inputs.shape[-1] // 4)
    channels = rows.abs().amax(0).topk(count, sorted=False).indices
    outputs = _integer_product(rows.index_fill(1, channels, 0), codes)
    # In place, which autocast leaves alone: without their scales, codes overflow float16.
    outputs.addmm_(rows.index_select(1, channels), codes.index_select(1, channels).float().T)
    return outputs.unflatten(0, inputs.shape[:-1])


def _column_scale(weight: Tensor) -> Tensor:
    """For each input, the power of two by which its weights outgrow most others'. Usually that is 1."""
    sizes = weight.abs().float()
    sizes = sizes.div_(sizes.mean(1, keepdim=True).clamp(min=torch.finfo().tiny)).mean(0)
    typical = sizes.median()
    return (sizes / typical).nan_to_num(1, 1).clamp(1, 2**10).log2().round().exp2().to(weight.dtype)


def _suits_integers(inputs: Tensor, codes: Tensor) -> bool:
    has_rows = inputs.numel() > _FEW_ROWS * inputs.shape[-1]
    return has_rows and codes.shape[0] % _SIDE_MULTIPLE == 0 and codes.shape[1] % _SIDE_MULTIPLE == 0


class _Int8Product(torch.autograd.Function):
    """The columns' scales are applied in float32 or to the weights: scaled inputs can overflow float16."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        codes: Tensor,
        scale: Tensor,
        columns: Tensor,
        bias: Tensor | None,
        wide: bool,
    ) -> Tensor:
        ctx.save_for_backward(codes, scale, columns)
        ctx.wide = wide = wide or not _suits_integers(inputs, codes)
        if wide:
            return nn.functional.linear(inputs, Int8Linear.dequantized(codes, scale) * columns, bias)
        outputs = _mixed_product(inputs.float() * columns, codes).mul_(scale[:, 0])
        return (outputs if bias is None else outputs.add_(bias)).to(inputs.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None, None]:
        codes, scale, columns = ctx.saved_tensors
        if ctx.wide:
            found = Int8Linear.input_gradient(gradient, codes, scale)
        else:
            found = _mixed_product(gradient * scale[:, 0].float(), codes.T)
        return (found * columns).to(gradient.dtype), None, None, None, None, None


class Int8Linear(Int8WeightLinear):
    """Integer products forward and backward: activations and gradients get a scale for each token."""

    def __init__(self, layer: nn.Linear) -> None:
        """Columns that would take their rows' whole range are scaled down, and those inputs up."""
        columns, evened = _column_scale(layer.weight.detach()), copy.copy(layer)
        evened._parameters = {"weight": _frozen(layer.weight.detach() / columns), "bias": layer.bias}
        super().__init__(evened)
        self.column_scale, self.is_widened = nn.Buffer(columns, persistent=False), False

    def forward(self, inputs: Tensor) -> Tensor:
        tensors = inputs.to(self.scale.dtype), self.codes, self.scale, self.column_scale, self.bias
        return _Int8Product.apply(*tensors, self.is_widened)


@contextlib.contextmanager
def widened(network: nn.Module) -> Iterator[None]:
    """Within this, int8 weights are widened for their products, and no activation is rounded."""
    fused = [each.linear for each in vars(network).get("fused_linears", [])]
    layers = [layer for layer in (*network.modules(), *fused) if isinstance(layer, Int8Linear)]
    try:
        for layer in layers:
            layer.is_widened = True
        yield
    finally:
        for layer in layers:
            layer.is_widened = False


class Nf4Linear(QuantizedLinear):
    """NormalFloat4 (Dettmers et al. 2023) by bitsandbytes' kernels, with a scale for each 64 weights."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer)
        self.packed = self.weight
        # One byte that has the layer's shape, which diffusers' loaders read.
        self.weight = _frozen(self.packed.new_zeros(()).expand(layer.weight.shape))

    @property
    def codes(self) -> Tensor:
        return self.packed

    @staticmethod
    def quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
        blocks = pad(weight, (0, -weight.shape[1] % _NF4_BLOCK)).contiguous()
        packed, state = bitsandbytes().functional.quantize_4bit(
            blocks, blocksize=_NF4_BLOCK, quant_type="nf4"
        )
        # Each scale is one of the weights, so their type holds it exactly.
        return packed.view(len(weight), -1), state.absmax.view(len(weight), -1).to(weight.dtype)

    @staticmethod
    def dequantized(codes: Tensor, scale: Tensor) -> Tensor:
        shape, maxima = (codes.shape[0], 2 * codes.shape[1]), scale.flatten().float()
        return torch.ops.bitsandbytes.dequantize_4bit(
            codes.reshape(-1, 1), maxima, _NF4_BLOCK, "nf4", shape, scale.dtype
        )

    @classmethod
    def input_gradient(cls, gradient: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
        # Tied to the gradient, or the compiler would keep the forward pass's dequantized weight.
        return gradient @ cls.dequantized(codes, scale + gradient.flatten()[:0].sum().to(scale.dtype))


LAYERS: dict[str, type[QuantizedLinear]] = {"float8": Float8Linear, "int8": Int8Linear, "nf4": Nf4Linear}
_MOST_KERNEL_ERROR = 0.2  # nf4's own is 0.09; a kernel that misreads its operands gives about 1.4


def kernel_fault(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a layer of that kind does not give a plain one's outputs and gradients on this device."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs, gradient = (
        torch.randn(s, generator=generator) for s in ((192, 128), (40, 128), (40, 192))
    )
    # Outliers, as real models have. They meet zeros, or their products would hide what the others lose.
    inputs[:, :4], gradient[:, :4], weight[:, :4], weight[:4] = 300, 300, 0, 0
    layer, wanted = nn.Linear(128, 192, bias=False, device="meta"), (inputs @ weight.T, gradient @ weight)
    try:
        weight, inputs, gradient = (tensor.to(device, dtype) for tensor in (weight, inputs, gradient))
        layer.weight = _frozen(weight)
        outputs = LAYERS[name](layer)(inputs.requires_grad_())
        found = outputs.detach().cpu(), torch.autograd.grad(outputs, inputs, gradient)[0].cpu()
    except torch.OutOfMemoryError:
        return None  # another program has the GPU, which says nothing of its kernels
    except (ImportError, RuntimeError, TypeError) as error:
        return str(error).strip().partition("\n")[0][:200]
    errors = [float((a - b).float().norm() / b.float().norm()) for a, b in zip(found, wanted, strict=True)]
    return None if all(error < _MOST_KERNEL_ERROR for error in errors) else "its products come out wrong"
