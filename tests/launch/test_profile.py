"""Cluster profiles, and the batch script that each gives."""

from pathlib import Path

import pytest

from offline_rl import OfflineRLError
from offline_rl._launch.profile import load_profile
from tests.support.sweeps import dry_run


def directives(facts):
    lines = [line.removeprefix("#SBATCH --") for line in facts["script"].splitlines() if line.startswith("#SBATCH")]
    return dict(line.partition("=")[::2] for line in lines)


def test_without_slurm_the_message_offers_local_and_a_dry_run_still_works(cli, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    cli("submit", "cql", "--preset", "published", "--seeds", "0-4").refused("no sbatch", "--local")
    assert directives(dry_run(cli, "cql", "--seeds", "0-4"))["array"] == "0-4%5"
    assert list(Path().iterdir()) == []


def test_default_script_has_none_of_the_directives_that_sites_refuse(cli):
    options = directives(dry_run(cli, "cql"))
    assert not options.keys() & {"wckey", "gres", "ntasks-per-node"}
    assert "requeue" in options


def test_profile_can_drop_or_add_any_directive(cli):
    profile = (
        "gpus: 1\nthrottle: 2\ndirectives:\n  gres: null\n  nodes:\n  --gpus: 1\n  exclusive: true\n  mem_per_cpu: 2G"
    )
    options = directives(dry_run(cli, "sac", "--seeds", "0-4", profile=profile))
    assert not options.keys() & {"gres", "nodes", "mem"}
    assert [options[key] for key in ("gpus", "exclusive", "mem-per-cpu", "array")] == ["1", "", "2G", "0-4%2"]


def test_warning_fits_inside_a_two_minute_limit_even_a_minute_early(cli):
    options = directives(dry_run(cli, "cql", profile="time: 2"))
    assert (options["time"], options["signal"]) == ("2", "USR2@30")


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
        ("directives: {test-only: true}", "fixed"),
        ("directives: {clusters: 'a,b'}", "one cluster"),
        ("directives: {cluster: all}", "one cluster"),
    ],
)
def test_unclear_profile_is_refused(content, words):
    Path("p.yaml").write_text(content)
    with pytest.raises(OfflineRLError, match=words):
        load_profile("p.yaml")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_profile_that_is_not_utf8_is_refused(encoding):
    Path("p.yaml").write_bytes("account: Süd".encode(encoding))
    with pytest.raises(OfflineRLError, match="UTF-8"):
        load_profile("p.yaml")
