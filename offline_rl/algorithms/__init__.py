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
from offline_rl.algorithms.cql import CQL, CalQL, CalQLSettings, CQLSettings
from offline_rl.algorithms.dqn import DQN, DQNSettings
from offline_rl.algorithms.dreamer.algorithm import Dreamer
from offline_rl.algorithms.dreamer.settings import DreamerSettings
from offline_rl.algorithms.dt import DT, DTSettings
from offline_rl.algorithms.dynamics import Dynamics, DynamicsSettings
from offline_rl.algorithms.efficientzero.algorithm import EfficientZero
from offline_rl.algorithms.efficientzero.settings import EfficientZeroSettings
from offline_rl.algorithms.fql import FQL, FQLSettings
from offline_rl.algorithms.generated import TransitionBuffer
from offline_rl.algorithms.goals import GCBC, GCIQL, GCBCSettings, GCIQLSettings
from offline_rl.algorithms.idql import IDQL, IDQLSettings
from offline_rl.algorithms.iql import IQL, IQLSettings
from offline_rl.algorithms.mobile import MOBILE, MOBILESettings
from offline_rl.algorithms.phases import Phase, PhaseSettings
from offline_rl.algorithms.sac import EDAC, SAC, SACN, EDACSettings, SACNSettings, SACSettings
from offline_rl.algorithms.td3bc import TD3BC, ReBRAC, ReBRACSettings, TD3BCSettings
from offline_rl.algorithms.torchrl_loss import TorchRLAlgorithm

__all__ = [
    "BC",
    "CQL",
    "DQN",
    "DT",
    "EDAC",
    "FQL",
    "GCBC",
    "GCIQL",
    "IDQL",
    "IQL",
    "MOBILE",
    "SAC",
    "SACN",
    "TD3BC",
    "ActorSettings",
    "Algorithm",
    "BCSettings",
    "BatchSpec",
    "CQLSettings",
    "CalQL",
    "CalQLSettings",
    "CriticAlgorithm",
    "CriticSettings",
    "DQNSettings",
    "DTSettings",
    "DataSummary",
    "DatasetOrEnvSettings",
    "Dreamer",
    "DreamerSettings",
    "Dynamics",
    "DynamicsSettings",
    "EDACSettings",
    "EfficientZero",
    "EfficientZeroSettings",
    "FQLSettings",
    "GCBCSettings",
    "GCIQLSettings",
    "Goals",
    "IDQLSettings",
    "IQLSettings",
    "MOBILESettings",
    "OfflineSettings",
    "OnlineSettings",
    "Phase",
    "PhaseSettings",
    "Random",
    "ReBRAC",
    "ReBRACSettings",
    "SACNSettings",
    "SACSettings",
    "ScratchSettings",
    "Settings",
    "TD3BCSettings",
    "TorchRLAlgorithm",
    "TransitionBuffer",
]
