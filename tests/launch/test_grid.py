"""From a command to the settings of each run."""

from pathlib import Path

import numpy as np
import pytest

import offline_rl
from offline_rl import OfflineRLError
from offline_rl._launch.grid import expand, parse_seeds
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl.algorithms import BC
from tests.support.commands import TINY
from tests.support.results import write_namesakes
from tests.support.sweeps import prepare, snapshot


def test_key_applies_to_the_algorithms_that_have_it():
    specs = expand(
        ["cql", "iql"], {"seed": "0-1", "dataset": "a/x,b/y", "conservative_weight": "1,5,5.0"}, ["published"], None
    )
    assert [spec.name for spec in specs] == [
        *(f"cql-{d}-conservative_weight={w}-seed{s}" for d in ("a-x", "b-y") for w in (1, 5) for s in (0, 1)),
        *(f"iql-{d}-seed{s}" for d in ("a-x", "b-y") for s in (0, 1)),
    ]


def test_seeds_are_single_or_spans():
    assert parse_seeds("1, 3,10-12") == ["1", "3", "10", "11", "12"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cql", "iql", "expectil=0.5,0.9"], "no setting 'expectil'"),
        (["cql", "discount=0.9,2"], "discount=2"),
        (["cql", "--seeds", "4-0"], "not a list of seeds"),
        (["cql", "--seeds", "0-4000000000"], "over the limit"),
        (["cql", "steps=1,000"], "ambiguous"),
        (["cql", "threads=1,2"], "cannot be swept"),
        (["steps=5"], "No algorithm"),
        (["cql", "--cluster", "gpus"], "Did you mean 'gpu'"),
        (["cql", "--preset", "published", "--dry-run", "--out", "100%j"], "Choose another --out"),
        (["cql", "--preset", "published", "--dry-run", "--out", "a\nb"], "Choose another --out"),
        (["cql", "--local", "--dataset", "builtin/absent-v0"], "no embedded dataset"),
    ],
    ids=range(11),
)
def test_bad_sweep_is_refused_before_anything_is_written(cli, arguments, words):
    cli("submit", *arguments).refused(words)
    assert list(Path().iterdir()) == []


def test_preset_serves_the_algorithms_that_it_has_values_for(cli):
    iql, td3bc = expand(["iql", "td3bc"], {}, ["adroit"], None)
    assert iql.settings.actor_dropout == 0.1
    assert td3bc == expand(["td3bc"], {}, ["published"], None)[0]
    assert "no values for td3bc" in cli("submit", "iql", "td3bc", "--preset", "adroit", "--dry-run").ok().err
    cli("submit", "bc", "td3bc", "--preset", "adroit", "--dry-run").refused("no values for bc")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--local", "--cluster", "gpu"], "--cluster has no effect"),
        (["cql.proposals=1,2"], "cql.proposals has no effect"),
        (["threads=8"], "threads=8 is cut to 2"),
        (["device=cpu", "--cluster", "gpu"], "stay idle"),
    ],
)
def test_argument_that_does_nothing_is_named(cli, arguments, words):
    assert words in cli("submit", "iql", "--preset", "published", *arguments, "--dry-run").ok().err


def test_function_takes_lists_ranges_and_classes():
    sweep = offline_rl.submit(
        [BC, "iql"], ["a/x", "b/y"], seeds=range(2), expectile=np.array([0.6, 0.8]), preset="published", dry_run=True
    )
    words = ["bc", "iql", "dataset=a/x,b/y", "seed=0-1", "expectile=0.6,0.8"]
    as_text = offline_rl.submit(
        words[:2], settings=dict(word.split("=") for word in words[2:]), preset="published", dry_run=True
    )

    assert len(sweep.runs) == 12
    assert sweep.runs == as_text.runs


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"seeds": []}, "no values"),
        ({"seeds": range(10**12)}, "over the limit"),
        ({"seeds": 1, "seed": 2}, "set twice"),
        ({"local": True, "parallel": 0}, "1 or more"),
    ],
)
def test_function_refuses_unclear_arguments(arguments, words):
    with pytest.raises(OfflineRLError, match=words):
        offline_rl.submit("bc", dry_run=True, **arguments)


def test_two_classes_of_one_name_each_get_their_runs(cli):
    runs = prepare(cli, *write_namesakes(), *TINY, "--seeds", "0-1")["runs"]
    folders = [Path(Run.open(Path(run["run"])).record.code.location).parent.name for run in runs]
    assert folders == ["one", "one", "two", "two"]


def test_class_with_no_file_is_refused_before_a_worker_needs_it():
    class Idea(BC):
        pass

    with pytest.raises(OfflineRLError, match="has no file"):
        offline_rl.submit(Idea, EMBEDDED_ID, local=True)
    assert snapshot() == {}
