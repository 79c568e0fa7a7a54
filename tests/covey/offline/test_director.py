import re
import shlex
import tomllib

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import covey
from covey.cli import main
from examples import director
from tests.helpers import ROOT


def test_the_reward():
    assert director.reward(0.5, 0.3, stays=True) == pytest.approx(0.52)
    assert director.reward(0.5, 0.3, stays=False) == pytest.approx(0.32)


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized space")
def test_the_env_keeps_to_its_spaces_and_shows_the_unknown_as_one_half():
    env = director.Director(unknown_traits=1)
    check_env(env, skip_render_check=True)
    seen, _ = env.reset(seed=0)
    assert (seen["traits"].tolist(), seen["game"][3:].tolist()) == ([0.5] * 8, [0.5] * 3)
    np.testing.assert_allclose(env.action_space.low, [0.5, 0.3, 0.6, 0, 0.3, 0.8, -1])
    np.testing.assert_allclose(env.action_space.high, [2, 1.5, 1.8, 1, 1, 1.5, 1])
    corners = np.random.default_rng(0)

    def extreme(seen):
        assert env.observation_space.contains(seen)
        return np.where(corners.random(7) < 0.5, director.LOW, director.HIGH)

    assert director.mean_return(extreme, range(50)) > 0


def test_the_best_action_depends_on_the_player():
    first, second = (director.best_constant(range(player, player + 1)) for player in (0, 1))
    for player, own, other in ((0, first, second), (1, second, first)):
        earned = [
            director.mean_return(lambda seen, action=action: action, [player]) for action in (own, other)
        ]
        assert earned[0] > 1.3 * earned[1]


def test_the_config_has_the_directors_settings():
    config = tomllib.loads((ROOT / "examples/director.toml").read_text())
    ppo = covey.PPO(**{name: value for name, value in config.items() if name not in ("algorithm", "env")})
    assert (ppo.hidden, ppo.activation, ppo.shared_tower) == ((128, 128), "relu", False)
    assert (ppo.clip, ppo.gae_lambda, ppo.gamma, ppo.entropy_weight) == (0.2, 0.95, 0.99, 0.01)
    assert (ppo.value_weight, ppo.epochs, ppo.optimizer, ppo.learning_rate) == (1, 10, "adamw", 1e-4)


def follow(page, folder):
    """Runs a page's commands and snippets in order, in a folder that looks like the checkout."""
    (folder / "examples").symlink_to(ROOT / "examples")
    names = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
        for line in block.splitlines() if language == "sh" else ():
            if "minari:" not in line:  # These need a dataset, which test_minari.py makes for them.
                assert main(shlex.split(line)[1:]) == 0, line
    return names


@pytest.mark.slow
def test_the_directors_page_runs_and_it_beats_the_best_constant_action(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("docs/director.md", tmp_path)
    assert len(names["earned"]) == 100
    assert not names["director"].agents
    players = range(100)
    constant = director.best_constant(players)
    to_beat = director.mean_return(lambda seen: constant, players)
    assert director.mean_return(covey.load_policy("runs/director").act, players) > 1.25 * to_beat
    playtest = covey.load_policy("runs/playtest")
    sampled = director.mean_return(lambda seen: playtest.act(seen, greedy=False), players)
    assert np.mean(list(names["earned"].values())) > 1.25 * sampled


@pytest.mark.slow
def test_the_page_on_offline_data_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = follow("docs/offline.md", tmp_path)
    assert {covey.status(run)["state"] for run in tmp_path.glob("runs/*")} == {"finished"}
    assert names["result"].policy.act([0.0]) == 1
