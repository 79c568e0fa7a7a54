"""Models that Stable-Baselines3 itself has saved."""

import copy
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import covey
from covey.common.errors import ConfigError
from tests.helpers import finish, launch

sb3 = pytest.importorskip("stable_baselines3")

VECTOR, PIXELS = spaces.Box(-2, 2, (5,)), spaces.Box(0, 255, (64, 72, 3), np.uint8)
AMOUNTS = spaces.Box(np.float32([0, -3]), np.float32([4, 1]))
NESTED = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 9, (2,), np.uint8), c=VECTOR)
CASES = {
    "ppo": ("PPO", "MlpPolicy", VECTOR, spaces.Discrete(4)),
    "ppo amounts": ("PPO", "MlpPolicy", VECTOR, AMOUNTS),
    "ppo choices": ("PPO", "MultiInputPolicy", NESTED, spaces.MultiDiscrete([2, 3])),
    "ppo bits": ("PPO", "MlpPolicy", spaces.Discrete(50), spaces.MultiBinary(3)),
    "ppo pixels": ("PPO", "CnnPolicy", PIXELS, spaces.Discrete(4)),
    "dqn": ("DQN", "MlpPolicy", VECTOR, spaces.Discrete(4)),
    "dqn pixels": ("DQN", "CnnPolicy", PIXELS, spaces.Discrete(4)),
    "sac": ("SAC", "MlpPolicy", VECTOR, AMOUNTS),
    "ppo bytes": ("PPO", "MlpPolicy", spaces.Box(0, 255, (8,), np.uint8), spaces.MultiDiscrete([3, 2])),
    "sac pixels": ("SAC", "CnnPolicy", PIXELS, AMOUNTS),
}


class Noise(gym.Env):
    def __init__(self, case="ppo"):
        self.observation_space, self.action_space = copy.deepcopy(CASES[case][2:])

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, True, {}


def saved(case, path, env=None, **options):
    kind, policy = CASES[case][:2]
    small = {} if kind == "PPO" else {"buffer_size": 10}
    model = getattr(sb3, kind)(policy, env or Noise(case), seed=1, **small, **options)
    for name, weight in model.policy.named_parameters():  # New ones give nearly one action for everything.
        weight.data = torch.randn_like(weight) * (
            1.5 / weight[0].numel() ** 0.5 if "weight" in name else 0.05
        )
    model.save(path)
    return model


def observations_of(case, count):
    space = CASES[case][2]
    space.seed(0)
    return [space.sample() for _ in range(count)]


@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_the_model_does(case, tmp_path):
    model = saved(case, tmp_path / "model.zip")
    result = covey.import_model(tmp_path / "model.zip", Noise, env_args={"case": case}, dir=tmp_path / "run")
    seen, policy = observations_of(case, 1_000), covey.load_policy(result.dir)
    theirs = np.array([model.predict(one, deterministic=True)[0] for one in seen])
    np.testing.assert_allclose(policy.act_batch(seen), theirs, atol=1e-4)
    assert len(np.unique(theirs, axis=0)) > 1
    tensor = model.policy.obs_to_tensor(seen[0])[0]
    if case.startswith("sac"):
        value = model.critic(tensor, model.actor(tensor, deterministic=True))[0]
    else:
        value = model.q_net(tensor).max() if case.startswith("dqn") else model.policy.predict_values(tensor)
    assert policy.value(seen[0]) == pytest.approx(value.item(), abs=1e-3)


def test_a_vec_normalize_comes_along_under_trust_and_without_sb3(tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([Noise]))
    env.obs_rms.update(np.random.default_rng(0).normal(1, 0.2, (100, 5)))
    model = saved("ppo", tmp_path / "model.zip", env, policy_kwargs={"activation_fn": torch.nn.ReLU})
    env.save(tmp_path / "env.pkl")
    with pytest.raises(ConfigError, match="--trust"):
        covey.import_model(tmp_path / "model.zip", Noise, vec_normalize=tmp_path / "env.pkl")
    (tmp_path / "plain.py").write_text(
        "import gymnasium as gym, numpy as np\n"
        "def make():\n"
        "    env = gym.make('LunarLander-v3')\n"
        "    return gym.wrappers.TransformObservation(env, lambda x: x[:5], gym.spaces.Box(-2, 2, (5,)))\n"
    )
    script = (
        "import sys; sys.modules['stable_baselines3'] = None; from covey.cli import main; sys.exit(main())"
    )
    flags = ["--env", f"{tmp_path}/plain.py:make", "--vec-normalize", tmp_path / "env.pkl", "--trust"]
    finish(launch("-c", script, "import", tmp_path / "model.zip", *flags, "--dir", tmp_path / "run"))
    seen = np.array(observations_of("ppo", 1_000))
    theirs = model.predict(env.normalize_obs(seen), deterministic=True)[0]
    assert (covey.load_policy(tmp_path / "run").act_batch(seen) == theirs).all()


def test_nothing_in_the_model_is_unpickled(tmp_path):
    class Bomb:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    model = saved("ppo", tmp_path / "model.zip")
    model.bomb = Bomb()
    model.save(tmp_path / "model.zip")
    covey.import_model(tmp_path / "model.zip", Noise, dir=tmp_path / "run")
    with zipfile.ZipFile(tmp_path / "model.zip") as old, zipfile.ZipFile(tmp_path / "bad.zip", "w") as new:
        new.writestr("data", old.read("data"))
        with new.open("policy.pth", "w") as file:
            torch.save({"weight": Bomb()}, file)
    with pytest.raises(ConfigError, match="is damaged"):
        covey.import_model(tmp_path / "bad.zip", Noise, dir=tmp_path / "other")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("case", "options", "played", "complaint"),
    [
        ("ppo amounts", {"use_sde": True}, "ppo amounts", "use_sde"),
        ("ppo", {"policy_kwargs": {"activation_fn": torch.nn.GELU}}, "ppo", "activation_fn = GELU"),
        ("ppo", {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [9]}}}, "ppo", r"\[8\] for the actor"),
        ("ppo bytes", {}, "ppo choices", "acts in a space with nvec"),
        ("ppo", {}, "ppo pixels", "do not fit the env"),
        ("ppo", {}, "ppo amounts", "acts in a space with n = 4"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(case, options, played, complaint, tmp_path):
    saved(case, tmp_path / "model.zip", **options)
    with pytest.raises(ConfigError, match=complaint):
        covey.import_model(tmp_path / "model.zip", Noise, env_args={"case": played}, dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("case", ["ppo amounts", "dqn", "sac"])
def test_it_is_exported_and_trained_on(case, tmp_path, fresh):
    saved(case, tmp_path / "model.zip", policy_kwargs={"net_arch": [8]})
    run = covey.import_model(tmp_path / "model.zip", Noise, env_args={"case": case}, dir=tmp_path / "run")
    covey.export(run.dir, tmp_path / "model.onnx")
    tuned = covey.train(**fresh(init_from=run.dir, steps=1_100))
    assert tuned.updates and tuned.exact
    resumed = covey.resume(run.dir, steps=1_100, eval_every=0, inline=True)
    assert resumed.updates == tuned.updates and resumed.exact


def test_a_trained_dqn_does_not_begin_again_with_random_play(fresh):
    first = covey.train("dqn", "CartPole-v1", **fresh(steps=1_100))
    with covey.start(**fresh(init_from=first.dir, steps=1_100)) as run:
        chances = [report.metrics["charts/epsilon"] for report in run if "charts/epsilon" in report.metrics]
    assert max(chances) == pytest.approx(0.1)


def test_standardized_bytes_are_not_scaled_too(tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env, seen = VecNormalize(DummyVecEnv([lambda: Noise("ppo bytes")])), observations_of("ppo bytes", 300)
    env.obs_rms.update(np.array(seen))
    model = saved("ppo bytes", tmp_path / "model.zip", env)
    env.save(tmp_path / "env.pkl")
    more = {"vec_normalize": tmp_path / "env.pkl", "trust": True, "dir": tmp_path / "run"}
    policy = covey.import_model(tmp_path / "model.zip", Noise, env_args={"case": "ppo bytes"}, **more).policy
    assert (
        policy.act_batch(seen) == model.predict(env.normalize_obs(np.array(seen)), deterministic=True)[0]
    ).all()


def test_a_perceptron_on_an_image_is_refused_though_its_layers_would_fit(tmp_path):
    sb3.PPO("MlpPolicy", Noise("ppo pixels")).save(tmp_path / "model.zip")
    more = {"env_args": {"case": "ppo pixels"}, "wrappers": ["FlattenObservation"], "dir": tmp_path / "run"}
    with pytest.raises(ConfigError, match="MlpPolicy on an image"):
        covey.import_model(tmp_path / "model.zip", Noise, **more)
