from offline_rl._launch.plan import default_folder  # noqa: F401  # ALIAS
