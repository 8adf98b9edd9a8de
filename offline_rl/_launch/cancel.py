"""Stopping runs. Each saves a checkpoint, and a later `submit` or `resume` goes on from it."""

from collections.abc import Sequence

from offline_rl._launch import scheduler
from offline_rl._launch.states import states_of
from offline_rl._launch.tickets import tickets_of
from offline_rl._runs.discovery import find_runs
from offline_rl._runs.run import Run


def cancel(runs: Sequence[Run]) -> list[Run]:
    """Returns the runs that were queued or running."""
    active = [state for state in states_of(runs, need_queue=True) if state.active]
    for state in active:
        # A trainer looks for this file every second, on whichever machine it is.
        state.run.cancel_marker.touch()
    jobs = {state.job.id for state in active if state.job and state.job.active}
    for sweep in {state.run.path.absolute().parent for state in active if state.job}:
        others = find_runs([sweep])
        for other, ticket in zip(others, tickets_of(others), strict=True):
            if ticket and is_wanted(other):
                jobs.discard(ticket.job_id or "")  # It shares the job, and goes on.
    if jobs:
        scheduler.command("scancel", *sorted(jobs))
    return [state.run for state in active]


def is_wanted(run: Run) -> bool:
    return run.status().state not in ("finished", "failed") and not run.cancel_marker.exists()
