import pytest

import covey
from covey.cluster.planning.training import plan
from covey.common.settings.config_file import read_config

CLEAN = """algorithm = "ppo"
env = "CartPole-v1"
steps = 1000000
rollout_steps = 50000
envs_per_actor = 1
gamma = 0.5
inline = true
activation = "relu"
hidden = [32, 16]

[env_args]
sutton_barto_reward = false
"""


def planned(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return plan(read_config(tmp_path / "c.toml")).stored()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        *(
            CLEAN.replace("1000000", number)
            for number in ("1e6", "1_000_000", '"1M"', '"1m"  # a million', "1000000.0")
        ),
        *(CLEAN.replace("50000", number) for number in ('"50K"', '"0.05M"')),
        CLEAN.replace("rollout_steps", "rollout-steps")
        .replace("env_args", "env-args")
        .replace("gamma", "Gamma"),
        CLEAN.replace('"ppo"', '"PPO"').replace('"relu"', '"ReLU"'),
        CLEAN.replace("[32, 16]", '"32 16"'),
    ],
)
def test_a_config_as_people_save_it_means_the_same(tmp_path, saved):
    expected = planned(tmp_path, CLEAN)
    assert (expected["steps"], expected["rollout_steps"]) == (1_000_000, 50_000)
    assert planned(tmp_path, saved) == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("gamma", "gama"), "no setting 'gama'. Did you mean 'gamma'"),
        (CLEAN.replace("algorithm", "algoritm"), "Did you mean 'algorithm'"),
        (CLEAN.replace("1000000", "1,000,000"), "line 3.*1,000,000"),
        (CLEAN.replace("1000000", "true"), "must be a number"),
        (CLEAN.replace("gamma", "rollout-steps"), "rollout_steps twice"),
        (CLEAN.replace("gamma", "steps"), "line 6"),
        (CLEAN.replace("gamma = 0.5", "double = true"), "not a setting of PPO"),
        (CLEAN.replace("[env_args]", "[ppo]"), r"has a table \[ppo\]"),
        (f"# caf\xe9\n{CLEAN}".encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("50000", "50k"), "line 4.*rollout_steps = 50k. Any text needs quotes"),
        (f"{CLEAN}api_key = k3y", "line 13.*api_key = <secret>"),
        (f"{CLEAN}sizes = [1,\n", r"end of document.*sizes = \[1,"),
    ],
)
def test_a_mistake_in_a_config_is_named(tmp_path, saved, message):
    with pytest.raises(covey.ConfigError, match=message):
        planned(tmp_path, saved)


def test_a_file_named_in_a_config_is_found_beside_it(tmp_path):
    (tmp_path / "mine.py").write_text("from tests.envs import Counter")
    assert (
        planned(tmp_path, 'algorithm = "dqn"\nenv = "mine.py:Counter"')["env"]
        == f"{tmp_path}/mine.py:Counter"
    )


def test_algorithm_settings_are_frozen_and_checked_at_once():
    with pytest.raises(covey.ConfigError, match="Did you mean 'n_step'"):
        covey.DQN(nstep=3)
    with pytest.raises(ValueError, match="frozen"):
        covey.PPO().gamma = 0.5
    assert (
        covey.DQN(replay_capacity="1M", hidden=64).replace(gamma=0.5).values().items()
        >= {"replay_capacity": 1_000_000, "hidden": (64,), "gamma": 0.5}.items()
    )


def test_every_public_name_exists():
    for module in (covey, covey.extend):
        for name in module.__all__:
            value = getattr(module, name)
            is_nameless = isinstance(value, str) or hasattr(value, "__origin__")  # A key, or a type alias.
            # Every policy can have memory, so the documented recurrent ones are the same classes.
            assert is_nameless or value.__name__ == name.removeprefix("Recurrent")
