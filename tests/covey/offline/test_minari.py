"""Datasets that the real Minari writes, in a folder of the test's own."""

import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

import covey
from tests.helpers import stopped_at

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
BRIEF = {"epochs": 1, "hidden": [8], "progress": False, "tensorboard": False, "log_file": "off"}


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    return tmp_path / "datasets"


def play(env, episodes=4):
    """Random episodes, as the trajectories that `fit` takes."""
    env.action_space.seed(0)
    played = []
    for seed in range(episodes):
        observation, info = env.reset(seed=seed)
        observations, masks, steps = [observation], [info.get("action_mask")], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample(masks[-1])
            observation, *outcome, info = env.step(action)
            observations.append(observation)
            masks.append(info.get("action_mask"))
            steps.append((action, *outcome))
        columns = map(list, zip(*steps, strict=True))
        played.append(dict(zip(("actions", "rewards", "terminateds", "truncateds"), columns, strict=True)))
        played[-1]["obs"] = observations
        if masks[0] is not None:
            played[-1] |= {"action_mask": masks[:-1], "new_action_mask": masks[1:]}
    return played


def create(env, played, name="mine/random-v0", **options):
    space, buffers = env.observation_space, []
    for number, episode in enumerate(played):
        observations = concatenate(space, episode["obs"], create_empty_array(space, len(episode["obs"])))
        if isinstance(space, gym.spaces.Dict) and "mission" in space.spaces:
            observations["mission"] = list(observations["mission"])
        masks = episode.get("action_mask")
        buffers.append(
            EpisodeBuffer(
                id=number,
                observations=observations,
                actions=np.array(episode["actions"]),
                rewards=episode["rewards"],
                terminations=episode["terminateds"],
                truncations=episode["truncateds"],
                infos=masks and {"action_mask": np.array([masks[0], *episode["new_action_mask"]])},
            )
        )
    minari.create_dataset_from_buffers(name, buffers, env, **options)
    return f"minari:{name}"


@pytest.mark.parametrize(
    ("algorithm", "name", "data_format"),
    [
        ("dqn", "CartPole-v1", "hdf5"),
        ("ppo", "Pendulum-v1", "arrow"),
        ("dqn", "Blackjack-v1", "hdf5"),
        ("dqn", TAXI, "parquet"),
    ],
    ids=["flat", "Box actions", "a Tuple", "masks"],
)
def test_a_fit_learns_just_what_it_does_from_the_same_episodes(tmp_path, algorithm, name, data_format):
    env = gym.make(name, max_episode_steps=15)
    data = create(env, played := play(env), data_format=data_format)
    settings = BRIEF | ({"clone_epochs": 1} if algorithm == "ppo" else {})
    result = covey.fit(algorithm, data, **settings, dir=tmp_path / "minari")
    same = covey.fit(algorithm, played, name, **settings, dir=tmp_path / "memory")
    assert (result.weights_sha256, result.steps) == (same.weights_sha256, same.steps)
    assert max(covey.evaluate(result.dir, episodes=2).lengths) <= 15


def test_the_commands_take_an_id_or_a_folder_and_keep_the_wrappers(command, datasets):
    env = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1", sutton_barto_reward=True), 2)
    data = create(env, played := play(env))
    assert command(f"fit dqn {data} --epochs 1 --dir a")[0] == 0
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert (config["data"], config["env"], config["frame_stack"]) == (data, "CartPole-v1", 2)
    assert config["env_args"] == {"sutton_barto_reward": True}
    assert command("eval a --episodes 1")[0] == 0
    assert command(f"fit dqn {datasets}/mine/random-v0 --epochs 1 --dir b")[0] == 0
    assert command("fit --config a/config.toml --dir c")[0] == 0
    assert len({covey.status(folder)["weights_sha256"] for folder in "abc"}) == 1

    flags = f"--init-from a --prefill {data} --prefill {data} --steps 1 --inline --eval-every 0"
    assert command(f"train {flags} --dir d")[0] == 0
    steps = 2 * sum(len(episode["actions"]) for episode in played)
    assert f"holds {steps} of the {steps} recorded" in Path("d/experiment.log").read_text()
    assert command("verify d --from 0")[0] == 0


def test_text_is_refused_and_the_advice_works(command):
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0", max_episode_steps=5)
    env.observation_space["mission"] = gym.spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz ")
    data = create(env, play(env, 2))
    status, said = command(f"fit dqn {data}")
    assert status == 2 and "mission" in said and "FilterObservation" in said
    wrapper = "FilterObservation(['image', 'direction'])"
    assert command(f'fit dqn {data} --env MiniGrid-Empty-5x5-v0 --wrapper "{wrapper}" --epochs 1')[0] == 0


def test_mistakes_name_their_cause(command, datasets, monkeypatch):
    env = gym.make("CartPole-v1")
    played = play(env)
    played[2]["rewards"][3] = float("nan")
    data = create(env, played)

    def refusal(words):
        status, said = command(f"fit dqn {words}")
        assert status == 2
        return said

    assert f"In {data}, episode 2, row 3, column 'rewards' is NaN" in refusal(data)
    assert "column 'obs' has shape (4,), and must have (6,)" in refusal(f"{data} --env Acrobot-v1")
    assert "Did you mean 'mine/random-v0'? Covey downloads nothing" in refusal("minari:mine/randm-v0")
    assert f"give {data}" in refusal("mine/random-v0")
    assert "no steps in" in refusal(create(env, [], "mine/empty-v0"))
    (datasets / "mine/random-v0/data/main_data.hdf5").write_bytes(b"cut short")
    assert f"Cannot read {data} as a Minari dataset" in refusal(data)
    monkeypatch.setitem(sys.modules, "minari", None)
    assert "needs covey's 'minari' extra" in refusal(data)


@pytest.mark.parametrize("use", ["fit", "prefill", "demos"])
def test_actions_just_past_their_bounds_are_clipped_on_request(tmp_path, fresh, use):
    env = gym.make("Pendulum-v1")
    played = play(env, episodes=1)[0]
    past = np.sign(played["actions"]) * np.float32(2.125)
    inside, outside = (
        create(env, [played | {"actions": actions}], f"mine/{name}-v0")
        for name, actions in {"inside": past.clip(-2, 2), "outside": past}.items()
    )

    def hash_of(data, **more):
        if use == "fit":
            return covey.fit("sac", data, dir=tmp_path / data[-9:], **BRIEF, **more).weights_sha256
        settings = {"algorithm": "sac", "env": "Pendulum-v1", "steps": 240, "warmup_steps": 200, use: data}
        settings |= {"hidden": [8], "samples_per_insert": 16, **more}
        return covey.resume(stopped_at(120, **fresh(**settings)).dir).weights_sha256

    with pytest.raises(covey.ConfigError, match=r"'actions' is outside .*2\.125.*--clip-actions"):
        hash_of(outside)
    assert hash_of(outside, clip_actions=True) == hash_of(inside)
