"""The matrix product of compiled code on an AMD processor with AVX-512, which `products.cpp` implements.

Inductor would call MKL, which leaves half of such a processor unused. oneDNN's set-up costs as much as a small product.
"""

import subprocess
from pathlib import Path

import torch
from torch import Tensor

from offline_rl.nets.linear import prefers_onednn

SOURCE = Path(__file__).with_suffix(".cpp")
DECLARATION = "AOTITorchError aoti_torch_cpu_product(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*)"

_library = torch.library.Library("offline_rl", "DEF")
_library.define("product(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("product", torch.bmm, "CompositeExplicitAutograd")
product = torch.ops.offline_rl.product.default


def suits_product(left: Tensor, right: Tensor) -> bool:
    return prefers_onednn() and left.is_cpu and left.dtype == torch.float32 and bool(left.numel() * right.numel())


def compile_product(compiler: str, threads: int, path: Path) -> None:
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-fPIC", "-fopenmp", f"-DTHREADS={threads}"]
    subprocess.run([compiler, *flags, "-c", SOURCE, "-o", path], check=True)
