import os
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import offline_rl
from offline_rl import OfflineRLError
from tests.conftest import require
from tests.support.commands import SMALL, TINY, run
from tests.support.datasets import ID, record_random

RUN = Path("run")
FAST = {"steps": 2, "hidden_width": 8, "batch_size": 8, "eval_episodes": 2}


@pytest.fixture
def trained():
    return offline_rl.train("bc", record_random("Pendulum-v1", episodes=2), out="runs/first", **FAST)


def test_one_run_gives_its_logged_score(trained):
    assert offline_rl.evaluate(trained).mean_return == trained.metrics[-1]["eval/return"]


def test_command_prints_the_functions_score(trained, cli):
    printed = cli("eval", trained, "--episodes", 3, "--seed", 7, "--json").json()
    assert tuple(printed["returns"]) == offline_rl.evaluate(trained, episodes=3, seed=7).returns


def test_several_policies_give_a_list(trained):
    assert [score.run for score in offline_rl.evaluate("runs")] == [Path("runs/first")]
    assert [score.run for score in offline_rl.evaluate([trained])] == [trained.path]
    assert [score.step for score in offline_rl.evaluate(trained, "all")] == [1, 2]


def test_own_environment_scores_as_its_id_does(trained):
    by_id = offline_rl.evaluate(trained, env="Pendulum-v1", env_args={"g": 3})
    assert by_id.returns != offline_rl.evaluate(trained).returns
    for own in (gym.make("Pendulum-v1", g=3), lambda: gym.make("Pendulum-v1", g=3)):
        score = offline_rl.evaluate(trained, env=own)
        assert score.returns == pytest.approx(by_id.returns)
        assert score.dataset_mean_return is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"episodes": 0}, "episodes=0"),
        ({"seed": -1}, "seed=-1"),
        ({"env": 3}, "Pass one gymnasium.Env"),
        ({"env": gym.make("CartPole-v1")}, "but the data has"),
        ({"env": gym.make("Pendulum-v1"), "env_args": {"g": 3}}, "env_args are for"),
        ({"env": gym.make("Pendulum-v1"), "video": "film.gif"}, "render_mode"),
    ],
)
def test_bad_argument_is_refused(trained, options, words):
    with pytest.raises(OfflineRLError, match=words):
        offline_rl.evaluate(trained, **options)


class Lamp(gym.Env):
    """Uses a log's own words. Each of ten steps pays 1 for lighting a dark room, or leaving a bright one."""

    observation_space = gym.spaces.Dict(room=gym.spaces.Text(6))
    action_space = gym.spaces.Text(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        self.room = self.np_random.choice(["dark", "bright"])
        return {"room": self.room}

    def step(self, action):
        reward = float(action == {"dark": "on", "bright": "off"}[self.room])
        self.steps += 1
        return self._observe(), reward, False, self.steps == 10, {}


def test_own_environment_may_use_the_logs_words():
    log = pd.DataFrame({"room": ["dark", "bright"] * 20, "lamp": ["on", "off"] * 20, "reward": 1})
    offline_rl.import_log(ID, log, observation="room", action="lamp", row_layout="one-step")
    cloned = offline_rl.train("bc", ID, **FAST | {"steps": 40, "actor_learning_rate": 0.03})
    assert offline_rl.evaluate(cloned, env=Lamp(), episodes=3).returns == (10, 10, 10)


def headless(**changes):
    return {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "MUJOCO_GL")} | changes


@pytest.mark.slow
def test_mujoco_video_needs_no_display(cli):
    cli("train", "bc", *TINY, "steps=1", "--out", RUN).ok()
    run("eval", RUN, "--video", "film.mp4", env=headless(MUJOCO_GL="glfw")).refused("libosmesa6")

    result = run("eval", RUN, "--episodes", 1, "--video", "film.mp4", "--json", env=headless())

    require("libosmesa6" not in result.err, "OSMesa (Debian: libosmesa6)")
    frames = imageio.mimread("film.mp4", memtest=False)
    assert len(frames) == result.json()["mean_length"] // 4 + 1
    assert frames[0].std() > 10
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 1


@pytest.mark.parametrize("environment", ["CartPole-v1", "MinAtar/Breakout-v1"])
def test_other_environments_are_filmed_as_gif(cli, environment):
    cli("train", "dqn", "--env", environment, *SMALL, "steps=1", "warmup_env_steps=1", "--out", RUN).ok()
    cli("eval", RUN, "--video", "film.avi").refused(".mp4 or .gif")
    assert cli("eval", RUN, "--video", "out/film.GIF", "--json").json()["video"] == "out/film.GIF"
    with Image.open("out/film.GIF") as film:
        assert film.n_frames > 2
        assert min(film.size) >= 160
        assert np.asarray(film.convert("RGB")).std() > 10
