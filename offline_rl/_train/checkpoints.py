"""Saving and restoring a run's whole state, and the policy files that follow from it."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.tensor_files import DamagedFile, load_tensors, save_tensors, with_prefix
from offline_rl._policy.files import card_of, save_policy, weights_of
from offline_rl._runs.run import START_NAME, Run
from offline_rl._runs.saved_settings import decisive
from offline_rl._train.learner import Learner
from offline_rl._train.migration import from_format_1

FORMAT_VERSION = 2


@dataclasses.dataclass
class Progress:
    """What a run remembers, beside its learner."""

    last_row_step: int = 0
    seconds: float = 0
    best_step: int = 0
    best_return: float | None = None
    best_weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def save(run: Run, learner: Learner, progress: Progress) -> None:
    # The rows go to disk first: a checkpoint must never be ahead of them.
    run.metrics.seal()
    if learner.explorer:
        learner.explorer.experience.save()
    tensors, record = learner.state()
    # Sums that were just cleared say nothing, and which of them exist depends on where a run was interrupted.
    tensors = {name: one for name, one in tensors.items() if not name.startswith("means.") or one[-1]}
    facts = dict(vars(progress))
    tensors |= {f"best.{name}": tensor for name, tensor in facts.pop("best_weights").items()}
    record |= {"history": facts, "settings": decisive(run.settings)}
    save_tensors(run.checkpoint_path(learner.step), tensors, record, FORMAT_VERSION)
    save_policies(run, learner, progress)


def delete_old(run: Run) -> None:
    for old in run.checkpoints()[: -run.settings.keep_checkpoints]:
        old.unlink()


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, record = load_tensors(path, FORMAT_VERSION)
    return from_format_1(tensors, record) if record["format_version"] == 1 else tensors, record


def keep_policy(run: Run, learner: Learner) -> None:
    save_policy(run.policy_path(learner.step), weights_of(learner.policy), card_of(learner.policy, learner.step))


def save_policies(run: Run, learner: Learner, progress: Progress) -> None:
    save_policy(run.policy_path("last"), weights_of(learner.policy), card_of(learner.policy, learner.step))
    if progress.best_weights:
        save_policy(run.policy_path("best"), progress.best_weights, card_of(learner.policy, progress.best_step))
    else:
        run.policy_path("best").unlink(missing_ok=True)


def restore(run: Run, learner: Learner) -> Progress:
    """Go back to the newest checkpoint that reads whole, and undo what was written after it."""
    run.metrics.read()  # An edited file is refused before anything changes.
    progress = _load_newest(run, learner)
    for partial in [*run.path.glob(".*.partial"), *run.path.glob("[cep]*/.*.partial")]:
        partial.unlink()
    for step in (step for step in run.kept_policies() if step > learner.step):
        run.policy_path(step).unlink()
    run.metrics.drop_after(progress.last_row_step)
    run.timing.drop_after(progress.last_row_step)
    if any(extension["from"] == learner.step for extension in run.extensions):
        keep_policy(run, learner)  # It was the last policy, and results may have been reported from it.
    save(run, learner, progress)
    return progress


def _load_newest(run: Run, learner: Learner) -> Progress:
    damaged = []
    for path in reversed(run.checkpoints()):
        try:
            tensors, record = read_checkpoint(path)
        except DamagedFile:
            damaged.append(path)
            continue
        logged = [row["step"] for row in run.metrics.read()]
        if (last := record["history"]["last_row_step"]) and last not in logged:
            warn(f"{run.metrics.path} lacks rows that training wrote, such as that of update {last:,}. They stay lost.")
        for newer in damaged:
            warn(f"{newer} is damaged, so the run goes on from {path.name}.")
            newer.replace(newer.with_suffix(".damaged"))
        try:
            learner.restore(tensors, record)
        except ValueError as error:
            raise OfflineRLError(f"{path} is not a checkpoint of this run: {error}. Restore it from a copy.") from None
        return Progress(**record["history"], best_weights=with_prefix("best.", tensors))
    if damaged or run.metrics.read():
        raise OfflineRLError(
            f"{run.path} has no checkpoint that reads whole. Restore one from a copy, or train again with "
            f"`--config {run.path / 'config.yaml'}`."
        )
    if run.record.parent:
        if not (run.path / START_NAME).is_file():
            raise DamagedFile(run.path / START_NAME, "it is missing")
        learner.start_from(read_checkpoint(run.path / START_NAME)[0])
    return Progress()
