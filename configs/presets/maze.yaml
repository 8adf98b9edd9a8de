# Mazes with a reward of 0 or 1: the published AntMaze recipes.
# Source: CORL (Tarasov et al. 2023) for CQL and Cal-QL; Kostrikov, Nair and Levine 2022 for IQL; Tarasov, Kurenkov,
# Nikulin and Kolesnikov 2023 for ReBRAC.
cql:
  conservative_weight: 5
  target_gap: 0.8
  max_backup: true
  gap_floor: -200
  reward_scale: 10
  reward_shift: -5
  actor_learning_rate: 1e-4
  normalize_observations: false
  critic_layers: 5
calql:
  conservative_weight: 5
  target_gap: 0.8
  max_backup: true
  gap_floor: -200
  reward_scale: 10
  reward_shift: -5
  actor_learning_rate: 1e-4
  normalize_observations: false
  critic_layers: 4
iql:
  expectile: 0.9
  inverse_temperature: 10
  reward_scale: 1
  reward_shift: -1
rebrac:
  discount: 0.999
  reward_scale: 100
  batch_size: 256
