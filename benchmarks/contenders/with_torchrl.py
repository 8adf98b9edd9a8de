"""TorchRL's losses and replay buffer, with one backward pass and fused Adam. `compiled` compiles the whole update."""

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import CudaGraphModule, NormalParamExtractor, TensorDictModule
from torchrl.data import TensorDictReplayBuffer, TensorStorage
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import CQLLoss, IQLLoss, SoftUpdate
from turns import ALGORITHM, BATCH_SIZE, DEVICE, LAYERS, PROPOSALS, VARIANT, WIDTH, logged, serve

arrays = {tuple(key.split("/")): torch.from_numpy(values) for key, values in np.load("arrays.npz").items()}
data = TensorDict(arrays, [len(arrays["action",])]).to(DEVICE)
buffer = TensorDictReplayBuffer(storage=TensorStorage(data, device=DEVICE), batch_size=BATCH_SIZE)
states, actions = data["observation"].shape[1], data["action"].shape[1]


def mlp(inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[WIDTH] * LAYERS, activation_class=torch.nn.ReLU, device=DEVICE)


head = torch.nn.Sequential(mlp(states, 2 * actions), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(head, ["observation"], ["loc", "scale"]), ["loc", "scale"], distribution_class=TanhNormal
)
critic = ValueOperator(mlp(states + actions, 1), ["observation", "action"])
if ALGORITHM == "cql":
    loss = CQLLoss(actor, critic, loss_function="l2", target_entropy=-actions, min_q_weight=10, num_random=PROPOSALS)
    names = ["loss_qvalue", "loss_cql", "loss_actor", "loss_alpha"]
else:
    value = ValueOperator(mlp(states, 1), ["observation"])
    loss = IQLLoss(actor, critic, value, loss_function="l2", expectile=0.7, temperature=3)
    names = ["loss_qvalue", "loss_value", "loss_actor"]
loss.make_value_estimator(gamma=0.99)
targets = SoftUpdate(loss, tau=0.005)
weights = [weight for weight in loss.parameters() if weight.requires_grad]
optimiser = torch.optim.Adam(weights, 3e-4, fused=VARIANT != "unfused", capturable=DEVICE != "cpu")


def update(batch: TensorDict) -> TensorDict:
    losses = loss(batch).select(*names)
    sum(losses.values()).backward()
    optimiser.step()
    optimiser.zero_grad()
    targets.step()
    return losses.detach()


if VARIANT == "compiled":
    update = torch.compile(update)
    if DEVICE != "cpu":
        update = CudaGraphModule(update, warmup=4)
serve(logged(lambda: update(buffer.sample())))
