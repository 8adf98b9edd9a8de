"""One file for each algorithm: losses, networks, update. None knows a file, a logger or an environment."""

from offline_rl._algorithms.base import Algorithm
from offline_rl._algorithms.cql import CQL
from offline_rl._algorithms.iql import IQL

ALGORITHMS: dict[str, type[Algorithm]] = {"cql": CQL, "iql": IQL}
