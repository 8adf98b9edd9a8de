import os
import signal
from pathlib import Path

import pytest

from offline_rl import OfflineRLError
from offline_rl._launch.grid import expand, parse_seeds
from offline_rl._launch.profile import load_profile
from offline_rl._runs.folder import Run
from tests.support.commands import TINY, ended, started, wait_until
from tests.support.runs import outcome, rows_in


def dry_run(cli, *arguments, profile=None):
    if profile:
        Path("p.yaml").write_text(profile)
    return cli("submit", *arguments, *(["--cluster", "p.yaml"] if profile else []), "--dry-run", "--json").json()


def directives(facts):
    lines = [line.removeprefix("#SBATCH --") for line in facts["script"].splitlines() if line.startswith("#SBATCH")]
    return dict(line.partition("=")[::2] for line in lines)


def test_key_applies_to_the_algorithms_that_have_it():
    points = expand(["cql", "iql"], {"seed": "0-1", "dataset": "a/x,b/y", "conservative_weight": "1,5,5.0"}, [], None)
    assert [point.name for point in points] == [
        *(f"cql-{d}-conservative_weight={w}-seed{s}" for d in ("a-x", "b-y") for w in (1, 5) for s in (0, 1)),
        *(f"iql-{d}-seed{s}" for d in ("a-x", "b-y") for s in (0, 1)),
    ]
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
        (["cql", "--dry-run", "--out", "100%j"], "Choose another --out"),
        (["cql", "--dry-run", "--out", "a\nb"], "Choose another --out"),
        (["cql", "--local", "--dataset", "builtin/absent-v0"], "no embedded dataset"),
    ],
    ids=range(11),
)
def test_bad_sweep_is_refused_before_anything_is_written(cli, arguments, words):
    cli("submit", *arguments).refused(words)
    assert list(Path().iterdir()) == []


def test_without_slurm_the_message_offers_local_and_a_dry_run_still_works(cli, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    cli("submit", "cql", "--seeds", "0-4").refused("no sbatch", "--local")
    assert directives(dry_run(cli, "cql", "--seeds", "0-4"))["array"] == "0-4%5"
    assert list(Path().iterdir()) == []


def test_same_grid_has_the_same_folder_whatever_its_seeds(cli):
    first, more, other = (dry_run(cli, "cql", *words)["sweep"] for words in ([], ["--seeds", "0-9"], ["steps=5"]))
    assert first == more != other


def test_default_script_has_none_of_the_directives_that_sites_refuse(cli):
    found = directives(dry_run(cli, "cql"))
    assert not found.keys() & {"wckey", "gres", "ntasks-per-node"} and "requeue" in found


def test_profile_can_drop_or_add_any_directive(cli):
    profile = (
        "gpus: 1\nthrottle: 2\ndirectives:\n  gres: null\n  nodes:\n  --gpus: 1\n  exclusive: true\n  mem_per_cpu: 2G"
    )
    found = directives(dry_run(cli, "cql", "--seeds", "0-4", profile=profile))
    assert not found.keys() & {"gres", "nodes", "mem"}
    assert [found[key] for key in ("gpus", "exclusive", "mem-per-cpu", "array")] == ["1", "", "2G", "0-4%2"]


def test_warning_fits_inside_a_two_minute_limit_even_a_minute_early(cli):
    found = directives(dry_run(cli, "cql", profile="time: 2"))
    assert (found["time"], found["signal"]) == ("2", "USR2@30")


@pytest.mark.parametrize(
    ("written", "minutes"),
    [("90", 90), ("12:00:00", 720), ("0:01:30", 2), ("1-12", 2160), ("2-00:30:00", 2910), ("1.5h", 90)],
)
def test_time_is_read_as_slurm_reads_it(written, minutes):
    Path("p.yaml").write_text(f"Time: {written}\nmemory: 1.5 GB")
    assert (load_profile("p.yaml").time, load_profile("p.yaml").memory) == (minutes, "1536M")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("time: 12:00", "H:MM:SS"),
        ("memory: 8", "unit"),
        ("mem: 8G", "Did you mean 'memory'"),
        ('partition: "a\\nrm x"', "partition="),
        ('directives: {comment: "a\\nrm x"}', "one line"),
        ("directives: {output: x}", "fixed"),
    ],
)
def test_unclear_profile_is_refused(content, words):
    Path("p.yaml").write_text(content)
    with pytest.raises(OfflineRLError, match=words):
        load_profile("p.yaml")


def test_local_sweep_equals_single_runs_and_is_one_wandb_group(cli, wandb_server):
    arguments = ["submit", "iql", *TINY, "steps=9", "log_every=3", "--local", "--out", "study"]
    cli(*arguments, "reward_scale=1,1e30", "--seeds", "3").refused("1 of 2 runs failed", "offline-rl status study")
    cli("train", "iql", *TINY, "steps=9", "log_every=3", "reward_scale=1", "seed=3", "--out", "single").ok()

    facts = cli(*arguments, "reward_scale=1", "--seeds", "3-4", "--json").json()

    assert [(run["found"], run["start"]) for run in facts["runs"]] == [("finished", False), ("new", True)]
    assert outcome(Path(facts["runs"][0]["run"])) == outcome(Path("single"))
    assert sorted(result["rows"] for result in cli("sync", "study", "--json").json()) == [0, 3, 3]
    assert [run["groupName"] for run in wandb_server.runs.values()] == ["study"] * 2


def test_local_sweep_can_be_watched_killed_and_cancelled(cli):
    arguments = ["submit", "iql", *TINY, "log_every=5", "--seeds", "0-2", "--local", "--parallel", 1, "--out", "s"]

    def states():
        return [(run["state"], run["reason"]) for run in cli("status", "s", "--json").json()]

    with started(*arguments) as process:
        first, second = (Path(f"s/iql-builtin-hopper-medium-v0-seed{seed}") for seed in (0, 1))
        wait_until(lambda: rows_in(first))
        assert [state for state, _ in states()] == ["running", "queued", "queued"]
        assert "Ran 0 of 3 runs" in cli(*arguments).ok().out
        os.kill(Run.open(first).attempts.read()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: rows_in(second))
        cli("cancel", "s").ok()
        followed = cli("logs", second, "--follow").ok().out
        ended(process).refused("1 of 3 runs failed")

    assert states() == [("failed", "killed by SIGKILL; it may have run out of memory"), *[("cancelled", None)] * 2]
    assert "Training iql" in followed and "Stopped at update" in followed
