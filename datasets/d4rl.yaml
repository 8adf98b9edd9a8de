# D4RL (Fu, Kumar, Nachum, Tucker and Levine 2020). A name is <task>-<kind>-v<n>.
# `reference` gives D4RL's returns for scores of 0 and 100, which apply to D4RL's own files alone.
locomotion:
  kinds: [medium, expert, random, medium-replay, medium-expert, full-replay]
  without_successor: [random, medium-replay, medium-expert, full-replay]
  successor: mujoco/{task}/{kind}-v0
  difference: other policies recorded it, in the v5 environment
  environment: {hopper: Hopper-v4, halfcheetah: HalfCheetah-v4, walker2d: Walker2d-v4}
  reference:
    hopper: [-20.272305, 3234.3]
    halfcheetah: [-280.178953, 12135.0]
    walker2d: [1.629008, 4592.3]
    ant: [-325.6, 3879.7]
adroit:
  kinds: [human, cloned, expert]
  successor: D4RL/{task}/{kind}-v2
  difference: D4RL's actions were replayed in a newer simulator
  reference:
    door: [-56.512833, 2880.569]
    pen: [96.262799, 3076.833]
    hammer: [-274.856578, 12794.135]
    relocate: [-6.425911, 4233.878]
antmaze:
  kinds: [umaze, umaze-diverse, medium-play, medium-diverse, large-play, large-diverse]
  successor: D4RL/antmaze/{kind}-v1
  difference: it was recorded anew, and episodes do not end at the goal
  reference:
    antmaze: [0, 1]
maze2d:
  kinds: [""]
  successor: D4RL/pointmaze/{task}-v2
  difference: it was recorded anew, with the goal in a Dict observation
  reference:
    maze2d-umaze: [23.85, 161.86]
    maze2d-medium: [13.13, 277.39]
    maze2d-large: [6.7, 273.99]
kitchen:
  kinds: [complete, partial, mixed]
  successor: D4RL/kitchen/{kind}-v2
  difference: it was recreated, with Dict observations
  reference:
    kitchen: [0, 4]
