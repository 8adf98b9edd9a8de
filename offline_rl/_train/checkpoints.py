"""Saving and restoring a run's whole state, and the policy files that follow from it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.tensor_files import DamagedFile, save_tensors, with_prefix
from offline_rl._envs.agents import evaluation_mode
from offline_rl._policy.files import PROBE, card_of, probe_actions, save_policy, weights_of
from offline_rl._runs.run import START_NAME, Run
from offline_rl._train.building import CHECKPOINT_VERSION, read_checkpoint
from offline_rl._train.learner import Learner


@dataclasses.dataclass
class Progress:
    """What a run remembers, beside its learner."""

    last_row_step: int = 0
    seconds: float = 0
    best_step: int = 0
    best_return: float | None = None
    best_weights: dict[str, Tensor] = dataclasses.field(default_factory=dict)


class Checkpoint(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    record: dict[str, Any]


def save(learner: Learner, progress: Progress) -> None:
    # The rows go to disk first: a checkpoint must never be ahead of them.
    learner.run.metrics.seal()
    if learner.explorer:
        learner.explorer.buffer.save()
    tensors, record = learner.state()
    # Sums that were just cleared say nothing, and which of them exist depends on where a run was interrupted.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("means.") or tensor[-1]}
    history = dict(vars(progress))
    tensors |= {f"best.{name}": tensor for name, tensor in history.pop("best_weights").items()}
    save_tensors(learner.run.checkpoint_path(learner.step), tensors, record | {"history": history}, CHECKPOINT_VERSION)
    save_policies(learner, progress)


def delete_old(run: Run) -> None:
    for old in run.checkpoints()[: -run.settings.keep_checkpoints]:
        old.unlink()


def policy_weights(learner: Learner) -> dict[str, Tensor]:
    """A copy of the policy's weights, and for a user's algorithm the actions that they must give when loaded."""
    weights = {name: tensor.detach().clone() for name, tensor in weights_of(learner.policy).items()}
    with evaluation_mode(learner.policy):
        actions = probe_actions(learner.policy) if learner.entry.code else None
    return weights if actions is None else weights | {PROBE: actions}


def keep_policy(learner: Learner, which: str | int) -> None:
    save_policy(learner.run.policy_path(which), policy_weights(learner), card_of(learner.policy, learner.step))


def save_policies(learner: Learner, progress: Progress) -> None:
    keep_policy(learner, "last")
    if progress.best_weights:
        save_policy(learner.run.policy_path("best"), progress.best_weights, card_of(learner.policy, progress.best_step))
    else:
        learner.run.policy_path("best").unlink(missing_ok=True)


def newest_checkpoint(run: Run) -> Checkpoint | None:
    """The newest that reads whole, or None for a run that has not begun. It changes nothing."""
    rows = run.metrics.read()
    for path in reversed(run.checkpoints()):
        try:
            return Checkpoint(path, *read_checkpoint(path))
        except DamagedFile:
            continue
    if rows or run.checkpoints():
        raise OfflineRLError(
            f"{run.path} has no checkpoint that reads whole. Restore one from a copy, or train again with "
            f"`--config {run.path / 'config.yaml'}`."
        )
    return None


def load(learner: Learner) -> Progress:
    """Take the learner to its run's newest checkpoint, or to where a fine-tuning run starts. It writes nothing."""
    run = learner.run
    checkpoint = newest_checkpoint(run)
    if checkpoint:
        try:
            learner.restore(checkpoint.tensors, checkpoint.record)
        except ValueError as error:
            raise OfflineRLError(
                f"{checkpoint.path} is not a checkpoint of this run: {error}. Restore it from a copy."
            ) from None
        return Progress(**checkpoint.record["history"], best_weights=with_prefix("best.", checkpoint.tensors))
    if run.record.parent:
        if not (run.path / START_NAME).is_file():
            raise DamagedFile(run.path / START_NAME, "it is missing")
        learner.start_from(*read_checkpoint(run.path / START_NAME))
    return Progress()


def rewind(learner: Learner, progress: Progress) -> None:
    """Undo what the run wrote after the checkpoint that was loaded."""
    run = learner.run
    loaded = run.checkpoint_path(learner.step)
    for path in run.checkpoints():
        if (len(path.name), path.name) > (len(loaded.name), loaded.name):
            warn(f"{path} is damaged, so the run goes on from {loaded.name}.")
            path.replace(path.with_suffix(".damaged"))
    last = progress.last_row_step
    if last and last not in [row["step"] for row in run.metrics.read()]:
        warn(f"{run.metrics.path} lacks rows that training wrote, such as that of update {last:,}. They stay lost.")
    run.metrics.drop_after(last)
    run.timing.drop_after(last)
    for partial in [*run.path.glob(".*.partial"), *run.path.glob("[cep]*/.*.partial")]:
        partial.unlink()
    for step in run.kept_policies():
        if step > learner.step:
            run.policy_path(step).unlink()
    if learner.explorer:
        learner.explorer.buffer.delete_later_files()
    if any(extension["from"] == learner.step for extension in run.extensions):
        keep_policy(learner, learner.step)  # It was the last policy, and results may have been reported from it.
    save(learner, progress)


def bring_in_step(runs: Sequence[Run]) -> None:
    """A kill while a population is saved leaves some members one checkpoint ahead. Those go back to the one before."""
    saved = {run: [path.name for path in run.checkpoints()] for run in runs}
    newest = {names[-1] for names in saved.values() if names}
    for run, names in saved.items():
        was_member = any(attempt.get("population", 1) > 1 for attempt in run.attempts.read()[-1:])
        if was_member and len(names) > 1 and names[-2] in newest:
            run.checkpoints()[-1].unlink()
