"""A table for each evaluation that `eval --name` stored, with its conditions down and the methods across."""

import collections
import statistics
from collections.abc import Mapping, Sequence

from offline_rl._core.lists import abbreviated
from offline_rl._report.blocks import NOTHING, Table, Value, as_precise_as, number
from offline_rl._report.methods import Method, differing
from offline_rl._report.results import Cell, Results
from offline_rl._runs.evaluations import StoredScore, read_evaluations
from offline_rl._settings.schema import as_text

Found = list[tuple[Cell, StoredScore]]


def evaluation_tables(results: Results) -> dict[str, Table]:
    """By name. As with any score, only finished runs count."""
    found: dict[str, Found] = collections.defaultdict(list)
    outdated: dict[str, list[str]] = collections.defaultdict(list)
    for cell in results.cells:
        for run in cell.runs:
            for name, evaluation in (results.read_extra(read_evaluations, run) or {}).items():
                if run.finished and evaluation.run_step == run.status.step:
                    found[name] += [(cell, score) for score in evaluation.scores]
                else:
                    outdated[name].append(results.name_of(run.run.path))
    for name, runs in outdated.items():
        results.warn(f"The evaluation {name} leaves out {abbreviated(runs)}, which had not finished training then.")
    return {name: _table(name, found[name], results.methods) for name in sorted(found)}


def _conditions(score: StoredScore) -> dict[str, str]:
    conditions = {
        "policy": score.step if score.policy == "kept" else score.policy,
        "episodes": len(score.returns),
        "seed": score.seed,
        **({"env": score.environment} if score.environment else {}),
        **{f"env.{key}": value for key, value in score.arguments.items()},
        **score.settings,
    }
    return {key: as_text(value) for key, value in conditions.items()}


def _table(name: str, found: Found, methods: Sequence[Method]) -> Table:
    conditions = [_conditions(score) for _, score in found]
    varying = differing(conditions)
    shared = {key: value for key, value in conditions[0].items() if key not in varying}
    shared = {key: value for key, value in shared.items() if all(key in others for others in conditions)}
    returns: dict[tuple[str, str], dict[Method, list[float]]] = collections.defaultdict(dict)
    for (cell, score), its_own in zip(found, conditions, strict=True):
        row = cell.task.label, _words({key: value for key, value in its_own.items() if key not in shared})
        returns[row].setdefault(cell.method, []).append(statistics.fmean(score.returns))

    shown = [method for method in methods if any(method in by_method for by_method in returns.values())]
    leading = ["Dataset", "With"] if any(words for _, words in returns) else ["Dataset"]
    rows: list[list[str | Value]] = [
        [*row[: len(leading)], *(_value(by_method[method]) if method in by_method else NOTHING for method in shown)]
        for row, by_method in returns.items()
    ]
    header = [*leading, *(method.label for method in shown)]
    caption = f"Return in the evaluation {name}: mean ± standard deviation over n seeds."
    caption += f" All have {_words(shared)}." if shared else ""
    return Table(header, rows, range(len(leading), len(header)), caption=caption)


def _words(conditions: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in conditions.items())


def _value(returns: Sequence[float]) -> Value:
    text = number(statistics.fmean(returns))
    spread = f"± {as_precise_as(text, statistics.stdev(returns))} " if len(returns) > 1 else ""
    return Value(text, f"{spread}(n={len(returns)})")
