import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from offline_rl import OfflineRLError
from offline_rl._auto.preset import resolve_on_data
from offline_rl._core.paths import bundled
from offline_rl._settings.registry import SETTINGS
from offline_rl._settings.resolve import resolve
from tests.support.runs import slow_after_the_first

CLEAN = "steps: 2000\nactor_learning_rate: 1e-4\nwandb_group: no\ncql:\n  soft_backup: yes\n"


def from_file(content, algorithm="cql"):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve_on_data(algorithm, {}, config=Path("c.yaml"), listing=True).settings


def test_later_layers_win(cli):
    Path("c.yaml").write_text("eval_every: 7\nlog_every: 8\nseed: 1\niql:\n  seed: 2\n")
    found = cli(
        "settings", "iql", "--preset", "quick", "--config", "c.yaml", "log_every=9", "cql.seed=5", "--json"
    ).json()
    quick = resolve("iql", presets=["quick"])
    assert quick.steps != resolve("iql").steps
    assert [found[key] for key in ("steps", "eval_every", "log_every", "seed")] == [quick.steps, 7, 9, 2]


def test_values_are_read_by_their_settings_type():
    settings = from_file(
        "steps: 1e6\nseed: 010\nactor_learning_rate: 3e-4\nwandb_group: 12:00:00\nwandb_entity: no\nwandb: Yes"
    )
    assert (settings.steps, settings.seed, settings.actor_learning_rate) == (1_000_000, 10, 0.0003)
    assert (settings.wandb_group, settings.wandb_entity, settings.wandb) == ("12:00:00", "no", True)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        f"---\n\n{CLEAN}\n\n---\n",
        CLEAN.replace("  ", "\t").replace(": ", ":\xa0"),
        CLEAN.replace("steps", "Steps").replace("actor_learning_rate", "actor-learning-rate").replace("cql", "CQL"),
        '{"steps": 2000, "actor_learning_rate": 0.0001, "wandb_group": "no", "cql": {"soft_backup": true}}',
    ],
    ids=range(5),
)
def test_file_as_people_save_it_reads_like_a_clean_one(content):
    assert from_file(content) == from_file(CLEAN)


BOMB = "a: &a [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 10)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("steps: 1\nSteps: 2", "line 2: 'Steps' is set twice"),
        ("", "is empty"),
        ("cql:\n  seed: 1\n\tsteps: 2", "not tabs"),
        ("steps=5", "not a mapping"),
        ("steps: [1", "line 1"),
        ("steps: 1\n---\nsteps: 2", "2 YAML documents"),
        ("algorithm: iql", "contradicts cql"),
        ("cql: 5", "is a section"),
        ("steps: !!python/object/apply:os.getpid []", "steps=[]"),
        ("a: " + "[" * 100_000, "over the limit"),
        (BOMB, "over the limit"),
        ("#" * 2**21, "over the limit"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (f"# caf\xe9\n{CLEAN}".encode("cp1252"), "Save it as UTF-8"),
        (b"\x00\x01\x02", "not a text file"),
    ],
    ids=range(15),
)
def test_unclear_file_is_refused_with_its_cause(content, words):
    with pytest.raises(OfflineRLError) as refusal:
        from_file(content)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cql", "bach_size=3"], ["Did you mean 'batch_size'"]),
        (["cql", "gamma=0.9"], ["Did you mean 'discount'"]),
        (["cql", "expectile=0.9"], ["belongs to iql"]),
        (["cql", "discount=1.5"], ["discount=1.5", "less than or equal to 1"]),
        (["cql", "reward_shift=nan"], ["finite"]),
        (["cql", "steps=1.5"], ["integer"]),
        (["cql", "steps=1,000"], ["ambiguous", "1000000"]),
        (["cql", "steps=1e999999999"], ["steps="]),
        (["cql", "steps"], ["key=value"]),
        (["cql", "--steps", "5", "steps=6"], ["set twice"]),
        (["cql", "--preset", "quik"], ["Did you mean 'quick'"]),
        (["cql", "--config", "absent.yaml"], ["absent.yaml"]),
        (["cqll"], ["Did you mean 'cql'"]),
    ],
    ids=lambda value: " ".join(value),
)
def test_wrong_setting_is_refused_before_any_work(cli, arguments, words):
    cli("train", *arguments).refused(*words)
    assert not Path("runs").exists()
    assert not os.path.lexists(os.environ["OFFLINE_RL_HOME"])


@pytest.mark.slow
@given(key=st.sampled_from(sorted(SETTINGS["cql"].model_fields)), value=st.text(max_size=8) | st.floats().map(str))
def test_any_text_is_a_value_or_a_message(key, value):
    try:
        settings = from_file(f"{key}: {value}")
    except OfflineRLError as refusal:
        assert len(str(refusal)) > 20
    else:
        assert isinstance(settings, SETTINGS["cql"])


@pytest.mark.parametrize("algorithm", slow_after_the_first(SETTINGS))
def test_printed_settings_read_back_for_every_preset(cli, algorithm):
    for preset in (bundled("configs") / "presets").glob("*.yaml"):
        result = cli("settings", algorithm, "--preset", preset.stem)
        if (
            preset.stem.startswith(("maze", "adroit", "size", "rlpd"))
            and f"{algorithm}:" not in preset.read_text().split()
        ):
            result.refused(f"has no values for {algorithm}")
        else:
            assert from_file(result.ok().out, algorithm) == resolve(algorithm, presets=[preset.stem])
    assert all(field.description for field in SETTINGS[algorithm].model_fields.values())


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_quick_commands_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "offline_rl", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "wandb"}


def test_no_bundled_file_has_a_key_that_no_algorithm_takes():
    known = set(SETTINGS).union(*(model.model_fields for model in SETTINGS.values()))
    for path in (bundled("configs") / "presets").glob("*.yaml"):
        preset = yaml.safe_load(path.read_text())
        assert set(preset) <= known, path
        assert all(set(preset[name]) <= set(SETTINGS[name].model_fields) for name in preset.keys() & SETTINGS.keys())
