"""Taking a search's runs to their end, on this machine or on SLURM."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from offline_rl._core.console import note
from offline_rl._core.errors import OfflineRLError
from offline_rl._launch import sweep
from offline_rl._launch.grid import Point
from offline_rl._launch.planning import plan, runs_in
from offline_rl._launch.profile import Profile
from offline_rl._launch.states import states_of
from offline_rl._runs.run import DIVERGED, Run

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 2, 30


def _has_result(run: Run) -> bool:
    """Diverging is one too. Any other failure says nothing of the settings."""
    status = run.status()
    return status.state == "finished" or (status.state == "failed" and (status.reason or "").startswith(DIVERGED))


@dataclasses.dataclass(frozen=True)
class Runner:
    profile: Profile | None
    """None is this machine."""
    parallel: int

    def finished(self, points: Sequence[Point], folder: Path) -> list[Run]:
        """A run for each point, which has finished or diverged. Those that the folder holds are used."""
        found = plan(points, folder, runs_in(folder))
        missing = [
            point for point, entry in zip(points, found, strict=True) if not (entry.run and _has_result(entry.run))
        ]
        if missing:
            self._train(missing, folder)
        planned = plan(points, folder, runs_in(folder))
        runs = [Run.open(entry.path) for entry in planned]
        for state in states_of([run for run in runs if not _has_result(run)]):
            why = f" ({state.reason})" if state.reason else ""
            raise OfflineRLError(f"{state.run.path} is {state.state}{why}. Repeat this command to go on from there.")
        return runs

    def _train(self, points: Sequence[Point], folder: Path) -> None:
        if self.profile:
            sweep.check_profile(points, self.profile)
            planned, _ = sweep.submit(points, folder, self.profile)
            note(f"Waiting for {len(planned)} runs on SLURM. If this command ends, they go on, and it can be repeated.")
            runs, pause = [Run.open(entry.path) for entry in planned], float(FIRST_POLL_SECONDS)
            while any(state.active for state in states_of(runs, need_queue=True)):
                time.sleep(pause)
                pause = min(pause * 1.1, LONGEST_POLL_SECONDS)
        elif self.parallel > 1:
            sweep.run_locally(points, folder, self.parallel)
        else:
            try:
                sweep.train_here(points, folder)
            except OfflineRLError as error:
                if DIVERGED not in str(error):
                    raise
