"""The commands `eval`, `export-policy` and `shadow`."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from offline_rl._cli.shared import Json, WhichPolicy, aligned, show
from offline_rl._core.console import amount, note
from offline_rl._core.errors import OfflineRLError, first_line

if TYPE_CHECKING:
    from offline_rl.api.evaluation import Ranking, Score

app = typer.Typer()

LOGGER = "the logging policy"
Acting = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting that only acting reads, as target_return. Repeatable."),
]


@app.command("eval")
def evaluate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="Runs' folders, or a sweep's. Offline, also FILE.onnx or FILE.py:function."
        ),
    ],
    policy: Annotated[
        str | None, typer.Option(metavar="WHICH", help="last, best, all, or an update. [default: last; offline, all]")
    ] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: the run's eval_episodes]")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32 - 1, metavar="N", help="[default: the run's eval_seed; offline, 0]")
    ] = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="Score in this Gymnasium environment instead.")] = None,
    env_args: Annotated[
        list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="For the environment. Repeatable.")
    ] = None,
    acting: Acting = None,
    name: Annotated[str | None, typer.Option(help="Keep the scores under this name, for reports.")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Estimate from the dataset alone.")] = False,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID", help="Estimate from this dataset. [default: each run's own]")
    ] = None,
    noise: Annotated[
        Literal["normal", "zero"] | None, typer.Option(help="Offline: for an ONNX input named noise. [default: normal]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Offline: updates that fit the model. [default: by its size]")
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Offline: judge stretches of N steps. [default: episodes]")
    ] = None,
    limits: Annotated[
        list[str] | None, typer.Option("--limit", metavar="LIMIT", help="Offline: such as 'hot<=0.01'. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score saved policies in their environment; without one, say whether each beats the logging policy."""
    from offline_rl._runs.discovery import find_runs, is_policy_file
    from offline_rl._settings.resolve import parse_overrides

    flags: dict[str, Any] = {"--video": video, "--episodes": episodes, "--env": env, "--env-arg": env_args}
    flags |= {"--set": acting, "--name": name is not None}
    online_flag = next((flag for flag, value in flags.items() if value), None)
    has_files = any(map(is_policy_file, paths))
    if (dataset or has_files) and online_flag:
        raise OfflineRLError(f"--dataset, an ONNX file and a function ask for an estimate. Leave out {online_flag}.")
    offline = offline or bool(dataset) or has_files
    datasets = [] if offline else [run.record.dataset for run in find_runs(paths)]
    lacking = [one.dataset_id for one in datasets if not one.names_environment]
    if lacking and not env:
        if online_flag:
            raise OfflineRLError(f"{lacking[0]} names no environment. Leave out {online_flag}, or name one with --env.")
        note(f"{lacking[0]} names no environment, so returns are estimated from the data.")
        offline = True
    if offline and online_flag:
        raise OfflineRLError(f"{online_flag} runs the environment, and --offline does not. Keep one.")
    if not offline and (steps or horizon or noise or limits):
        raise OfflineRLError("--steps, --horizon, --noise and --limit belong to the estimate from data. Add --offline.")

    from offline_rl.api import evaluation

    if offline:
        result = evaluation.estimate(
            paths,
            policy or "all",
            dataset=dataset,
            steps=steps,
            horizon=horizon,
            seed=seed or 0,
            noise=noise,
            limit=limits or (),
        )
        _show_rankings(result if isinstance(result, list) else [result], as_json)
        return
    settings = {key: text.split(",") if "," in text else text for key, text in parse_overrides(acting or []).items()}
    options: dict[str, Any] = {"env_args": _parse_env_args(env_args or []), "settings": settings, "name": name}
    scores: Any = evaluation.evaluate(
        paths, policy or "last", episodes=episodes, seed=seed, env=env, video=video, **options
    )
    show(_as_json(scores), "\n".join(map(_score_text, scores)), as_json)


@app.command("export-policy")
def export_policy(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: RUN/exported/policy.onnx]")] = None,
    policy: WhichPolicy = "last",
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Also give the action's distribution.")] = False,
    network_only: Annotated[
        bool, typer.Option("--network-only", help="For a policy that searches: export its bare network, and score it.")
    ] = False,
    acting: Acting = None,
    as_json: Json = False,
) -> None:
    """Write a policy as FILE.onnx and FILE.pt2 (torch.export), with a card, FILE.json."""
    from offline_rl._settings.resolve import parse_overrides
    from offline_rl.api import evaluation

    settings = parse_overrides(acting or [])
    export = evaluation.export_policy(
        path, out, policy=policy, stochastic=stochastic, network_only=network_only, settings=settings
    )
    text = f"Wrote {export.onnx}, {export.torch_export} and {export.card} (update {export.step:,})"
    score = export.score or {}
    if "mean_return" in score:
        text += f"\nThe network alone has a return of {amount(score['mean_return'])} ± {amount(score['std_return'])}."
    elif score:
        from offline_rl._ope.results import Interval, gain_text

        gain = f", with a gain of {gain_text(Interval(**score['gain']))}" if score["gain"] else ""
        text += f"\nThe network alone against {LOGGER}: {score['verdict']}{gain}; {score['reason']}."
    files = {"onnx": str(export.onnx), "torch_export": str(export.torch_export), "card": str(export.card)}
    show(export.details | files, text, as_json)


@app.command()
def shadow(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="A log, read as the run's dataset was.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID", help="A stored log instead. [default: the run's]")
    ] = None,
    policy: WhichPolicy = "last",
    out: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help=".csv, .parquet, .html or .pdf. Repeatable. [default: shadow.csv, shadow.html]"
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a policy over a log, and write its actions beside the logged ones, with a report of how they differ."""
    from offline_rl.api import shadowing

    result = shadowing.shadow(
        path, files or (), dataset=dataset, policy=policy, out=out or ("shadow.csv", "shadow.html")
    )
    facts = {key: value for key, value in vars(result).items() if key not in ("table", "text")}
    show(_as_json([facts]), f"{result.text}\n\nWrote {', '.join(map(str, result.files))}", as_json)


def _parse_env_args(words: list[str]) -> list[dict[str, Any]]:
    """The arguments at each point of the grid."""
    axes: dict[str, list[Any]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (key and equals) or key in axes:
            fault = f"{key} is given twice" if key and equals else f"{word!r} is not an argument"
            raise OfflineRLError(f"{fault}. Write each once, as in --env-arg g=5 or g=5,10.")
        parts = [text] if text.startswith(("[", "{", '"')) else text.split(",")
        axes[key] = [_env_value(key, part) for part in parts]
    points = itertools.islice(itertools.product(*axes.values()), 100_000)  # Far past the limit, which is checked later.
    return [dict(zip(axes, values, strict=True)) for values in points]


def _env_value(key: str, text: str) -> Any:
    """JSON where it reads as such, in any letter case for true, false and null, and text otherwise."""
    constants = {"true": "true", "false": "false", "null": "null", "none": "null"}
    try:
        return json.loads(constants.get(text.lower(), text))
    except (ValueError, RecursionError) as error:
        if text.startswith(("[", "{")):
            raise OfflineRLError(f"The value of {key} is not valid JSON ({first_line(error)}). Mend it.") from None
        return text


def _as_json(results: list[Any], exclude: Any = None) -> Any:
    """One result is printed as an object, and several as a list."""
    from pydantic_core import to_jsonable_python

    objects = [to_jsonable_python(result, exclude=exclude) for result in results]
    return objects[0] if len(objects) == 1 else objects


def _score_text(score: "Score") -> str:
    from offline_rl._runs.run import Run

    text = f"{score.run}: return {amount(score.mean_return)} ± {amount(score.std_return)}"
    if score.success_rate is not None:
        text += f", success {score.success_rate:.0%},"
    data = "" if score.dataset_mean_return is None else f"; the data's is {Run.open(score.run).data_return}"
    text += f" over {score.episodes} episodes ({score.policy} policy, update {score.step:,}{data})"
    if score.changed_settings:
        text += "\n  with " + " ".join(f"{key}={value}" for key, value in score.changed_settings.items())
    if score.other_environment:
        arguments = "".join(f" {key}={value}" for key, value in score.other_environment["arguments"].items())
        text += f"\n  in {score.other_environment['id']}{arguments}, which you chose in place of the dataset's"
    if score.reference and score.normalized_score is not None:
        scale = f"0 is {amount(score.reference.low)} and 100 is {amount(score.reference.high)}"
        text += f"\n  normalised score {amount(score.normalized_score)} ({scale}, from {score.reference.name})"
    return text + (f"\nWrote {score.video}" if score.video else "")


def _show_rankings(rankings: "list[Ranking]", as_json: bool) -> None:
    shared = {"policies": {"__all__": {"dataset", "logger", "notes"}}}
    show(_as_json(rankings, shared), "\n\n".join(map(_ranking_text, rankings)), as_json)


def _ranking_text(ranking: "Ranking") -> str:
    from offline_rl._ope.results import gain_text, measure_rows

    rows = [["policy", "verdict", "gain [95%]", "why"]]
    rows += [[policy.name, policy.verdict, gain_text(policy.gain), policy.reason] for policy in ranking.policies]
    earned = f"On {ranking.dataset}, {LOGGER} earned {amount(ranking.logger.real.value)} an episode."
    tables = filter(None, [rows, measure_rows([(policy.name, policy) for policy in ranking.policies])])
    return "\n\n".join([ranking.verdict, *map(aligned, tables), "\n".join([earned, *ranking.notes])])
