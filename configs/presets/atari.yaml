# Atari frames, already scaled down and grey: the published sizes and rates.
# Source: DQN (Mnih et al. 2015) for the frames, batch and width; the Atari runs of Kumar et al. 2020 for the rates.
frame_stack: 4
batch_size: 32
hidden_width: 512
critic_layers: 1
critic_learning_rate: 6.25e-5
target_update_rate: 1
target_update_every: 8000
dqn:
  updates_per_env_step: 0.25
  warmup_env_steps: 20000
  epsilon: 0.01
  epsilon_env_steps: 250000
