import json
from pathlib import Path

import pytest
import yaml

import offline_rl
from offline_rl._launch.study import expand, read_study, study_path
from offline_rl._runs.methods import read_method
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.datasets import ID, write_minari
from tests.support.results import write_namesakes
from tests.support.sweeps import plan_of, prepare

STUDY = f"""
datasets: [{EMBEDDED_ID}, {ID}]
seeds: 0-1
settings: {{steps: 2, hidden_width: 8, batch_size: 8, expectile: 0.6, eval_episodes: 0}}
methods:
  Plain: iql
  Tuned:
    algorithm: iql
    tuned:
      {ID}: {{expectile: 0.9}}
"""


def written(text, name="s.yaml"):
    Path(name).write_text(text)
    return Path(name)


def methods_in(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in Path(folder).glob("*/method.json")}


def test_later_layers_win_and_only_single_datasets_count_as_tuned():
    text = """
    datasets: a/x, b/y, c/z
    presets: quick
    settings: {steps: 1e3, expectile: 0.6, bc.batch_size: 7, iql: {max_weight: 5}}
    methods:
      B: bc
      I:
        algorithm: IQL
        settings: {Expectile: 0.8}
        tuned:
          b/y: {expectile: 0.8, discount: 0.5, n_step: 2}
          c/z: {presets: adroit}
    """
    specs = expand(read_study(written(text)), {"n_step": "3", "seed": "4"}, [])

    assert [spec.name for spec in specs] == [f"{m}-{d}-seed4" for m in "BI" for d in ("a-x", "b-y", "c-z")]
    assert {(spec.settings.steps, spec.settings.hidden_width) for spec in specs} == {(1000, 128)}
    assert [spec.settings.batch_size for spec in specs] == [7] * 3 + [256] * 3
    assert [(s.expectile, s.discount, s.n_step, s.max_weight) for _, s, *_ in specs[3:5]] == [
        (0.8, 0.99, 3, 5),
        (0.8, 0.5, 3, 5),
    ]
    assert [spec.method.tuned for spec in specs[3:]] == [
        {},
        {"expectile": 0.8, "discount": 0.5},
        {"inverse_temperature": 0.5, "actor_dropout": 0.1, "reward_scale": 1, "normalize_observations": False},
    ]


@pytest.mark.slow
def test_study_trains_and_awkward_names_stay_text(cli):
    names = ["../$(touch x) 50% & <b>\\a_1", "-π", "1e3", "no"]
    study = {"datasets": [EMBEDDED_ID], "settings": {"steps": 2, "hidden_width": 8, "eval_episodes": 0}}
    written(yaml.safe_dump(study | {"methods": dict.fromkeys(names, "bc")}, sort_keys=False), "my study.yml")
    runs = [Run.open(Path(run["run"])) for run in prepare(cli, "my study.yml")["runs"]]
    assert [read_method(run).name for run in runs] == names
    assert {run.path.parent for run in runs} == {Path("runs/my-study")}

    written(yaml.safe_dump(study | {"methods": {names[0]: "bc"}}))
    (run,) = cli("submit", "s.yaml", "--local", "--json").json()["runs"]
    assert Run.open(Path(run["run"])).is_finished()
    assert run["method"] == names[0]
    (stored,) = methods_in("runs/s").values()
    assert stored == {"format_version": 1, "name": names[0], "tuned": {}, "position": 0, "dataset_position": 0}


def test_edited_study_keeps_each_name_for_one_configuration(cli):
    write_minari()
    prepare(cli, written(STUDY))
    before = methods_in("runs/s")
    assert len(before) == 8
    assert before["Tuned-test-data-v0-seed1"]["tuned"] == {"expectile": 0.9}
    assert plan_of(cli, "s.yaml") == [("finished", False, None)] * 8

    written(STUDY.replace("Plain", "IQL").replace("0.9", "0.8"))
    warnings = cli("submit", "s.yaml", "--dry-run").ok().err
    assert "take that name" in warnings
    assert "2 runs in runs/s" in warnings
    assert methods_in("runs/s") == before
    assert [run["start"] for run in prepare(cli, "s.yaml")["runs"]] == [False] * 6 + [True] * 2
    after = methods_in("runs/s")
    assert after["Plain-test-data-v0-seed0"]["name"] == "IQL"
    assert "Tuned-test-data-v0-seed0" not in after
    assert after["Tuned-test-data-v0-seed0-2"]["tuned"] == {"expectile": 0.8}
    assert len(after) == 8

    assert not any(run["start"] for run in prepare(cli, written(STUDY))["runs"])
    assert methods_in("runs/s") == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("seeds:", "seed:", "Did you mean 'seeds'"),
        ("seeds: 0-1", "seeds:", "not a list of seeds"),
        ("seeds: 0-1", "steps: 5", "under `settings`"),
        ("seeds: 0-1", "format_version: 3", "Upgrade"),
        ("seeds: 0-1", "seeds: 0-9999", "over the limit"),
        ("steps: 2", "seed: 2", "Put it in `seeds`"),
        ("steps: 2", "stepz: 2", "no setting 'stepz' (in s.yaml)"),
        ("0.9", "2", f"expectile=2 (for 'Tuned' on {ID} in s.yaml)"),
        ("0.9", "[0.8, 0.9]", "is not valid"),
        ("expectile: 0.9", "cql.proposals: 2", "names an algorithm"),
        (f"  {ID}:", "  test/date-v0:", f"Did you mean '{ID}'"),
        ("Plain: iql", "Plain: dqn", "learns online"),
        ("Plain: iql", "Plain:", "needs one algorithm"),
        ("Plain: iql", "Tuned: iql", "set twice"),
        ("Plain: iql", '"a\\nb": iql', "one line"),
        ("Plain: iql", "Plain: {algorithm: td3bc, presets: adroit}", "no values for td3bc"),
        (STUDY, "datasets: a/x\nmethods: [iql]", "not a mapping"),
        (STUDY, "methods: {I: iql}", "no datasets"),
    ],
    ids=range(18),
)
def test_unclear_study_is_refused_before_anything_is_written(cli, old, new, words):
    cli("submit", written(STUDY.replace(old, new)), "--local").refused(words)
    assert list(Path().iterdir()) == [Path("s.yaml")]


def test_arguments_that_do_not_go_with_a_study_are_refused(cli):
    cli("submit", "mujoco", "iql").refused("submitted alone")
    cli("submit", "mujoco", "steps=1,2").refused("takes one value")
    cli("submit", "mujoco", "--config", "c.yaml").refused("under `settings`")
    cli("submit", "absent.yaml").refused("Cannot read absent.yaml")


def test_bundled_study_is_the_standard_table(cli):
    facts = cli("submit", "mujoco", "--cluster", "gpu", "--dry-run", "--json").json()
    assert facts["sweep"] == "runs/mujoco"
    assert len(facts["runs"]) == 5 * 9 * 5
    assert "--array=0-44" in facts["script"]
    assert set(read_study(study_path("mujoco")).datasets) == {
        f"mujoco/{robot}/{level}-v0"
        for robot in ("halfcheetah", "hopper", "walker2d")
        for level in ("simple", "medium", "expert")
    }


def test_study_that_is_not_utf8_is_refused(cli):
    Path("s.yaml").write_bytes(STUDY.replace("Plain", "Süd").encode("cp1252"))
    cli("submit", "s.yaml", "--dry-run").refused("s.yaml", "UTF-8")


@pytest.mark.slow
def test_two_classes_of_one_name_are_two_methods(cli):
    one, two = write_namesakes()
    prepare(cli, written(f"datasets: [{EMBEDDED_ID}]\nmethods: {{A: '{one}', B: '{two}'}}"))
    table = offline_rl.results("runs").to_pydict()
    assert table["method"] == ["A", "B"]
    assert len(set(table["settings/code"])) == 2


def test_function_takes_a_studys_path():
    sweep = offline_rl.submit(written(STUDY), seeds=[7], dry_run=True)
    assert Path(sweep) == Path("runs/s")
    assert [run.method for run in sweep.runs] == ["Plain", "Plain", "Tuned", "Tuned"]


ONLINE = f"""
format_version: 2
datasets: [{EMBEDDED_ID}]
settings: {{steps: 4, hidden_width: 8, batch_size: 8, eval_episodes: 1, warmup_env_steps: 5}}
finetune: {{steps: 6, eval_every: 3}}
methods:
  BC: bc
  IQL: iql
  Longer: {{algorithm: iql, settings: {{steps: 5}}}}
  RLPD: {{algorithm: sac, settings: {{critics: 2, updates_per_env_step: 1}}}}
"""


@pytest.mark.slow
def test_one_study_gives_the_offline_to_online_figure_and_repeats_nothing():
    sweep = offline_rl.submit(written(ONLINE), local=True)

    assert [run.method for run in sweep.runs] == ["BC", "IQL", "Longer", "RLPD", "IQL+finetune", "Longer+finetune"]
    runs = [Run.open(run.run) for run in sweep.runs]
    assert [run.record.parent.id for run in runs[4:]] == [run.record.id for run in runs[1:3]]
    assert [[row["step"] for row in run.metrics.read() if "eval/return" in row] for run in runs[4:]] == [[3, 6]] * 2
    assert not any(run.start for run in offline_rl.submit(written(ONLINE), local=True).runs)
    longer = offline_rl.submit(written(ONLINE.replace("steps: 6", "steps: 9")), dry_run=True)
    assert [run.extends_from for run in longer.runs] == [None] * 4 + [6, 6]
    offline_rl.report(sweep, out="page.html")
    assert "environment steps" in Path("page.html").read_text()


def test_fine_tuning_waits_for_its_offline_runs(capfd):
    sweep = offline_rl.submit(written(ONLINE), dry_run=True)
    assert len(sweep.runs) == 4
    assert "2 fine-tuning runs wait" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("steps: 6", "hidden_width: 9", "hidden_width cannot change"),
        ("steps: 6", "stepz: 6", "stepz"),
        ("BC: bc", "BC: {algorithm: bc, finetune: {steps: 3}}", "Remove its `finetune`"),
        (EMBEDDED_ID, ID, "without its environment"),
    ],
)
def test_fine_tuning_that_cannot_work_is_refused_before_any_training(old, new, words):
    write_minari()
    study = ONLINE.partition("  RLPD")[0].replace(old, new)
    with pytest.raises(offline_rl.OfflineRLError, match=words):
        offline_rl.submit(written(study), local=True)
    assert not Path("runs").exists()
