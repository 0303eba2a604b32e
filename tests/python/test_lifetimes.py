"""Who holds memory, and for how long; and calls from several threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fusegrad.torch as ft
from cases import DEVICE, EACH_OP, MORE, Case, Comparison, needs_gpu


class Lifetimes(Comparison):
    def test_nothing_is_held_after_a_call(self) -> None:
        for c in EACH_OP:
            inputs = c.inputs()
            y = c.ours(*inputs)
            gradients = torch.autograd.grad(y, inputs, torch.ones_like(y))
            storages = [StorageWeakRef(x.untyped_storage()) for x in (*inputs, y, *gradients)]
            del inputs, y, gradients
            self.assertTrue(all(storage.expired() for storage in storages), c)

    def test_nothing_is_held_after_an_error(self) -> None:
        a = torch.ones(2, 3, device=DEVICE)
        storage = StorageWeakRef(a.untyped_storage())
        with contextlib.suppress(RuntimeError):
            ft.dgmm(a, a)
        del a
        self.assertTrue(storage.expired())

    def test_results_own_their_memory(self) -> None:
        for c in EACH_OP + MORE:
            inputs = c.inputs()
            y = c.ours(*inputs)
            incoming = torch.ones_like(y)
            tensors = [*inputs, incoming, y, *torch.autograd.grad(y, inputs, incoming)]
            self.assertEqual(len({x.untyped_storage().data_ptr() for x in tensors}), len(tensors), c)

    def test_a_result_may_be_changed_in_place(self) -> None:
        a = torch.randn(3, 4, device=DEVICE, requires_grad=True)
        ft.hadamard(a, a).mul_(3).sum().backward()
        self.assert_equal(a.grad, 6 * a)

    def test_an_input_that_was_changed_is_noticed(self) -> None:
        a = torch.ones(3, device=DEVICE, requires_grad=True).clone()
        y = ft.hadamard(a, a).sum()
        a.add_(1)
        self.assertRaisesRegex(RuntimeError, "inplace", y.backward)

    def test_threads(self) -> None:
        cases = [next(c for c in MORE if c.name == name) for name in ("conv2d_depthwise", "involution2d", "im2col")]
        together = threading.Barrier(len(cases))

        def repeat(c: Case, inputs: list[torch.Tensor]) -> bool:
            expected = c.ours(*inputs)
            together.wait(60)
            return all(torch.equal(c.ours(*inputs), expected) for _ in range(100))

        with ThreadPoolExecutor(len(cases)) as pool:
            self.assertTrue(all(pool.map(repeat, cases, [c.inputs() for c in cases])))

    @needs_gpu
    def test_workspaces_go_back_to_pytorch(self) -> None:
        for c in MORE:
            inputs = c.inputs()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(c.ours(*inputs).sum(), inputs)
            self.assertEqual(torch.cuda.memory_allocated(), before, c)
