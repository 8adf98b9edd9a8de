"""TorchRL's DreamerV3 losses, modules and optimiser, eager, put together as the tests' oracle is."""

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.objectives import SoftUpdate
from torchrl.trainers.algorithms import DreamerV3Optimizer
from turns import DEVICE, SEQUENCE_LENGTH, SEQUENCES, logged, serve

from offline_rl._settings.resolve import resolve
from tests.support.torchrl_dreamer import build

if DEVICE != "cpu":
    raise SystemExit("This contender runs only on a CPU. Add --skip 'TorchRL, eager'.")
arrays = {tuple(key.split("/")): torch.from_numpy(values) for key, values in np.load("continuous.npz").items()}
data = TensorDict(arrays, [len(arrays["action",])])
data["is_init"] = data["next", "done"].roll(1)
settings = resolve("dreamer", presets=["size1m"])
loss, _ = build(settings, data["observation"].shape[1], data["action"].shape[1], discrete=False)
optimiser = DreamerV3Optimizer([weight for weight in loss.parameters() if weight.requires_grad])
slow_critic = SoftUpdate(loss.value_loss, tau=0.02)
sizes = {"state": settings.latent_variables * settings.latent_classes, "belief": settings.recurrent_size}
starts = {name: torch.zeros(SEQUENCES, SEQUENCE_LENGTH, size) for name, size in sizes.items()}


def update() -> dict:
    rows = torch.randint(len(data) - SEQUENCE_LENGTH, (SEQUENCES, 1)) + torch.arange(SEQUENCE_LENGTH)
    losses = {key: value for key, value in loss(data[rows].update(starts)).items() if key.startswith("loss_")}
    sum(losses.values()).backward()
    optimiser.step()
    optimiser.zero_grad()
    slow_critic.step()
    return losses


serve(logged(update))
