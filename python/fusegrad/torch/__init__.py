"""fusegrad's fused ops for PyTorch, on the CPU and on CUDA. docs/interop.md is the manual."""

from ._functions import cdgmm, col2im, conv2d_depthwise, dgmm, hadamard, im2col, involution2d, ncrelu
from ._modules import Conv2dDepthwise, Involution2d

__all__ = [
    "Conv2dDepthwise",
    "Involution2d",
    "cdgmm",
    "col2im",
    "conv2d_depthwise",
    "dgmm",
    "hadamard",
    "im2col",
    "involution2d",
    "ncrelu",
]
