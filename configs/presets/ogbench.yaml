# OGBench's protocol: 50 episodes for each of five goals.
# Source: Park, Frans, Eysenbach and Levine 2025.
eval_episodes: 250
eval_every: 100000
