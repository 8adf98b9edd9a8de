# Hopper, HalfCheetah and Walker2d: each algorithm's published recipe. They are also the defaults, except as marked.
# Source: the authors' code for IQL and DT; CORL (Tarasov et al. 2023) for the others. Cal-QL takes CQL's values.
batch_size: 256
discount: 0.99
cql: &conservative
  conservative_weight: 10
  actor_learning_rate: 3e-5
calql: *conservative
iql:
  expectile: 0.7
  inverse_temperature: 3
  reward_scale: auto
  normalize_observations: false  # Not the default.
rebrac:
  batch_size: 1024
dt:
  batch_size: 64
  eval_every: 10000  # Not the default, nor is the next.
  eval_episodes: 100
# These have no such recipe, and keep their own defaults.
gcbc: {batch_size: 1024}
gciql: {batch_size: 1024}
dreamer: {batch_size: 16, discount: 0.996996996996997}
efficientzero: {discount: 0.997}
