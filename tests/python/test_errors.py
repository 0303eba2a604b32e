"""Wrong inputs become exceptions that name the cause, and the next call works."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

import fusegrad.torch as ft
from cases import DEVICE, EACH_OP, Comparison, needs_gpu


def ones(*shape: int) -> Tensor:
    return torch.ones(shape, device=DEVICE)


class Errors(Comparison):
    def assert_refused(self, kind: type[Exception], calls: dict[str, Callable[[], object]]) -> None:
        for message, call in calls.items():
            with self.subTest(message):
                self.assertRaisesRegex(kind, message, call)
                self.compare(EACH_OP[0], EACH_OP[0].inputs())

    def test_shapes(self) -> None:
        x, weight = ones(1, 4, 5, 5), ones(4, 1, 3, 3)
        calls = {
            r"weight.*\[3,1,3,3\]": lambda: ft.conv2d_depthwise(x, ones(3, 1, 3, 3)),
            r"bias.*\[5\]": lambda: ft.conv2d_depthwise(x, weight, ones(5)),
            r"conv2d_depthwise: x.*\[5,5\]": lambda: ft.conv2d_depthwise(ones(5, 5), weight),
            r"conv2d_depthwise: .*2x2": lambda: ft.conv2d_depthwise(ones(1, 4, 2, 2), weight, stride=2),
            r"conv2d_depthwise: .*\[1,0,5,5\]": lambda: ft.conv2d_depthwise(ones(1, 0, 5, 5), ones(0, 1, 3, 3)),
            r"im2col: .*0": lambda: ft.im2col(ones(1, 4, 0, 5), 3),
            r"3 groups do not divide the 4 channels": lambda: ft.involution2d(x, ones(1, 27, 3, 3), 3),
            r"\[1,9,5,5\], and must be \[1,9,3,3\]": lambda: ft.involution2d(x, ones(1, 9, 5, 5), 3),
            r"ncrelu: .*\[3\]": lambda: ft.ncrelu(ones(3)),
            r"dgmm: .*\[2,3\]": lambda: ft.dgmm(ones(2, 3), ones(2)),
            r"cdgmm: .*\[2,3,4\]": lambda: ft.cdgmm(ones(2, 3, 4), ones(3, 4)),
            r"\[2,3\].*\[4\]": lambda: ft.hadamard(ones(2, 3), ones(4)),
            r"8 dimensions, not 9": lambda: ft.ncrelu(ones(*[1] * 9)),
            r"col2im: .*\[1,4,3,3,2,2\]": lambda: ft.col2im(ones(1, 4, 3, 3, 2, 2), 9),
            r"\[1, 4, 5, 5\], and must have 8 channels": lambda: ft.Conv2dDepthwise(8, 3, device=DEVICE)(x),
            r"too small for kernel_size=\[7, 7\]": lambda: ft.Involution2d(4, 4, 7, padding=0, device=DEVICE)(x),
            r"grad is \[2,2\]": lambda: torch.ops.fusegrad.ncrelu_backward(ones(2, 2), ones(2, 2)),
        }
        self.assert_refused(RuntimeError, calls)

    def test_types(self) -> None:
        calls = {
            "torch.int64": lambda: ft.ncrelu(ones(2, 2).long()),
            "torch.complex64": lambda: ft.dgmm(ones(2, 2).cfloat(), ones(2)),
            "float32 and torch.float64": lambda: ft.conv2d_depthwise(ones(1, 1, 3, 3), ones(1, 1, 3, 3).double()),
        }
        self.assert_refused(RuntimeError, calls)
        self.assert_refused(NotImplementedError, {"Sparse": lambda: ft.ncrelu(ones(2, 2).to_sparse())})

    def test_settings(self) -> None:
        x, circular = ones(1, 4, 5, 5), ft.Conv2dDepthwise(4, 3, padding=1, device=DEVICE)
        circular.padding_mode = "circular"
        calls = {
            "padding_mode is 'circular'": lambda: circular(x),
            "kernel_size is 0": lambda: ft.Conv2dDepthwise(4, 0),
            "multiplier is 0": lambda: ft.Conv2dDepthwise(4, 3, multiplier=0),
            "stride is 1.5": lambda: ft.im2col(x, 3, stride=1.5),  # type: ignore[arg-type]
            "stride is None": lambda: ft.im2col(x, 3, stride=None),  # type: ignore[arg-type]
            "stride is 0": lambda: ft.im2col(x, 3, stride=0),
            "padding is -1": lambda: ft.im2col(x, 3, padding=-1),
            "padding is 'same'": lambda: ft.im2col(x, 3, padding="same"),  # type: ignore[arg-type]
            r"kernel_size is \(3, 3, 3\)": lambda: ft.im2col(x, (3, 3, 3)),
            "side is 'up'": lambda: ft.dgmm(ones(2, 2), ones(2), "up"),  # type: ignore[arg-type]
            "4294967297 is out of range": lambda: ft.im2col(x, 3, stride=2**32 + 1),
            "takes 8 settings": lambda: torch.ops.fusegrad.im2col(x, [1]),
            "3 groups do not divide the 8": lambda: ft.Involution2d(8, 8, groups=3),
        }
        self.assert_refused(ValueError, calls)

    def test_forward_mode_is_an_error_and_not_a_zero(self) -> None:
        x = ones(2, 2)

        def with_duals() -> None:
            with forward_ad.dual_level():
                ft.hadamard(forward_ad.make_dual(x, x), x)

        calls = {
            "hadamard has no forward-mode": with_duals,
            # PyTorch 2.4 refuses this one itself.
            "ncrelu has no forward-mode|functorch": lambda: torch.func.jvp(ft.ncrelu, (x,), (x,)),
        }
        self.assert_refused(RuntimeError, calls)

    def test_out_of_memory_is_pytorchs_own_error(self) -> None:
        column = ones(1, 1).expand(2**25, 1)
        self.assert_refused(RuntimeError, {"allocate": lambda: ft.hadamard(column, column.T)})

    @needs_gpu
    def test_two_devices(self) -> None:
        self.assert_refused(RuntimeError, {"cuda:0 and cpu": lambda: ft.dgmm(ones(2, 2), torch.ones(2))})
