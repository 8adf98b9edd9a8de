"""What `eval --offline` prints."""

from collections.abc import Iterator
from typing import Any

from offline_rl._cli.shared import aligned
from offline_rl._core.console import amount

Facts = dict[str, Any]
LOGGER = "the logging policy"


def ranking_text(ranking: Facts) -> str:
    logger, policies = ranking["logger"], ranking["policies"]
    title = "On {dataset}, over up to {horizon:,} steps, against {episodes:,} logged episodes:".format(
        **ranking | logger
    )
    rows = [["rank", "run", "update", "return [95%]", "pessimistic", "worst tenth", "leaves the log", "verdict"]]
    rows += [
        [str(one["rank"]), *_name(one), _interval(one["expected_return"]), *_risks(one["simulated"]), _verdict(one)]
        for one in policies
    ]
    ahead = [one for one in policies if (one["expected_return"] or logger["real"])["value"] >= logger["real"]["value"]]
    rows.insert(1 + len(ahead), ["", LOGGER, "", _interval(logger["real"]), "", "", "", "what it really earned"])
    sections = [title, aligned(rows), ranking["verdict"], "", "Second opinions:", _second_opinions(ranking)]
    return "\n".join([*sections, *ranking["notes"]])


def warnings_of(ranking: Facts) -> Iterator[str]:
    for one in ranking["policies"]:
        if doubts := [text for text in one["warnings"] if text not in one["fitted_q_warnings"]]:
            yield f"Do not trust the estimate of {one['run']} at update {one['step']:,}: {'; '.join(doubts)}."
    if of_fits := [one["fitted_q_warnings"] for one in ranking["policies"] if one["fitted_q_warnings"]]:
        reasons = "; ".join(dict.fromkeys(text for texts in of_fits for text in texts))
        yield f"For {len(of_fits)} of the policies, marked ?, fitted Q takes no part in the verdict: {reasons}."


def _second_opinions(ranking: Facts) -> str:
    logger, policies = ranking["logger"], ranking["policies"]
    weighted = next((one["reweighted"] for one in policies if one["reweighted"]), None)
    header = ["run", "update", f"fitted Q, discount {ranking['discount']}", "action distance", "unsupported"]
    header += ["importance sampling", "doubly robust", "effective episodes"] if weighted else []
    rows = [header]
    for one in policies:
        fitted = _interval(one | {"value": one["estimate"]}) + " ?" * bool(one["fitted_q_warnings"])
        rows.append([*_name(one), fitted, f"{one['action_distance']:.2f}", f"{one['unsupported_share']:.0%}"])
        if own := one["reweighted"]:
            rows[-1] += [_interval(own["importance_sampling"]), _interval(own["doubly_robust"])]
            rows[-1].append(f"{own['effective_sample_size']:,.1f}")
    rows.append([LOGGER, "", _interval(logger["fitted_q"])])
    table = aligned([row + [""] * (len(header) - len(row)) for row in rows])
    return table + (f"\nThe weights use {weighted['propensities']} propensities." if weighted else "")


def _name(one: Facts) -> list[str]:
    return [one["run"], f"{one['step']:,}"]


def _interval(one: Facts | None) -> str:
    return f"{amount(one['value'])} [{amount(one['low'])}, {amount(one['high'])}]" if one else ""


def _risks(found: Facts | None) -> list[str]:
    if not found:
        return ["", "", ""]
    when = f", at step {found['steps_until_leaving']:,}" if found["steps_until_leaving"] else ""
    return [amount(found["pessimistic"]), amount(found["bad_tail"]), f"{found['leaving_share']:.0%}{when}"]


def _verdict(one: Facts) -> str:
    return f"{one['verdict']}: {one['reason']}"
