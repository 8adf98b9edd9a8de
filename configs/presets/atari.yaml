# Atari, from the games' raw frames or from small grey ones.
# Source: Dopamine's DQN (google/dopamine), where no other is named.
image_size: 84
frame_stack: 4
batch_size: 32
hidden_width: 512
critic_layers: 1
critic_learning_rate: 6.25e-5
target_update_rate: 1
target_update_every: 2000  # Dopamine's 8,000 are agent steps, and it updates on every fourth.
dqn:
  steps: 12500000
  double_backup: false
  updates_per_env_step: 0.25
  warmup_env_steps: 20000
  epsilon: 0.01
  epsilon_env_steps: 250000
cql:
  # Source: aviralkumar2907/CQL, for a tenth of the DQN replay data. It puts the penalty on QR-DQN.
  steps: 12500000
  critic_learning_rate: 5e-5
  conservative_weight: 1
dreamer:
  # Source: atari100k in danijar/dreamerv3, which has 200 million weights and plays 110,000 agent steps.
  atari_screen: 64
  atari_colour: true
  action_repeat: 4
  frame_stack: 1
  batch_size: 16
  recurrent_size: 8192
  hidden_width: 1024
  latent_classes: 64
  image_channels: 64
  target_update_rate: 0.02
  updates_per_env_step: 0.25
  steps: 27244
efficientzero:
  # Source: LightZero's Sampled EfficientZero agent for Pong, which plays a million agent steps.
  atari_screen: 96
  action_repeat: 4
  steps: 250000
  batch_size: 256
  environments: 8
  warmup_env_steps: 2000
  sampled_actions: 5
  simulations: 50
  reanalyse_fraction: 0
  latent_channels: 64
  hidden_width: 256
  random_shift: 4
  optimiser: sgd
  learning_rate: 0.2
  rate_schedule: stepped
  rate_drop_updates: 25000
  target_update_every: 100
  eval_every: 2000
  eval_episodes: 3
