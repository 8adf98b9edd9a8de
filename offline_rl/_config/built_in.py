"""The built-in algorithms: each one's name, and where its class is."""

BUILT_IN = {
    "cql": "offline_rl.algorithms.cql:CQL",
    "iql": "offline_rl.algorithms.iql:IQL",
    "bc": "offline_rl.algorithms.bc:BC",
    "td3bc": "offline_rl.algorithms.td3bc:TD3BC",
    "rebrac": "offline_rl.algorithms.rebrac:ReBRAC",
    "calql": "offline_rl.algorithms.calql:CalQL",
    "sac": "offline_rl.algorithms.sac:SAC",
    "dqn": "offline_rl.algorithms.dqn:DQN",
    "sacn": "offline_rl.algorithms.sacn:SACN",
    "edac": "offline_rl.algorithms.sacn:EDAC",
    "dt": "offline_rl.algorithms.dt:DT",
    "fql": "offline_rl.algorithms.fql:FQL",
    "gcbc": "offline_rl.algorithms.goals:GCBC",
    "gciql": "offline_rl.algorithms.goals:GCIQL",
    "dreamer": "offline_rl.algorithms.dreamer.learning:Dreamer",
    "efficientzero": "offline_rl.algorithms.efficientzero.learning:EfficientZero",
}
LATER_NAMES = ("sacn", "edac", "dt", "fql", "gcbc", "gciql", "dreamer", "efficientzero")
"""An earlier release left these to users, whose own algorithms of such a name keep their meaning."""
WITHOUT_AUTO = frozenset({"sacn", "edac", "dt", "gcbc", "gciql", "dreamer", "efficientzero"})
"""The preset `auto` has no rules for these, although they can learn from a dataset."""
