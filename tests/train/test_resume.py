import shutil
import signal
from pathlib import Path

import pytest

from offline_rl._runs.run import Run
from tests.support.commands import TINY, ended, started, tiny, wait_until
from tests.support.datasets import ID, episode, flip_byte, write_minari
from tests.support.oracle import FORMS
from tests.support.runs import outcome, rows_in, stopping_at_evaluation

RUN = Path("run")
WHOLE = Path("whole")
# No interval divides another, so that checkpoints fall inside logging intervals.
INTERVALS = ["log_every=7", "eval_every=90", "checkpoint_every=53"]
SETTINGS = [*TINY, *INTERVALS, "actor_dropout=0.1"]


def interrupted_and_whole(cli, command, signals):
    cli(*command, "--out", WHOLE).ok()
    arguments = [*command, "--out", RUN]
    for count, number in enumerate(signals, 1):
        with started(*arguments) as process:
            wait_until(lambda count=count: rows_in(RUN) >= 10 * count, every=0.005)
            process.send_signal(number)
            result = ended(process)
        assert result.code == (-number if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert "offline-rl resume run" in result.err
            assert "Traceback" not in result.err
        arguments = ["resume", RUN]
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    cli(*arguments).ok()
    assert len(Run.open(RUN).attempts.read()) == len(signals) + 1
    return outcome(RUN), outcome(WHOLE)


# Between them, every sampler and everything else that has state of its own.
OPTIONS = {
    ("cql", False): "target_gap=2 sampler=per",
    ("cql", True): "sampler=laber_ger target_update_every=9",
    ("iql", False): "actor_dropout=0.1 validation_fraction=0.2",
    ("iql", True): "sampler=laber frame_stack=2",
    ("bc", False): "steps=800 eval_every=390",
    ("bc", True): "steps=800 eval_every=390",
    ("td3bc", False): "n_step=3",
    ("rebrac", False): "sampler=ger bounded_targets=true best_fraction=0.5",
    ("calql", False): "",
    ("sac", False): "sampler=laber_per updates_per_env_step=2",
    ("dqn", True): "sampler=per replay_size=100 updates_per_env_step=0.5 n_step=2 epsilon_env_steps=200",
    ("sacn", False): "steps=130",
    ("edac", False): "sampler=per steps=130",
    ("dt", True): "validation_fraction=0.2 steps=130",
    ("mobile", False): "steps=130 rollout_length=2",
    ("idql", False): "steps=160",
    ("fql", False): "action_chunk=3 steps=160",
    ("gcbc", False): "steps=800",
    ("gciql", True): "",
    ("dreamer", False): "steps=130 priors=2",
    ("dreamer", True): "steps=130 dataset=null env=CartPole-v1 warmup_env_steps=20 updates_per_env_step=0.5 "
    "replay_size=100 epsilon=0.2",
    ("efficientzero", False): "steps=130 reanalyse_fraction=0.3 target_update_every=9",
    ("efficientzero", True): "steps=130 dataset=null env=CartPole-v1 warmup_env_steps=20 updates_per_env_step=0.5 "
    "replay_size=100 environments=2 target_update_every=9 optimiser=sgd rate_schedule=stepped",
}


# The two forms of these differ in no state, so one of each is enough.
ALIKE = {("dt", False), ("gcbc", True), ("gciql", False)}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "discrete"), [form for form in FORMS if form not in ALIKE])
def test_killed_run_ends_bit_for_bit_like_an_unbroken_one(cli, name, discrete):
    options = dict(word.split("=") for word in [*INTERVALS, "steps=230", *OPTIONS[name, discrete].split()])
    words = [word for word in tiny(name, discrete) if "dataset" not in options or "=" in word or word == name]
    command = ["train", *words, *map("=".join, options.items())]
    resumed, whole = interrupted_and_whole(cli, command, [signal.SIGKILL])
    assert resumed == whole


@pytest.mark.slow
def test_fine_tuning_that_is_killed_and_stopped_ends_bit_for_bit_the_same(cli):
    cli("train", *tiny("calql"), *INTERVALS, "steps=5", "--out", "start").ok()
    command = ["finetune", "start", "steps=370", "warmup_env_steps=10", "sampler=per"]
    resumed, whole = interrupted_and_whole(cli, command, [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    assert resumed == whole


@pytest.fixture
def stopped(cli):
    """A run that was stopped during its first evaluation, beside one that was not."""
    cli("train", "iql", *SETTINGS, "steps=120", "--out", WHOLE).ok()
    with stopping_at_evaluation():
        assert cli("train", "iql", *SETTINGS, "steps=120", "--out", RUN).code == 143
    return Run.open(RUN)


def test_stop_during_an_evaluation_repeats_it(cli, stopped):
    assert (stopped.status().state, stopped.status().step) == ("stopped", 90)
    cli("resume", RUN, "checkpoint_every=11").ok()
    assert outcome(RUN) == outcome(WHOLE)
    assert "already finished" in cli("resume", RUN).ok().err


@pytest.mark.slow
def test_damaged_checkpoint_falls_back_to_the_one_before(cli, stopped):
    flip_byte(stopped.checkpoints()[-1])
    assert "is damaged, so the run goes on from step-000000053" in cli("resume", RUN).ok().err
    assert outcome(RUN) == outcome(WHOLE)


@pytest.mark.slow
def test_run_with_no_whole_checkpoint_keeps_its_metrics(cli, stopped):
    before = stopped.metrics.read()
    for path in stopped.checkpoints():
        path.write_bytes(b"")
    cli("resume", RUN).refused("no checkpoint that reads whole")
    assert stopped.metrics.read() == before


@pytest.mark.slow
def test_what_is_learned_cannot_change_within_a_run(cli, stopped):
    cli("resume", RUN, "discount=0.5").refused("discount cannot change")
    config = RUN / "config.yaml"
    config.write_text(config.read_text().replace("discount: 0.99", "discount: 0.5"))
    cli("resume", RUN).refused("discount=0.5", "trained with 0.99")


def test_two_processes_never_write_one_run(cli):
    with started("train", "iql", *SETTINGS, "--out", RUN):
        wait_until(lambda: rows_in(RUN))
        cli("resume", RUN).refused("Another process is training")
        assert Run.open(RUN).status().state == "running"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fault", ["other data", "no checkpoint", "edited metrics"])
def test_refused_resume_changes_no_run(cli, fault):
    write_minari()
    cli("train", "bc", "--dataset", ID, "steps=2", "hidden_width=4", "--seeds", "0-1", "--out", "runs").ok()
    last = Run.open(sorted(Path("runs").glob("bc-*"))[-1])
    if fault == "other data":
        shutil.rmtree("../minari")
        write_minari([episode(5)])
        cli("fetch", ID, "--force", "--yes").ok()
    elif fault == "no checkpoint":
        shutil.rmtree(last.path / "checkpoints")
    else:
        last.metrics.path.write_text("{}\n")
    before = files_in(Path("runs"))

    cli("resume", "runs", "steps=4").refused()

    assert files_in(Path("runs")) == before


def test_second_train_on_a_busy_folder_is_refused(cli):
    command = ["train", "bc", *TINY, "steps=2", "--seeds", "0-1", "--out", "runs"]
    with stopping_at_evaluation():
        cli(*command)
    with Run.open(next(Path("runs").glob("bc-*"))).locked():
        cli(*command).refused("already running")
