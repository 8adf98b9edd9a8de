import pytest
import torch

from tests.support.emulated_gpu import EmulatedGpu


@pytest.fixture
def emulated_gpu():
    with EmulatedGpu().plugged_in() as emulated:
        yield emulated


@pytest.fixture
def gpu(request):
    """The machine's own, or else an emulated one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("emulated_gpu")
