"""Commands for trained policies."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from offline_rl._cli.shared import Json, WhichPolicy, aligned, one_or_many, show
from offline_rl._config.errors import OfflineRLError
from offline_rl._config.messages import note, warn

if TYPE_CHECKING:
    from offline_rl._runs.folder import Run

app = typer.Typer()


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
    offline: Annotated[bool, typer.Option("--offline", help="Estimate from the dataset alone.")] = False,
    discount: Annotated[float | None, typer.Option(help="Offline. [default: the runs' own]")] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Offline: updates of each fit. [default: 100 / (1 - discount)]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score saved policies in their environment; without one, rank them by fitted Q evaluation."""
    from offline_rl._runs.discovery import find_runs

    runs = find_runs(paths)
    if not offline and (lacking := [run for run in runs if not run.record.dataset.names_environment]):
        if video or episodes:
            flag = "--video" if video else "--episodes"
            raise OfflineRLError(f"{lacking[0].record.dataset.dataset_id} names no environment. Leave out {flag}.")
        note(f"{lacking[0].record.dataset.dataset_id} names no environment, so returns are estimated from the data.")
        offline = True
    if offline and (video or episodes):
        raise OfflineRLError("--video and --episodes run the environment, and --offline does not. Keep one.")
    if not offline and (steps or discount is not None):
        raise OfflineRLError("--steps and --discount belong to the estimate from data. Add --offline.")
    if offline:
        from offline_rl._choosing.ranking import rank

        rankings = rank(runs, policy or "all", discount, steps, seed or 0)
        show(one_or_many(rankings), "\n\n".join(map(_ranking_text, rankings)), as_json)
        for one in (one for ranking in rankings for one in ranking["policies"] if one["warnings"]):
            warn(f"Do not trust the estimate of {one['run']} at update {one['step']:,}: {'; '.join(one['warnings'])}.")
    else:
        results = _scores(runs, policy or "last", episodes, seed, video)
        show(one_or_many(results), "\n".join(map(_score_text, results)), as_json)


def _scores(
    runs: "list[Run]", which: str, episodes: int | None, seed: int | None, video: Path | None
) -> list[dict[str, Any]]:
    from offline_rl._training.scoring import protocol_of, score

    plans = [(run, path, protocol_of(run, episodes, seed)) for run in runs for path in run.saved_policies(which)]
    if not video:
        return [score(*plan) for plan in plans]
    from offline_rl._shipping.video import record, require_writable

    if len(plans) > 1:
        raise OfflineRLError(f"--video films one policy, and {len(plans)} are named. Pass one run and one --policy.")
    require_writable(video)
    ((run, path, protocol),) = plans
    record(run.record.dataset, path, protocol.eval_seed, video)
    return [score(run, path, protocol) | {"video": str(video)}]


def _score_text(result: dict[str, Any]) -> str:
    data = "" if result["dataset_mean_return"] is None else f"; the data's is {result['dataset_mean_return']:,.1f}"
    text = "{run}: return {mean_return:,.1f} ± {std_return:,.1f} over {episodes} episodes".format_map(result)
    text += f" ({result['policy']} policy, update {result['step']:,}{data})"
    if result["reference"]:
        scale = "0 is {low:,.1f} and 100 is {high:,.1f}, from {name}".format_map(result["reference"])
        text += f"\n  normalised score {result['normalized_score']:.1f} ({scale})"
    return text + (f"\nWrote {result['video']}" if "video" in result else "")


def _ranking_text(ranking: dict[str, Any]) -> str:
    rows = [["rank", "run", "update", "estimate", "95% interval", "action distance", "unsupported", ""]]
    for one in ranking["policies"]:
        cells = "{rank}|{step}|{estimate:.4g}|{low:.4g} to {high:.4g}|{action_distance:.2f}|{unsupported_share:.0%}"
        rank, *others = cells.format_map(one).split("|")
        rows.append([rank, one["run"], *others, "not to be trusted" if one["warnings"] else ""])
    title = "Discounted return on {dataset}, at {discount}. The logged policy really earned {logged_return:.4g}."
    return "\n".join(filter(None, [title.format_map(ranking), aligned(rows), ranking["verdict"], *ranking["notes"]]))


@app.command("export-policy")
def export_policy(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: RUN/exported/policy.onnx]")] = None,
    policy: WhichPolicy = "last",
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Also give the action's distribution.")] = False,
    as_json: Json = False,
) -> None:
    """Write a policy as FILE.onnx and FILE.pt2 (torch.export), with a card, FILE.json."""
    from offline_rl._runs.folder import Run

    source = (run := Run.open(path)).saved_policy(policy)

    from offline_rl._shipping.exporting import export

    facts = export(run, source, out, stochastic)
    show(facts, "Wrote {onnx}, {torch_export} and {card} (update {step:,})".format_map(facts), as_json)
