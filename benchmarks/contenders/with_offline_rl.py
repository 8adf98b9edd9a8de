"""The loop that `offline-rl train` runs, with its metrics file and checkpoints, and without evaluation."""

from turns import ALGORITHM, BATCH_SIZE, DEVICE, LAYERS, LOG_EVERY, PROPOSALS, VARIANT, WIDTH, serve

from offline_rl._config.dataset_ids import EMBEDDED_ID
from offline_rl._config.resolve import parse_overrides, resolve
from offline_rl._training.hardware import choose_device, choose_threads, tuned
from offline_rl._training.jobs import create_run, store_of
from offline_rl._training.learner import Learner
from offline_rl._training.loop import Loop
from offline_rl._training.stopping import StopRequest

sizes = {"batch_size": BATCH_SIZE, "hidden_width": WIDTH, "actor_layers": LAYERS, "critic_layers": LAYERS}
overrides = parse_overrides(VARIANT.split(), dataset=EMBEDDED_ID, log_every=LOG_EVERY, **sizes)
run = create_run(resolve(ALGORITHM, overrides | {"cql.proposals": PROPOSALS}), None)
device = choose_device(DEVICE)
with tuned(device, choose_threads(None)):
    serve(Loop(run, Learner(run.settings, store_of(run), device), None, StopRequest()).advance)
