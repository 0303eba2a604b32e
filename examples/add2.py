"""Trains through the op of add2.cu from PyTorch or from TensorFlow. With the package installed:

    nvcc -std=c++17 -shared -Xcompiler -fPIC examples/add2.cu $(python -m fusegrad) -o libadd2.so
    python examples/add2.py torch libadd2.so [cuda]
    python examples/add2.py tensorflow libadd2.so

Without nvcc, build it with: c++ -std=c++17 -shared -fPIC -x c++ examples/add2.cu $(python -m fusegrad) -o libadd2.so
Both fit y = x * w + b, whose sum is add2's, to a line with w = 3 and b = -1.
"""

import sys
from collections.abc import Callable
from typing import Any

import fusegrad

STEPS, RATE = 200, 0.1


def load(library: str) -> fusegrad.Op:
    return fusegrad.Op(library, "add2_function", inputs=2)


def with_torch(library: str, device: str = "cpu") -> tuple[float, float]:
    import torch

    op = load(library)

    def stream_of(x: torch.Tensor) -> int | None:
        return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else None

    class Add2(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(a, b)
            return torch.from_dlpack(op.forward(a.detach(), b.detach(), stream=stream_of(a)))

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
            tensors = [x.detach() for x in (grad, *ctx.saved_tensors)]
            return tuple(map(torch.from_dlpack, op.backward(*tensors, stream=stream_of(grad))))

    x = torch.linspace(-1, 1, 64, device=device)
    w, b = (torch.zeros((), device=device, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([w, b], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (Add2.apply(x * w, b.expand(64)) - (3 * x - 1)).square().mean().backward()
        optimizer.step()
    return w.item(), b.item()


def tensorflow_add2(op: fusegrad.Op) -> Callable:
    import tensorflow as tf

    dlpack = tf.experimental.dlpack

    def to_tf(result: Any) -> tf.Tensor:
        return dlpack.from_dlpack(result.__dlpack__())

    @tf.custom_gradient
    def add2(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def gradient(grad: tf.Tensor) -> list[tf.Tensor]:
            return [to_tf(d) for d in op.backward(*map(dlpack.to_dlpack, (grad, a, b)))]

        return to_tf(op.forward(dlpack.to_dlpack(a), dlpack.to_dlpack(b))), gradient

    return add2


def with_tensorflow(library: str) -> tuple[float, float]:
    import tensorflow as tf

    add2 = tensorflow_add2(load(library))
    x = tf.linspace(-1.0, 1.0, 64)
    w, b = tf.Variable(0.0), tf.Variable(0.0)
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(add2(x * w, tf.broadcast_to(b, [64])) - (3 * x - 1)))
        for variable, gradient in zip((w, b), tape.gradient(loss, (w, b)), strict=True):
            variable.assign_sub(RATE * gradient)
    return float(w), float(b)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("torch", "tensorflow"):
        sys.exit(__doc__)
    slope, intercept = with_torch(*sys.argv[2:]) if sys.argv[1] == "torch" else with_tensorflow(sys.argv[2])
    print(f"{sys.argv[1]}: w = {slope:.4f}, b = {intercept:.4f}")
    sys.exit(0 if abs(slope - 3) < 1e-3 and abs(intercept + 1) < 1e-3 else 1)
