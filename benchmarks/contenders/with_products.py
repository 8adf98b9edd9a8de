"""The core's rate of matrix multiplication, in GFLOP: large products through torch's faster library."""

import torch
from turns import serve

from offline_rl.nets.linear import _product

SIDE = 512
left, right = torch.randn(2, 1, SIDE, SIDE)


def multiply() -> float:
    _product(left, right)
    return 2 * SIDE**3 / 1e9


serve(multiply)
