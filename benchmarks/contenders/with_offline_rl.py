"""The loop that `offline-rl train` runs, with its metrics file and checkpoints, and without evaluation.

SAC and DQN learn from the same arrays as the peers do, and no contender steps an environment.
"""

import os

from turns import ALGORITHM, BATCH_SIZE, DEVICE, KIND, LAYERS, LOG_EVERY, PROPOSALS, VARIANT, WIDTH, serve

from offline_rl._config.resolve import resolve
from offline_rl._config.settings import SETTINGS
from offline_rl._data.fetch import fetch
from offline_rl._runs.folder import Run, new_run_path
from offline_rl._training.hardware import choose_device, choose_threads, tuned
from offline_rl._training.learner import Learner
from offline_rl._training.loop import Loop
from offline_rl._training.stopping import StopRequest

store = fetch("builtin/hopper/medium-v0" if KIND == "continuous" else f"local/{KIND}-v0")
sizes = {"batch_size": BATCH_SIZE, "hidden_width": WIDTH, "actor_layers": LAYERS, "critic_layers": LAYERS}
sizes |= {"proposals": PROPOSALS, "log_every": LOG_EVERY, "steps": 10**6} | (
    {"critic_layers": 1} if KIND == "pixel" else {}
)
overrides = {key: value for key, value in sizes.items() if key in SETTINGS[ALGORITHM].model_fields}
settings = resolve(ALGORITHM, overrides | dict(word.split("=") for word in VARIANT.split() if "=" in word))
if VARIANT == "mkl":
    os.environ["OFFLINE_RL_ONEDNN"] = "0"
Run.is_online = False
run, device = Run.create(new_run_path(settings), settings, store.manifest), choose_device(DEVICE)
with tuned(device, choose_threads(None)):
    serve(Loop(run, Learner(run, store, device), None, StopRequest()).advance)
