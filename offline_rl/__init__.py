"""Offline reinforcement learning, from a dataset name to a trained policy.

The names in `__all__`, here and in `offline_rl.algorithms`, `offline_rl.nets` and `offline_rl.samplers`, are the whole
Python interface. Anything else may change in any release.
"""

import lazy_loader

__version__ = "0.2.0"
# `__init__.pyi` lists the names. Importing them lazily keeps torch out of `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
