"""The one training loop: update, log, evaluate, save."""

import math
import time

import torch

from offline_rl._algorithms.base import CriticAlgorithm
from offline_rl._config.errors import OfflineRLError
from offline_rl._config.messages import note, progress
from offline_rl._runs.folder import Run
from offline_rl._runs.rows import Row
from offline_rl._training import checkpoints
from offline_rl._training.evaluation import Evaluator
from offline_rl._training.learner import Learner
from offline_rl._training.stopping import Stopped, StopRequest
from offline_rl._training.validation import validation_errors

# Reading a metric waits for the device, so they are checked only this often between rows.
FINITE_CHECK_EVERY = 100


class Loop:
    def __init__(self, run: Run, learner: Learner, evaluator: Evaluator | None, stop: StopRequest) -> None:
        self.run, self.settings = run, run.settings
        self.learner, self.evaluator, self.stop = learner, evaluator, stop
        self.history = checkpoints.restore(run, learner)
        self._saved_step = self._timed_step = learner.step
        self._saved_at = self._timed_at = time.monotonic()
        self._started_at = time.monotonic() - self.history.seconds

    def train(self) -> None:
        """Run to the last step. On a stop request, save and raise `Stopped`."""
        try:
            with progress("training", self.settings.steps, "updates", start=self.learner.step) as report:
                # A stop can fall between an update and the end of its evaluation.
                self._write_row_if_due()
                while self.learner.step < self.settings.steps:
                    self.stop.check()
                    self.advance()
                    report(self.learner.step)
        except Stopped:
            self._save()
            raise
        self._save()

    def advance(self) -> None:
        """One update, and whatever falls due after it."""
        self.learner.explore(on_step=self.stop.check)
        self.learner.update()
        if self.learner.step % FINITE_CHECK_EVERY == 0:
            self._require_finite(weights=False)
        checkpoints.keep_policy_if_due(self.run, self.learner)
        self._write_row_if_due()
        overdue = time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds
        if overdue or self.learner.step % self.settings.checkpoint_every == 0:
            self._save()

    def _write_row_if_due(self) -> None:
        step, settings = self.learner.step, self.settings
        logs = step % settings.log_every == 0 or step == settings.steps
        evaluates = self.evaluator and (step % settings.eval_every == 0 or step == settings.steps)
        if step == self.history.last_row_step or not (logs or evaluates):
            return
        self._require_finite(weights=bool(evaluates))
        rate = (step - self._timed_step) / (time.monotonic() - self._timed_at)
        scores = self._evaluate(self.evaluator) if self.evaluator and evaluates else {}
        row: Row = {"step": step}
        if self.learner.explorer:
            row["env_steps"] = self.learner.explorer.experience.rows
        if logs:
            row |= {f"train/{name}": mean for name, mean in self.learner.means.take().items()}
            row |= validation_errors(self.learner)
        self.run.metrics.append(row | scores)
        self.history.last_row_step = step

        self.run.timing.append(
            {"step": step, "seconds": round(self._seconds(), 3), "updates_per_second": round(rate, 3)}
        )
        latest = {"latest_return": scores["eval/return"]} if scores else {}
        self.run.set_status(step=step, updates_per_second=rate or None, **latest)
        self._timed_step, self._timed_at = step, time.monotonic()

    @torch.no_grad()
    def _evaluate(self, evaluator: Evaluator) -> Row:
        learner, policy, units = self.learner, self.learner.policy, self.learner.units
        rollouts = evaluator.run(policy, on_step=self.stop.check)
        mean_return = float(rollouts.returns.mean())
        scores = {
            "eval/return": mean_return,
            "eval/return_std": float(rollouts.returns.std()),
            "eval/length": rollouts.mean_length,
        }
        # Both are of the rewards that the critics learn, divided by the scale.
        if isinstance(learner.algorithm, CriticAlgorithm):
            starts = policy.observation_scaler(policy.stack(rollouts.starts))
            predicted = learner.algorithm.value(starts, policy.actor.act(starts))
            scores["eval/predicted_q"] = predicted.mean().item() / units.reward_scale
        shift = units.reward_shift / units.reward_scale
        scores["eval/discounted_return"] = rollouts.discounted_return(self.settings.discount, shift)
        line = f"update {learner.step:,}: return {mean_return:,.1f} ± {scores['eval/return_std']:,.1f}"
        if reference := self.run.record.dataset.reference:
            scores["eval/normalized_score"] = reference.score(mean_return)
            line += f", normalised {reference.score(mean_return):.1f} against {reference.name}"
        note(line)

        if math.isfinite(mean_return) and (self.history.best_return is None or mean_return > self.history.best_return):
            self.history.best_step, self.history.best_return = learner.step, mean_return
            self.history.best_weights = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
        return scores

    def _seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _save(self) -> None:
        self._require_finite(weights=True)
        self.history.seconds = self._seconds()
        checkpoints.save(self.run, self.learner, self.history)
        self.run.set_status(step=self.learner.step)
        self._saved_step, self._saved_at = self.learner.step, time.monotonic()

    def _require_finite(self, weights: bool) -> None:
        if name := self.learner.non_finite(weights):
            raise OfflineRLError(
                f"Training diverged: {name} is not finite by update {self.learner.step:,}. The last good checkpoint, "
                f"{self.run.checkpoint_path(self._saved_step)}, is kept. Try lower learning rates or reward_scale."
            )
