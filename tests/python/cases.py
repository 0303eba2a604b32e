"""A table of calls of fusegrad.torch, each beside the same thing in PyTorch's own ops."""

import itertools
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusegrad.torch as ft

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
UNEVEN = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
needs_gpu = unittest.skipUnless(DEVICE == "cuda", "it needs a GPU")


def conv2d_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    return F.conv2d(x, weight, bias, groups=x.shape[-3], **window)


def im2col(x: Tensor, kernel_size: tuple[int, int], **window: Any) -> Tensor:
    out = F.conv2d(x.new_zeros(1, 1, *x.shape[-2:]), x.new_zeros(1, 1, *kernel_size), **window).shape[2:]
    return F.unfold(x, kernel_size, **window).reshape(*x.shape[:-2], *kernel_size, *out)


def col2im(columns: Tensor, output_size: tuple[int, int], **window: Any) -> Tensor:
    return F.fold(columns.flatten(-2).flatten(-4, -2), output_size, columns.shape[-4:-2], **window)


def involution2d(x: Tensor, kernels: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    patches = im2col(x, **window).flatten(2, 3)  # [N,C,taps,H',W']
    kernels = kernels.unflatten(1, (-1, patches.shape[2]))
    y = (patches * kernels.repeat_interleave(x.shape[1] // kernels.shape[1], 1)).sum(2)
    return y if bias is None else y + bias.view(-1, 1, 1)


def ncrelu(x: Tensor) -> Tensor:
    return torch.cat([x * (x >= 0), x * (x < 0)], 1)


def dgmm(a: Tensor, d: Tensor, side: str = "right") -> Tensor:
    return a @ d.diag() if side == "right" else d.diag() @ a


def cdgmm(a: Tensor, d: Tensor, side: str = "right") -> Tensor:
    return torch.view_as_real(dgmm(torch.complex(*a.unbind(-1)), torch.complex(*d.unbind(-1)), side))


def hadamard(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@dataclass
class Case:
    reference: Callable[..., Tensor]
    shapes: Sequence[Sequence[int]]
    options: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name} {self.shapes} {self.options}"

    @property
    def name(self) -> str:
        return self.reference.__name__

    def ours(self, *inputs: Tensor) -> Tensor:
        if self.name == "involution2d":
            return ft.involution2d(inputs[0], inputs[1], bias=inputs[2] if len(inputs) > 2 else None, **self.options)
        return getattr(ft, self.name)(*inputs, **self.options)

    def inputs(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in self.shapes]


def case(reference: Callable[..., Tensor], *shapes: Sequence[int], **options: Any) -> Case:
    return Case(reference, shapes, options)


# One of each op, small enough for finite differences.
EACH_OP = [
    case(conv2d_depthwise, [2, 2, 4, 5], [4, 1, 3, 2], [4], **UNEVEN),
    case(involution2d, [1, 4, 4, 3], [1, 12, 2, 5], [4], kernel_size=(3, 2), **UNEVEN),
    case(ncrelu, [2, 3, 2, 4]),
    case(dgmm, [3, 3], [3], side="left"),
    case(cdgmm, [3, 4, 2], [4, 2]),
    case(hadamard, [2, 3, 2, 4], [3, 1, 4]),
    case(im2col, [2, 2, 4, 3], kernel_size=(3, 2), **UNEVEN),
    case(col2im, [1, 2, 3, 2, 2, 5], output_size=(4, 3), **UNEVEN),
]
# Sizes that reach the tuned kernels; axes of one; and calls whose result could be a view of an input.
MORE = [
    case(conv2d_depthwise, [2, 32, 14, 14], [32, 1, 3, 3], padding=1),
    case(conv2d_depthwise, [2, 16, 15, 13], [16, 1, 7, 7], [16], stride=2, padding=3),
    case(conv2d_depthwise, [2, 1, 6, 5], [3, 1, 3, 3], [3]),
    case(conv2d_depthwise, [1, 1, 1, 1], [1, 1, 1, 1], [1]),
    case(conv2d_depthwise, [3, 5, 6], [3, 1, 3, 3]),
    case(involution2d, [2, 32, 14, 14], [2, 98, 14, 14], kernel_size=(7, 7), padding=3),
    case(involution2d, [2, 64, 9, 11], [2, 36, 5, 6], [64], kernel_size=(3, 3), stride=2, padding=1),
    case(involution2d, [1, 3, 1, 1], [1, 1, 1, 1], [3], kernel_size=(1, 1)),
    case(ncrelu, [4, 16, 9, 9]),
    case(ncrelu, [2, 1, 3, 4]),
    case(ncrelu, [2, 3, 1, 1]),
    case(ncrelu, [5, 3]),
    case(ncrelu, [2, 3, 2, 3, 4]),
    case(dgmm, [70, 64], [64]),
    case(dgmm, [1, 5], [1], side="left"),
    case(cdgmm, [64, 33, 2], [64, 2], side="left"),
    case(hadamard, [2, 16, 9, 9], [2, 16, 9, 9]),
    case(hadamard, [3, 1], [1, 4]),
    case(hadamard, [4], [2, 3, 1, 4]),
    case(hadamard, [], []),
    case(im2col, [2, 16, 9, 9], kernel_size=(3, 3), padding=1),
    case(im2col, [3, 4, 5], kernel_size=(1, 1)),
    case(col2im, [3, 1, 1, 4, 5], output_size=(4, 5)),
]
EMPTY = [
    case(conv2d_depthwise, [0, 2, 4, 5], [4, 1, 3, 2], [4]),
    case(involution2d, [0, 4, 4, 3], [0, 9, 2, 1], [4], kernel_size=(3, 3)),
    case(ncrelu, [0, 3, 2, 4]),
    case(ncrelu, [2, 0, 2, 4]),
    case(dgmm, [0, 3], [3]),
    case(dgmm, [0, 3], [0], side="left"),
    case(cdgmm, [0, 4, 2], [4, 2]),
    case(hadamard, [0, 3], [3]),
    case(im2col, [0, 2, 4, 3], kernel_size=(3, 2)),
    case(col2im, [0, 2, 3, 2, 2, 2], output_size=(4, 3)),
]


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def unaligned(x: Tensor) -> Tensor:
    """Channels-last, which the kernels read as it lies, but one element into its storage."""
    return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, LAYOUTS["channels last"](x).stride()).copy_(x)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels last": lambda x: permuted(x, [0, *range(2, x.dim()), 1]) if x.dim() > 1 else x,
    "reversed": lambda x: permuted(x, list(range(x.dim()))[::-1]),
    "sliced": lambda x: torch.stack([x, -x], -1)[..., 0],
    "broadcast": lambda x: x[:1].expand_as(x) if x.dim() else x,
    "unaligned": unaligned,
}


def laid_out(layouts: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Takes the layouts in turn."""
    return [LAYOUTS[name](x.detach()).requires_grad_() for name, x in zip(itertools.cycle(layouts), tensors)]


class Comparison(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(0)

    def assert_equal(self, got: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> None:
        """Within the type's tolerance of the largest value."""
        bound = TOLERANCES[dtype or got.dtype] * (expected.abs().max().item() if expected.numel() else 0)
        torch.testing.assert_close(got.cpu().double(), expected.cpu().double(), rtol=0, atol=bound)

    def compare(
        self, c: Case, inputs: list[Tensor], ours: Callable | None = None, layout: str = "contiguous"
    ) -> Tensor:
        """Holds the result and gradients to PyTorch's in float64 on the CPU. `layout` is the incoming gradient's."""
        exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
        y, expected = (ours or c.ours)(*inputs), c.reference(*exact, **c.options)
        self.assertEqual(y.device, inputs[0].device)
        self.assert_equal(y, expected)
        incoming = LAYOUTS[layout](torch.randn_like(y))
        wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
        gradients = torch.autograd.grad(y, [inputs[i] for i in wanted], incoming)
        references = torch.autograd.grad(expected, [exact[i] for i in wanted], incoming.cpu().double())
        for gradient, reference in zip(gradients, references, strict=True):
            self.assert_equal(gradient, reference, y.dtype)
        return y
