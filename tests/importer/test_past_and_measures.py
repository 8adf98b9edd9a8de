import numpy as np
import pytest

import offline_rl
from offline_rl._sources.fetch import fetch
from tests.support.logs import NAME
from tests.support.tank import imported, tank_log

MEASURES = {"high": "level > 23", "rise": "next(level) - level", "spill": "spill"}


def test_measures_are_their_formulas_and_survive_an_append():
    log = tank_log(4, 10)
    plain = imported(log[:20], name="lab/plain-v0")
    assert imported(log[:20], measure=MEASURES).fingerprint == plain.fingerprint
    offline_rl.import_log(NAME, log[20:], append=True)
    stored = log.assign(rise=log["level"].diff().shift(-1))[log.index % 10 < 9]
    store = fetch(NAME)
    np.testing.assert_array_equal(store.measure("high"), stored["level"] > 23)
    np.testing.assert_allclose(store.measure("rise"), stored["rise"])
    np.testing.assert_allclose(store.measure("spill"), stored["spill"])
    assert offline_rl.info(NAME).measures["rise"]["mean"] == pytest.approx(stored["rise"].mean())
    offline_rl.mix([NAME, plain], "lab/both-v0")
    assert offline_rl.info("lab/both-v0").measures == {}


def test_past_and_measures_repeat_from_the_command_line_and_the_import_file(cli):
    tank_log(3).to_csv("tank.csv", index=False)
    flags = "--name", NAME, "--action", "order", "--episode", "run", "--reward=-level"
    observed = "prev(order, 2),level, prev(level),mode"
    first = cli(
        "import", "tank.csv", *flags, "--observation", observed, "--measure", "max(level, 3) >= 23", "--json"
    ).json()
    assert cli("import", "--config", f"{first['path']}/import.yaml", "--force", "--json").json() == first
    text = cli("info", NAME).ok().out
    assert "prev(order, 2), prev(level)" in text
    assert "max(level, 3) >= 23; mean" in text
    other = cli(
        "import", "--config", f"{first['path']}/import.yaml", "--observation", "level,mode", "--force", "--json"
    )
    assert other.json()["fingerprint"] != first["fingerprint"]


@pytest.mark.parametrize(
    ("choices", "fault"),
    [
        ({"observation": "level,prev(spill)"}, "can remember only level, order"),
        ({"observation": "level,prev(order, 0)"}, "from 1 to 100"),
        ({"observation": "level,prev(order, 101)"}, "from 1 to 100"),
        ({"observation": "level,prev(order)", "row_layout": "one-step"}, "stands alone"),
        ({"measure": "hot: heat > 3"}, "no column 'heat'"),
        ({"measure": ["a: level", "A: echo"]}, "one name"),
    ],
)
def test_impossible_past_or_measure_is_refused(choices, fault):
    with pytest.raises(offline_rl.OfflineRLError, match=fault):
        imported(tank_log(3), **choices)


def test_info_names_a_delay_until_the_observation_holds_it(cli):
    imported()
    assert offline_rl.info(NAME).helpful_past == ("prev(order)", "prev(order, 2)")
    assert "`prev(order), prev(order, 2)` added to --observation" in cli("info", NAME).ok().out
    imported(observation="level,echo,mode,prev(order),prev(order, 2)", force=True)
    assert offline_rl.info(NAME).helpful_past == ()
