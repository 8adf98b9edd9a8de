"""Uploads what offline runs logged."""

from offline_rl._config.errors import OfflineRLError, first_line
from offline_rl._runs.folder import Run
from offline_rl._runs.wandb_mirror import Mirror

UPLOAD_SECONDS = 120


def sync(run: Run) -> tuple[int, str]:
    """Send the rows that the server lacks. Returns how many, and the run's address."""
    mirror = Mirror(run)
    try:
        if obstacle := mirror.obstacle():
            raise OfflineRLError(f"Cannot upload to W&B: {obstacle}. Put that right and run the command again.")
        with run.locked(), mirror.locked():
            mirror.start(online=True, finish_seconds=UPLOAD_SECONDS)
            before, url = mirror.sent, mirror.remote.url
            mirror.send_new_rows()
            mirror.finish()
    except OfflineRLError:
        raise
    except Exception as error:
        raise OfflineRLError(f"Uploading {run.path} failed: {first_line(error)}. Run the command again.") from None
    finally:
        mirror.reset()
    return mirror.sent - before, url
