from offline_rl.algorithms import IQL, IQLSettings
from offline_rl.nets import GaussianActor


class HalvedActor(GaussianActor):
    def act(self, observation):
        return super().act(observation) / 2


class IdeaSettings(IQLSettings):
    threshold: float = 0
    """The least advantage that is imitated."""


class Idea(IQL):
    settings: IdeaSettings

    def __init__(self, settings, spaces):
        super().__init__(settings, spaces)
        self.actor = HalvedActor(spaces, self.actor_architecture)

    def advantage_weight(self, advantage):
        return (advantage > self.settings.threshold).float()
