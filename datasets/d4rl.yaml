# D4RL (Fu, Kumar, Nachum, Tucker and Levine 2020). A name is <task>-<kind>-v<n>.
# `reference` gives D4RL's returns for scores of 0 and 100, which apply to D4RL's own files alone.
# `environment` gives what a file is evaluated in, by its task or its kind. `files` lists official file names that are
# not the dataset's own, less their endings. `file_versions` lists the versions that these facts hold for, if not all.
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
  environment:
    umaze: AntMaze-umaze-v2
    umaze-diverse: AntMaze-umaze-v2
    medium-play: AntMaze-medium-v2
    medium-diverse: AntMaze-medium-v2
    large-play: AntMaze-large-v2
    large-diverse: AntMaze-large-v2
  files:
    Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse: antmaze-umaze-v0
    Ant_maze_u-maze_noisy_multistart_True_multigoal_True_sparse: antmaze-umaze-diverse-v0
    Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse: antmaze-medium-play-v0
    Ant_maze_big-maze_noisy_multistart_True_multigoal_True_sparse: antmaze-medium-diverse-v0
    Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse: antmaze-large-play-v0
    Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse: antmaze-large-diverse-v0
    Ant_maze_umaze_noisy_multistart_False_multigoal_False_sparse: antmaze-umaze-v1
    Ant_maze_umaze_noisy_multistart_True_multigoal_True_sparse: antmaze-umaze-diverse-v1
    Ant_maze_medium_noisy_multistart_True_multigoal_False_sparse: antmaze-medium-play-v1
    Ant_maze_medium_noisy_multistart_True_multigoal_True_sparse: antmaze-medium-diverse-v1
    Ant_maze_large_noisy_multistart_True_multigoal_False_sparse: antmaze-large-play-v1
    Ant_maze_large_noisy_multistart_True_multigoal_True_sparse: antmaze-large-diverse-v1
    Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse_fixed: antmaze-umaze-v2
    Ant_maze_u-maze_noisy_multistart_True_multigoal_True_sparse_fixed: antmaze-umaze-diverse-v2
    Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed: antmaze-medium-play-v2
    Ant_maze_big-maze_noisy_multistart_True_multigoal_True_sparse_fixed: antmaze-medium-diverse-v2
    Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse_fixed: antmaze-large-play-v2
    Ant_maze_hardest-maze_noisy_multistart_True_multigoal_True_sparse_fixed: antmaze-large-diverse-v2
  reference:
    antmaze: [0, 1]
maze2d:
  kinds: [""]
  successor: D4RL/pointmaze/{task}-v2
  difference: it was recorded anew, with the goal in a Dict observation
  file_versions: [1]
  environment:
    maze2d-umaze: Maze2d-umaze-v1
    maze2d-medium: Maze2d-medium-v1
    maze2d-large: Maze2d-large-v1
    maze2d-umaze-dense: Maze2d-umaze-dense-v1
    maze2d-medium-dense: Maze2d-medium-dense-v1
    maze2d-large-dense: Maze2d-large-dense-v1
  reference:
    maze2d-umaze: [23.85, 161.86]
    maze2d-medium: [13.13, 277.39]
    maze2d-large: [6.7, 273.99]
    maze2d-umaze-dense: [68.537689, 193.66285642381482]
    maze2d-medium-dense: [44.264742, 297.4552547777125]
    maze2d-large-dense: [30.569041, 303.4857382709002]
kitchen:
  kinds: [complete, partial, mixed]
  successor: D4RL/kitchen/{kind}-v2
  difference: it was recreated, with Dict observations
  reference:
    kitchen: [0, 4]
