"""Each op of the case table (cases/cases.h) in PyTorch."""

import torch
import torch.nn.functional as F

from models import ncrelu

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "ncrelu": ncrelu,
    "silu": F.silu,
    "hard_swish": F.hardswish,
    "gelu": F.gelu,
}


class Case:
    def __init__(self, text):
        self.op, *words = text.split()
        self.words = dict(word.partition("=")[::2] for word in words)

    def has(self, flag):
        return flag in self.words

    def numbers(self, name, default=()):
        return [int(n) for n in self.words[name].split(",") if n] if self.has(name) else list(default)

    def pair(self, name, default):
        return (self.numbers(name, default) * 2)[:2]

    def real(self, name, default=0.0):
        return float(self.words.get(name, default))

    @property
    def axis(self):
        return self.numbers("axes")[0]

    @property
    def window(self):
        return {name: self.pair(name, [default]) for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))}

    @property
    def reduction(self):
        return "none" if self.has("unreduced") else "sum" if self.has("summed") else "mean"

    @property
    def pool(self):
        kernel = self.pair("kernel", [])
        return kernel, self.pair("stride", kernel), self.pair("padding", [0])


def im2col(c, x):
    kernel, window = c.pair("kernel", []), c.window
    reach = [d * (k - 1) + 1 for k, d in zip(kernel, window["dilation"], strict=True)]
    out = [(x.shape[i - 2] + 2 * window["padding"][i] - reach[i]) // window["stride"][i] + 1 for i in (0, 1)]
    return F.unfold(x, kernel, **window).reshape(*x.shape[:-2], *kernel, *out)


def col2im(c, columns):
    return F.fold(columns.flatten(-2).flatten(-4, -2), c.numbers("x")[-2:], c.pair("kernel", []), **c.window)


def involution(c, x, kernels, bias):
    groups = c.numbers("groups", [1])[0]
    patches = im2col(c, x).flatten(2, 3).unflatten(1, (groups, -1))
    y = (patches * kernels.unflatten(1, (groups, 1, -1))).sum(3).flatten(1, 2)
    return y if bias is None else y + bias.view(-1, 1, 1)


def dirac_weight(weight, alpha, beta, parts):
    out, channels, *kernel = weight.shape
    identity = torch.nn.init.dirac_(weight.new_empty(out, channels // parts, *kernel)).repeat(1, parts, 1, 1)
    return alpha.view(-1, 1, 1, 1) * identity + beta.view(-1, 1, 1, 1) * F.normalize(weight, dim=(1, 2, 3))


def affine_act(c, x, residual, norm):
    mean, variance, weight, bias = (t if t is None else t.view(-1, *[1] * (x.dim() - 2)) for t in norm)
    u = (x - mean) / (variance + c.real("p", 1e-5)).sqrt()
    u = u if weight is None else u * weight + bias
    return activate(c, u if residual is None else u + residual)


def activate(c, u):
    if c.has("leaky_relu"):
        return F.leaky_relu(u, c.real("slope", 0.01))
    return next((ACTIVATIONS[word](u) for word in c.words if word in ACTIVATIONS), u)


def fresh_statistics(c, z):
    return [z.new_full([z.shape[1]], value) if c.has("running") else None for value in (0.125, 0.25)]


def moments(c, z):
    variance, mean = torch.var_mean(z, [0, *range(2, z.dim())], correction=0)
    if not c.has("running"):
        return z, mean, variance
    running = fresh_statistics(c, z)
    F.batch_norm(z.detach(), *running, training=True, momentum=c.real("q", 0.1))
    return z, mean, variance, *running, torch.tensor(8)


def batch_norm(c, x, norm):
    running = norm[:2] if c.has("eval") else fresh_statistics(c, x)
    y = F.batch_norm(x, *running, *norm[2:], not c.has("eval"), c.real("q", 0.1), c.real("p", 1e-5))
    return (y, None, None, *running) if c.has("running") else y


def layer_norm(c: Case, x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    return F.layer_norm(x.movedim(c.axis, -1), [x.shape[c.axis]], weight, bias, c.real("p", 1e-5)).movedim(-1, c.axis)


def conv(c, x, weight, bias, norm):
    x = affine_act(c, x, None, norm) if c.has("norm") else x
    z = F.conv2d(x, weight, bias, groups=x.shape[1] // weight.shape[1], **c.window)
    return moments(c, z) if c.has("measure") else z


def measured(c, z):
    return z + F.batch_norm(z, None, None, training=True, eps=1) if c.has("measure") else z


def expanded(c, x, weight, rows):
    e = F.conv2d(x.relu() if c.has("norm") else x, weight)
    u = F.batch_norm(e, None, None, rows[:, 0].clone(), rows[:, 1].clone(), training=True, eps=1)
    taps = rows[:, 2:].reshape(-1, 1, *c.pair("kernel", [1]))
    return measured(c, F.conv2d(activate(c, u), taps, groups=len(rows), **c.window))


def chain(c, x, y, gate, norm):
    mean, variance, weight, bias = norm
    plain, gate = Case("affine_act"), 1 if gate is None else gate
    u = x if mean is None else affine_act(plain, x, None, norm)
    if c.has("expanded"):
        return expanded(c, u, y, gate)
    if c.has("residual"):
        y = affine_act(plain, y, None, (bias, variance.sqrt(), mean, weight)) if c.has("shortcut") else y
        return activate(c, u * gate + y)
    v = activate(c, u) * (1 if c.has("scaled") else gate)
    if c.has("pool"):
        return v.mean((2, 3), c.has("keep"))
    z = v if y is None else F.conv2d(v, y, groups=v.shape[1] // y.shape[1], **c.window)
    if c.has("maximum"):
        z = F.max_pool2d(v, *c.pool, c.pair("dilation", [1]), c.has("ceil"))
    if c.has("scaled"):
        return F.batch_norm(z, None, None, gate, training=True, eps=1)
    return measured(c, z)


def dgmm(c, a, d):
    return a * (d[:, None] if c.has("left") else d)


def pad(c, x):
    return F.pad(x.transpose(c.axis, -1), c.numbers("size"), value=c.real("p")).transpose(c.axis, -1)


def pad_reflect(c, x):
    rows = x.transpose(c.axis, -1)
    padded = F.pad(rows.reshape(1, -1, rows.shape[-1]), c.numbers("size"), mode="reflect")
    return padded.reshape(*rows.shape[:-1], -1).transpose(c.axis, -1)


def conv_transpose(c, x, weight, bias):
    groups, extra = c.numbers("groups", [1])[0], c.pair("output_padding", [0])
    return F.conv_transpose2d(x, weight, bias, output_padding=extra, groups=groups, **c.window)


def interpolate(c, x):
    if c.has("nearest"):
        return F.interpolate(x, c.numbers("size"), mode="nearest")
    mode = "bicubic" if c.has("bicubic") else "bilinear"
    return F.interpolate(x, c.numbers("size"), mode=mode, align_corners=c.has("corners"))


def cross_entropy(c, x, y, weight):
    target, ignored = y if c.has("soft") else y.long(), c.numbers("size", [-100])[0]
    return F.cross_entropy(x, target, weight, ignore_index=ignored, reduction=c.reduction, label_smoothing=c.real("p"))


def call(c, inputs, our_output):
    """The outputs, in the order of the table. Dropout takes its mask from ours."""
    x, y, bias, *norm = inputs
    p, axes, keep, size = c.real("p"), c.numbers("axes"), c.has("keep"), c.numbers("size")
    special = {
        "scale": lambda: x * p,
        "add_scalar": lambda: x + p,
        "pow": lambda: x**p,
        "leaky_relu": lambda: F.leaky_relu(x, p),
        "clamp": lambda: x.clamp(p, c.real("q")),
        "hard_sigmoid": lambda: F.relu6(x + 3) / 6,  # F.hardsigmoid's gradient has 1/6 in f32, even for f64
        "dropout": lambda: x * (our_output != 0) / (1 - p),
        "cast": lambda: x.clone(),
        "sum_over": lambda: x.sum(axes, keep),
        "mean_over": lambda: x.mean(axes, keep),
        "max_over": lambda: x.amax(axes, keep),
        "argmax": lambda: x.argmax(c.axis, keep),
        "softmax": lambda: x.softmax(c.axis),
        "log_softmax": lambda: x.log_softmax(c.axis),
        "reshape": lambda: x.reshape(c.numbers("y")),
        "transpose": lambda: x.transpose(*axes),
        "permute": lambda: x.permute(axes),
        "broadcast_to": lambda: x.broadcast_to(c.numbers("y")),
        "slice": lambda: x.transpose(c.axis, 0)[slice(*size)].transpose(c.axis, 0),
        "concat": lambda: torch.cat([x, y, x], c.axis),
        "pad": lambda: pad(c, x),
        "linear": lambda: F.linear(x, y, bias),
        "dgmm": lambda: dgmm(c, x, y),
        "cdgmm": lambda: torch.view_as_real(dgmm(c, torch.view_as_complex(x), torch.view_as_complex(y))),
        "dirac_weight": lambda: dirac_weight(x, y, bias, *size),
        "pad_reflect": lambda: pad_reflect(c, x),
        "stack": lambda: torch.stack([x, y, x], c.axis),
        "squeeze": lambda: x.squeeze(c.axis),
        "unsqueeze": lambda: x.unsqueeze(c.axis),
        "flip": lambda: x.flip(axes),
        "where": lambda: torch.where(bias.bool(), x, y),
        "gather": lambda: x.gather(c.axis, y.long()),
        "index_select": lambda: x.index_select(c.axis, y.long()),
        "one_hot": lambda: F.one_hot(x.long(), size[0]),
        "cross_entropy": lambda: cross_entropy(c, x, y, bias),
        "l1_loss": lambda: F.l1_loss(x, y, reduction=c.reduction),
        "huber_loss": lambda: F.huber_loss(x, y, c.reduction, c.real("q", 1)),
        "mse_loss_with": lambda: F.mse_loss(x, y, reduction=c.reduction),
        "binary_cross_entropy_with": lambda: F.binary_cross_entropy(x, y, bias, reduction=c.reduction),
        "binary_cross_entropy_with_logits_with": lambda: F.binary_cross_entropy_with_logits(
            x, y, bias, reduction=c.reduction, pos_weight=norm[0]
        ),
        "conv_transpose2d": lambda: conv_transpose(c, x, y, bias),
        "interpolate": lambda: interpolate(c, x),
        "group_norm": lambda: F.group_norm(x, c.numbers("groups", [1])[0], y, bias, c.real("p", 1e-5)),
        "involution2d": lambda: involution(c, x, y, bias),
        "im2col": lambda: im2col(c, x),
        "col2im": lambda: col2im(c, x),
        "max_pool2d": lambda: F.max_pool2d(x, *c.pool, c.pair("dilation", [1]), c.has("ceil")),
        "avg_pool2d": lambda: F.avg_pool2d(x, *c.pool, c.has("ceil")),
        "adaptive_avg_pool2d": lambda: F.adaptive_avg_pool2d(x, size),
        "moments": lambda: moments(c, x),
        "affine_act": lambda: affine_act(c, x, y, norm),
        "batch_norm": lambda: batch_norm(c, x, norm),
        "chain": lambda: chain(c, x, y, bias, norm) * (1.5 if c.has("twice") else 1),
        "layer_norm": lambda: layer_norm(c, x, y, bias),
    } | dict.fromkeys(["conv2d", "conv2d_depthwise", "conv2d_fused"], lambda: conv(c, x, y, bias, norm))
    if c.op in special:
        outputs = special[c.op]()
    else:
        function = ACTIVATIONS.get(c.op) or getattr(F, c.op, None) or getattr(torch, c.op)
        outputs = function(x) if y is None else function(x, y)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]
