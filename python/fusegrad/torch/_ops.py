"""torch.ops.fusegrad: each op's kernel, the shape and strides of its result, and its derivative.

An op's numbers travel as one list, `settings`. A window's are pairs: stride, padding, dilation, and then the kernel's
size or, for col2im, the image's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from .. import _core
from .._contexts import Contexts

Settings = list[int]
ops = torch.ops.fusegrad
_library = torch.library.Library("fusegrad", "DEF")

# ---- Calling the library ----


@functools.cache
def _contexts_of(device: torch.device, threads: int) -> Contexts:
    """Results and workspaces come from PyTorch's allocator, which knows about its streams and its CUDA graphs."""
    return Contexts(str(device), threads, functools.partial(torch.UntypedStorage, device=device))


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)  # which builds no Stream object


def _run(name: str, tensors: Sequence[Tensor | None], settings: Settings, wanted: int = -1) -> list[Any]:
    given = [x for x in tensors if x is not None]
    device, dtype = given[0].device, given[0].dtype
    for x in given:
        if x.device != device:
            raise RuntimeError(f"{name}: the tensors must be on one device, not on {device} and {x.device}")
        if x.dtype != dtype or dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            types = " and ".join(dict.fromkeys(str(x.dtype) for x in given))
            raise RuntimeError(f"{name}: needs tensors of one type, float16, bfloat16, float32 or float64, not {types}")
    call = name, [x if x is None else to_dlpack(x) for x in tensors], list(settings), wanted
    if device.type == "cpu":
        blocks = _contexts_of(device, torch.get_num_threads()).run(_core.run_builtin, 0, *call)
    else:
        with torch.cuda.device(device.index):
            blocks = _contexts_of(device, 1).run(_core.run_builtin, _current_stream(device.index), *call)
    return [b and torch.empty(0, dtype=dtype, device=device).set_(b[0], 0, b[1], b[2]) for b in blocks]


def _laid_like(y: Tensor, model: Tensor) -> Tensor:
    """y with the strides of empty_like(model), which is what torch.compile has been promised."""
    if y.stride() == model.stride():
        return y
    strides = torch.empty_like(model, device="meta").stride()
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(y.shape, y.stride(), strides, strict=True)):
        return y.as_strided_(y.shape, strides)
    return torch.empty_like(model).copy_(y)


def _without_forward_mode(name: str, function: Callable) -> Callable:
    """PyTorch would take a custom op's tangent to be zero. A kernel cannot see tangents, only that the mode is on."""

    def checked(*arguments: Any) -> Any:
        if getattr(forward_ad, "_current_level", -1) >= 0:
            raise NotImplementedError(f"{name} has no forward-mode derivative, so cannot run under jvp or dual_level")
        return function(*arguments)

    return checked


def _define(name: str, schema: str, kernel: Callable, fake: Callable, backward: Callable, setup: Callable) -> None:
    # The strides of a result depend on those of the inputs, so the compiler must not change them.
    fixed_strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _library.define(name + schema, tags=(fixed_strides, torch.Tag.pt2_compliant_tag))
    for device in "CPU", "CUDA":
        _library.impl(name, _without_forward_mode(name, kernel), device)
    torch.library.register_fake(f"fusegrad::{name}", _without_forward_mode(name, fake), lib=_library)
    torch.library.register_autograd(f"fusegrad::{name}", backward, setup_context=setup, lib=_library)


# ---- Shapes and strides of results. The library checks the arguments when it runs. ----


def _empty(x: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """order lists the axes from the slowest in memory to the fastest."""
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _channels_last(x: Tensor, shape: Sequence[int]) -> Tensor:
    return _empty(x, shape, [0, *range(2, len(shape)), 1])


def _check_rank(name: str, what: str, x: Tensor, *ranks: int) -> None:
    if x.dim() not in ranks:
        raise RuntimeError(f"{name}: {what} is {list(x.shape)}, and must have {' or '.join(map(str, ranks))} axes")


def output_size(image: Sequence[int], kernel: Sequence[int], settings: Settings) -> list[int]:
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    return [(image[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1)]


def _fake_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    _check_rank("conv2d_depthwise", "x", x, 4)
    _check_rank("conv2d_depthwise", "weight", weight, 4)
    return _channels_last(x, [x.shape[0], weight.shape[0], *output_size(x.shape[2:], weight.shape[2:], settings)])


def _fake_involution(x: Tensor, kernels: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    _check_rank("involution2d", "x", x, 4)
    return _channels_last(x, [*x.shape[:2], *output_size(x.shape[2:], settings[6:], settings)])


def _fake_dgmm(a: Tensor, d: Tensor, settings: Settings) -> Tensor:
    return a.new_empty(a.shape)


def _whole_operand(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor | None:
    return a if a.shape == shape else b if b.shape == shape else None


def _fake_hadamard(a: Tensor, b: Tensor, settings: Settings) -> Tensor:
    shape = torch.broadcast_shapes(a.shape, b.shape)
    model = _whole_operand(a, b, shape)
    return a.new_empty(shape) if model is None else torch.empty_like(model)


def _hadamard(a: Tensor, b: Tensor, settings: Settings) -> Tensor:
    (y,) = _run("hadamard", (a, b), settings)
    model = _whole_operand(a, b, y.shape)
    return y if model is None else _laid_like(y, model)


def _fake_im2col(x: Tensor, settings: Settings) -> Tensor:
    _check_rank("im2col", "x", x, 4)
    shape = [*x.shape[:2], *settings[6:], *output_size(x.shape[2:], settings[6:], settings)]
    return _empty(x, shape, [0, 4, 5, 2, 3, 1])


def _fake_col2im(columns: Tensor, settings: Settings) -> Tensor:
    _check_rank("col2im", "columns", columns, 6)
    return _channels_last(columns, [*columns.shape[:2], *settings[6:]])


def _fake_ncrelu(x: Tensor) -> Tensor:
    _check_rank("ncrelu", "x", x, *range(2, 9))
    shape = [x.shape[0], 2 * x.shape[1], *x.shape[2:]]
    return x.new_empty(shape) if x.is_contiguous() else _channels_last(x, shape)


# ---- Ops that are linear in each of two tensors, and may add a bias ----


def _define_bilinear(name: str, tensors: str, fake: Callable, kernel: Callable | None = None) -> None:
    """Also defines name_backward, which gives an empty tensor for each gradient that is not wanted."""
    count = tensors.count(",") + 1
    no_bias = [None] * (count - 2)

    def forward(*arguments: Any) -> Tensor:
        return _run(name, arguments[:-1], arguments[-1])[0]

    def gradients(grad: Tensor, a: Tensor, b: Tensor, settings: Settings, wanted: list[bool]) -> tuple[Tensor, ...]:
        da, db, *d_bias = _run(name, (grad, a, b), settings, sum(want << i for i, want in enumerate(wanted)))
        results = da if da is None else _laid_like(da, a), db if db is None else _laid_like(db, b), *d_bias
        return tuple(grad.new_empty(0) if y is None else y for y in results)

    def fake_gradients(grad: Tensor, a: Tensor, b: Tensor, settings: Settings, wanted: list[bool]) -> tuple:
        results = [torch.empty_like(a), torch.empty_like(b), *(grad.new_empty(grad.shape[1]) for _ in no_bias)]
        return tuple(y if want else grad.new_empty(0) for y, want in zip(results, wanted, strict=True))

    def wanted_gradients(grad: Tensor, a: Tensor, b: Tensor, settings: Settings, wanted: list[bool]) -> list:
        results = getattr(ops, f"{name}_backward").default(grad, a, b, settings, wanted)
        return [y if want else None for y, want in zip(results, wanted, strict=True)]

    def setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.settings = inputs[-1]

    def backward(ctx: Any, grad: Tensor) -> tuple:
        a, b = ctx.saved_tensors
        return *wanted_gradients(grad, a, b, ctx.settings, list(ctx.needs_input_grad[:count])), None

    def setup_second(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.settings, ctx.wanted = inputs[3:]

    def second(ctx: Any, *given: Tensor) -> tuple:
        """Backward's results, dotted with their gradients u, v and w, are grad . (op(u, b) + op(a, v) + w)."""
        grad, a, b = ctx.saved_tensors
        u, v, *w = (g if want else None for g, want in zip(given, ctx.wanted, strict=True))
        d_grad = None
        if ctx.needs_input_grad[0]:
            op = getattr(ops, name).default
            terms = [op(p, q, *no_bias, ctx.settings) for p, q in ((u, b), (a, v)) if p is not None and q is not None]
            terms += [bias.view(-1, 1, 1).expand_as(grad) for bias in w if bias is not None]
            d_grad = functools.reduce(torch.add, terms) if terms else None
        wanted = [ctx.needs_input_grad[1] and v is not None, ctx.needs_input_grad[2] and u is not None]
        factors = a if u is None else u, b if v is None else v
        da, db, *_ = wanted_gradients(grad, *factors, ctx.settings, wanted + [False] * len(w))
        return d_grad, da, db, None, None

    _define(name, f"({tensors}, SymInt[] settings) -> Tensor", kernel or forward, fake, backward, setup)
    schema = f"(Tensor grad, Tensor a, Tensor b, SymInt[] settings, bool[] wanted) -> ({', '.join(['Tensor'] * count)})"
    _define(f"{name}_backward", schema, gradients, fake_gradients, second, setup_second)


_define_bilinear("conv2d_depthwise", "Tensor x, Tensor weight, Tensor? bias", _fake_depthwise)
_define_bilinear("involution2d", "Tensor x, Tensor kernels, Tensor? bias", _fake_involution)
_define_bilinear("dgmm", "Tensor a, Tensor d", _fake_dgmm)
_define_bilinear("cdgmm", "Tensor a, Tensor d", _fake_dgmm)
_define_bilinear("hadamard", "Tensor a, Tensor b", _fake_hadamard, _hadamard)

# ---- im2col and col2im, each the other's derivative ----


def _define_unfolding(name: str, fake: Callable, adjoint: str) -> None:
    def forward(x: Tensor, settings: Settings) -> Tensor:
        return _run(name, (x,), settings)[0]

    def setup(ctx: Any, inputs: tuple, output: Tensor) -> None:
        x, settings = inputs
        ctx.settings = [*settings[:6], *x.shape[2:4]]  # the image's size, or in columns the kernel's

    def backward(ctx: Any, grad: Tensor) -> tuple:
        return getattr(ops, adjoint).default(grad, ctx.settings), None

    _define(name, "(Tensor x, SymInt[] settings) -> Tensor", forward, fake, backward, setup)


_define_unfolding("im2col", _fake_im2col, "col2im")
_define_unfolding("col2im", _fake_col2im, "im2col")

# ---- NCReLU ----


def _save_signs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[-1])


def _split_by_signs(ctx: Any, grad: Tensor) -> tuple:
    (x,) = ctx.saved_tensors
    return torch.cat([torch.where(x < 0, 0, grad), torch.where(x >= 0, 0, grad)], 1), None


_define(
    "ncrelu",
    "(Tensor x) -> Tensor",
    lambda x: _run("ncrelu", (x,), [])[0],
    _fake_ncrelu,
    lambda ctx, grad: ops.ncrelu_backward.default(grad, *ctx.saved_tensors),
    _save_signs,
)
_define(
    "ncrelu_backward",
    "(Tensor grad, Tensor x) -> Tensor",
    lambda grad, x: _laid_like(_run("ncrelu", (grad, x), [], 1)[0], x),
    lambda grad, x: torch.empty_like(x),
    _split_by_signs,
    _save_signs,
)
