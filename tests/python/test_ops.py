"""The values and derivatives of fusegrad.torch's ops."""

import itertools

import torch
from torch.autograd import gradcheck, gradgradcheck

import fusegrad.torch as ft
from cases import DEVICE, EACH_OP, EMPTY, LAYOUTS, MORE, TOLERANCES, Comparison, dgmm, laid_out


class Ops(Comparison):
    def test_values(self) -> None:
        for c, dtype in itertools.product(EACH_OP + MORE, TOLERANCES):
            with self.subTest(str(c), dtype=dtype):
                self.assertEqual(self.compare(c, c.inputs(dtype)).dtype, dtype)

    def test_empty_inputs(self) -> None:
        for c in EMPTY:
            with self.subTest(str(c)):
                self.compare(c, c.inputs())

    def test_strided_inputs_and_gradients(self) -> None:
        for c, layout, dtype in itertools.product(EACH_OP + MORE, LAYOUTS, (torch.float32, torch.bfloat16)):
            with self.subTest(str(c), layout=layout, dtype=dtype):
                self.compare(c, laid_out([layout], c.inputs(dtype)), layout=layout)

    def test_the_result_keeps_the_memory_format(self) -> None:
        for c, memory_format in itertools.product(EACH_OP, (torch.contiguous_format, torch.channels_last)):
            x, *others = c.inputs()
            if x.dim() == 4 and c.name != "im2col":
                with self.subTest(str(c), memory_format=memory_format):
                    y = c.ours(x.contiguous(memory_format=memory_format), *others)
                    self.assertTrue(y.is_contiguous(memory_format=memory_format))

    def test_a_slice_keeps_the_memory_format(self) -> None:
        for c, memory_format in itertools.product(EACH_OP[:3], (torch.contiguous_format, torch.channels_last)):
            x, *others = c.inputs()
            with self.subTest(str(c), memory_format=memory_format):
                half = torch.cat([x, x], 2).contiguous(memory_format=memory_format).chunk(2, 2)[1]
                self.assertTrue(c.ours(half, *others).is_contiguous(memory_format=memory_format))

    def test_hadamard_promotes_like_a_product(self) -> None:
        kinds = itertools.product(([], [3]), (torch.bfloat16, torch.float32, torch.float64))
        for a, b in itertools.product([torch.randn(s, dtype=t, device=DEVICE) for s, t in kinds], repeat=2):
            self.assertEqual(ft.hadamard(a, b).dtype, (a * b).dtype, (a, b))

    def test_each_gradient_alone(self) -> None:
        for c in EACH_OP:
            for wanted in range(len(c.shapes)):
                with self.subTest(str(c), wanted=wanted):
                    self.compare(c, [x.requires_grad_(i == wanted) for i, x in enumerate(c.inputs())])

    def test_gradcheck(self) -> None:
        for c in EACH_OP:
            with self.subTest(str(c)):
                gradcheck(c.ours, c.inputs(torch.float64))
                gradgradcheck(c.ours, c.inputs(torch.float64), fast_mode=True)

    def test_autocast(self) -> None:
        for c, lower in itertools.product(EACH_OP, (torch.bfloat16, torch.float16)):
            ours = torch.autocast(DEVICE, lower)(c.ours)
            with self.subTest(str(c), lower=lower):
                rounded = [x.float() for x in c.inputs(lower)]
                is_product = c.name in ("conv2d_depthwise", "involution2d")
                self.assertEqual(self.compare(c, rounded, ours).dtype, lower if is_product else torch.float32)
                self.assertEqual(ours(*c.inputs(torch.float64)).dtype, torch.float64)
                mixed = [rounded[0].to(lower), *rounded[1:]]  # an activation beside parameters
                self.assertEqual(ours(*mixed).dtype, lower if is_product or len(mixed) == 1 else torch.float32)

    def test_complex_tensors(self) -> None:
        a, d = (torch.randn(s, dtype=torch.complex128, device=DEVICE, requires_grad=True) for s in ([3, 4], [4]))
        torch.testing.assert_close(ft.cdgmm(a.conj(), d), dgmm(a.conj(), d))
        torch.testing.assert_close(ft.hadamard(a.conj().imag, d.real), -a.imag * d.real)  # a lazily negated view
        gradcheck(ft.cdgmm, (a, d))

    def test_ncrelu_at_zero_and_nan(self) -> None:
        x = torch.tensor([[0, torch.nan]], device=DEVICE, requires_grad=True)
        y = ft.ncrelu(x)
        torch.testing.assert_close(y, x.repeat(1, 2), equal_nan=True)
        y.backward(torch.tensor([[1.0, 2, 3, 4]], device=DEVICE))
        self.assertEqual(x.grad[0, 0], 1)

    def test_inference_mode(self) -> None:
        for c in EACH_OP:
            inputs = c.inputs()
            with self.subTest(str(c)):
                self.assertTrue(torch.equal(torch.inference_mode()(c.ours)(*inputs), c.ours(*inputs)))
