"""A study's second stage: fine-tuning each offline run that has finished, as a sweep in a folder of its own."""

from collections.abc import Sequence

from offline_rl._launch.grid import RunSpec
from offline_rl._launch.plan import PlannedRun
from offline_rl._runs.methods import finetuned_method
from offline_rl._runs.run import Run, is_run
from offline_rl._settings.registry import entry_of
from offline_rl._train.lifecycle import finetuning_settings

FOLDER = "finetuned"


def finetuning_specs(plan: Sequence[PlannedRun]) -> tuple[list[RunSpec], int]:
    """Those that can start, and how many more wait for their offline runs."""
    wanted = [planned for planned in plan if planned.spec.finetuning is not None]
    specs = []
    for planned in wanted:
        spec = planned.spec
        parent = Run.open(planned.path) if is_run(planned.path) else None
        if parent and parent.is_finished() and parent.settings.steps == spec.settings.steps:
            assert spec.finetuning is not None and spec.method
            settings, given = finetuning_settings(entry_of(spec.settings), spec.settings, spec.finetuning)
            method = finetuned_method(spec.method, given)
            specs.append(RunSpec(planned.path.name, settings, method, parent=parent, given=frozenset(given)))
    return specs, len(wanted) - len(specs)
