"""time_step.py, with fusegrad.torch's involution in place of the unfolded one. It takes the same options."""

from torch import Tensor

import fusegrad.torch
import models
import time_step


def involution(x: Tensor, kernels: Tensor, k: int, stride: int = 1) -> Tensor:
    return fusegrad.torch.involution2d(x, kernels, k, stride=stride, padding=k // 2)


if __name__ == "__main__":
    models.involution = involution
    time_step.main()
