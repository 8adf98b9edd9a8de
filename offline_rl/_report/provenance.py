"""The report's sections on what was run: settings, datasets, and the command that reproduces each run."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from offline_rl._report.blocks import Block, Heading, Table, Text
from offline_rl._report.methods import Method, differing
from offline_rl._report.printing import NOTHING, number
from offline_rl._report.study import Study, Task
from offline_rl._runs.run import CODE_NAME, Parent, Run
from offline_rl._settings.schema import OPERATIONAL, as_text


def tuned_settings(study: Study) -> Iterator[Block]:
    if not (methods := [method for method in study.methods if method.tuned]):
        return
    yield Heading("Tuned for each dataset")
    yield Text("Tuning on the scores that are reported flatters a method beside one that was not tuned.")
    for method in methods:
        rows = [
            [cell.task.label, *(_value(cell.results[0].values, key) for key in method.tuned)]
            for cell in study.cells_of(method)
        ]
        yield Heading(method.label, level=3)
        yield Table(["Dataset", *method.tuned], rows, numbers=range(1, len(method.tuned) + 1))


def _value(values: Mapping[str, Any], key: str) -> str:
    return as_text(values[key]) if key in values else NOTHING


def settings(study: Study) -> Iterator[Block]:
    def described(method: Method) -> dict[str, Any]:
        return method.values | dict.fromkeys(method.tuned, "tuned")

    yield Heading("Settings")
    every = {method.label: described(method) for method in study.methods}
    # A label that is not a name already says the algorithm.
    evident = [] if any(method.name for method in study.methods) else ["algorithm"]
    keys = [key for key in differing(list(every.values())) if key not in evident]
    if keys and len(every) <= 6:
        rows = [[key, *(_value(values, key) for values in every.values())] for key in keys]
        yield Table(["Setting that differs", *every], rows)
    elif keys:
        rows = [[label, " ".join(f"{k}={_value(own, k)}" for k in keys if k in own)] for label, own in every.items()]
        yield Table(["Method", "Settings that differ"], rows, code=[1])
    same = {key: found for m in study.methods for key, found in m.values.items() if key not in (*keys, *evident)}
    yield Text(f"The same in every run that has them: {', '.join(f'{k}={as_text(v)}' for k, v in same.items())}.")


def datasets(study: Study) -> Iterator[Block]:
    yield Heading("Datasets")
    contents: dict[tuple[str, str], Task] = {(t.dataset.dataset_id, t.dataset.fingerprint): t for t in study.tasks}
    rows = [
        [name, f"{task.dataset.episodes:,}", f"{task.dataset.transitions:,}", fingerprint]
        for (name, fingerprint), task in contents.items()
    ]
    yield Table(["Dataset", "Episodes", "Transitions", "Fingerprint"], rows, numbers=(1, 2), code=[3])


def runs(study: Study) -> Iterator[Block]:
    yield Heading("Runs")
    root = os.path.commonpath([result.run.path.resolve().parent for result in study.results])
    rows = []
    for result in study.results:
        run = result.run
        state = result.state + ("" if result.finished else f" at update {result.status.step:,}")
        state += f": {result.status.reason}" if result.status.state == "failed" else ""
        state += "".join(f"; extended from {one['from']:,} to {one['to']:,} updates" for one in run.extensions)
        state += "; a repeat, left out" if result in study.repeats else ""
        command = command_of(run)
        rows.append([str(run.path.resolve().relative_to(root)), state, number(result.score(study.choice)), command])
    yield Table(["Run", "State", "Score", "Command that reproduces it"], rows, numbers=[2], code=[3])
    setups = {
        f"{attempt.get('device')}, threads={attempt.get('threads')}, "
        + ", ".join(
            f"{name} {version}"
            for name, version in (attempt.get("versions", {}) | attempt.get("simulators", {})).items()
        )
        for result in study.results
        for attempt in result.attempts
    }
    yield from (Text(f"Trained on {setup}.") for setup in sorted(setups))
    codes = {code.digest: code for result in study.results if (code := result.run.record.code)}
    for digest, code in sorted(codes.items()):
        commit = (
            f", at git commit {code.git_commit[:12]}{' with changes' * bool(code.git_dirty)}" if code.git_commit else ""
        )
        yield Text(f"The code of {code.class_name} has the hash {digest}{commit}.")


def command_of(run: Run) -> str:
    """A schedule follows a run's length, so an extended run is repeated in the same stages."""
    values, parent, out = run.settings.model_dump(), run.record.parent, f"again-{run.record.id}"
    if run.extensions:
        commands = _stages(run, values | {"steps": run.extensions[0]["from"]}, parent, out)
        commands += [["resume", out, f"steps={one['to']}"] for one in run.extensions]
    else:
        commands = _stages(run, values, parent, None)
    stopped = f" # from its update {parent.step}" if parent and parent.step != parent.settings["steps"] else ""
    return " && ".join(shlex.join(["offline-rl", *words]) for words in commands) + stopped


def _stages(run: Run, values: dict[str, Any], parent: Parent | None, out: str | None) -> list[list[str]]:
    """The arguments of a `train`, and of each `finetune` after it."""
    inherited = run.default_settings() | (parent.settings if parent else {})
    source = "dataset" if values.get("dataset") else "env"
    apart = (*OPERATIONAL, "algorithm", "code", source, "seed")
    words = ["--seed", str(values["seed"]), *(["--out", out] if out else [])] + [
        f"{key}={as_text(value)}"
        for key, value in values.items()
        if key not in apart and (key not in inherited or value != inherited[key])
    ]
    if not parent:
        code = run.record.code
        name = code.reference if code else run.record.algorithm
        # The run's own copy of a file is the one that it trained with.
        name = (
            f"{run.path / CODE_NAME / next(iter(code.files))}:{code.class_name}"
            if code and code.kind == "file"
            else name
        )
        return [["train", name, f"--{source}", values[source], *words]]
    start = f"start-{parent.id}"
    return [*_stages(run, inherited, parent.parent, start), ["finetune", start, *words]]
