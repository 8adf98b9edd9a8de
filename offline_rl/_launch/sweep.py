from offline_rl._launch.local import train_here  # noqa: F401  # ALIAS
