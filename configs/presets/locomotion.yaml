# Hopper, HalfCheetah and Walker2d: each paper's recipe, which is also its default.
# Source: CORL (Tarasov et al. 2023) for CQL and Cal-QL; Kostrikov, Nair and Levine 2022 for IQL; Tarasov, Kurenkov,
# Nikulin and Kolesnikov 2023 for ReBRAC.
batch_size: 256
discount: 0.99
cql:
  conservative_weight: 10
  actor_learning_rate: 3e-5
calql:
  conservative_weight: 10
  actor_learning_rate: 3e-5
iql:
  expectile: 0.7
  inverse_temperature: 3
  reward_scale: auto
rebrac:
  batch_size: 1024
# These keep their own defaults.
dt: {batch_size: 64}
gcbc: {batch_size: 1024}
gciql: {batch_size: 1024}
dreamer: {batch_size: 16, discount: 0.996996996996997}
efficientzero: {discount: 0.997}
