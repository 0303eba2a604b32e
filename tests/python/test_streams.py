"""The ops run on PyTorch's current stream, and so inside its CUDA graphs."""

import torch
from torch import Tensor

from cases import EACH_OP, MORE, Case, Comparison, needs_gpu

LONG_WAIT = 200_000_000  # cycles, about 0.1 s


def both_ways(c: Case, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = c.ours(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, y.detach())]


@needs_gpu
class Streams(Comparison):
    def assert_same_bits(self, got: list[Tensor], expected: list[Tensor]) -> None:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)

    def test_work_waits_its_turn_on_the_current_stream(self) -> None:
        """The inputs are written late, so a kernel on any other stream would read zeros."""
        for c in EACH_OP:
            with self.subTest(str(c)):
                values, stream = [x.detach() for x in c.inputs()], torch.cuda.Stream()
                inputs = [torch.zeros_like(x) for x in values]
                expected = both_ways(c, values)
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    both_ways(c, inputs)  # PyTorch's first allocation for a stream may wait
                    torch.cuda._sleep(LONG_WAIT)
                    for x, value in zip(inputs, values, strict=True):
                        x.copy_(value)
                    got = both_ways(c, inputs)
                self.assertFalse(stream.query(), "the host has waited")
                stream.synchronize()
                self.assert_same_bits(got, expected)

    def test_one_stream_does_not_wait_for_another(self) -> None:
        c, slow, quick = MORE[0], torch.cuda.Stream(), torch.cuda.Stream()
        inputs = c.inputs()
        for wait in 0, LONG_WAIT:
            torch.cuda.synchronize()
            with torch.cuda.stream(slow):
                torch.cuda._sleep(wait)
                late = both_ways(c, inputs)
            with torch.cuda.stream(quick):
                early = both_ways(c, inputs)
            quick.synchronize()
        self.assertFalse(slow.query())
        slow.synchronize()
        self.assert_same_bits(early, late)

    def test_cuda_graphs(self) -> None:
        for c in EACH_OP + MORE:
            with self.subTest(str(c)):
                inputs, graph = [x.detach() for x in c.inputs(torch.bfloat16)], torch.cuda.CUDAGraph()
                both_ways(c, inputs)
                with torch.cuda.graph(graph):
                    got = both_ways(c, inputs)
                for _ in range(2):
                    expected = both_ways(c, [x.normal_() for x in inputs])
                    graph.replay()
                    self.assert_same_bits(got, expected)
