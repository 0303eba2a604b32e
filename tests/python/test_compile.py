"""What torch.compile is promised about the ops, and what it makes of them."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fusegrad.torch as ft
from cases import DEVICE, EACH_OP, EMPTY, LAYOUTS, MORE, Case, Comparison, laid_out


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        results = op(*args, **kwargs or {})
        if op.namespace == "fusegrad":
            self.calls.append((op, args, results if isinstance(results, tuple) else (results,)))
        return results


def calls_of(c: Case, layouts: list[str]) -> list[tuple[Any, tuple, Any]]:
    """The custom ops of forward and of backward, with their arguments and results."""
    inputs = laid_out(layouts, c.inputs())
    with Recorder() as recorder:
        y = c.ours(*inputs)
        torch.autograd.grad(y, inputs, LAYOUTS[layouts[-1]](torch.randn_like(y)))
    assert len(recorder.calls) == 2
    return recorder.calls


def on_meta(x: Any) -> Any:
    return torch.empty_strided(x.shape, x.stride(), device="meta") if isinstance(x, Tensor) else x


def geometry(x: Tensor) -> tuple:
    return x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


class Compile(Comparison):
    def tearDown(self) -> None:
        torch.compiler.reset()

    def test_opcheck(self) -> None:
        for c in EACH_OP:
            for op, args, _ in calls_of(c, ["channels last"]):
                with self.subTest(str(op)):
                    torch.library.opcheck(op, [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in args])

    def test_the_promised_strides_are_the_real_ones(self) -> None:
        mixtures = [[name] for name in LAYOUTS] + [["reversed", "channels last"], ["contiguous", "reversed"]]
        for c, layouts in itertools.product(EACH_OP + MORE + EMPTY, mixtures):
            with self.subTest(str(c), layouts=layouts):
                for op, args, results in calls_of(c, layouts):
                    promised = op(*map(on_meta, args))
                    promised = promised if isinstance(promised, tuple) else (promised,)
                    self.assertEqual(list(map(geometry, promised)), list(map(geometry, results)), op)

    def test_every_op_in_one_graph(self) -> None:
        def all_ops(inputs: list[list[Tensor]]) -> list[Tensor]:
            return [c.ours(*tensors) for c, tensors in zip(EACH_OP, inputs, strict=True)]

        inputs = [laid_out(["channels last"], c.inputs()) for c in EACH_OP]
        self.assert_same_training(all_ops, inputs, list(itertools.chain(*inputs)))

    def test_modules_under_autocast_at_changing_sizes(self) -> None:
        layers = ft.Conv2dDepthwise(8, 3, padding=1), ft.Involution2d(8, 8, 3, stride=2, groups=2)
        net = torch.nn.Sequential(*layers).to(DEVICE)
        for shape in [2, 8, 7, 9], [3, 8, 10, 6]:
            x = torch.randn(shape, device=DEVICE, requires_grad=True)
            run = torch.autocast(DEVICE, torch.bfloat16)(net)
            self.assert_same_training(lambda x, run=run: [run(x)], x, [x], backend="aot_eager", dynamic=True)

    def assert_same_training(self, function: Any, argument: Any, leaves: list[Tensor], **options: Any) -> None:
        got, expected = torch.compile(function, fullgraph=True, **options)(argument), function(argument)
        incoming = [torch.randn_like(y) for y in expected]
        for results in got, expected:
            results += torch.autograd.grad(results, leaves, incoming)
        for ours, reference in zip(got, expected, strict=True):
            self.assertEqual(ours.dtype, reference.dtype)
            self.assert_equal(ours, reference)
