"""The ops with PyTorch's manners: its arguments, autocast, type promotion, and contiguous in, contiguous out."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._ops import ops

Pair = int | Sequence[int]
Side = Literal["right", "left"]


def _is_size(value: Any, least: int) -> bool:
    """Tracers give a size as a SymInt or a tensor, and NumPy has integers of its own."""
    return (isinstance(value, int) or hasattr(value, "__index__")) and value >= least


def pair(name: str, value: Pair, least: int = 1) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value, value]
    if len(values) != 2 or not _is_size(values[0], least) or not _is_size(values[1], least):
        raise ValueError(f"{name} is {value!r}, and must be one integer or two, of at least {least}")
    return values


def window(stride: Pair, padding: Pair, dilation: Pair) -> list[int]:
    return pair("stride", stride) + pair("padding", padding, 0) + pair("dilation", dilation)


def _autocast(x: Tensor, *others: Tensor | None) -> list[Any]:
    """As for PyTorch's convolutions: to the lower precision, from any floating-point type but float64."""
    device = x.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return [x, *others]
    lower = torch.get_autocast_dtype(device)
    casts = torch.float32, torch.float16, torch.bfloat16
    return [t.to(lower) if t is not None and t.dtype in casts else t for t in (x, *others)]


def _promoted(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype == b.dtype:
        return a, b
    dtype = torch.promote_types(a.dtype, b.dtype)
    if a.is_floating_point() and b.is_floating_point() and (a.dim() == 0) != (b.dim() == 0):
        dtype = a.dtype if a.dim() else b.dtype  # a scalar does not widen a tensor
    return a.to(dtype), b.to(dtype)


def _in_format_of(x: Tensor, y: Tensor) -> Tensor:
    """y is channels-last, and stays so only if x is that, or a slice of that."""
    return y if not x.is_contiguous() and 0 < x.stride(1) < x.stride(-1) else y.contiguous()


def _side(side: Side) -> list[int]:
    if side not in ("right", "left"):
        raise ValueError(f"side is {side!r}, and must be 'right' or 'left'")
    return [int(side == "left")]


def conv2d_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """F.conv2d with groups=C, for x [N,C,H,W] (or without N) and weight [C*multiplier,1,kh,kw]."""
    if x.dim() == 3:
        return conv2d_depthwise(x[None], weight, bias, stride, padding, dilation)[0]
    y = ops.conv2d_depthwise.default(*_autocast(x, weight, bias), window(stride, padding, dilation))
    return _in_format_of(x, y)


def involution2d(
    x: Tensor,
    kernels: Tensor,
    kernel_size: Pair,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    """A depthwise convolution of x [N,C,H,W] whose kernels [N,groups*kh*kw,H',W'] are another at each output pixel.

    Each group of C/groups adjacent channels shares one kernel. bias is [C].
    """
    settings = window(stride, padding, dilation) + pair("kernel_size", kernel_size)
    return _in_format_of(x, ops.involution2d.default(*_autocast(x, kernels, bias), settings))


def ncrelu(x: Tensor) -> Tensor:
    """[N,C,...] to [N,2C,...]: max(x, 0), then min(x, 0). At 0 the gradient takes the first half."""
    return _in_format_of(x, ops.ncrelu.default(x))


def dgmm(a: Tensor, d: Tensor, side: Side = "right") -> Tensor:
    """a @ diag(d) for a [M,N] and d [N], or on the left diag(d) @ a for d [M]."""
    return ops.dgmm.default(*_promoted(a, d), _side(side))


def cdgmm(a: Tensor, d: Tensor, side: Side = "right") -> Tensor:
    """dgmm for complex tensors, or for real ones that hold (re, im) in a last axis of 2."""
    a, d = _promoted(a, d)
    if not a.is_complex():
        return ops.cdgmm.default(a, d, _side(side))
    return torch.view_as_complex(
        cdgmm(torch.view_as_real(a.resolve_conj()), torch.view_as_real(d.resolve_conj()), side)
    )


def hadamard(a: Tensor, b: Tensor) -> Tensor:
    """a * b, with broadcasting. Backward gives both gradients in one pass."""
    return ops.hadamard.default(*_promoted(a, b), [])


def im2col(x: Tensor, kernel_size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Tensor:
    """F.unfold with the axes kept apart: [N,C,H,W] to [N,C,kh,kw,H',W'], or both without N."""
    if x.dim() == 3:
        return im2col(x[None], kernel_size, stride, padding, dilation)[0]
    return _in_format_of(x, ops.im2col.default(x, window(stride, padding, dilation) + pair("kernel_size", kernel_size)))


def col2im(columns: Tensor, output_size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Tensor:
    """F.fold, the adjoint of im2col: sums [N,C,kh,kw,H',W'] into [N,C,*output_size], or both without N."""
    if columns.dim() == 5:
        return col2im(columns[None], output_size, stride, padding, dilation)[0]
    settings = window(stride, padding, dilation) + pair("output_size", output_size)
    return _in_format_of(columns, ops.col2im.default(columns, settings))
