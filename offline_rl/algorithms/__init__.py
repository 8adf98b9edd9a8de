"""What an algorithm of your own is built from, and the built-in ones. `docs/extending.md` is the guide."""

from offline_rl._core.batch import BatchSpec, Goals
from offline_rl._core.random import Random
from offline_rl._settings.schema import (
    ActorSettings,
    CriticSettings,
    DatasetOrEnvSettings,
    OfflineSettings,
    OnlineSettings,
    ScratchSettings,
    Settings,
)
from offline_rl.algorithms.base import Algorithm, CriticAlgorithm, DataSummary
from offline_rl.algorithms.bc import BC, BCSettings
from offline_rl.algorithms.cql import CQL, CQLSettings
from offline_rl.algorithms.fql import FQL, FQLSettings
from offline_rl.algorithms.goals import GCIQL, GCIQLSettings
from offline_rl.algorithms.iql import IQL, IQLSettings
from offline_rl.algorithms.rebrac import ReBRAC, ReBRACSettings
from offline_rl.algorithms.sac import SAC, SACSettings
from offline_rl.algorithms.sacn import EDAC, EDACSettings
from offline_rl.algorithms.td3bc import TD3BC, TD3BCSettings
from offline_rl.algorithms.torchrl_loss import TorchRLAlgorithm

__all__ = [
    "BC",
    "CQL",
    "EDAC",
    "FQL",
    "GCIQL",
    "IQL",
    "SAC",
    "TD3BC",
    "ActorSettings",
    "Algorithm",
    "BCSettings",
    "BatchSpec",
    "CQLSettings",
    "CriticAlgorithm",
    "CriticSettings",
    "DataSummary",
    "DatasetOrEnvSettings",
    "EDACSettings",
    "FQLSettings",
    "GCIQLSettings",
    "Goals",
    "IQLSettings",
    "OfflineSettings",
    "OnlineSettings",
    "Random",
    "ReBRAC",
    "ReBRACSettings",
    "SACSettings",
    "ScratchSettings",
    "Settings",
    "TD3BCSettings",
    "TorchRLAlgorithm",
]
