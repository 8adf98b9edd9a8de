"""Typed settings, how presets and overrides resolve to them, and the registry of algorithms."""

_CLASS_NAMES = "CQL IQL BC TD3BC ReBRAC CalQL SAC DQN SACN EDAC DT FQL IDQL MOBILE GCBC GCIQL Dreamer EfficientZero"
BUILT_IN = {name.lower(): name for name in _CLASS_NAMES.split()}
"""The name of each built-in algorithm's class in `offline_rl.algorithms`. It is here, since `--help` lists them."""
