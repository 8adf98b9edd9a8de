"""Copies a run's metrics file to W&B, from a process of its own, so that W&B can neither block nor kill training.

Each start works out the last step that W&B already has and sends the later rows, so no step is lost or doubled, however
the last attempt ended.
"""

import contextlib
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from offline_rl._core.console import note, printable, warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import read_json, write_json
from offline_rl._core.locks import file_lock
from offline_rl._runs.methods import read_method
from offline_rl._runs.rows import Row
from offline_rl._runs.run import Run

CONTACT_SECONDS = 3
START_SECONDS = 60
FINISH_SECONDS = 5
PATIENCE_SECONDS = 12
SYNC_START_SECONDS = 90
SYNC_UPLOAD_SECONDS = 120
_QUIET: dict[str, Any] = {"silent": True, "console": "off", "x_disable_stats": True, "x_disable_meta": True}


@contextlib.contextmanager
def logging_to_wandb(run: Run) -> Iterator[None]:
    """Keep W&B up to date while the block runs, if the run asks for it."""
    if not run.settings.wandb:
        yield
        return
    # It stops when its input closes, which a SIGKILL of this process brings about too. Ctrl-C does not reach it.
    command = [sys.executable, "-P", "-m", __name__, str(run.path.absolute())]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        try:
            process.communicate(timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            warn(f"W&B did not finish in {PATIENCE_SECONDS} s. {_how_to_sync(run)}")


def _how_to_sync(run: Run) -> str:
    return f"To upload the metrics later, run `offline-rl sync {shlex.quote(str(run.path))}`."


def _client_settings() -> Any:
    """W&B's settings as the user's environment and files give them."""
    import wandb

    return wandb.setup(wandb.Settings(**_QUIET)).settings


def end_service() -> None:
    """End W&B's service process, which keeps a run's ID taken even after a failed start."""
    import wandb

    wandb.teardown(exit_code=1)


def has_key() -> bool:
    import requests

    client = _client_settings()
    return bool(client.api_key or client.identity_token_file or requests.utils.get_netrc_auth(client.base_url))


def obstacle() -> str | None:
    """Why W&B's server cannot be used now. Asking first takes seconds; its client would retry for minutes."""
    import requests

    if not has_key():
        return "there is no API key (`wandb login` stores one)"
    url = _client_settings().base_url
    try:
        status = requests.head(url, timeout=CONTACT_SECONDS).status_code
    except requests.ReadTimeout:
        return None  # It is there but slow, and the client's own time limit decides.
    except requests.RequestException:
        return f"{url} cannot be reached"
    return f"{url} answers {status}" if status in (429, 500, 502, 503, 504) else None


def overruled_variables(run: Run) -> list[str]:
    """A warning for each of W&B's variables that loses to one of the run's settings."""
    keys = {"WANDB_PROJECT": "wandb_project", "WANDB_ENTITY": "wandb_entity", "WANDB_RUN_GROUP": "wandb_group"}
    ours = dict(run.settings)
    return [
        f"{name} is not used, because the run has {key}={ours[key]}. Set {key} instead."
        for name, key in keys.items()
        if ours[key] and os.environ.get(name) not in (None, "", ours[key])
    ]


def _time_limit(name: str, otherwise: float) -> float:
    """The user's own limit, if they set one."""
    return getattr(_client_settings(), name) if os.environ.get(f"WANDB_{name.upper()}") else otherwise


class Position(NamedTuple):
    """How far W&B has got. Steps decide, since extending a run can remove the row at its former end."""

    rows: int = 0
    step: int | None = None

    def remaining(self, rows: list[Row]) -> list[Row]:
        return rows[self.rows :] if self.step is None else [row for row in rows if row["step"] > self.step]


class WandbLogger:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.folder = run.path.absolute() / "wandb"
        self.folder.mkdir(exist_ok=True)
        self._state = self.folder / "mirror.json"
        self.remote: Any = None
        self.online = False
        self.sent = self.uploaded = Position()

    def locked(self) -> FileLock:
        return file_lock(self.folder / ".lock")

    def start(self, online: bool, start_seconds: float = START_SECONDS, finish_seconds: float = FINISH_SECONDS) -> None:
        import wandb

        settings = self.run.settings
        config = settings.model_dump() | {"dataset_fingerprint": self.run.record.dataset.fingerprint}
        method = read_method(self.run)
        if method:
            config["method"] = method.name
        self.uploaded = self._uploaded()
        if not online:
            self._drop_offline_folders()
        self.remote = wandb.init(
            id=self.run.record.id,
            name=self.run.path.resolve().name,
            project=settings.wandb_project,
            entity=settings.wandb_entity,
            group=settings.wandb_group,
            job_type=settings.algorithm,
            config=config,
            dir=self.folder.parent,
            mode="online" if online else "offline",
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(
                **_QUIET,
                disable_git=True,
                init_timeout=_time_limit("init_timeout", start_seconds),
                finish_timeout=_time_limit("finish_timeout", finish_seconds),
                finish_timeout_raises=True,
            ),
        )
        self.remote.define_metric("*", step_metric="step")
        self.online = online
        # `remote.step` reads 0 after a resume, so the count comes from the summary.
        self.sent = self.uploaded
        if online:
            self.sent = Position(self.remote.summary.get("_step", -1) + 1, self.remote.summary.get("step"))
            self._drop_offline_folders()

    def send_new_rows(self) -> int:
        rows = self.sent.remaining(self.run.metrics.read())
        timing = {row["step"]: row for row in self.run.timing.read()} if rows else {}
        for row in rows:
            self.remote.log(row | {f"time/{k}": v for k, v in timing.get(row["step"], {}).items() if k != "step"})
        if rows:
            self.sent = Position(self.sent.rows + len(rows), rows[-1]["step"])
        self._save(self.sent if self.online else self.uploaded, self.sent)
        return len(rows)

    def finish(self) -> None:
        self.remote.finish(exit_code=int(self.run.status().state == "failed"))

    def _save(self, uploaded: Position, written: Position) -> None:
        counts = {"uploaded": uploaded.rows, "written": written.rows}
        write_json(self._state, counts | {"uploaded_step": uploaded.step, "written_step": written.step})

    def _uploaded(self) -> Position:
        state = read_json(self._state, "Delete it.") if self._state.exists() else {}
        synced_by_hand = any(self.folder.glob("offline-run-*/*.wandb.synced"))
        key = "written" if synced_by_hand else "uploaded"
        return Position(state.get(key, 0), state.get(f"{key}_step"))

    def _drop_offline_folders(self) -> None:
        """They hold nothing that the metrics file lacks, and a kill leaves them cut short."""
        self._save(self.uploaded, self.uploaded)
        for folder in self.folder.glob("offline-run-*"):
            shutil.rmtree(folder, ignore_errors=True)


def sync(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Send each run's rows that the server lacks. A run that fails has an `error`, and the others go on."""
    try:
        reason = obstacle()
        if reason:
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
    # Rows past a live run's last checkpoint may yet be rolled back, and its own logger owns the folder.
    if run.is_training() or not run.metrics.read():
        return {"skipped": "still training; sync it when it stops" if run.is_training() else "nothing is logged yet"}
    for text in overruled_variables(run):
        warn(text)
    logger = WandbLogger(run)
    with logger.locked():
        logger.start(online=True, start_seconds=SYNC_START_SECONDS, finish_seconds=SYNC_UPLOAD_SECONDS)
        result = {"rows": logger.send_new_rows(), "url": logger.remote.url}
        logger.finish()
    return result


def _follow(run: Run, tell: Callable[[str], None]) -> None:
    logger = WandbLogger(run)
    mode = _client_settings().mode
    if mode == "disabled":
        return
    for text in overruled_variables(run):
        tell(f"warning: {text}")
    with logger.locked():
        asked_offline = mode in ("offline", "dryrun")
        reason = None if asked_offline else obstacle()
        if not (asked_offline or reason):
            try:
                logger.start(online=True)
                tell(f"W&B: {logger.remote.url}")
            except Exception as error:
                reason = f"it did not start ({first_line(error)})"
                end_service()
        if asked_offline or reason:
            start = f"warning: W&B is offline because {reason}." if reason else "W&B is offline."
            tell(f"{start} {_how_to_sync(run)}")
            logger.start(online=False)
        size_sent = -1
        ended = False
        while not ended:
            ended = bool(select.select([sys.stdin], [], [], 1)[0])
            size = run.metrics.path.stat().st_size
            if size != size_sent:
                size_sent = size
                logger.send_new_rows()
        logger.finish()


def _main(path: Path) -> None:
    # SLURM signals every process of a job. This one still has the last rows to send.
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    run = Run.open(path)
    # wandb's own chatter and tracebacks go to a file; only our lines reach the user.
    terminal = os.fdopen(os.dup(2), "w", buffering=1)
    (path / "wandb").mkdir(exist_ok=True)
    os.dup2(os.open(path / "wandb" / "mirror.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), 2)

    def tell(text: str) -> None:
        with contextlib.suppress(OSError):
            print(printable(text), file=terminal)

    try:
        _follow(run, tell)
    except Exception as error:
        tell(f"warning: W&B stopped ({first_line(error)}); training is not affected. {_how_to_sync(run)}")
        raise


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
