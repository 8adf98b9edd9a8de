"""sheeprl's current DreamerV3 at its smallest size: its own update and optimiser, on sequences from the arrays."""

import gymnasium as gym
import hydra
import numpy as np
import torch
from lightning import Fabric
from omegaconf import OmegaConf
from sheeprl.algos.dreamer_v3_5 import dreamer_v3_5 as dreamer
from sheeprl.utils.utils import dotdict
from turns import DEVICE, SEQUENCE_LENGTH, SEQUENCES, serve

arrays = np.load("continuous.npz")
names = {"state": "observation", "actions": "action", "rewards": "next/reward"}
names |= {"terminated": "next/terminated", "truncated": "next/truncated"}
data = {theirs: torch.from_numpy(arrays[ours]).float().to(DEVICE) for theirs, ours in names.items()}
data["is_first"] = torch.from_numpy(arrays["next/done"]).roll(1).float().to(DEVICE)
words = ["exp=dreamer_v3_5", "algo=dreamer_v3_5_1M", "algo.replay_context=0", "algo.compile.enabled=False"]
with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
    composed = hydra.compose("config", [*words, "algo.cnn_keys.encoder=[]", "algo.mlp_keys.encoder=[state]"])
config = dotdict(OmegaConf.to_container(composed, resolve=True))
fabric = Fabric(accelerator=DEVICE, devices=1)
space = gym.spaces.Dict({"state": gym.spaces.Box(-np.inf, np.inf, data["state"].shape[1:])})
actions = data["actions"].shape[1:]
*trained, slow_critic, _ = dreamer.build_agent(fabric, actions, True, config, space)
weights = [weight for network in trained for weight in network.parameters()]
optimiser = fabric.setup_optimizers(hydra.utils.instantiate(config.algo.optimizer, params=weights, _convert_="all"))
moments = dreamer.Moments(0.99, 1.0, 0.05, 0.95)


def update() -> None:
    rows = torch.randint(len(data["state"]) - SEQUENCE_LENGTH, (SEQUENCES,)) + torch.arange(SEQUENCE_LENGTH)[:, None]
    batch = {name: values[rows] for name, values in data.items()}
    dreamer.train(fabric, config, *trained, slow_critic, optimiser, moments, batch, None, actions)
    dreamer.update_target_critic(trained[2], slow_critic, 0.02)


serve(update)
