"""What happens to one run between updates: rows of metrics, evaluations, kept policies and checkpoints."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from offline_rl._core.batch import as_tensordict
from offline_rl._core.console import amount, note, warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.random import Stream
from offline_rl._envs.agents import evaluation_mode, stacked
from offline_rl._envs.evaluation import Evaluator
from offline_rl._policy.files import weights_of
from offline_rl._runs.collapse import collapse_of
from offline_rl._runs.rows import Row
from offline_rl._runs.run import DIVERGED, Run
from offline_rl._settings.schema import Settings
from offline_rl._train import checkpoints
from offline_rl._train.learner import Learner
from offline_rl._train.predicting import save_model_predictions

MOST_VALIDATION_ROWS = 2048
ROWS_AT_ONCE = 256


def keeps_policy(step: int, settings: Settings) -> bool:
    count, steps = settings.keep_policies, settings.steps
    return 0 < step < steps and step * count // steps > (step - 1) * count // steps


def evenly(count: int, most: int) -> Tensor:
    return torch.arange(min(count, most)) * count // min(count, most)


class Monitor:
    """Making one takes the learner back to the run's newest checkpoint."""

    def __init__(self, run: Run, learner: Learner) -> None:
        self.run, self.learner, self.settings = run, learner, run.settings
        self.progress = checkpoints.restore(run, learner)
        self.evaluator: Evaluator | None = None
        self.label = ""
        """Tells its messages from those of the other runs in this process."""
        self.finished = self._collapsed = False
        self._saved_step = self._timed_step = learner.step
        self._timed_at = time.monotonic()
        self._started_at = time.monotonic() - self.progress.seconds

    def observe(self, on_env_step: Callable[[], None]) -> None:
        """Write whatever is due at the learner's step."""
        step, settings = self.learner.step, self.settings
        self.require_finite(weights=False)
        if keeps_policy(step, settings):
            checkpoints.keep_policy(self.run, self.learner)
        is_last = step == settings.steps
        logs = step % settings.log_every == 0 or is_last
        evaluates = bool(self.evaluator) and (step % settings.eval_every == 0 or is_last)
        if step != self.progress.last_row_step and (logs or evaluates):
            self._write_row(logs, evaluates, on_env_step)
        if is_last:
            save_model_predictions(self.learner, self.evaluator, on_env_step)
            self.run.metrics.seal()
            checkpoints.save_policies(self.run, self.learner, self.progress)
            self.finished = True

    def _write_row(self, logs: bool, evaluates: bool, on_env_step: Callable[[], None]) -> None:
        learner, step = self.learner, self.learner.step
        self.require_finite(weights=evaluates)
        rate = (step - self._timed_step) / (time.monotonic() - self._timed_at)
        with torch.no_grad(), evaluation_mode(learner.algorithm):
            scores = self._evaluate(on_env_step) if evaluates else {}
            row: Row = {"step": step} | ({"env_steps": learner.explorer.experience.rows} if learner.explorer else {})
            if logs:
                row |= {f"train/{name}": mean for name, mean in learner.updater.means.read().items()}
                row |= self._validation_errors()
                learner.updater.means.clear()
        self.run.metrics.append(row | scores)
        self.progress.last_row_step = step
        is_due = step % self.settings.eval_every == 0 or step == self.settings.steps
        if is_due and not self._collapsed and (collapse := collapse_of(self.run)):
            self._collapsed = True
            warn(f"{self.run.path} has collapsed: {collapse}")

        seconds = time.monotonic() - self._started_at
        self.run.timing.append({"step": step, "seconds": round(seconds, 3), "updates_per_second": round(rate, 3)})
        latest = {"latest_return": scores["eval/return"]} if scores else {}
        self.run.set_status(step=step, updates_per_second=rate or None, **latest)
        self._timed_step, self._timed_at = step, time.monotonic()

    def _evaluate(self, on_env_step: Callable[[], None]) -> Row:
        assert self.evaluator
        learner, policy, options = self.learner, self.learner.policy, self.learner.options
        evaluation = self.evaluator.run(policy, on_step=on_env_step)
        mean_return, std = float(evaluation.returns.mean()), float(evaluation.returns.std())
        scores = {"eval/return": mean_return, "eval/return_std": std, "eval/length": evaluation.mean_length}
        line = f"{self.label}update {learner.step:,}: return {amount(mean_return)} ± {amount(std)}"
        if evaluation.success_rate is not None:
            scores["eval/success_rate"] = evaluation.success_rate
            line += f", success {evaluation.success_rate:.0%}"

        # The next two are both of the rewards that the critics learn, divided by the scale.
        firsts = stacked(policy, [episode.first_observation for episode in evaluation.episodes])
        state = policy.initial_state(len(evaluation.episodes))
        starts, no_reward = policy.observe(firsts, state)[0], torch.zeros(len(firsts[0]), device=policy.device)
        memory = {name: one.to(policy.device) for name, one in policy.actor.initial_state(len(starts)).items()}
        actions, _ = policy.actor.step(starts, no_reward, memory, Stream(0, policy.device).at(0), False)
        if (predicted := learner.algorithm.predicted_value(starts, actions)) is not None:
            scores["eval/predicted_q"] = predicted.mean().item() / options.reward_scale
        shift = options.reward_shift / options.reward_scale
        scores["eval/discounted_return"] = evaluation.discounted_return(self.settings.discount, shift)

        if reference := self.run.record.dataset.reference:
            scores["eval/normalized_score"] = reference.score(mean_return)
            line += f", normalised {amount(reference.score(mean_return))} against {reference.name}"
        note(line)
        best = self.progress.best_return
        if math.isfinite(mean_return) and (best is None or mean_return > best):
            self.progress.best_step, self.progress.best_return = learner.step, mean_return
            self.progress.best_weights = {name: tensor.detach().clone() for name, tensor in weights_of(policy).items()}
        return scores

    def _validation_errors(self) -> Row:
        """On held-out episodes and on those trained on, with the same rows and noise every time."""
        data, held_out, device = self.learner.data, self.learner.held_out, self.learner.device
        if data is None or held_out is None:
            return {}
        splits = {
            "train": data.rows_at(evenly(data.count, MOST_VALIDATION_ROWS)),
            "validation": held_out[evenly(len(held_out), MOST_VALIDATION_ROWS)],
        }
        found, noise = Row(), Stream(0, device)
        for split, rows in splits.items():
            parts = []
            for number, batch in enumerate(map(data.batch, rows.split(ROWS_AT_ONCE))):
                on_device = as_tensordict({name: values.to(device) for name, values in batch.items()})
                parts.append(self.learner.algorithm.validation_errors(on_device, noise.at(number)))
            found |= {f"{split}/{name}": torch.cat([part[name] for part in parts]).mean().item() for name in parts[0]}
        return found

    def save(self) -> None:
        self.require_finite(weights=True)
        self.progress.seconds = time.monotonic() - self._started_at
        checkpoints.save(self.run, self.learner, self.progress)
        self.run.set_status(step=self.learner.step)
        self._saved_step = self.learner.step

    def require_finite(self, weights: bool) -> None:
        updater = self.learner.updater
        names = [name for name, mean in updater.means.read().items() if not math.isfinite(mean)]
        if weights:
            names += [name for name, tensor in updater.state().items() if not tensor.isfinite().all()]
        if names:
            raise OfflineRLError(
                f"{DIVERGED}: {names[0]} is not finite by update {self.learner.step:,}. The last good "
                f"checkpoint, {self.run.checkpoint_path(self._saved_step)}, is kept. Try lower learning rates or "
                "reward_scale."
            )
