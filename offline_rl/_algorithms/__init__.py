"""One file for each algorithm: losses, networks, update. None knows a file, a logger or an environment."""

import torch

from offline_rl._algorithms.base import Algorithm
from offline_rl._algorithms.bc import BC
from offline_rl._algorithms.calql import CalQL
from offline_rl._algorithms.cql import CQL
from offline_rl._algorithms.discrete_cql import DiscreteCQL
from offline_rl._algorithms.dqn import DQN
from offline_rl._algorithms.iql import IQL
from offline_rl._algorithms.rebrac import ReBRAC
from offline_rl._algorithms.sac import SAC
from offline_rl._algorithms.td3bc import TD3BC
from offline_rl._config.settings import Settings
from offline_rl._nets.encoder import Shapes

ALGORITHMS: dict[str, type[Algorithm]] = {
    "cql": CQL,
    "iql": IQL,
    "bc": BC,
    "td3bc": TD3BC,
    "rebrac": ReBRAC,
    "calql": CalQL,
    "sac": SAC,
    "dqn": DQN,
}


def build(settings: Settings, shapes: Shapes, generator: torch.Generator) -> Algorithm:
    kind: type[Algorithm] = ALGORITHMS[settings.algorithm]
    if kind is CQL and shapes.discrete:
        kind = DiscreteCQL
    return kind(settings, shapes, generator)
