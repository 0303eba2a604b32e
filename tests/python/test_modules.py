"""Conv2dDepthwise and Involution2d."""

import copy
import itertools
import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fusegrad.torch as ft
from cases import DEVICE, Comparison, involution2d

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench" / "peer"))
import models  # noqa: E402


class Modules(Comparison):
    def compare_modules(self, ours: nn.Module, peer: nn.Module, shape: list[int]) -> None:
        ours.to(DEVICE, torch.float64).load_state_dict(peer.double().state_dict())
        x = torch.randn(shape, dtype=torch.float64)
        got, expected = ours(x.to(DEVICE)), peer(x)
        self.assert_equal(got, expected)
        for y in got, expected:
            y.sin().sum().backward()
        for name, parameter in peer.named_parameters():
            self.assert_equal(ours.get_parameter(name).grad, parameter.grad)

    def test_depthwise_is_a_grouped_convolution(self) -> None:
        window = (3, 2), (2, 1), 1, (1, 2)
        self.compare_modules(ft.Conv2dDepthwise(3, *window, multiplier=2), nn.Conv2d(3, 6, *window, 3), [2, 3, 7, 8])

    def test_involution_is_rednets(self) -> None:
        for kernel, stride in (7, 1), (3, 2):
            ours = ft.Involution2d(32, 32, kernel, stride, groups=2, reduction=4)
            self.compare_modules(ours, models.Involution(32, kernel, stride), [2, 32, 7, 10])

    def test_kernels_come_from_under_the_windows_centres(self) -> None:
        x = torch.randn(2, 3, 9, 8, dtype=torch.float64, device=DEVICE)
        for padding, dilation in itertools.product((0, 1, 4), (1, 2)):
            with self.subTest(padding=padding, dilation=dilation):
                window = {"kernel_size": (3, 3), "padding": padding, "dilation": dilation}
                layer = ft.Involution2d(3, 4, **window, groups=2, device=DEVICE, dtype=x.dtype)  # type: ignore[arg-type]
                centres = F.pad(x, [padding] * 4)[..., dilation:-dilation, dilation:-dilation]
                kernels = layer.span(layer.bn(layer.reduce(centres)).relu())
                self.assert_equal(layer(x), involution2d(layer.get_submodule("map")(x), kernels, **window))

    def test_any_stride_and_padding_fit(self) -> None:
        for size, kernel, stride, padding in itertools.product((7, 8), (2, 3), (2, 3), (None, 0, 3)):
            layer = ft.Involution2d(2, 2, kernel, stride, padding, device=DEVICE)
            x = torch.randn(2, 2, size, 9, device=DEVICE)
            self.assertEqual(
                layer(x).shape, F.conv2d(x, x.new_ones(2, 2, kernel, kernel), None, stride, layer.padding).shape
            )

    def test_copies_and_pickles(self) -> None:
        net = nn.Sequential(ft.Conv2dDepthwise(4, 3), ft.Involution2d(4, 6, 3)).to(DEVICE)
        x = torch.randn(2, 4, 6, 6, device=DEVICE)
        for twin in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
            self.assertTrue(torch.equal(twin(x), net(x)))
