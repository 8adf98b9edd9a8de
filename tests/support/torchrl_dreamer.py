"""TorchRL's DreamerV3, set to the current algorithm, for vector observations. The speed benchmark uses it too."""

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import distributions, nn
from torchrl import objectives
from torchrl.data import Composite, Unbounded
from torchrl.envs.model_based.dreamer import DreamerEnv
from torchrl.modules import DreamerV3MLP, RSSMPosteriorV3, RSSMPriorV3, RSSMRolloutV3, WorldModelWrapper
from torchrl.modules.functional import symexp, symlog
from torchrl.modules.models.model_based import _default_bins, two_hot_decode

STATE = ["state", "belief"]
NEXT = [("next", "state"), ("next", "belief")]


class Then(nn.Module):
    def __init__(self, network, after=lambda outputs: outputs, before=lambda inputs: inputs):
        super().__init__()
        self.network = network
        self.after = after
        self.before = before

    def forward(self, *inputs):
        return self.after(self.network(*map(self.before, inputs)))


class Policy(TensorDictModuleBase):
    in_keys = STATE
    out_keys = ("action",)

    def __init__(self, network, discrete):
        super().__init__()
        self.network = network
        self.discrete = discrete

    def get_dist(self, data):
        outputs = self.network(data["state"], data["belief"])
        if self.discrete:
            return distributions.OneHotCategorical(logits=outputs, validate_args=False)
        mean, spread = outputs.chunk(2, dim=-1)
        normal = distributions.Normal(mean.tanh(), 0.9 * (spread + 2).sigmoid() + 0.1, validate_args=False)
        return distributions.Independent(normal, 1)

    @torch.no_grad()
    def forward(self, data):
        dist = self.get_dist(data)
        if not self.discrete:
            return data.set("action", dist.mean + dist.stddev * torch.randn(dist.mean.shape))
        choice = (torch.rand(*data.shape, 1) > dist.probs.cumsum(dim=-1)[..., :-1]).sum(dim=-1)
        return data.set("action", nn.functional.one_hot(choice, dist.probs.shape[-1]).float())


def build(settings, observations, actions, discrete):
    """The loss, and its networks by name. `settings` are ours."""
    width = settings.hidden_width
    layers = settings.hidden_layers
    recurrent = settings.recurrent_size
    latent = settings.latent_variables * settings.latent_classes
    bins = _default_bins(settings.bins)
    shared = {"hidden_dim": width, "rnn_hidden_dim": recurrent, "unimix": 0.01}
    shared |= {"num_categoricals": settings.latent_variables, "num_classes": settings.latent_classes}
    outputs = {"decoder": observations, "critic": settings.bins, "policy": actions * (1 if discrete else 2)}
    nets = {name: DreamerV3MLP(latent + recurrent, size, layers, width) for name, size in outputs.items()}
    nets |= {
        "reward": DreamerV3MLP(latent + recurrent, settings.bins, 1, width, outscale=0),
        "continuation": DreamerV3MLP(latent + recurrent, 1, 1, width),
        "encoder": DreamerV3MLP(observations, None, layers, width),
        "prior": RSSMPriorV3(action_dim=actions, recurrent_model="block_gru", prior_num_layers=2, **shared),
        "posterior": RSSMPosteriorV3(obs_embed_dim=width, use_rms_norm=True, **shared),
    }

    def mean(logits):
        return two_hot_decode(logits, bins)[..., None]

    model = TensorDictSequential(
        TensorDictModule(
            Then(nets["encoder"], before=symlog), [("next", "observation")], [("next", "encoded_latents")]
        ),
        RSSMRolloutV3(
            TensorDictModule(nets["prior"], [*STATE, "action"], [("next", "prior_logits"), *NEXT]),
            TensorDictModule(
                nets["posterior"], [NEXT[1], ("next", "encoded_latents")], [("next", "posterior_logits"), NEXT[0]]
            ),
        ),
        TensorDictModule(Then(nets["decoder"], symexp), NEXT, [("next", "decoded")]),
        TensorDictModule(nets["reward"], NEXT, [("next", "reward_logits")]),
        TensorDictModule(nets["continuation"], NEXT, [("next", "continue_pred")]),
    )
    of_model = objectives.DreamerV3ModelLoss(
        model,
        kl_mode="separate",
        unimix=0.01,
        free_bits=settings.free_nats,
        lambda_continue=1,
        continue_target_scale=settings.discount,
        num_reward_bins=settings.bins,
        detach_output=False,
    )
    of_model.set_keys(pixels="observation", reco_pixels="decoded")

    imagined = WorldModelWrapper(
        TensorDictModule(nets["prior"], [*STATE, "action"], ["_", *STATE]),
        TensorDictModule(Then(nets["reward"], mean), STATE, ["reward"]),
    )
    environment = DreamerEnv(imagined, (latent,), (recurrent,))
    environment.observation_spec = Composite(state=Unbounded(latent), belief=Unbounded(recurrent))
    environment.state_spec = environment.observation_spec.clone()
    environment.action_spec = Unbounded(actions)
    environment.reward_spec = Unbounded(1)
    value = TensorDictSequential(
        TensorDictModule(nets["critic"], STATE, ["state_value_logits"]),
        TensorDictModule(mean, ["state_value_logits"], ["state_value"]),
    )
    of_actor = objectives.DreamerV3ActorLoss(
        Policy(nets["policy"], discrete),
        value,
        environment,
        continuation_model=TensorDictModule(Then(nets["continuation"], torch.sigmoid), STATE, ["continuation"]),
        imagination_horizon=settings.imagination_steps,
        entropy_bonus=settings.entropy_weight,
        use_reinforce=True,
    )
    of_actor.make_value_estimator(gamma=1.0, lmbda=settings.return_lambda)
    of_value = objectives.DreamerV3ValueLoss(
        value, "two_hot", num_value_bins=settings.bins, actor_loss=of_actor, slow_critic_regularization=1
    )
    horizon = 1 / (1 - settings.discount)
    return objectives.DreamerV3Loss(of_model, of_actor, of_value, continuation_horizon=horizon), nets
