import os
import shutil
import signal
from pathlib import Path

import pytest

from offline_rl import OfflineRLError
from offline_rl._launch import scheduler
from offline_rl._launch.gpus import gpu_variables, visible_gpus
from offline_rl._launch.grid import expand, parse_seeds
from offline_rl._launch.profile import load_profile
from offline_rl._runs.run import Run
from tests.support.commands import SMALL, TINY, ended, started, wait_until
from tests.support.runs import outcome, rows_in
from tests.support.sweeps import plan_of, prepare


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
    found = directives(dry_run(cli, "sac", "--seeds", "0-4", profile=profile))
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
    arguments.append("sampler=laber")  # So that they form no population.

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


def test_preset_serves_the_algorithms_that_it_has_values_for(cli):
    iql, td3bc = expand(["iql", "td3bc"], {}, ["adroit"], None)
    assert iql.settings.actor_dropout == 0.1 and td3bc == expand(["td3bc"], {}, [], None)[0]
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
    assert words in cli("submit", "iql", *arguments, "--dry-run").ok().err


def import_log(cli, reward):
    rows = [f"{step},{step / 10},{reward},{int(step % 3 == 2)}" for step in range(9)]
    Path("log.csv").write_text("\n".join(["observation,action,reward,terminated", *rows]))
    cli("import", "log.csv", "--name", "log-v0", "--force").ok()


def test_changed_dataset_is_not_called_finished(cli):
    arguments = ["bc", "--dataset", "log-v0", *SMALL, "steps=1"]
    import_log(cli, reward=1)
    prepare(cli, *arguments)
    import_log(cli, reward=2)

    for more in (["--local"], ["--dry-run"], ["--local", "--seeds", "7"], ["--dry-run", "--seeds", "7"]):
        cli("submit", *arguments, *more).refused("content of log-v0 changed", "another --out")

    assert prepare(cli, *arguments, "--out", "new")["runs"][0]["start"]
    import_log(cli, reward=1)
    assert plan_of(cli, *arguments) == [("finished", False, None)]


def test_default_folder_is_found_by_its_runs_when_a_release_adds_a_setting(cli):
    arguments = ["iql", *TINY, "expectile=0.6,0.8"]
    old = Path(prepare(cli, *arguments)["sweep"]).rename("runs/sweep-iql-0123abcd")  # As another release hashed it.
    (broken := Path("runs/sweep-iql-00000000/run")).mkdir(parents=True)
    (broken / "run.json").write_text("{")

    facts = dry_run(cli, *arguments, "--seeds", "0-1")

    assert facts["sweep"] == str(old) and [run["found"] for run in facts["runs"]] == ["finished", "new"] * 2
    assert dry_run(cli, *arguments, "discount=0.5")["sweep"] != str(old)


def test_more_steps_extend_runs_unless_the_grid_compares_lengths(cli):
    arguments = ["iql", *TINY]
    folder = prepare(cli, *arguments, "steps=100")["sweep"]

    assert plan_of(cli, *arguments, "steps=200", "--seeds", "0-1") == [("finished", True, 100), ("new", True, None)]
    assert "follow a schedule" in cli("submit", *arguments, "steps=200", "--dry-run").err
    assert plan_of(cli, *arguments, "steps=100,200") == [("finished", False, None), ("new", True, None)]
    assert plan_of(cli, *arguments, "steps=200,300") == [("new", True, None)] * 2
    assert dry_run(cli, *arguments, "steps=50")["sweep"] != folder

    facts = prepare(cli, *arguments, "steps=200")
    assert facts["sweep"] == folder and Run.open(Path(facts["runs"][0]["run"])).settings.steps == 200
    assert plan_of(cli, *arguments, "steps=200") == [("finished", False, None)]
    assert "start afresh" in cli("submit", *arguments, "steps=100", "--dry-run").err


def test_extended_sweep_equals_one_that_was_long_from_the_start(cli):
    arguments = ["bc", *TINY, "log_every=2", "eval_episodes=0", "keep_policies=1"]
    arguments.remove("eval_episodes=2")
    cli("train", *arguments, "steps=8", "--out", "whole").ok()
    (first,) = cli("submit", *arguments, "steps=4", "--local", "--json").json()["runs"]

    (second,) = cli("submit", *arguments, "steps=8", "--local", "--json").json()["runs"]

    assert (second["run"], second["extends_from"]) == (first["run"], 4)
    path = Path(second["run"])
    assert [attempt["step"] for attempt in Run.open(path).attempts.read()] == [0, 4]
    for name in ("metrics.jsonl", "policies/last.safetensors"):
        assert (path / name).read_bytes() == Path("whole", name).read_bytes()


def put_on_path(monkeypatch, name, output):
    (folder := Path("bin").absolute()).mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_local_runs_spread_over_the_gpus_and_know_their_share(cli, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    listing = "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n  MIG 3g.20gb     Device  0: (UUID: MIG-c)"
    put_on_path(monkeypatch, "nvidia-smi", listing)
    Path("python").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $OFFLINE_RL_GPU_SHARE"')
    Path("python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(Path("python").absolute()))

    cli("submit", "iql", *TINY, "sampler=per", "--seeds", "0-2", "--local", "--parallel", 3, "--out", "s")
    cli("submit", "iql", *TINY, "--seeds", "0-3", "--local", "--parallel", 3, "--out", "batched")

    logs = [log.read_text().strip() for log in sorted(Path("s").glob("*/train.log"))]
    assert logs == ["GPU-a 2", "MIG-c 1", "GPU-a 2"]
    assert [log.read_text().strip() for log in sorted(Path("batched").glob("*/train.log"))] == ["GPU-a 1", "MIG-c 1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    assert visible_gpus() == ["3", "5"]
    assert gpu_variables(["3", "5"], "cuda:1", slot=0, slots=4) == {"OFFLINE_RL_GPU_SHARE": "4"}


def test_accounting_rows_of_folded_arrays_are_unfolded(monkeypatch):
    put_on_path(monkeypatch, "sacct", "7_0|TIMEOUT|0:0|a\n7_[1,3-7:2%4]|CANCELLED by 0|0:0|a")
    found = scheduler.history(f"7_{task}" for task in range(7))
    assert {job: entry.state for job, entry in found.items()} == {"7_0": "TIMEOUT"} | {
        f"7_{task}": "CANCELLED" for task in (1, 3, 5)
    }


def test_status_names_a_full_disk_and_keeps_the_digits_of_a_small_return(cli, monkeypatch):
    run = Run.open(Path(prepare(cli, "bc", *TINY)["runs"][0]["run"]))
    run.set_status(state="running", latest_return=0.013)
    full = shutil.disk_usage(".")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)

    shown = cli("status").ok().out

    assert "0.0130" in shown and "is full" in shown and "killed" not in shown
