# Mazes with a reward of 0 or 1: the published AntMaze recipes.
# Source: CORL's U-maze configs (Tarasov et al. 2023) for CQL, Cal-QL and ReBRAC; the authors' code for IQL and IDQL.
cql: &conservative
  conservative_weight: 5
  target_gap: 0.8
  max_backup: true
  gap_floor: -200
  reward_scale: 10
  reward_shift: -5
  actor_learning_rate: 1e-4
  normalize_observations: false
  critic_layers: 5
  eval_every: 50000
  eval_episodes: 100
calql: *conservative
iql:
  expectile: 0.9
  inverse_temperature: 10
  reward_scale: 1
  reward_shift: -1
  normalize_observations: false
  eval_every: 100000
  eval_episodes: 100
idql:
  expectile: 0.9
  reward_scale: 1
  reward_shift: -1
  eval_every: 250000
  eval_episodes: 50
rebrac:
  discount: 0.999
  reward_scale: 100
  batch_size: 256
  actor_learning_rate: 3e-4
  critic_learning_rate: 5e-5
  actor_cloning_weight: 0.003
  critic_cloning_weight: 0.002
  eval_every: 50000
  eval_episodes: 100
