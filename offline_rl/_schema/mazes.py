"""Keeping evaluation in the maze that the data was recorded in.

The official AntMaze U-maze sets name an evaluation maze that opens to the other side.
"""

from typing import Any

Spec = dict[str, Any]
Maze = list[list[Any]]
WALL, START, GOAL = 1, "r", "g"


def in_the_recorded_maze(evaluation: Spec | None, recording: Spec | None) -> Spec | None:
    """The evaluation spec, moved into the recording's maze if their walls differ."""
    scored, recorded = _maze(evaluation), _maze(recording)
    if not (evaluation and scored and recorded) or _walls(scored) == _walls(recorded):
        return evaluation
    maze = recorded
    if not any(START in row or GOAL in row for row in recorded):
        # The data has no fixed task, so keep the evaluation's start and goal if turning its maze makes the walls fit.
        mirrored = [row[::-1] for row in scored]
        turns = mirrored[::-1], mirrored, scored[::-1]
        maze = next((turned for turned in turns if _walls(turned) == _walls(recorded)), recorded)
    return evaluation | {"kwargs": evaluation["kwargs"] | {"maze_map": maze}}


def _maze(spec: Spec | None) -> Maze | None:
    options = (spec or {}).get("kwargs")
    maze = options.get("maze_map") if isinstance(options, dict) else None
    return maze if isinstance(maze, list) and all(isinstance(row, list) for row in maze) else None


def _walls(maze: Maze) -> list[list[bool]]:
    return [[cell == WALL for cell in row] for row in maze]
