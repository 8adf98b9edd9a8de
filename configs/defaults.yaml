# Defaults for every algorithm. `offline-rl settings cql` says what each means.
dataset: mujoco/hopper/expert-v0
seed: 0
steps: 1e6
batch_size: 256
discount: 0.99
hidden_width: 256
actor_layers: 2
critic_layers: 2
actor_learning_rate: 3e-4
critic_learning_rate: 3e-4
cosine_schedule: false
target_update_rate: 0.005
normalize_observations: true
reward_scale: 1
reward_shift: 0

log_every: 1000
eval_every: 5000
eval_episodes: 10
eval_seed: 1000000
checkpoint_every: 50000
checkpoint_seconds: 60
keep_checkpoints: 2

device: auto
threads: null
wandb: false
wandb_project: offline-rl
wandb_entity: null
wandb_group: null
