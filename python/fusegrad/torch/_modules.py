"""Layers, with the tensor names of their twins in C, so that weights load either way."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ._functions import Pair, conv2d_depthwise, involution2d, pair, window
from ._ops import output_size


class Conv2dDepthwise(nn.Conv2d):
    """nn.Conv2d(channels, channels * multiplier, groups=channels), with its parameters and their initial values."""

    def __init__(
        self,
        channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        *,
        multiplier: int = 1,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window(stride, padding, dilation)
        pair("kernel_size", kernel_size)
        if multiplier < 1:
            raise ValueError(f"multiplier is {multiplier}, and must be at least 1")
        arguments = channels, channels * multiplier, kernel_size, stride, padding, dilation, channels, bias
        super().__init__(*arguments, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() >= 3 and x.shape[-3] != self.in_channels:  # the op would take it for another multiplier
            raise RuntimeError(f"Conv2dDepthwise: x is {list(x.shape)}, and must have {self.in_channels} channels")
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}, and must be 'zeros'; pad x with F.pad instead")
        return conv2d_depthwise(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


class Involution2d(nn.Module):
    """involution2d(map(x), span(relu(bn(reduce(pool(x)))))): a layer that makes its kernels from its own input.

    map, reduce and span are 1x1 convolutions. map exists only if out_channels differs, reduce makes
    out_channels / reduction channels, and only span has a bias. pool averages over the stride. The padding defaults
    to dilation * (kernel_size - 1) // 2, with which an odd kernel keeps the size. Whatever it is, the kernels are
    those of the pixels under the windows' centres.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair = 7,
        stride: Pair = 1,
        padding: Pair | None = None,
        dilation: Pair = 1,
        *,
        groups: int = 1,
        reduction: int = 1,
        bias: bool = True,
        momentum: float = 0.1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if groups < 1 or out_channels % groups:
            raise ValueError(f"{groups} groups do not divide the {out_channels} output channels")
        if not 1 <= reduction <= out_channels:
            raise ValueError(f"reduction is {reduction}, and must be from 1 to the {out_channels} output channels")
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.dilation, self.groups = pair("dilation", dilation), groups
        self._centre = [d * (k - 1) // 2 for k, d in zip(self.kernel_size, self.dilation, strict=True)]
        self.padding = self._centre if padding is None else pair("padding", padding, 0)
        reduced, where = out_channels // reduction, {"device": device, "dtype": dtype}
        self.map = None if in_channels == out_channels else nn.Conv2d(in_channels, out_channels, 1, bias=False, **where)
        self.reduce = nn.Conv2d(in_channels, reduced, 1, bias=False, **where)
        self.bn = nn.BatchNorm2d(reduced, momentum=momentum, **where)
        self.span = nn.Conv2d(reduced, groups * self.kernel_size[0] * self.kernel_size[1], 1, bias=bias, **where)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _pool(self, x: Tensor) -> Tensor:
        """Crops or pads x so that block o of `stride` pixels starts under the centre of window o, and averages."""
        out = output_size(x.shape[2:], self.kernel_size, self.stride + self.padding + self.dilation)
        if out[0] < 1 or out[1] < 1:
            raise RuntimeError(f"Involution2d: x is {list(x.shape)}, which is too small for {self.extra_repr()}")
        margins = []
        for i in 1, 0:
            size, first = x.shape[2 + i], self._centre[i] - self.padding[i]
            last = first + (out[i] - 1) * self.stride[i]
            margins += [-first, last + 1 - size if last >= size else min(last + self.stride[i] - size, 0)]
        if any(margin != 0 for margin in margins):
            x = F.pad(x, margins)
        return x if self.stride == [1, 1] else F.avg_pool2d(x, self.stride, ceil_mode=True)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise RuntimeError(f"Involution2d: x is {list(x.shape)}, and must be [N,C,H,W]")
        kernels = self.span(F.relu(self.bn(self.reduce(self._pool(x)))))
        mapped = x if self.map is None else self.map(x)
        return involution2d(mapped, kernels, self.kernel_size, None, self.stride, self.padding, self.dilation)
