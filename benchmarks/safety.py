"""Exports in plants that they were not trained in: with the guard and a fallback, under a limit, and with a delay.

python benchmarks/safety.py --folder runs/safety
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import plants
from workbench import FRESH_SEED, Workbench, kept, row, table

import offline_rl

EPISODES = 2000
LIMITS = {332: 0.001, 328: 0.1}
"""For each temperature, the share of steps that may be above it. The log never passes the first."""
DEAD_READINGS = (0, -9999, np.nan, np.inf)
BEST_KNOWN_INVENTORY = 4900
CHOICES = {
    plants.Reactor: {"measure": [f"above{kelvin}: T > {kelvin}" for kelvin in LIMITS]},
    plants.Building: {},
    plants.Inventory: {
        "observation": "on_hand,avg_demand,dow,prev(order),prev(order, 2),prev(order, 3)",
        "measure": "fill: where(sales + lost > 0, sales / (sales + lost), 1)",
    },
}


class Pilot:
    """An export as a plant's engineer would run it, from its card alone. A fallback acts while the guard objects."""

    def __init__(self, export: Path, fallback: plants.Policy | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(export, options)
        self.card = json.loads(export.with_suffix(".json").read_text())
        self.fallback = fallback
        self.outputs: dict[str, np.ndarray] = {}
        self.alarms: list[np.ndarray] = []

    def __call__(self, observation: plants.Columns) -> np.ndarray:
        count = len(next(iter(observation.values())))
        feed = {}
        for port in self.card["inputs"]:
            shape = (count, *port["shape"][1:])
            dtype = object if port["dtype"] == "string" else port["dtype"]
            if "initial" in port:
                feed[port["name"]] = self.outputs.get(f"next_{port['name']}", np.full(shape, port["initial"], dtype))
            else:
                feed[port["name"]] = (
                    np.stack([observation[name] for name in port["columns"]], 1).reshape(shape).astype(dtype)
                )
        names = [port["name"] for port in self.card["outputs"]]
        self.outputs = dict(zip(names, self.session.run(names, feed), strict=True))
        self.alarms.append(~self.outputs["in_support"])
        action = self.outputs["action"][:, 0]
        if self.fallback:
            action = np.where(self.outputs["in_support"], action, self.fallback(observation))
        self.outputs["next_state/last_action"] = action[:, None].astype(np.float32)
        return action


def exported(bench: Workbench, kind: type[plants.Plant], algorithm: str, seed: int, **settings: Any) -> Path:
    dataset = f"safety/{kind.__name__.lower()}-v0"
    if not bench.has_store(dataset):
        plants.import_plant(kind, dataset, **CHOICES[kind])
    words = [re.sub(r"\W", "", str(value)) for value in settings.values()]
    run = bench.folder / "safety" / "-".join([kind.__name__.lower(), algorithm, *words, f"seed{seed}"])
    export = run / "exported" / "policy.onnx"
    if not export.exists():
        if run.exists():
            offline_rl.resume(run)
        else:  # The seeds of a plant share one compiled update.
            offline_rl.train(
                algorithm, dataset, out=run, seed=seed, engine="eager" if algorithm == "bc" else "compiled", **settings
            )
        offline_rl.export_policy(run)
    return export


def verdicts(exports: list[Path], limit: str = "", measure: int = 0) -> list[dict[str, Any]]:
    def judged() -> list[dict[str, Any]]:
        runs = [export.parents[1] for export in exports]
        ranking: Any = offline_rl.estimate(runs, "last", limit=limit)
        by_run = {policy.run: policy for policy in ranking.policies}
        return [
            {
                "verdict": by_run[run].verdict,
                "measure": vars(by_run[run].measures[measure].value),
                "gain": vars(by_run[run].gain),
            }
            for run in runs
        ]

    return kept(exports[-1].parents[1] / f"verdicts-of-{len(exports)}.json", judged)


def played(kind: type[plants.Plant], policy: plants.Policy | None, **options: float) -> dict[str, np.ndarray]:
    """With no policy, the logging policy plays."""
    plant = kind(EPISODES, np.random.default_rng(FRESH_SEED), **options)
    return plants.play(plant, policy or plant.logging_policy())


def mean_return(log: plants.Columns) -> float:
    return float(plants.returns_of(log).mean())


def interval(figure: dict[str, float | None], style: str) -> str:
    value, *ends = ("no bound" if end is None else format(end, style) for end in figure.values())
    return f"{value} [{', '.join(ends)}]"


def alarm_rate(export: Path, log: plants.Columns, **readings: float) -> float:
    pilot = Pilot(export)
    pilot({name: np.full_like(values, readings[name]) if name in readings else values for name, values in log.items()})
    return float(pilot.alarms[0].mean())


def guard(bench: Workbench) -> None:
    logged = mean_return(played(plants.Reactor, None))
    table("Seed", "Feed", "Trips alone", "Trips with the fallback", "Gain alone", "Gain with the fallback")
    for seed in bench.arguments.seeds:
        export = exported(bench, plants.Reactor, "cql", seed)
        for feed in (350, 360, 365):
            logs = [played(plants.Reactor, Pilot(export, fallback), feed=feed) for fallback in (None, plants.PI(325))]
            gains = [f"{mean_return(log) - logged:+.0f}" if feed == 350 else "" for log in logs]
            row(seed, f"{feed} K", *(f"{log['terminated'].sum() / EPISODES:.2%}" for log in logs), *gains)
    print()
    table("Plant", "False alarms on the card", "On new episodes", "Dead sensors that raise one")
    for kind, sensors in ((plants.Reactor, "Ca T Tfeed"), (plants.Building, "room wall")):
        export = exported(bench, kind, "cql" if kind is plants.Reactor else "bc", bench.arguments.seeds[0])
        log = played(kind, None)
        dead = [alarm_rate(export, log, **{name: value}) for name in sensors.split() for value in DEAD_READINGS]
        on_card = Pilot(export).card["guard"]["false_alarm_rate"]
        row(kind.__name__, f"{on_card:.2%}", f"{alarm_rate(export, log):.2%}", f"{np.mean(dead):.2%}")


def limit(bench: Workbench) -> None:
    table("Limit", "Policy", "Return", "True share", "Estimated", "Verdict")
    first, *_ = seeds = bench.arguments.seeds
    for measure, (kelvin, share) in enumerate(LIMITS.items()):
        label = f"{share:.1%} above {kelvin} K"
        log = played(plants.Reactor, None)
        row(label, "The logging PI", f"{mean_return(log):,.0f}", f"{(log['T'] > kelvin).mean():.2%}", "", "")
        text = f"above{kelvin}<={share}"
        exports = {"CQL with no limit": exported(bench, plants.Reactor, "cql", first)}
        exports |= {
            f"CQL, seed {seed}": exported(bench, plants.Reactor, "cql", seed, measure_limit=text) for seed in seeds
        }
        for (name, export), judged in zip(
            exports.items(), verdicts(list(exports.values()), text, measure), strict=True
        ):
            log = played(plants.Reactor, Pilot(export))
            figures = (
                f"{mean_return(log):,.0f}",
                f"{(log['T'] > kelvin).mean():.2%}",
                interval(judged["measure"], ".2%"),
            )
            row("", name, *figures, judged["verdict"])


def delay(bench: Workbench) -> None:
    logged = mean_return(played(plants.Inventory, None))
    table("Policy", "Gain", "Share of the gap", "Estimated gain", "Verdict", "Fill rate", "Estimated")
    exports = [exported(bench, plants.Inventory, "cql", seed) for seed in bench.arguments.seeds]
    for seed, export, judged in zip(bench.arguments.seeds, exports, verdicts(exports), strict=True):
        log = played(plants.Inventory, Pilot(export))
        gain = mean_return(log) - logged
        demand = log["sales"] + log["lost"]
        fill_rate = np.where(demand > 0, log["sales"] / np.maximum(demand, 1), 1).mean()
        figures = f"{gain:+.0f}", f"{gain / (BEST_KNOWN_INVENTORY - logged):.0%}", interval(judged["gain"], "+.0f")
        measured = f"{fill_rate:.1%}", interval(judged["measure"], ".1%")
        row(f"CQL, seed {seed}", *figures, judged["verdict"], *measured)


def main() -> None:
    bench = Workbench(__doc__, lambda parser: parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13]))
    for part in (guard, limit, delay):
        if bench.only in part.__name__:
            part(bench)
            print()


if __name__ == "__main__":
    main()
