"""Uploads what runs logged while W&B was off or out of reach."""

from collections.abc import Sequence
from typing import Any

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._runs.run import Run
from offline_rl._runs.wandb_logger import Mirror, end_service, obstacle, overruled_variables

START_SECONDS = 90
UPLOAD_SECONDS = 120


def sync(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Send each run's rows that the server lacks. A run that fails has an `error`, and the others go on."""
    try:
        if reason := obstacle():
            raise OfflineRLError(f"Cannot upload to W&B: {reason}. Put that right and run the command again.")
        results = []
        for run in runs:
            result: dict[str, Any] = {"run": str(run.path), "rows": 0, "url": None, "skipped": None, "error": None}
            try:
                result |= _upload(run)
            except Exception as error:
                result["error"] = first_line(error)
                end_service()
                if len(runs) > 1:
                    note(f"{run.path}: not uploaded ({result['error']})")
            results.append(result)
        return results
    finally:
        end_service()


def _upload(run: Run) -> dict[str, Any]:
    # Rows past a live run's last checkpoint may yet be rolled back, and its own mirror owns the folder.
    if run.is_training() or not run.metrics.read():
        return {"skipped": "still training; sync it when it stops" if run.is_training() else "nothing is logged yet"}
    for text in overruled_variables(run):
        warn(text)
    mirror = Mirror(run)
    with mirror.locked():
        mirror.start(online=True, start_seconds=START_SECONDS, finish_seconds=UPLOAD_SECONDS)
        url, rows = mirror.remote.url, mirror.send_new_rows()
        mirror.finish()
    return {"rows": rows, "url": url}
