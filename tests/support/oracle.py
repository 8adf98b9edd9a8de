"""TorchRL's losses over plain torch copies of our networks, in float64."""

import contextlib

import torch
from torch import nn
from torchrl.modules import ValueOperator
from torchrl.objectives import SoftUpdate

from offline_rl._core.batch import as_tensordict
from offline_rl._core.random import Stream
from offline_rl._settings.registry import BUILT_IN, SETTINGS, find_algorithm
from offline_rl._settings.resolve import resolve
from offline_rl._settings.schema import OfflineSettings
from offline_rl._train.building import build_algorithm, form_for
from offline_rl._train.updater import Updater, add_part
from offline_rl.algorithms import CriticAlgorithm
from offline_rl.nets import Spaces

# No two sizes are equal, so that a transposed or broadcast dimension cannot pass.
ROWS = 9
STATES = 5
ACTIONS = 3
WIDTH = 16
PROPOSALS = 4
DISCOUNT = 0.9

# Each algorithm, with whether its actions are discrete.
FORMS = [
    (name, discrete)
    for name in BUILT_IN
    for discrete in (False, True)
    if ("discrete" if discrete else "continuous") in form_for(find_algorithm(name).algorithm, discrete).actions
]
OFFLINE = [form for form in FORMS if issubclass(SETTINGS[form[0]], OfflineSettings)]
STATEFUL = ("dt", "fql", "idql", "gcbc", "gciql", "dreamer", "efficientzero")
# MOBILE's critics learn from rows that it makes itself, so it takes no sampler.
WITH_CRITIC = [
    form for form in FORMS if issubclass(find_algorithm(form[0]).algorithm, CriticAlgorithm) and form[0] != "mobile"
]


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def random(seed=0):
    return Stream(seed).at(0)


def drawn_noise(algorithm, batch, seed=0):
    with in_float64():
        return algorithm.draw_noise(batch, random(seed))


def next_normal_draws(count):
    """The action noise that TorchRL will draw next. [count, ROWS, ACTIONS]."""
    torch.manual_seed(3)
    draws = torch.stack([torch.randn(ROWS, ACTIONS, dtype=torch.float64) for _ in range(count)])
    torch.manual_seed(3)
    return draws


def backward(algorithm, batch, noise):
    """Leaves the gradients of all the losses, and returns the metrics."""
    parts = algorithm.losses(batch, noise)
    metrics = {}
    for part in [parts] if isinstance(parts, tuple) else parts:
        total = add_part(metrics, part)
        if total is not None:
            total.backward()
    return metrics


def updater_of(algorithm):
    """A function that makes one update, from its number and a batch."""
    with in_float64():
        updater = Updater(algorithm, Stream(0))

    def update(number, batch, *sampled):
        with in_float64():
            return updater(number, rows_of(batch), *sampled)

    update.updater = updater
    return update


def rows_of(batch):
    return dict(batch.flatten_keys(".").items())


def build(name, discrete=False, spaces=None, **overrides):
    """An algorithm whose weights are far from their start, and whose targets differ from its critics."""
    values = {"hidden_width": WIDTH, "discount": DISCOUNT, "cql.proposals": PROPOSALS, "calql.proposals": PROPOSALS}
    if "discount" not in find_algorithm(name).settings_class.model_fields:
        del values["discount"]
    spaces = spaces or Spaces(STATES, ACTIONS, discrete)
    algorithm = build_algorithm(find_algorithm(name).algorithm, resolve(name, values | overrides), spaces).double()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in algorithm.parameters():
            if weight.dim():
                weight += 0.1 * torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
    return algorithm


def batches(rows=ROWS, discrete=False, states=STATES):
    """The same terminated, truncated and ordinary rows, in our form and in TorchRL's."""
    generator = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(rows, *shape, generator=generator, dtype=torch.float64)

    terminated = torch.arange(rows)[:, None] % 3 == 0
    done = torch.arange(rows)[:, None] % 3 < 2
    shared = {
        "observation": normal(states),
        "action": 0.9 * normal(ACTIONS).tanh(),
        "next.reward": normal(1),
        "next.observation": normal(states),
        "next.terminated": terminated,
    }
    if discrete:
        shared["action"] = shared["action"].argmax(dim=1)
    ours = shared | {"next.discount": DISCOUNT * (~terminated).double(), "next.has_action": ~done}
    ours |= {"next.action": normal(ACTIONS).tanh(), "return_to_go": 0.3 * normal(1)}
    return as_tensordict(ours), as_tensordict(shared | {"next.done": done})


def tensors_of(mlp):
    """Weight, bias, weight, bias and so on."""
    return [tensor for layer in mlp.layers for tensor in (layer.weight, layer.bias)]


def norms_of(mlp):
    return [(layer.gain, layer.offset) for layer in mlp.layers if layer.normalise]


def as_linear_layers(tensors, member):
    """One member's weights, or their gradients, laid out as `nn.Linear` has them."""
    layers = []
    for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
        layers += [weight[member].T, bias[member].flatten()]
    layers[-2] = layers[-2].T  # The last layer is stored transposed.
    return layers


class Plain(nn.Module):
    """One member of a stacked network, rebuilt from torch's own layers."""

    def __init__(self, mlp, member=0):
        super().__init__()
        tensors = as_linear_layers(tensors_of(mlp), member)
        self.layers = nn.ModuleList()
        for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
            self.layers.append(nn.Linear(weight.shape[1], weight.shape[0], dtype=weight.dtype))
            self.layers[-1].load_state_dict({"weight": weight, "bias": bias})
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, dtype=torch.float64) for _ in norms_of(mlp))
        for norm, (gain, offset) in zip(self.norms, norms_of(mlp), strict=True):
            norm.load_state_dict({"weight": gain[member, 0], "bias": offset[member, 0]})

    def forward(self, *inputs):
        hidden = torch.cat(inputs, dim=-1)
        for index, layer in enumerate(self.layers[:-1]):
            hidden = self.norms[index](layer(hidden).relu()) if self.norms else layer(hidden).relu()
        return self.layers[-1](hidden)


class PlainTanh(Plain):
    def forward(self, observation):
        return super().forward(observation).tanh()


class PlainGaussian(Plain):
    def forward(self, observation):
        mean, log_std = super().forward(observation).chunk(2, dim=-1)
        return mean, (log_std - 1).clamp(-20, 2).exp()


def prepared(loss):
    """TorchRL keeps its discount in float32, and wants to be told that targets are updated."""
    loss.make_value_estimator(gamma=DISCOUNT)
    loss.value_estimator.gamma = torch.tensor(DISCOUNT, dtype=torch.float64)
    SoftUpdate(loss, tau=0.005)
    return loss


def critic_modules(algorithm):
    members = range(algorithm.critics.members)
    return [ValueOperator(Plain(algorithm.critics.body, member), ["observation", "action"]) for member in members]


def layers_of(parameters):
    """A TorchRL loss's parameters for one `Plain` network, in our order."""
    by_name = {key[-2:]: value for key, value in parameters.items(True, True) if "layers" in key}
    return [by_name[str(layer), kind] for layer in range(len(by_name) // 2) for kind in ("weight", "bias")]


def stacked(tensors):
    members = (as_linear_layers(tensors, member) for member in range(len(tensors[0])))
    return [torch.stack(layers) for layers in zip(*members, strict=True)]


def copy_weights(mlp, parameters):
    ours = stacked(tensors_of(mlp)) if len(mlp.layers[0].weight) > 1 else as_linear_layers(tensors_of(mlp), 0)
    for theirs, value in zip(layers_of(parameters), ours, strict=True):
        theirs.data.copy_(value)


def copy_targets(algorithm, loss):
    copy_weights(algorithm.target_critics.body, loss.target_qvalue_network_params)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-10)


def assert_same_losses(ours, theirs, **names):
    """`names` has TorchRL's name for each of our losses. This also leaves the gradients of those in its networks."""
    sum(theirs[key] for key in names.values()).backward()
    assert_same({name: ours[name] for name in names}, {name: theirs[key].detach() for name, key in names.items()})


def assert_gradients_of(loss, mlp, plain_members):
    """The gradients left in `mlp` are those that the loss has in its `Plain` copies."""
    for member, plain in enumerate(plain_members):
        ours = as_linear_layers([tensor.grad for tensor in tensors_of(mlp)], member)
        ours += [tensor.grad[member, 0] for pair in norms_of(mlp) for tensor in pair]
        assert_same(ours, list(torch.autograd.grad(loss, list(plain.parameters()), retain_graph=True)))


def assert_same_gradients(mlp, parameters):
    gradients = [tensor.grad for tensor in tensors_of(mlp)]
    assert all(gradient.abs().max() > 0 for gradient in gradients)
    ours = stacked(gradients) if len(mlp.layers[0].weight) > 1 else as_linear_layers(gradients, 0)
    assert_same(ours, [tensor.grad for tensor in layers_of(parameters)])


def reached_by(loss, algorithm):
    """The top-level parts of the algorithm that the loss sends a gradient to."""
    named = {name: weight for name, weight in algorithm.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {name.split(".")[0] for name, g in zip(named, gradients, strict=True) if g is not None and g.any()}
