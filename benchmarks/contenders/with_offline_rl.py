"""The loop that `offline-rl train` runs, with its metrics file and checkpoints, and without evaluation.

SAC and DQN learn from the same arrays as the peers do, and no contender steps an environment.
"""

import contextlib
import os

from turns import ALGORITHM, BATCH_SIZE, DEVICE, KIND, LAYERS, LOG_EVERY, PROPOSALS, VARIANT, WIDTH, serve

from offline_rl._core.signals import StopRequest
from offline_rl._replay.dataset import TrainingData
from offline_rl._runs.run import Run, new_run_path
from offline_rl._settings.registry import SETTINGS
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from offline_rl._train.checkpoints import Progress
from offline_rl._train.device import choose_device, choose_threads, configure_torch
from offline_rl._train.learner import Learner
from offline_rl._train.population import Population
from offline_rl._train.trainer import Loop, Monitor, Trainer

store = fetch("builtin/hopper/medium-v0" if KIND == "continuous" else f"local/{KIND}-v0")
sizes = {"batch_size": BATCH_SIZE, "hidden_width": WIDTH, "actor_layers": LAYERS, "critic_layers": LAYERS}
sizes |= {"proposals": PROPOSALS, "log_every": LOG_EVERY, "steps": 10**6} | (
    {"critic_layers": 1} if KIND == "pixel" else {}
)
presets = ["size1m"] if ALGORITHM == "dreamer" else []
overrides = {key: value for key, value in sizes.items() if key in SETTINGS[ALGORITHM].model_fields}
if ALGORITHM in ("dt", "dreamer"):  # These have their papers' sizes.
    overrides = {"log_every": LOG_EVERY} | ({"dataset": store.manifest.dataset_id, "priors": 1} if presets else {})
overrides |= {"eval_episodes": 0, "engine": "eager"}
overrides |= dict(word.split("=") for word in VARIANT.split() if "=" in word)
if "mkl" in VARIANT.split():
    os.environ["OFFLINE_RL_ONEDNN"] = "0"
Run.is_online = False
grid = [
    resolve(ALGORITHM, overrides | {"seed": seed}, presets=presets) for seed in range(int(overrides.pop("members", 1)))
]
runs = [Run.create(new_run_path(one), one, store.manifest) for one in grid]
device = choose_device(DEVICE)
with configure_torch(device, choose_threads(None), grid[0].precision):
    data = TrainingData(store, grid[0], held_out_count=0)
    learners = [Learner(run, run.algorithm(), data, choose_device("cpu")) for run in runs]
    trainer = Trainer(runs, StopRequest(), most_threads=None, callback=None)
    monitors = [Monitor(learner, Progress(), trainer) for learner in learners]
    for monitor in monitors:
        monitor.open(contextlib.ExitStack())
    loop = Loop(learners[0] if len(runs) == 1 and DEVICE == "cpu" else Population(learners, device), monitors, trainer)
    loop.learner.engine.name = loop._engine = grid[0].engine

    def advance() -> int:
        """Returns the updates that it made, over all members."""
        before = loop.learner.step
        loop.advance()
        assert not trainer.failures, trainer.failures
        assert loop.learner.engine.name == grid[0].engine
        return (loop.learner.step - before) * len(runs)

    serve(advance)
