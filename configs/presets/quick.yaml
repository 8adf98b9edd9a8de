# A few minutes on a laptop's CPU, for a first look.
# Source: our own tuning on small tasks. See docs/benchmarks.md.
steps: 6000
log_every: 250
eval_every: 500
hidden_width: 128
actor_layers: 2
critic_layers: 2
actor_learning_rate: 1e-3
critic_learning_rate: 1e-3
cosine_schedule: true
cql:
  initial_entropy_weight: 3
iql:
  inverse_temperature: 0.3
calql:
  # Its penalty spares the policy's actions until Q has climbed to the logged returns, so a short run needs low ones.
  discount: 0.9
  conservative_weight: 100
  initial_entropy_weight: 10
rebrac:
  batch_size: 256
  normalize_observations: true
  actor_cloning_weight: 0.3
td3bc:
  value_weight: 1
sac:
  warmup_env_steps: 1000
dqn:
  epsilon_env_steps: 2000
dreamer:
  steps: 3500
  batch_size: 16
  sequence_length: 24
  hidden_width: 64
  hidden_layers: 2
  recurrent_size: 64
  latent_variables: 16
  latent_classes: 4
  image_channels: 8
  bins: 63
  discount: 0.995
  learning_rate: 1e-3
  warmup_updates: 50
  reconstruction_weight: 100
  free_nats: 0.1
  imagination_starts: 6
  imagination_steps: 25
  entropy_weight: 3e-3
  updates_per_env_step: 0.25
efficientzero:
  steps: 2500
  batch_size: 64
  hidden_width: 64
  activation: relu
  visit_temperature: 1
  projection_size: 64
  prefix_size: 0
  bins: 81
  value_limit: 3000
  n_step: 10
  value_target: td
  simulations: 16
  sampled_actions: 6
  q_range: siblings
  unroll_steps: 3
  target_update_every: 20
  value_weight: 1
  learning_rate: 2e-3
  rate_schedule: cosine
  environments: 2
sacn: &ensemble
  steps: 4000
  eval_every: 1000
  hidden_width: 64
  normalize_observations: true
  critic_layer_norm: true
  target_update_rate: 0.05
  n_step: 3
  initial_entropy_weight: 0.3
edac: *ensemble
dt:
  steps: 4000
  eval_every: 2000
  hidden_width: 64
  context_length: 4
  blocks: 2
  dropout: 0
  return_scale: auto
  learning_rate: 2e-3
  warmup_updates: 100
fql:
  eval_every: 1000
  hidden_width: 64
  normalize_observations: true
  normalize_q: true
  distillation_weight: 1
  flow_steps: 5
  target_update_rate: 0.05
idql:
  eval_every: 1000
  hidden_width: 64
  batch_size: 256
  normalize_observations: true
  candidates: 16
  target_update_rate: 0.05
mobile:
  eval_every: 1000
  hidden_width: 64
  batch_size: 256
  normalize_observations: true
  target_update_rate: 0.05
  models: 3
  model_width: 64
  model_layers: 2
  model_steps: 3000
  generated_size: 20000
  penalty_samples: 1
gcbc:
  steps: 10000
  eval_every: 2500
  batch_size: 256
  hidden_width: 64
  actor_layers: 3
  activation: relu
  normalize_observations: true
gciql:
  steps: 30000
  eval_every: 10000
  actor_learning_rate: 3e-3
  critic_learning_rate: 3e-3
  batch_size: 256
  hidden_width: 64
  actor_layers: 3
  critic_layers: 3
  activation: relu
  normalize_observations: true
  target_update_rate: 0.1
  discount: 0.995
  # Short backups with a high expectile turn a small network's errors into shortcuts through walls.
  n_step: 25
  expectile: 0.8
  cloning_weight: 0.03
