"""Importing small logs, and reading back what was stored."""

from pathlib import Path

import numpy as np
import pandas as pd

from offline_rl._schema import codec as coding
from offline_rl._store.store import Store, column_names, store_path

NAME = "lab/log"
LOGS = Path(__file__).parent.parent / "logs"
LOG = """episode,step,obs_0,obs_1,action,reward,terminated
a,0,0.5,1000.25,0.1,1,false
a,1,1.5,-2.5,0.2,2,false
a,2,2.5,-3.5,0.3,3,true
b,0,3.5,-4.5,0.4,4,false
b,1,4.5,-5.5,0.5,5,false
"""


def series(times, **columns):
    """One series as CSV, whose observation counts its rows."""
    steps = np.arange(len(times))
    log = pd.DataFrame({"timestamp": times, "obs": steps, "action": steps / 7, "reward": 1.0} | columns)
    return log.to_csv(index=False)


def plant(lengths, seed=0, first_label=0):
    """A table of episodes of these lengths, in which no two rows are alike."""
    labels = np.repeat(np.arange(len(lengths)), lengths) + first_label
    steps = np.concatenate([np.arange(length) for length in lengths])
    observations, actions, rewards = np.random.default_rng([seed, first_label]).normal(size=(3, len(steps))).round(5)
    return pd.DataFrame({"episode": labels, "step": steps, "obs_x": observations, "action": actions, "reward": rewards})


def saved(content, path):
    """`content` is a path already, or a DataFrame, text or bytes to write to `path`."""
    if isinstance(content, Path):
        return content
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def imported(cli, content, *flags):
    return cli("import", saved(content, "log.csv"), "--name", NAME, "--force", "--yes", "--json", *flags)


def appended(cli, content, *flags):
    return cli("import", saved(content, "added.csv"), "--name", NAME, "--append", "--json", *flags)


def stored(name=NAME):
    return Store.open(store_path(name))


def column(name):
    return stored().array(f"steps/{name}").squeeze().tolist()


def as_logged(root, name=NAME):
    """Each transition's `observation`, `next/observation` or `action`, as a tuple of the log's own values."""
    store, side = stored(name), f"{root.removeprefix('next/')}s"
    arrays = [np.array(store.array(key)) for key in column_names(f"steps/{root}", getattr(store.manifest, side))]
    if store.manifest.coding:
        columns = getattr(store.manifest.coding, side)
        arrays = list(map(coding.decoded, columns, coding.split(columns, arrays)))
    rows = zip(*(array.reshape(len(array), -1).tolist() for array in arrays), strict=True)
    return [tuple(value for part in row for value in part) for row in rows]


def moves():
    """Each transition's first observed value, before and after, to float32's digits."""
    pairs = zip(as_logged("observation"), as_logged("next/observation"), strict=True)
    return [(round(before[0], 4), round(after[0], 4)) for before, after in pairs]


def counts(result):
    facts = result.json()
    return facts["episodes"], facts["transitions"]


def fingerprint(result):
    return result.json()["fingerprint"]


def faults(result):
    return "\n".join(result.json()["faults"])
