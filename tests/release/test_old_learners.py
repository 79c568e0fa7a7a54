"""Learners' states in the form that earlier releases gave them."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey.cluster.rundir.reading import open_run, read_run_config
from covey.extend import Spaces, Updater
from covey.migrations import upgraded
from tests.release.measures import FIXTURES, FORMAT_2


def test_a_central_critic_finds_the_statistics_of_the_state():
    algorithm = covey.PPO(central_value=True, hidden=[], normalize_observations=False)
    updater = Updater(algorithm.policy(Spaces(Box(0, 1, (2,)), Discrete(2), state_size=3)), algorithm)
    learner, state = algorithm.learner(updater, None), updater.get_state()
    state["optimizers"]["central_value"]["weights"] = {
        "0.normalizer.samples": np.array(9.0),
        "0.normalizer.mean": np.array([1.0, 2, 3]),
        "0.normalizer.variance": np.full(3, 4.0),
        "0.head.weight": np.float32([[0, 0, 0, 0, 1]]),
        "0.head.bias": np.float32([10]),
    }
    updater.set_state(upgraded("learner", {"optimizer": state}, 2)["optimizer"])
    (inputs,) = updater.upload({"observation": np.zeros((1, 2), "f"), "state": np.float32([[0, 0, 7]])})
    assert learner._critic.value(inputs).item() == 12


@pytest.mark.parametrize(("folder", "is_on"), [(FIXTURES / "ppo", False), (FORMAT_2 / "sac", True)])
def test_numerics_version_becomes_plain_settings(folder, is_on):
    config = read_run_config(open_run(folder))
    assert (config["any_observation_scale"], config["shift_actions"]) == (is_on, is_on)
    assert "numerics_version" not in config


def test_the_kinds_of_compiled_graphs_lose_their_qualified_names():
    kinds = ["PPOLearner._loss[(2, 3)]", "critics: Mine.learn.<locals>.loss[(4,), ()]"]
    state = upgraded("learner", {"optimizer": {"compiled": {"is_off": False, "kinds": kinds}}}, 1)
    expected = {"is_off": False, "changes": 0, "kinds": ["policy: [(2, 3)]", "critics: [(4,), ()]"]}
    assert state["optimizer"]["compiled"] == expected
