"""Loading, scoring, judging and exporting trained policies."""

import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._envs.make import NoEnvironment, UserEnvironment
from offline_rl._export.export import ExportedPolicy, convert, export_paths, write_export
from offline_rl._inference.evaluation import Score, as_stored, evaluator_for, score_policy
from offline_rl._inference.policy import Decision, Policy, TrainedAlgorithm
from offline_rl._inference.video import film
from offline_rl._ope import ranking
from offline_rl._ope.agents import ModuleAgent
from offline_rl._ope.results import (
    BehaviourEstimate,
    ImportanceEstimate,
    Interval,
    MeasureEstimate,
    RankedPolicy,
    Ranking,
    latest_verdict,
)
from offline_rl._policy.policy import PolicyModule
from offline_rl._runs.discovery import find_runs, is_policy_file
from offline_rl._runs.evaluations import require_valid_name, write_evaluation
from offline_rl._runs.run import Run, is_run
from offline_rl._settings.user_code import load_function
from offline_rl._sources.fetch import reopen
from offline_rl._train.building import saved_algorithm, saved_policy
from offline_rl.api._arguments import optional_path

__all__ = [
    "BehaviourEstimate",
    "Decision",
    "ExportedPolicy",
    "ImportanceEstimate",
    "Interval",
    "MeasureEstimate",
    "Policy",
    "RankedPolicy",
    "Ranking",
    "Score",
    "TrainedAlgorithm",
    "estimate",
    "evaluate",
    "export_policy",
    "load_algorithm",
    "load_policy",
]

Folder = str | PathLike[str]
Judged = Folder | Callable[..., Any]
MOST_GRID_POINTS = 1000
_LIMITS = {"episodes": (1, 100_000), "seed": (0, 2**32 - 1), "steps": (1, 10**12), "horizon": (1, 100_000)}


def load_policy(
    run: Folder, policy: str | int = "last", *, algorithm: type | None = None, settings: Mapping[str, Any] | None = None
) -> Policy:
    """A function from raw observations to actions. `policy` is `last`, `best`, or the update that one was kept at.

    `algorithm` is needed only for a class with no file whose actor is its own. `settings` may change those that only
    acting reads, such as `target_return`.
    """
    opened = Run.open(_path(run))
    module, _ = saved_policy(opened, opened.saved_policy(policy), algorithm, settings)
    return Policy(module, opened)


def load_algorithm(run: Folder, *, algorithm: type | None = None) -> TrainedAlgorithm:
    """The networks of a run's newest checkpoint, with `q(observations, actions)` and `v(observations)`.

    `algorithm` is needed only for a class with no file, as in a notebook.
    """
    opened = Run.open(_path(run))
    return TrainedAlgorithm(opened, saved_algorithm(opened, algorithm))


def evaluate(
    runs: Folder | Iterable[Folder],
    policy: str | int = "last",
    *,
    episodes: int | None = None,
    seed: int | None = None,
    env: str | UserEnvironment | None = None,
    env_args: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    video: Folder | None = None,
    name: str | None = None,
    algorithm: type | None = None,
) -> Score | list[Score]:
    """Score saved policies in an environment. One run gives a `Score`; a list, a sweep or `policy="all"` gives a list.

    `episodes` and `seed` default to the run's own, which repeats its logged score. `env` is a Gymnasium ID, your own
    environment, or a function that builds one, and `env_args` are arguments for an ID or for the dataset's environment.
    `video` is an MP4 or GIF file for the first episode. `settings` and `algorithm` are as in `load_policy`.

    A list of `env_args`, or of a setting's values, is a grid, and gives a list. With `name`, each run keeps its scores,
    and reports make a table of them.
    """
    if name is not None:
        require_valid_name(name)
    episodes, seed = _whole_numbers(episodes=episodes, seed=seed)
    chosen = {run: run.saved_policies(str(policy)) for run in _find_runs(runs)}
    is_grid = isinstance(env_args, Sequence) or any(isinstance(one, list | tuple) for one in (settings or {}).values())
    points = _grid(env_args or {}, settings or {})
    count = sum(map(len, chosen.values())) * len(points)
    if video and count > 1:
        raise OfflineRLError(f"--video films one policy, and {count} are named. Pass one run and one --policy.")
    run_steps = {run: run.status().step for run in chosen}
    scores: dict[Run, list[Score]] = {run: [] for run in chosen}
    for run, paths in chosen.items():
        for path, (arguments, changes) in itertools.product(paths, points):
            evaluator, other = evaluator_for(run, episodes, seed, env, arguments)
            module, step = saved_policy(run, path, algorithm, changes)
            if video:
                film(evaluator, module, Path(video))
            score = score_policy(run, path, module, step, evaluator, other)
            scores[run].append(dataclasses.replace(score, changed_settings=changes, video=optional_path(video)))
    if name:
        for run, its_scores in scores.items():
            write_evaluation(run, name, run_steps[run], list(map(as_stored, its_scores)))
    every_score = list(itertools.chain(*scores.values()))
    is_one_run = isinstance(runs, str | PathLike) and is_run(Path(runs))
    return every_score[0] if is_one_run and not is_grid and str(policy).strip().lower() != "all" else every_score


def _grid(env_args: Any, settings: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Each combination of the environment's arguments and the acting settings."""
    environments = [env_args] if isinstance(env_args, Mapping) else list(env_args)
    axes = [given if isinstance(given, list | tuple) else [given] for given in settings.values()]
    size = len(environments) * math.prod(map(len, axes))
    if not 1 <= size <= MOST_GRID_POINTS:
        raise OfflineRLError(f"This grid has {size:,} points. Give it from 1 to {MOST_GRID_POINTS:,}.")
    acting = [dict(zip(settings, values, strict=True)) for values in itertools.product(*axes)]
    points = list(itertools.product(environments, acting))
    if len(set(map(repr, points))) < size:
        raise OfflineRLError("A value is in the grid twice, and would count twice. Give each once.")
    return points


def estimate(
    runs: Judged | Iterable[Judged] | Mapping[str, Judged],
    policy: str | int = "all",
    *,
    dataset: str | None = None,
    steps: int | None = None,
    horizon: int | None = None,
    seed: int = 0,
    noise: Literal["normal", "zero"] | None = None,
    limit: str | Sequence[str] = (),
    algorithm: type | None = None,
) -> Ranking | list[Ranking]:
    """Say from a log alone whether each policy beats the logging policy, as `eval --offline` does.

    Beside runs, it takes ONNX files, functions and `"FILE.py:function"`; a dict gives those names. `dataset` judges
    them all, in place of each run's own. The result is one `Ranking`, or a list of them if the runs have several
    datasets. A run keeps its estimates, for reports. `steps` are the updates that fit the model, and `horizon` judges
    stretches of that many steps in place of whole episodes. `noise` is what an ONNX input of that name gets; by
    default, normal draws. `limit`, such as `"hot <= 0.01"`, bounds a measure for every policy, beside a run's own
    `measure_limit`. `algorithm` is as in `load_policy`.
    """
    steps, horizon, first_seed = _whole_numbers(steps=steps, horizon=horizon, seed=seed)
    if noise not in (None, "normal", "zero"):
        raise OfflineRLError(f"noise={noise!r} is not valid. Choose 'normal' or 'zero'.")
    folders, outsiders = _sorted_by_kind(runs)
    if outsiders and not folders and policy != "all":
        raise OfflineRLError("--policy chooses among a run's policies, and no run is named. Leave it out.")
    opened = _find_runs(folders) if folders or not outsiders else []
    plans = []
    for store, its_runs in ranking.stores_for(opened, dataset, bool(outsiders)):
        kept = ranking.kept_policies(its_runs, str(policy), algorithm, store)
        plans.append((store, [*kept, *ranking.outside_policies(outsiders, noise, store)]))
    limits = limit if isinstance(limit, str) else ";".join(limit)
    rankings = [ranking.rank(store, candidates, steps, horizon, first_seed or 0, limits) for store, candidates in plans]
    return rankings[0] if len(rankings) == 1 else rankings


def _sorted_by_kind(given: Any) -> tuple[list[Any], list[tuple[str, ranking.Outsider]]]:
    """The folders of runs, and the other policies with their names."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        is_several = isinstance(given, Iterable) and not isinstance(given, str | PathLike)
        pairs = [(None, one) for one in (given if is_several else [given])]
    folders = []
    outsiders: list[tuple[str, ranking.Outsider]] = []
    for name, one in pairs:
        if isinstance(one, Policy):
            raise OfflineRLError("A loaded policy plays one episode at a time. Pass its run's folder instead.")
        if callable(one):
            outsiders.append((name or getattr(one, "__name__", type(one).__name__), one))
        elif is_policy_file(_path(one)):
            path = Path(one)
            outsiders.append((name or str(path), path if path.suffix.lower() == ".onnx" else load_function(str(path))))
        elif name:
            raise OfflineRLError(f"A run is known by its folder, so {one} cannot be named {name}. Pass runs in a list.")
        else:
            folders.append(one)
    return folders, outsiders


def export_policy(
    run: Folder,
    out: Folder | None = None,
    *,
    policy: str | int = "last",
    stochastic: bool = False,
    network_only: bool = False,
    settings: Mapping[str, Any] | None = None,
    algorithm: type | None = None,
) -> ExportedPolicy:
    """Write a policy as ONNX and as a `torch.export` program, with a JSON card; by default to the run's `exported/`.

    `stochastic` adds the action's distribution to the outputs. A policy that searches, as EfficientZero's does, cannot
    be exported whole: `network_only` exports its bare network, and gives that network's own score. `settings` and
    `algorithm` are as in `load_policy`.
    """
    opened = Run.open(_path(run))
    source = opened.saved_policy(policy)
    paths = export_paths(Path(out or opened.path / "exported" / "policy"))
    module, step = saved_policy(opened, source, algorithm, settings)
    stand_in = module.actor.for_export()
    if not stand_in:
        if network_only:
            raise OfflineRLError(f"The policy of {opened.path} can be exported whole. Leave out --network-only.")
        verdict = None if settings else latest_verdict(opened, step)
        graph, program, card = convert(opened, module, step, stochastic, verdict)
        return write_export(paths, graph, program, card | ({"changed_settings": dict(settings)} if settings else {}))

    module.actor, note = stand_in
    if not network_only:
        raise OfflineRLError(
            f"An export would act otherwise than the policy that was scored. {note} To export that much, and to get "
            "its own score, add --network-only."
        )
    if settings:
        raise OfflineRLError(f"--set would change nothing in this export. {note}")
    graph, program, card = convert(opened, module, step, stochastic)
    return write_export(paths, graph, program, card | {"note": note, "score": _own_score(opened, source, module, step)})


def _own_score(run: Run, source: Path, policy: PolicyModule, step: int) -> dict[str, Any] | None:
    """What a stand-in earns in the run's evaluation episodes or, without an environment, is estimated to."""
    with contextlib.suppress(NoEnvironment):
        score = score_policy(run, source, policy, step, *evaluator_for(run, None, None, None, {}))
        return {key: getattr(score, key) for key in ("mean_return", "std_return", "episodes", "seed")}
    if not (run.record.dataset.episodes and run.record.dataset.has_rewards):
        warn("The exported network has no score, since there is neither an environment nor a reward to judge it by.")
        return None
    store = reopen(run.record.dataset)
    agent = ModuleAgent(str(run.path), policy, run.record.dataset, store.manifest)
    (estimated,) = ranking.rank(store, [ranking.Candidate(str(run.path), agent)], None, None, 0).policies
    figures = dataclasses.asdict(estimated)
    return {key: figures[key] for key in ("gain", "expected_return", "verdict", "reason", "warnings")}


def _path(run: Any) -> Path:
    if not isinstance(run, str | PathLike):
        raise OfflineRLError(f"A run is a folder, or what `offline_rl.train` returned, not a {type(run).__name__}.")
    return Path(run)


def _find_runs(runs: Any) -> list[Run]:
    is_several = isinstance(runs, Iterable) and not isinstance(runs, str | PathLike)
    opened = find_runs([_path(run) for run in (runs if is_several else [runs])])
    if not opened:
        raise OfflineRLError("There is no run to evaluate. Pass a run's folder or a sweep's.")
    return opened


def _whole_numbers(**values: Any) -> list[int | None]:
    for name, value in values.items():
        low, high = _LIMITS[name]
        if value is not None and not (isinstance(value, numbers.Integral) and low <= int(value) <= high):
            raise OfflineRLError(f"{name}={value} is over the limit, or not valid. Choose from {low} to {high:,}.")
    return [None if value is None else int(value) for value in values.values()]
