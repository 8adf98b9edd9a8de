"""Small datasets, written by Minari itself."""

import json
import os
import shutil
import types
import warnings
from pathlib import Path
from unittest import mock

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from offline_rl._envs.make import registered_spec
from offline_rl._inference.collect import random_recording
from offline_rl._schema.manifest import Coding, LoggedColumn
from offline_rl._sources.fetch import fetch
from offline_rl._store.minari_spaces import described
from offline_rl._store.source import Transitions
from offline_rl._store.staging import create

ID = "test/data-v0"


def box(*shape, bound=np.inf, dtype=np.float64):
    return spaces.Box(-bound, bound, shape, dtype)


def episode(steps=3, number=0, end="terminated", **fields):
    """By default its observations are (episode, t), and its rewards are 1."""
    last = np.arange(steps) == steps - 1
    defaults = {
        "observations": np.array([[number, t] for t in range(steps + 1)], dtype=np.float64),
        "actions": np.linspace(-0.5, 0.5, steps, dtype=np.float32)[:, None],
        "rewards": np.ones(steps),
        "terminations": last & (end in ("terminated", "both")),
        "truncations": last & (end in ("truncated", "both")),
        "infos": {},
    }
    return EpisodeBuffer(**defaults | fields)


def write_minari(episodes=None, dataset_id=ID, root=None, **options):
    """Returns the dataset's `data` folder."""
    root = Path(root or os.environ["MINARI_DATASETS_PATH"])
    if "env" not in options:
        options = {"observation_space": box(2), "action_space": box(1, bound=1, dtype=np.float32)} | options
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(dataset_id, episodes or [episode(number=n) for n in range(2)], **options)
    return root / dataset_id / "data"


def record_random(environment, episodes=10):
    """Returns the new store's ID."""
    name = f"test/{environment.lower().replace('/', '-')}"
    create(name, lambda _: random_recording(registered_spec(environment), episodes, None, 0), "record", force=True)
    return name


def edit_metadata(folder, **changes):
    path = folder / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stores():
    return sorted(path.name for path in Path(os.environ["OFFLINE_RL_HOME"]).glob("stores/*"))


def flip_byte(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 0xFF
    path.chmod(0o644)
    path.write_bytes(content)


def rewrite_source(episodes):
    shutil.rmtree(Path(os.environ["MINARI_DATASETS_PATH"]) / ID)
    write_minari(episodes)


def graded(dataset_id, returns):
    """Store episodes of two steps with these returns. Returns the fingerprint."""
    write_minari([episode(2, value, rewards=np.full(2, value / 2)) for value in returns], dataset_id)
    return fetch(dataset_id).manifest.fingerprint


def imported(name, **facts):
    """A store of three steps, described as if an import had made it."""
    description = described(box(1), box(1, bound=1), source={"kind": "arrays"}, **facts)
    rows = np.arange(4, dtype=np.float32)[:, None]
    flags = np.arange(3) == 2
    totals = {"lengths": np.array([3]), "logged_steps": np.array([3]), "logged_returns": np.zeros(1)}
    extras = {"infos": {}, "propensities": np.array([0.2, 0.3, 0.5])}
    batch = Transitions([rows[:-1]], [rows[1:]], [rows[1:] / 4], np.zeros(3), flags, flags, **totals, **extras)

    def transitions(_notes):
        yield batch

    source = types.SimpleNamespace(description=description, expected_steps=3, files={}, transitions=transitions)
    create(name, lambda _: source, "store it", force=False)
    return name


def with_offset(offset):
    return Coding(observations=(LoggedColumn(name="east", field=0, offsets=(offset,)),), actions=())


def slow_log():
    """Its many short episodes keep a command busy for long enough to interrupt it."""
    rows = np.arange(6000, dtype=np.float32)[:, None]
    np.savez("log.npz", observations=rows, actions=np.sin(rows), rewards=rows[:, 0], terminals=rows[:, 0] % 3 == 2)
    return "log.npz"
