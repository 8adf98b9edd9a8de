"""Uploads what runs logged while W&B was off or out of reach."""

from collections.abc import Sequence
from typing import Any

from offline_rl._config.errors import OfflineRLError, first_line
from offline_rl._runs.folder import Run
from offline_rl._runs.wandb_mirror import Mirror, end_service, obstacle

UPLOAD_SECONDS = 120


def sync(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Send each run's rows that the server lacks."""
    try:
        if reason := obstacle():
            raise OfflineRLError(f"Cannot upload to W&B: {reason}. Put that right and run the command again.")
        return [{"run": str(run.path), "rows": 0, "url": None, "skipped": None} | _upload(run) for run in runs]
    finally:
        end_service()


def _upload(run: Run) -> dict[str, Any]:
    # Rows past a live run's last checkpoint may yet be rolled back, and its own mirror owns the folder.
    if run.is_training() or not run.metrics.read():
        return {"skipped": "still training; sync it when it stops" if run.is_training() else "nothing is logged yet"}
    mirror = Mirror(run)
    try:
        with mirror.locked():
            mirror.start(online=True, finish_seconds=UPLOAD_SECONDS)
            before, url = mirror.sent, mirror.remote.url
            mirror.send_new_rows()
            mirror.finish()
    except Exception as error:
        raise OfflineRLError(f"Uploading {run.path} failed: {first_line(error)}. Run the command again.") from None
    return {"rows": mirror.sent - before, "url": url}
