"""TorchRL's losses and replay buffer, with one backward pass and fused Adam. `compiled` compiles the whole update."""

import itertools

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, NormalParamExtractor, TensorDictModule
from torchrl import objectives
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from torchrl.modules import (
    MLP,
    FlowMatchingPolicy,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from turns import ALGORITHM, BATCH_SIZE, CRITICS, DEVICE, KIND, LAYERS, NAME, PROPOSALS, VARIANT, WIDTH, logged, serve

arrays = {tuple(key.split("/")): torch.from_numpy(values) for key, values in np.load(f"{KIND}.npz").items()}
data = TensorDict(arrays, [len(arrays["action",])]).exclude("episode", ("next", "truncated")).to(DEVICE)
buffer = TensorDictReplayBuffer(storage=TensorStorage(data, device=DEVICE), batch_size=BATCH_SIZE)
states = data["observation"].shape[1]
actions = data["action"].shape[1] if KIND == "continuous" else int(data["action"].max()) + 1


def mlp(inputs: int, outputs: int, activation: type = torch.nn.ReLU, normalised: bool = False) -> MLP:
    norms = {"norm_class": torch.nn.LayerNorm, "norm_kwargs": {"normalized_shape": WIDTH}} if normalised else {}
    return MLP(inputs, outputs, num_cells=[WIDTH] * LAYERS, activation_class=activation, device=DEVICE, **norms)


def head(outputs: int, keys: list[str], *last: torch.nn.Module) -> TensorDictModule:
    return TensorDictModule(torch.nn.Sequential(mlp(states, outputs), *last), ["observation"], keys)


gaussian = ProbabilisticActor(
    head(2 * actions, ["loc", "scale"], NormalParamExtractor()), ["loc", "scale"], distribution_class=TanhNormal
)
categorical = ProbabilisticActor(
    head(actions, ["logits"]), ["logits"], distribution_class=torch.distributions.Categorical
)
plain = head(actions, ["action"], torch.nn.Tanh())
greedy = QValueActor(mlp(states, actions), action_space="categorical")
critic = ValueOperator(mlp(states + actions, 1), ["observation", "action"])
value = head(1, ["state_value"])
squared = {"loss_function": "l2"}
discrete = {"action_space": "categorical"}
soft = squared | {"target_entropy": -actions}
implicit = squared | {"expectile": 0.7, "temperature": 3}
loss = {
    "cql": lambda: objectives.CQLLoss(gaussian, critic, min_q_weight=10, num_random=PROPOSALS, **soft),
    "iql": lambda: objectives.IQLLoss(gaussian, critic, value, **implicit),
    "bc": lambda: objectives.BCLoss(plain, loss_function="l2"),
    "td3bc": lambda: objectives.TD3BCLoss(plain, critic, bounds=(-1, 1), **squared),
    "sac": lambda: objectives.SACLoss(gaussian, critic, **soft),
    "sacn": lambda: objectives.SACLoss(gaussian, critic, num_qvalue_nets=CRITICS, **soft),
    "fql": lambda: objectives.FQLLoss(
        FlowMatchingPolicy(mlp(states + actions + 1, actions, torch.nn.GELU), actions),
        OneStepPolicy(mlp(states + actions, actions, torch.nn.GELU), actions),
        ValueOperator(mlp(states + actions, 1, torch.nn.GELU, normalised=True), ["observation", "action"]),
    ),
    "dqn": lambda: objectives.DQNLoss(greedy, loss_function="smooth_l1", double_dqn=True, **discrete),
    "discrete-cql": lambda: objectives.DiscreteCQLLoss(greedy, loss_function="smooth_l1", **discrete),
    "discrete-iql": lambda: objectives.DiscreteIQLLoss(
        categorical, head(actions, ["state_action_value"]), value, **implicit, **discrete
    ),
    "discrete-bc": lambda: objectives.BCLoss(head(actions, ["action"]), loss_function="cross_entropy"),
}[NAME]()
names = ["loss", "loss_bc", "loss_qvalue", "loss_cql", "loss_value", "loss_actor", "loss_alpha", "loss_flow"]
if ALGORITHM != "bc":
    loss.make_value_estimator(gamma=0.99)
    targets = objectives.SoftUpdate(loss, tau=0.005)
weights = [weight for weight in loss.parameters() if weight.requires_grad]
optimiser = torch.optim.Adam(weights, 3e-4, fused=VARIANT != "unfused", capturable=DEVICE != "cpu")
delayed = itertools.cycle([True, False])


def update(batch: TensorDict) -> TensorDict:
    critics_only = ALGORITHM == "td3bc" and next(delayed)
    losses = (
        TensorDict(loss_qvalue=loss.qvalue_loss(batch)[0]) if critics_only else loss(batch).select(*names, strict=False)
    )
    sum(losses.values()).backward()
    optimiser.step()
    optimiser.zero_grad()
    if ALGORITHM != "bc" and not critics_only:
        targets.step()
    return losses.detach()


if VARIANT == "compiled":
    update = torch.compile(update)
    if DEVICE != "cpu":
        update = CudaGraphModule(update, warmup=4)
serve(logged(lambda: update(buffer.sample())))
