"""Gymnasium specs as datasets carry them, and the corrections that make them fit for scoring."""

from typing import Any

Spec = dict[str, Any]
Maze = list[list[Any]]

ON_REGISTERED_WRAPPERS = "on_registered_wrappers"
"""A key of ours. If it is true, a spec's wrappers come on top of the registry's, not in their place."""
STICKY_ACTION_PROBABILITY = 0.25
WALL = 1


def arguments_of(spec: Spec | None) -> dict[str, Any]:
    arguments = (spec or {}).get("kwargs")
    return arguments if isinstance(arguments, dict) else {}


def is_atari(spec: Spec | None) -> bool:
    return str((spec or {}).get("entry_point")).startswith("ale_py")


def is_raw_atari(spec: Spec | None) -> bool:
    """Whether it is an Atari game without the usual preprocessing, which brings its own random starts."""
    return is_atari(spec) and "AtariPreprocessing" not in str((spec or {}).get("additional_wrappers"))


def with_sticky_actions(spec: Spec | None) -> Spec | None:
    """For a deterministic Atari game, where every episode would be the same, the protocol of Machado et al. 2018."""
    if not spec or not is_raw_atari(spec) or arguments_of(spec).get("repeat_action_probability") != 0:
        return None
    return spec | {"kwargs": spec["kwargs"] | {"repeat_action_probability": STICKY_ACTION_PROBABILITY}}


def in_the_recorded_maze(evaluation: Spec | None, recording: Spec | None) -> Spec | None:
    """The evaluation spec, moved into the recording's maze if their walls differ, as in the official AntMaze U-maze."""
    scored = _maze(evaluation)
    recorded = _maze(recording)
    if not (evaluation and scored and recorded) or _walls(scored) == _walls(recorded):
        return evaluation
    maze = recorded
    marks_start_or_goal = any("r" in row or "g" in row for row in recorded)
    if not marks_start_or_goal:
        # Keep the evaluation's start and goal, if turning its maze makes the walls fit.
        mirrored = [row[::-1] for row in scored]
        turns = [mirrored[::-1], mirrored, scored[::-1]]
        maze = next((turned for turned in turns if _walls(turned) == _walls(recorded)), recorded)
    return evaluation | {"kwargs": evaluation["kwargs"] | {"maze_map": maze}}


def _maze(spec: Spec | None) -> Maze | None:
    maze = arguments_of(spec).get("maze_map")
    return maze if isinstance(maze, list) and all(isinstance(row, list) for row in maze) else None


def _walls(maze: Maze) -> list[list[bool]]:
    return [[cell == WALL for cell in row] for row in maze]
