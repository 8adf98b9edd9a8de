"""Training, resuming and fine-tuning."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import gymnasium as gym

from offline_rl._auto.preset import resolve_on_data
from offline_rl._core.console import warn_once_each
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.signals import Stopped
from offline_rl._launch import grid, local, plan
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.discovery import find_run_folders, find_runs
from offline_rl._runs.run import Run, is_run
from offline_rl._settings.registry import find_algorithm
from offline_rl._settings.resolve import COMMAND_LINE
from offline_rl._train import lifecycle, trainer
from offline_rl._train.check import find_mistakes
from offline_rl._train.lent_environment import environment_id, lend
from offline_rl.api._arguments import PathLike, as_list, optional_path

__all__ = ["TrainedRun", "check_algorithm", "finetune", "resume", "settings", "train"]
RowCallback = Callable[[dict[str, float]], object]


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A run's folder. It serves wherever a path does, and `TrainedRun(path)` opens an earlier run."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting that it trains with."""
        return self._open().settings.model_dump()

    @property
    def metrics(self) -> list[dict[str, float]]:
        """One row for each logged update, ready for `pandas.DataFrame`."""
        return self._open().metrics.read()

    @property
    def step(self) -> int:
        """How many updates it has made."""
        return self._open().status().step

    @property
    def mean_return(self) -> float | None:
        """Of its latest evaluation; None if it has had none."""
        return self._open().status().latest_return

    @property
    def collapse(self) -> str | None:
        """How its return or its Q has collapsed, and what to try; None if neither has."""
        return collapse_of(self._open())

    def _open(self) -> Run:
        return Run.open(Path(self.path))


@overload
def train(algorithm: str | type, dataset: str | None = None, *, seeds: None = None, **settings: Any) -> TrainedRun: ...
@overload
def train(
    algorithm: str | type, dataset: str | None = None, *, seeds: Iterable[int] | str, **settings: Any
) -> list[TrainedRun]: ...
def train(
    algorithm: str | type,
    dataset: str | None = None,
    *,
    env: str | gym.Env | None = None,
    seeds: Iterable[int] | str | None = None,
    out: PathLike | None = None,
    preset: str | Sequence[str] = (),
    config: PathLike | None = None,
    callback: RowCallback | None = None,
    **settings: Any,
) -> TrainedRun | list[TrainedRun]:
    """Train a policy, fetching the dataset if needed. Any further keyword is a setting.

    `algorithm` is a name, `FILE.py:Class`, `package.module:Class` or the class itself. `env` is a Gymnasium environment
    or its ID: the one to learn in, or with a dataset the one to evaluate in. With `seeds`, the runs train together as a
    population, `out` is the folder that holds them, and the result is a list. `callback` gets each row of metrics as it
    is written, with the run's `seed` added if there are `seeds`. An interrupt saves a checkpoint before it raises
    KeyboardInterrupt.
    """
    overrides = _as_text(settings | ({} if dataset is None else {"dataset": dataset}))
    if seeds is not None:
        if "seed" in overrides:
            raise OfflineRLError("seed and seeds are both given. Keep one.")
        overrides["seed"] = seeds if isinstance(seeds, str) else ",".join(map(str, as_list(seeds)))
    with _as_a_command(), contextlib.nullcontext(env) if isinstance(env, str | None) else lend(env) as name:
        overrides |= {"env": name} if name else {}
        layers = Layers(algorithm, overrides, as_list(preset), optional_path(config), "in the call")
        if seeds is None:
            return train_one(layers, optional_path(out), callback)
        return train_grid(layers, optional_path(out), callback)


class Layers(NamedTuple):
    """Where the settings of `train` come from, as `resolve_on_data` takes them."""

    algorithm: str | type
    overrides: dict[str, Any]
    presets: Sequence[str]
    config: Path | None
    given: str = COMMAND_LINE

    def with_eval_env(self) -> dict[str, Any]:
        """The overrides. Beside a dataset, `env` is the environment to evaluate in."""
        if not {"dataset", "env"} <= self.overrides.keys():
            return self.overrides
        if "env" in find_algorithm(self.algorithm).settings_class.model_fields:
            return self.overrides
        return {"eval_env" if key == "env" else key: value for key, value in self.overrides.items()}


def train_one(layers: Layers, out: Path | None, callback: RowCallback | None = None) -> TrainedRun:
    resolved = resolve_on_data(*layers._replace(overrides=layers.with_eval_env()))
    return _trained(lifecycle.create_run(resolved.settings, out, resolved.automatic), callback)


def train_grid(layers: Layers, out: Path | None, callback: RowCallback | None = None) -> list[TrainedRun]:
    specs = grid.expand([layers.algorithm], layers.with_eval_env(), layers.presets, layers.config)
    runs = local.train_here(specs, out or plan.default_folder(specs), _with_seed(callback))
    return [TrainedRun(run.path.absolute()) for run in runs]


def resume(
    run: PathLike,
    *,
    algorithm: type | None = None,
    env: gym.Env | None = None,
    callback: RowCallback | None = None,
    **settings: Any,
) -> Any:
    """Go on with a run from its last checkpoint, and return it. `steps=N` makes it longer.

    For a folder that holds several runs, it goes on with all, and returns a list. `algorithm` is needed only for a
    class with no file, as in a notebook, and `env` only for a run that was given an environment object.
    """
    path = Path(run)
    is_single = is_run(path) or not path.is_dir()
    runs = [Run.open(path)] if is_single else find_runs([path])
    with _as_a_command(), _lent_again(env, runs[0]):
        lifecycle.prepare_to_resume(runs, _as_text(settings), algorithm)
        if is_single:
            return _trained(runs[0], callback)
        trainer.train(*runs, callback=_with_seed(callback))
        return [TrainedRun(member.path.absolute()) for member in runs]


def finetune(
    run: PathLike,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    algorithm: type | None = None,
    env: gym.Env | None = None,
    callback: RowCallback | None = None,
    **settings: Any,
) -> Any:
    """Start a new run from this one's last checkpoint, learning in the environment as well as from the dataset.

    It has the same settings, but for any given here. `algorithm`, `env` and `callback` are as for `resume`.
    For a folder that holds several runs, it fine-tunes each, and returns a list.
    """
    path = Path(run)
    is_single = is_run(path) or not path.is_dir()
    parents = [Run.open(folder) for folder in ([path] if is_single else find_run_folders([path]))]
    arguments = _as_text(settings), optional_path(config), optional_path(out), algorithm
    with _as_a_command(), _lent_again(env, parents[0]):
        if is_single:
            return _trained(lifecycle.create_finetuning(parents[0], *arguments), callback)
        runs = lifecycle.create_finetunings(path, parents, *arguments)
        trainer.train(*runs, callback=_with_seed(callback))
        return [TrainedRun(member.path.absolute()) for member in runs]


def settings(
    algorithm: str | type, *, preset: str | Sequence[str] = (), config: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Every setting that `train` would use, given the same arguments. With no dataset or preset, the published ones."""
    values = _as_text(settings)
    resolved = resolve_on_data(algorithm, values, as_list(preset), optional_path(config), "in the call", listing=True)
    return resolved.settings.model_dump(mode="json")


def check_algorithm(algorithm: str | type, **settings: object) -> list[str]:
    """The mistakes in an algorithm that would break resuming, CUDA graphs or populations; empty if none is found.

    It makes a few updates on made-up data, with these settings.
    """
    return find_mistakes(algorithm, settings)


def _trained(run: Run, callback: RowCallback | None) -> TrainedRun:
    trainer.train(run, callback=callback and (lambda _, row: callback(dict(row))))
    return TrainedRun(run.path.absolute())


def _with_seed(callback: RowCallback | None) -> trainer.Callback | None:
    return callback and (lambda run, row: callback(row | {"seed": run.settings.seed}))


def _lent_again(env: gym.Env | None, run: Run) -> contextlib.AbstractContextManager[object]:
    if env is None:
        return contextlib.nullcontext()
    if environment_id(run.record.dataset) not in (dict(run.settings).get(key) for key in ("env", "eval_env")):
        raise OfflineRLError(f"{run.path} began without `env`, and its environment cannot change. Leave it out.")
    return lend(env, environment_id(run.record.dataset))


def _as_text(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As text, values are read exactly as the command line's are: True is no count, and NumPy's numbers are numbers."""
    return {key: value if isinstance(value, list | tuple | dict) else str(value) for key, value in settings.items()}


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    warn_once_each()
    try:
        yield
    except Stopped as stopped:
        raise (KeyboardInterrupt() if stopped.cause == signal.SIGINT else SystemExit(128 + stopped.cause)) from None
