"""How well `offline-rl eval --offline` ranks and judges policies, against their true returns.

python benchmarks/estimating.py --folder runs/suite --outside FOLDER
"""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from estimating_problems import PROBLEMS, Problem, candidates
from scipy.stats import spearmanr
from workbench import Workbench, kept, row, table

import offline_rl

FAR = 0.1  # Of the range of the true returns.


class Judged(NamedTuple):
    true_gain: float
    far: float
    verdict: str
    gain: offline_rl.Interval
    holds_return: bool


def measured(bench: Workbench, problem: Problem) -> dict[str, Any]:
    chosen = candidates(bench, problem)

    def timed() -> dict[str, Any]:
        began = time.process_time()
        rules = [_named(rule, name) for name, rule in problem.rules.items()]
        noise: Any = problem.noise if chosen.files else None
        ranking: Any = offline_rl.estimate([*chosen.runs, *chosen.files, *rules], dataset=problem.dataset, noise=noise)
        policies = {}
        for policy in ranking.policies:
            name = f"{policy.run.name} {policy.step}" if policy.run else policy.name.rpartition("/")[2]
            policies[name] = dataclasses.asdict(policy) | {"run": None}
        return {"policies": policies, "seconds": time.process_time() - began}

    result = kept(bench.folder / "estimating" / problem.name / "ranking.json", timed)
    far = FAR * float(np.ptp(list(chosen.true_returns.values())))
    judged = []
    for name, policy in result["policies"].items():
        true = chosen.true_returns[name]
        low, high = offline_rl.Interval(**policy["expected_return"]).ends
        gain = offline_rl.Interval(**policy["gain"])
        judged.append(Judged(true - chosen.logger_return, far, policy["verdict"], gain, low <= true <= high))
    return {"judged": judged, "seconds": result["seconds"]}


def _named(rule: Any, name: str) -> Any:
    rule.__name__ = name
    return rule


def counts(policies: Sequence[Judged]) -> list[str]:
    def share(hits: Sequence[bool]) -> str:
        return f"{sum(hits)} of {len(hits)}"

    bounded = [one for one in policies if all(map(math.isfinite, one.gain.ends))]
    return [
        share([one.gain.ends[0] <= one.true_gain <= one.gain.ends[1] for one in policies]),
        share([one.gain.ends[0] <= one.true_gain <= one.gain.ends[1] for one in bounded]),
        share([one.verdict == "better" for one in policies if one.true_gain > one.far]),
        share([one.verdict == "better" for one in policies if one.true_gain < 0]),
        share([one.verdict == "worse" for one in policies if one.true_gain < -one.far]),
        share([one.verdict == "worse" for one in policies if one.true_gain > 0]),
        share([one.gain.ends[0] > -one.far for one in policies if one.true_gain < -one.far]),
    ]


def main() -> None:
    bench = Workbench(__doc__)
    calls = "Far better, called better", "Worse, called better", "Far worse, called worse", "Better, called worse"
    table(
        "Problem", "Interval holds", "Of those with both bounds", *calls, "Far worse, shown close", "Spearman", "CPU s"
    )
    everything: list[Judged] = []
    for held_out, title in ((False, "Used to choose the method"), (True, "Held out")):
        half = []
        correlations = []
        for problem in PROBLEMS:
            if problem.held_out == held_out and bench.only in problem.name:
                result = measured(bench, problem)
                judged = result["judged"]
                half += judged
                correlations.append(spearmanr([(one.true_gain, one.gain.value) for one in judged]).statistic)
                row(problem.name, *counts(judged), f"{correlations[-1]:.2f}", f"{result['seconds']:.0f}")
        if half:
            row(f"**{title}**", *counts(half), f"{np.mean(correlations):.2f}", "")
        everything += half
    held = sum(one.holds_return for one in everything)
    print(f"\nThe interval of the return itself holds for {held} of {len(everything)}.")


if __name__ == "__main__":
    main()
