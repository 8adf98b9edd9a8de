"""Running the command line, and checking how it ends."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time

from offline_rl._cli import main
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._store.store import store_path
from tests.support.datasets import record_random
from tests.support.forking import Forked

COMMAND = [sys.executable, "-m", "offline_rl"]
SMALL = ["hidden_width=16", "batch_size=16", "cql.proposals=2", "calql.proposals=2", "eval_episodes=2"]
# What makes the larger algorithms small, beside `SMALL`.
SIZES = {
    "sacn": "critics=3",
    "edac": "critics=3",
    "dt": "context_length=3 blocks=2 longest_episode=20 warmup_updates=2",
    "fql": "flow_steps=2 actor_layers=1 critic_layers=1",
    "idql": "flow_steps=2 candidates=3 actor_layers=1",
    "mobile": "models=2 model_width=8 model_layers=1 model_steps=3 generated_size=40 penalty_samples=2",
    "dreamer": "sequence_length=4 recurrent_size=16 latent_variables=3 latent_classes=5 bins=9 hidden_layers=1 "
    "imagination_steps=2 image_channels=2 warmup_updates=2",
    "efficientzero": "simulations=3 sampled_actions=3 bins=9 prefix_size=8 projection_size=8 unroll_steps=2",
}
TINY = ["--dataset", EMBEDDED_ID, *SMALL]


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, *words):
        """One clear message, a non-zero exit and no traceback."""
        assert self.code == 1, self.err
        assert "Traceback" not in self.err
        assert self.out == ""
        (message,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        for word in words:
            assert word in message
        return message


class InProcess:
    def __init__(self, capfd, monkeypatch, embedded_store):
        self.capfd = capfd
        self.monkeypatch = monkeypatch
        self.embedded_store = embedded_store

    def __call__(self, *arguments):
        if set(TINY) <= set(arguments) and "OFFLINE_RL_HOME" in os.environ and not store_path(EMBEDDED_ID).exists():
            shutil.copytree(self.embedded_store, store_path(EMBEDDED_ID))  # Converting takes longer than a tiny run.
        self.capfd.readouterr()
        self.monkeypatch.setattr(sys, "argv", ["offline-rl", *map(str, arguments)])
        code = 0
        try:
            main()
        except SystemExit as ended:
            code = ended.code
        return Result(code, *self.capfd.readouterr())


@contextlib.contextmanager
def started(*arguments, fresh=False, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = list(map(str, arguments))
    forks = not (fresh or options)
    with Forked(words) if forks else subprocess.Popen([*COMMAND, *words], text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process):
    out, err = process.communicate(timeout=240)
    return Result(process.returncode, out, err)


def run(*arguments, **options):
    """The command line, in a process of its own. It is forked, unless `fresh` or given options for `Popen`."""
    with started(*arguments, **options) as process:
        return ended(process)


def wait_until(condition, seconds=120, every=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return value


def tiny(name, discrete=False):
    """The arguments of a small run of any algorithm. Discrete ones get a recorded CartPole set."""
    if name in ("sac", "dqn"):
        return [name, "--env", "CartPole-v1" if discrete else "Hopper-v5", *SMALL, "warmup_env_steps=20"]
    data = ["--dataset", record_random("CartPole-v1"), *SMALL] if discrete else TINY
    return [name, *data, *SIZES.get(name, "").split()]


def sizes(name):
    return dict(word.split("=") for word in SIZES.get(name, "").split())
