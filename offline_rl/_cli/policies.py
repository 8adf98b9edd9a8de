"""Commands for trained policies."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offline_rl._cli.shared import Json, WhichPolicy, one_or_many, show
from offline_rl._core.console import amount, note, warn
from offline_rl._core.errors import OfflineRLError

if TYPE_CHECKING:
    from offline_rl._inference.scoring import Protocol
    from offline_rl._runs.run import Run

app = typer.Typer()

Acting = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A setting that only acting reads, as target_return. Repeatable."),
]


@app.command("eval")
def evaluate(
    paths: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or a sweep's.")],
    policy: Annotated[
        str | None, typer.Option(metavar="WHICH", help="last, best, all, or an update. [default: last; offline, all]")
    ] = None,
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="[default: the run's eval_episodes]")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32 - 1, metavar="N", help="[default: the run's eval_seed; offline, 0]")
    ] = None,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="Score in this Gymnasium environment instead.")] = None,
    env_arguments: Annotated[
        list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="For the environment. Repeatable.")
    ] = None,
    acting: Acting = None,
    offline: Annotated[bool, typer.Option("--offline", help="Estimate from the dataset alone.")] = False,
    discount: Annotated[
        float | None, typer.Option(help="Offline, for fitted Q evaluation. [default: the runs' own]")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Offline: updates that fit Q. [default: 40 / (1 - discount)]"),
    ] = None,
    horizon: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, metavar="N", help="Offline: judge stretches of N steps. [default: episodes]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score saved policies in their environment; without one, say whether each beats the logging policy."""
    from offline_rl._runs.discovery import find_runs

    runs = find_runs(paths)
    flags = {"--video": video, "--episodes": episodes, "--env": env, "--env-arg": env_arguments, "--set": acting}
    online_flag = next((flag for flag, value in flags.items() if value), None)
    if not (offline or env) and (lacking := [run for run in runs if not run.record.dataset.names_environment]):
        name = lacking[0].record.dataset.dataset_id
        if online_flag:
            raise OfflineRLError(f"{name} names no environment. Leave out {online_flag}, or name one with --env.")
        note(f"{name} names no environment, so returns are estimated from the data.")
        offline = True
    if offline and online_flag:
        raise OfflineRLError(f"{online_flag} runs the environment, and --offline does not. Keep one.")
    if not offline and (steps or horizon or discount is not None):
        raise OfflineRLError("--steps, --horizon and --discount belong to the estimate from data. Add --offline.")
    if offline:
        from offline_rl._cli.ranking_text import ranking_text, warnings_of
        from offline_rl._ope.ranking import rank

        rankings = rank(runs, policy or "all", discount, steps, seed or 0, horizon)
        show(one_or_many(rankings), "\n\n".join(map(ranking_text, rankings)), as_json)
        for text in (text for ranking in rankings for text in warnings_of(ranking)):
            warn(text)
    else:
        from offline_rl._inference.scoring import protocol_of
        from offline_rl._settings.resolve import parse_overrides

        changes = parse_overrides(acting or [])
        protocols = {
            run: dataclasses.replace(protocol_of(run, episodes, seed, env, env_arguments or []), acting=changes)
            for run in runs
        }
        plans = [(run, path, protocols[run]) for run in runs for path in run.saved_policies(policy or "last")]
        results = _scores(plans, video)
        lines = [_score_text(result, run) for result, (run, *_) in zip(results, plans, strict=True)]
        show(one_or_many(results), "\n".join(lines), as_json)


def _scores(plans: "list[tuple[Run, Path, Protocol]]", video: Path | None) -> list[dict[str, Any]]:
    from offline_rl._inference.scoring import score

    if not video:
        return [score(*plan) for plan in plans]
    from offline_rl._inference.video import record, require_writable

    if len(plans) > 1:
        raise OfflineRLError(f"--video films one policy, and {len(plans)} are named. Pass one run and one --policy.")
    require_writable(video)
    ((run, path, protocol),) = plans
    record(run, protocol.dataset, path, protocol.seed, video, protocol.acting)
    return [score(run, path, protocol) | {"video": str(video)}]


def _score_text(result: dict[str, Any], run: "Run") -> str:
    text = f"{result['run']}: return {amount(result['mean_return'])} ± {amount(result['std_return'])}"
    if result["success_rate"] is not None:
        text += f", success {result['success_rate']:.0%},"
    data = "" if result["dataset_mean_return"] is None else f"; the data's is {run.data_return}"
    text += f" over {result['episodes']} episodes ({result['policy']} policy, update {result['step']:,}{data})"
    if changes := result["changed_settings"]:
        text += f"\n  with {' '.join(f'{key}={value}' for key, value in changes.items())}"
    if other := result["other_environment"]:
        arguments = "".join(f" {key}={value}" for key, value in other["arguments"].items())
        text += f"\n  in {other['id']}{arguments}, which you chose in place of the dataset's environment"
    if reference := result["reference"]:
        scale = f"0 is {amount(reference['low'])} and 100 is {amount(reference['high'])}, from {reference['name']}"
        text += f"\n  normalised score {amount(result['normalized_score'])} ({scale})"
    return text + (f"\nWrote {result['video']}" if "video" in result else "")


@app.command("export-policy")
def export_policy(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: RUN/exported/policy.onnx]")] = None,
    policy: WhichPolicy = "last",
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Also give the action's distribution.")] = False,
    acting: Acting = None,
    as_json: Json = False,
) -> None:
    """Write a policy as FILE.onnx and FILE.pt2 (torch.export), with a card, FILE.json."""
    from offline_rl._runs.run import Run

    source = (run := Run.open(path)).saved_policy(policy)

    from offline_rl._export.exporting import export
    from offline_rl._settings.resolve import parse_overrides

    facts = export(run, source, out, stochastic, parse_overrides(acting or []))
    show(facts, "Wrote {onnx}, {torch_export} and {card} (update {step:,})".format_map(facts), as_json)
