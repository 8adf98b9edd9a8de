import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from offline_rl import OfflineRLError
from offline_rl._ope.results import Interval, read_estimates, save_estimate
from offline_rl._runs.run import Run

RELEASED = Path(__file__).parents[1] / "released"


def released(name):
    """A copy of a released run, and the first estimate in its file."""
    shutil.copytree(RELEASED / name, "run")
    return Run.open(Path("run")), json.loads(Path("run/estimates.json").read_text())["estimates"][0]


def test_format_1_keeps_its_discounted_figure():
    run, old = released("v1/offline")
    (estimate,) = read_estimates(run)
    assert estimate.expected_return == Interval(old["estimate"])
    assert estimate.logger.real == Interval(old["logged_return"])
    assert list(estimate.warnings) == old["warnings"]
    assert "discounted by 0.99" in estimate.notes[-1]


def test_format_2_keeps_its_verdict_but_not_its_interval():
    run, old = released("v2/finished/ward")
    estimate = read_estimates(run)[0]
    assert (estimate.verdict, estimate.reason) == (old["verdict"], old["reason"])
    assert estimate.gain == Interval(pytest.approx(old["simulated"]["gain"]["value"]))
    assert "too narrow" in estimate.notes[0]


def test_new_estimate_joins_the_released_ones():
    run, _ = released("v2/finished/ward")
    before = read_estimates(run)
    new = dataclasses.replace(before[0], step=10**6)
    save_estimate(run, new)
    assert read_estimates(run) == [*before, new]


def test_damaged_file_is_named_until_it_is_made_again():
    run, _ = released("v1/offline")
    (estimate,) = read_estimates(run)
    Path("run/estimates.json").write_text('{"format_version": 3, "estimates": [{}]}')
    with pytest.raises(OfflineRLError, match=r"estimates\.json is damaged"):
        read_estimates(run)
    save_estimate(run, estimate)
    assert read_estimates(run) == [estimate]


def test_later_format_is_not_overwritten():
    run, _ = released("v1/offline")
    (estimate,) = read_estimates(run)
    Path("run/estimates.json").write_text('{"format_version": 4}')
    with pytest.raises(OfflineRLError, match="Upgrade"):
        save_estimate(run, estimate)
