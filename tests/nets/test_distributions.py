import math

import pytest
import torch

from offline_rl.nets.distributions import squashed_log_density, squashed_sample


def test_log_densities_stay_finite_on_the_bounds():
    mean = torch.tensor([[30.0, -30.0]])
    log_std = torch.zeros(1, 2)
    action, log_density = squashed_sample(mean, log_std, torch.zeros(1, 2))
    assert action.tolist() == [[1, -1]]
    assert log_density.item() == pytest.approx(2 * (60 - math.log(4) - 0.5 * math.log(2 * math.pi)))
    assert squashed_log_density(mean, log_std, action).isfinite().all()
