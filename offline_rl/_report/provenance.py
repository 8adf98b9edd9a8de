"""The report's sections on what was run: settings, datasets, and the command that reproduces each run."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from offline_rl._core.lists import grouped
from offline_rl._report.blocks import NOTHING, Block, Heading, Table, Text, number
from offline_rl._report.methods import Method, RunResult, differing, without
from offline_rl._report.results import Results
from offline_rl._runs.record import Parent
from offline_rl._runs.run import CODE_NAME, Run
from offline_rl._settings.resolve import DEFAULTS
from offline_rl._settings.schema import OPERATIONAL, as_text

MOST_METHODS_ACROSS = 6


def tuned_settings(results: Results) -> Iterator[Block]:
    methods = [method for method in results.methods if method.tuned]
    if methods:
        yield Heading("Tuned for each dataset")
        yield Text("Tuning on the scores that are reported flatters a method beside one that was not tuned.")
    for method in methods:
        rows = [
            [cell.task.label, *(_value(cell.runs[0].values, key) for key in method.tuned)]
            for cell in results.cells_of(method)
        ]
        yield Heading(method.label, level=3)
        yield Table(["Dataset", *method.tuned], rows, number_columns=range(1, len(method.tuned) + 1))


def settings(results: Results) -> Iterator[Block]:
    """Runs are compared on the values that they trained with, including those that the preset `auto` chose."""
    yield Heading("Settings")
    by_dataset = {method: differing([run.values for run in method.runs]) for method in results.methods}
    constants = {method: without(keys, method.runs[0].values) for method, keys in by_dataset.items()}
    between_methods = differing(list(constants.values()))
    for task in results.tasks:
        between_methods += differing([cell.runs[0].values for cell in results.cells_of(task)])
    # A label that is not a name already says the algorithm.
    evident = [] if any(method.name for method in results.methods) else ["algorithm"]
    keys = [key for key in dict.fromkeys(between_methods) if key not in evident]

    described = {method: constants[method] | dict.fromkeys(by_dataset[method], "by dataset") for method in constants}
    if keys:
        yield _differences_table(described, keys)
    rows = []
    for cell in results.cells:
        chosen = [key for key in by_dataset[cell.method] if key not in cell.method.tuned]
        if chosen:
            rows.append([cell.task.label, cell.method.label, " ".join(_words(cell.runs[0].values, chosen))])
    if rows:
        yield Table(["Dataset", "Method", "Chosen for this dataset by the preset auto"], rows, code_columns=[2])
    every_run = [run.values for run in results.runs]
    merged = {key: value for values in every_run for key, value in values.items()}
    same = without([*differing(every_run), *evident, "preset"], merged)
    yield Text(f"The same in every run that has them: {', '.join(_words(same, same))}.")


def _differences_table(described: Mapping[Method, Mapping[str, Any]], keys: list[str]) -> Table:
    if len(described) <= MOST_METHODS_ACROSS:
        rows = [[key, *(_value(values, key) for values in described.values())] for key in keys]
        return Table(["Setting that differs", *(method.label for method in described)], rows)
    rows = [[method.label, " ".join(_words(values, keys))] for method, values in described.items()]
    return Table(["Method", "Settings that differ"], rows, code_columns=[1])


def _value(values: Mapping[str, Any], key: str) -> str:
    return as_text(values[key]) if key in values else NOTHING


def _words(values: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{key}={as_text(values[key])}" for key in keys if key in values]


def datasets(results: Results) -> Iterator[Block]:
    rows = dict.fromkeys(
        (dataset.dataset_id, f"{dataset.episodes:,}", f"{dataset.transitions:,}", dataset.fingerprint)
        for dataset in (task.dataset for task in results.tasks)
    )
    yield Heading("Datasets")
    yield Table(["Dataset", "Episodes", "Transitions", "Fingerprint"], list(rows), (1, 2), code_columns=[3])


def runs(results: Results) -> Iterator[Block]:
    rows = []
    for run in results.runs:
        score = number(run.score(results.scoring))
        rows.append([results.name_of(run.run.path), _state(run, results), score])
    rows += [[results.name_of(folder), "cannot be read; left out", NOTHING] for folder in results.damaged]
    yield Heading("Runs")
    yield Table(["Run", "State", "Score"], rows, [2])
    for setup in sorted({_setup(attempt) for run in results.runs for attempt in run.attempts}):
        yield Text(f"Trained on {setup}.")
    codes = {code.digest: code for code in (run.run.record.code for run in results.runs) if code}
    for digest, code in sorted(codes.items()):
        text = f"The code of {code.reference} has the hash {digest}"
        if code.git_commit:
            text += f", at git commit {code.git_commit[:12]}"
        yield Text(f"{text} with changes." if code.git_dirty else f"{text}.")


def commands(results: Results) -> Iterator[Block]:
    """One command stands for all the runs of a method that differ only in their seed and their dataset."""
    rows = []
    for method in results.methods:
        runs = [result.run for result in method.runs]
        for alike in grouped(runs, _all_but_seed_and_dataset):
            by_dataset = grouped(alike, lambda run: run.settings.source)
            for same_seeds in grouped(by_dataset, _seeds_of):
                rows.append([method.label, _command_of_grid(same_seeds)])
    yield Heading("Appendix: commands that reproduce the runs")
    yield Table(["Method", "Command"], rows, code_columns=[1])


def _all_but_seed_and_dataset(run: Run) -> str:
    """A run in several stages has a command of its own, and so has one with a list, whose commas would make a grid."""
    values = without([*OPERATIONAL, "seed", "dataset"], run.settings.model_dump())
    is_alone = run.record.parent or run.extensions or any("," in as_text(value) for value in values.values())
    return run.record.id if is_alone else repr(values)


def _seeds_of(runs: Sequence[Run]) -> str:
    seeds = sorted({run.settings.seed for run in runs})
    is_range = len(seeds) > 2 and seeds[-1] - seeds[0] == len(seeds) - 1
    return f"{seeds[0]}-{seeds[-1]}" if is_range else ",".join(map(str, seeds))


def _command_of_grid(by_dataset: Sequence[Sequence[Run]]) -> str:
    first = by_dataset[0][0]
    seeds = _seeds_of(by_dataset[0])
    if len(by_dataset) == 1 and seeds.isdigit():
        return reproducing_command(first)
    ((_, algorithm, flag, _, *words),) = _stages(first, first.settings.model_dump(), None, None)
    place = words.index("--seed")
    words[place : place + 2] = ["--seeds", seeds]
    sources = ",".join(runs[0].settings.source for runs in by_dataset)
    source = [flag, sources] if flag == "--dataset" else [f"env={sources}"]
    return shlex.join(["offline-rl", "submit", algorithm, "--local", *source, *words])


def _state(run: RunResult, results: Results) -> str:
    text = run.state if run.finished else f"{run.state} at update {run.status.step:,}"
    if run.state == "failed":
        text += f": {run.status.reason}"
    for extension in run.run.extensions:
        text += f"; extended from {extension['from']:,} to {extension['to']:,} updates"
    if run in results.repeats:
        text += "; a repeat, left out"
    return text


def _setup(attempt: Mapping[str, Any]) -> str:
    versions = attempt["versions"] | attempt.get("simulators", {})
    packages = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{attempt['device']}, threads={attempt['threads']}, {packages}"


def reproducing_command(run: Run) -> str:
    """A schedule follows a run's length, so an extended run is repeated in the same stages."""
    values = run.settings.model_dump()
    parent = run.record.parent
    out = None
    if run.extensions:
        values["steps"] = run.extensions[0]["from"]
        out = f"again-{run.record.id}"
    commands = _stages(run, values, parent, out)
    commands += [["resume", str(out), f"steps={extension['to']}"] for extension in run.extensions]
    line = " && ".join(shlex.join(["offline-rl", *words]) for words in commands)
    if parent and parent.step != parent.settings["steps"]:
        line += f" # from its update {parent.step}"
    return line


def _stages(run: Run, values: dict[str, Any], parent: Parent | None, out: str | None) -> list[list[str]]:
    """The arguments of a `train`, and of each `finetune` after it."""
    inherited = run.default_settings() | (parent.settings if parent else {})
    source = "dataset" if values.get("dataset") else "env"
    given = without([*OPERATIONAL, "algorithm", "code", source, "seed"], values)
    words = ["--seed", str(values["seed"])]
    if out:
        words += ["--out", out]
    words += _words(given, [key for key in given if key not in inherited or given[key] != inherited[key]])
    if parent:
        start = f"start-{parent.id}"
        return [*_stages(run, inherited, parent.parent, start), ["finetune", start, *words]]
    code = run.record.code
    algorithm = code.reference if code else run.record.algorithm
    if code and code.kind == "file":  # The run's own copy is the one that it trained with.
        algorithm = f"{run.path / CODE_NAME / next(iter(code.files))}:{code.class_name}"
    preset = ["--preset", DEFAULTS] if source == "dataset" else []  # Or `auto` would choose what the words leave out.
    return [["train", algorithm, f"--{source}", values[source], *preset, *words]]
