"""A tank whose inflow arrives two steps after it is ordered, as a log with a word, a large number and a measure."""

import numpy as np
import onnxruntime
import pandas as pd

import offline_rl
from tests.support.logs import NAME

SMALL = {"hidden_width": 16, "batch_size": 32, "keep_policies": 1}
CHOICES = {"action": "order", "action_bounds": "0,10", "episode": "run", "reward": "-abs(level - 20)"}


def tank_log(episodes=40, steps=30, seed=0, level=20.0):
    rng = np.random.default_rng(seed)
    rows = []
    for run in range(episodes):
        now = level + rng.normal(0, 2)
        on_the_way = [5.0, 5.0]
        for _ in range(steps):
            order = np.clip(5 + 0.2 * (level - now) + rng.normal(0, 1.5), 0, 10)
            mode = rng.choice(["day", "night"])
            spill = max(now - 23, 0)
            rows.append(
                {
                    "run": run,
                    "level": now,
                    "echo": now + rng.normal(0, 0.2),
                    "mode": mode,
                    "order": order,
                    "spill": spill,
                }
            )
            on_the_way.append(order)
            now += on_the_way.pop(0) - (4 if mode == "night" else 6) + 0.3 * (level - now) + rng.normal(0, 0.1)
    return pd.DataFrame(rows)


def imported(log=None, observation="level,echo,mode", name=NAME, **choices):
    return offline_rl.import_log(name, tank_log() if log is None else log, observation=observation, **CHOICES | choices)


class Exported:
    """Calls an ONNX file from its card, and carries its state."""

    def __init__(self, export):
        self.card = export.details
        self.session = onnxruntime.InferenceSession(export.onnx)
        self.state = {}

    def __call__(self, rows):
        feed = {}
        for port in self.card["inputs"]:
            shape = len(rows), *port["shape"][1:]
            if "initial" in port:
                feed[port["name"]] = self.state.get(port["name"], np.full(shape, port["initial"], port["dtype"]))
            else:
                dtype = object if port["dtype"] == "string" else port["dtype"]
                feed[port["name"]] = rows[port["columns"]].to_numpy(dtype).reshape(shape)
        names = [port["name"] for port in self.card["outputs"]]
        outputs = dict(zip(names, self.session.run(names, feed), strict=True))
        self.state = {name.removeprefix("next_"): values for name, values in outputs.items() if "/" in name}
        return outputs
