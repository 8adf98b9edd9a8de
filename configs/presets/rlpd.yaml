# RLPD (Ball et al. 2023): SAC online, with half of each batch from a dataset. `train sac --dataset` takes it by default.
# Source: the authors' command for locomotion.
sac:
  steps: 5000000
  updates_per_env_step: 20
  actor_period: 20
  warmup_env_steps: 5000
  offline_fraction: 0.5
  critics: 10
  backup_critics: 2
  critic_layer_norm: true
  eval_every: 100000
