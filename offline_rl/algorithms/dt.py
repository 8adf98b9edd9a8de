"""The Decision Transformer (Chen et al. 2021): cloning from recent steps and the return that is still to come."""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from offline_rl._core.batch import Batch, BatchSpec
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Random
from offline_rl._core.values import AnyCase, Count, NonNegative, Positive, Whole
from offline_rl._settings.schema import Auto, Layers, OfflineSettings
from offline_rl.algorithms.base import Algorithm, DataSummary, Losses, Metrics, action_errors, warmup
from offline_rl.algorithms.shared import ImageSettings, UndiscountedSettings
from offline_rl.nets import Actor, Architecture, Network, Spaces
from offline_rl.nets.actors import State, chosen
from offline_rl.nets.transformer import Transformer


class DTSettings(UndiscountedSettings, ImageSettings, OfflineSettings):
    """The defaults are those of the authors' code for locomotion (kzl/decision-transformer)."""

    DEFAULTS: ClassVar = {"steps": 100_000, "batch_size": 64, "hidden_width": 128, "max_gradient_norm": 0.25}
    ACTING: ClassVar = ("target_return",)

    target_return: Annotated[float | Auto, AnyCase] = "auto"
    """The return that the policy is asked for; `auto` is the dataset's highest. Training does not depend on it."""
    return_scale: Annotated[Positive | Auto, AnyCase] = 1000
    """What returns are divided by; `auto` is the size of the dataset's largest."""
    context_length: Annotated[int, Field(ge=1, le=1000), Whole] = 20
    """Steps that the transformer sees."""
    longest_episode: Annotated[int, Field(ge=1, le=100_000), Whole] = 1000
    """Steps that have an embedding of their own; later ones share the last."""
    blocks: Layers = 3
    """Blocks of attention."""
    heads: Layers = 1
    """Heads in each block."""
    dropout: Annotated[float, Field(ge=0, le=0.9)] = 0.1
    """Probability of dropping a unit or an attention weight in training."""
    learning_rate: Positive = 1e-4
    """AdamW's step size."""
    weight_decay: NonNegative = 1e-4
    """AdamW's weight decay."""
    warmup_updates: Count = 10_000
    """Updates over which the step size rises from 0."""


class DecisionActor(Actor):
    """Each step is three tokens: the return to go, the observation and the action. The second predicts the third."""

    best_return: Tensor
    return_size: Tensor

    def __init__(self, settings: DTSettings, spaces: Spaces, architecture: Architecture) -> None:
        super().__init__()
        self.settings = settings
        self.spaces = spaces
        width = settings.hidden_width
        self.of_return = nn.Linear(1, width)
        self.of_action = nn.Linear(spaces.action_size, width)
        self.of_observation = Network(spaces, architecture, width)
        self.of_step = nn.Embedding(settings.longest_episode, width)
        self.transformer = Transformer(width, settings.blocks, settings.heads, settings.activation, settings.dropout)
        self.head = nn.Linear(width, spaces.action_size)
        self.register_buffer("best_return", torch.zeros(()))
        self.register_buffer("return_size", torch.ones(()))

    def tokens(self, return_to_go: Tensor, observation: Tensor, action: Tensor, step: Tensor) -> Tensor:
        """[..., 1], [..., S], the action and [...] -> [..., 3, width]."""
        scale = self.return_size if self.settings.return_scale == "auto" else self.settings.return_scale
        parts = [self.of_return(return_to_go / scale), self.of_observation(observation)[0], self._action_token(action)]
        return torch.stack(parts, dim=-2) + self._step_token(step)[..., None, :]

    def _step_token(self, step: Tensor) -> Tensor:
        return self.of_step(step.clamp(0, self.settings.longest_episode - 1))

    def _action_token(self, action: Tensor) -> Tensor:
        if self.spaces.discrete:
            action = self.spaces.one_hot(action)
        return self.of_action(action.to(self.return_size.dtype))

    def decision(self, features: Tensor, observation: Tensor) -> Tensor:
        """An action, or the logits of a discrete one."""
        outputs = self.head(features).to(observation.dtype)
        return self.spaces.legal_only(observation, outputs) if self.spaces.discrete else outputs.tanh()

    def initial_state(self, count: int) -> State:
        settings = self.settings
        step = torch.zeros(count, dtype=torch.int64)
        target = float(self.best_return) if settings.target_return == "auto" else settings.target_return
        return {
            "return_to_go": torch.full((count, 1), target),
            "step": step,
            "action": torch.zeros_like(step) if self.spaces.discrete else torch.zeros(count, self.spaces.action_size),
            "tokens": torch.zeros(count, 3 * settings.context_length - 1, settings.hidden_width),
        }

    def step(
        self, observation: Tensor, reward: Tensor, state: State, random: Random, explore: bool
    ) -> tuple[Tensor, State]:
        return_to_go = state["return_to_go"] - reward[:, None]
        step = state["step"]
        last_action = self._action_token(state["action"]) + self._step_token(step - 1)
        new = self.tokens(return_to_go, observation, state["action"], step)[:, :2]
        tokens = torch.cat([state["tokens"], last_action[:, None], new], dim=1)[:, 3:]
        ages = torch.arange(tokens.shape[1] - 1, -1, -1, device=step.device)
        features = self.transformer(tokens, slice(-1, None), real=ages < 3 * step[:, None] + 2)[:, 0]
        action = self.decision(features, observation)
        action = action.argmax(dim=-1) if self.spaces.discrete else self.spaces.snap(observation, action)
        return action, {"return_to_go": return_to_go, "step": step + 1, "action": action, "tokens": tokens}

    def remember_action(self, state: State, action: Tensor) -> State:
        return state | {"action": action if self.spaces.discrete else action.clamp(-1, 1)}


class DT(Algorithm):
    settings: DTSettings
    actor: DecisionActor
    actions = ("continuous", "discrete")

    def __init__(self, settings: DTSettings, spaces: Spaces) -> None:
        super().__init__(settings, spaces)
        self.needs = BatchSpec(fields=("episode_return_to_go", "step_count"), window=settings.context_length)
        self.actor = DecisionActor(settings, spaces, self.architecture(layers=0))

    @classmethod
    def check(cls, settings: DTSettings, spaces: Spaces) -> None:
        if settings.hidden_width % settings.heads:
            raise OfflineRLError(
                f"{settings.heads} heads cannot share hidden_width={settings.hidden_width} evenly. Change one."
            )

    def fit_to_data(self, data: DataSummary) -> None:
        self.actor.best_return.fill_(data.highest_return)
        self.actor.return_size.fill_(max(abs(data.lowest_return), abs(data.highest_return)) or 1)

    def optimiser(self) -> torch.optim.Optimizer:
        settings = self.settings
        groups = [{"params": list(self.parameters()), "schedule": warmup(settings.warmup_updates)}]
        return torch.optim.AdamW(groups, settings.learning_rate, weight_decay=settings.weight_decay, fused=True)

    def _decisions(self, batch: Batch, random: Random | None) -> Tensor:
        """Padding comes last, so attention, which only looks back, never reaches it."""
        step = batch["step_count"][..., 0]
        tokens = self.actor.tokens(batch["episode_return_to_go"], batch["observation"], batch["action"], step)
        features = self.actor.transformer(tokens.flatten(1, 2)[:, :-1], slice(1, None, 3), random)
        return self.actor.decision(features, batch["observation"])

    def losses(self, batch: Batch, noise: Random) -> Losses:
        decisions = self._decisions(batch, noise)
        if self.spaces.discrete:
            errors = -chosen(decisions.log_softmax(dim=-1), batch["action"])
        else:
            errors = action_errors(decisions, batch["action"])
        return {"actor_loss": (errors * batch["mask"]).sum() / batch["mask"].sum()}, {}

    def validation_errors(self, batch: Batch, random: Random) -> Metrics:
        decisions = self._decisions(batch, None)
        errors = action_errors(decisions.argmax(dim=-1) if self.spaces.discrete else decisions, batch["action"])
        return {"action_error": errors[batch["mask"]]}
