"""TorchRL's own TD3+BC loss and networks, on this project's data, loop and sweeps.

offline-rl train torchrl_td3bc.py:TorchRLTD3BC --dataset builtin/hopper/medium-v0 --preset quick
"""

from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import TD3BCLoss

from offline_rl.algorithms import ActorSettings, CriticSettings, OfflineSettings, TorchRLAlgorithm


class TorchRLSettings(CriticSettings, ActorSettings, OfflineSettings):
    alpha: float = 2.5
    """Weight of Q against the cloning term."""


class TorchRLTD3BC(TorchRLAlgorithm):
    settings: TorchRLSettings

    def build(self) -> tuple[TD3BCLoss, TensorDictModule]:
        settings = self.settings
        states = self.spaces.observation_size
        actions = self.spaces.action_size

        def mlp(inputs: int, outputs: int, layers: int) -> MLP:
            return MLP(inputs, outputs, num_cells=[settings.hidden_width] * layers, activation_class=nn.ReLU)

        network = nn.Sequential(mlp(states, actions, settings.actor_layers), nn.Tanh())
        actor = TensorDictModule(network, in_keys=["observation"], out_keys=["action"])
        critic = ValueOperator(mlp(states + actions, 1, settings.critic_layers), in_keys=["observation", "action"])
        return TD3BCLoss(actor, critic, bounds=(-1, 1), alpha=settings.alpha, loss_function="l2"), actor
