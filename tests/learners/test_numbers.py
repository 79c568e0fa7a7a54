"""Observations, actions and networks of kinds that could silently learn nothing."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import covey
from covey.actors.moments import Moments
from covey.actors.policies.modes import averaging
from covey.actors.policies.normalizer import Normalizer
from covey.cli import main
from covey.extend import ActorCritic, Spaces, Updater
from covey.learners.update.compiling import graphs
from covey.serve import Inferer
from tests.envs import Bandit
from tests.helpers import QUIET, log_of, series, stopped_at

PPO = {"steps": 1_024, "rollout_steps": 16, "epochs": 4, "learning_rate": 0.01, "gamma": 0, "lag": 0}
DQN = {"steps": 768, "warmup_steps": 128, "batch_size": 32, "samples_per_insert": 8, "n_step": 1, "gamma": 0}
SMALL = {"ppo": PPO, "dqn": DQN}


class Coin(gym.Env):
    """Name the coin that is shown, ten times. The best return is 10, and chance gives 5."""

    def __init__(self, faces=(0, 1), dtype="float32", high=None):
        self.faces, self.dtype = faces, dtype
        bounds = (-np.inf, np.inf) if high is None else (0, high)
        self.observation_space, self.action_space = Box(*bounds, (1,), np.dtype(dtype)), Discrete(2)

    def observe(self):
        return np.array([self.faces[self.coin]], self.dtype)

    def toss(self):
        self.coin = int(self.np_random.integers(2))
        return self.observe()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tosses = 0
        return self.toss(), {}

    def step(self, action):
        reward = float(action == self.coin)
        self.tosses += 1
        return self.toss(), reward, self.tosses == 10, False, {}


def score(policy):
    return covey.evaluate(policy, episodes=5).mean_return


FAR = {"faces": [1_700_000_000, 1_700_000_030], "dtype": "float64"}


@pytest.mark.parametrize(
    ("algorithm", "faces", "dtype"),
    [
        ("ppo", [0, 1e-7], "float32"),
        ("ppo", [0, 1e20], "float32"),
        ("ppo", FAR["faces"], "float64"),
        ("ppo", FAR["faces"], "int64"),
        ("ppo", [1, 1 + 1e-12], "float64"),
        ("ppo", [0, 1e-60], "float64"),
        ("ppo", [0, 1e60], "float64"),
        ("dqn", [0, 1e-7], "float32"),
        ("dqn", FAR["faces"], "float64"),
    ],
)
def test_a_coin_is_read_at_any_scale_and_offset_also_after_a_reload(train, algorithm, faces, dtype):
    result = train(algorithm, Coin, env_args={"faces": faces, "dtype": dtype}, **SMALL[algorithm])
    assert covey.evaluate(covey.load_policy(result.dir), Coin, episodes=5).mean_return == 10


def test_extreme_observations_resume_exactly_and_are_recorded_and_fitted(train, fresh, tmp_path):
    settings = {"algorithm": "dqn", "env": Coin, "env_args": FAR, **DQN}
    whole = train(**settings)
    resumed = covey.resume(stopped_at(400, **fresh(**settings)).dir, env=Coin)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    covey.record(whole.policy, tmp_path / "coins.parquet", Coin, episodes=20, epsilon=0.5)
    fitted = covey.fit(
        "dqn", tmp_path / "coins.parquet", dir=tmp_path / "fit", epochs=30, gamma=0, n_step=1, **QUIET
    )
    assert [fitted.policy.act([face]) for face in FAR["faces"]] == [0, 1]


def test_a_compiled_update_follows_statistics_that_become_extreme_after_it_was_traced(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: module)
    settings, values = covey.PPO(normalize_observations=True), np.float32([[0], [1e-7]])
    policy = settings.policy(Spaces(Box(0, 1, (1,)), Discrete(2)))
    updater = Updater(policy, settings, compile=True)

    def loss(inputs):
        return policy.value(inputs).sum(), {"seen": policy.encode(inputs)[0]}

    updater.step(loss, {"observation": torch.tensor(values)})
    policy.absorb({"observation": Moments.of(values)})
    seen = updater.step(loss, {"observation": torch.tensor(values)})["seen"]
    assert seen[:, 0].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert "cannot be compiled" not in caplog.text


def test_a_constant_is_0_and_ordinary_elements_keep_their_bits_beside_extreme_ones():
    noise = np.random.default_rng(0).normal(size=50)
    rows = np.stack([3 * noise + 1, np.full(50, 0.1), np.full(50, 1e9 + 0.1), 1e9 + noise], 1)
    new, old = Normalizer((4,), any_scale=True), Normalizer((4,))
    for piece in np.split(rows, 5):
        new.absorb(Moments.of_observations(piece))
        old.absorb(Moments.of(piece.astype(np.float32)))
    seen = new(torch.tensor(rows))
    assert torch.equal(seen[:, :3], old(torch.tensor(rows))[:, :3])
    assert not seen[:, 1:3].any()
    assert seen[:, 3].numpy() == pytest.approx((noise - noise.mean()) / noise.std(), abs=1e-5)


def test_export_keeps_a_tiny_scale_and_says_what_float32_inputs_lose(train, tmp_path, recwarn):
    tiny = train("ppo", Coin, env_args={"faces": [0, 1e-7]}, **PPO)
    covey.export(tiny.policy, tmp_path / "tiny.onnx")
    answers = Inferer(tmp_path / "tiny.onnx").infer({face: {"observation": [face]} for face in (0, 1e-7)})
    assert [answer["action"] for answer in answers.values()] == [0, 1]
    assert not [warning for warning in recwarn if "float32 inputs" in str(warning.message)]
    far = train("ppo", Coin, env_args=FAR, **PPO)
    with pytest.warns(UserWarning, match=r"'observation' varies by 15 around 17000000\d\d.*steps of 128"):
        covey.export(far.policy, tmp_path / "far.onnx")


class ReadsInputsItself(ActorCritic):
    def forward(self, inputs, noise):
        assert inputs["observation"].dtype == torch.float32
        return super().forward(inputs, noise)


class WithOwnPolicy(covey.PPO):
    def policy(self, spaces):
        return ReadsInputsItself(self.architecture(spaces))


class WithOtherDefaults(covey.PPO):
    clip: float = 0.3


def test_only_an_algorithm_that_takes_float64_is_given_it(train):
    assert train(WithOwnPolicy, Coin, env_args=FAR, **PPO).state == "finished"
    assert covey.evaluate(train(WithOtherDefaults, Coin, env_args=FAR, **PPO).policy, Coin).mean_return == 10


class CoinBesideImage(Coin):
    def __init__(self):
        super().__init__()
        self.observation_space = Dict(coin=self.observation_space, image=Box(0, 70_000, (1, 5, 5), np.int32))

    def observe(self):
        return {
            "coin": super().observe(),
            "image": self.np_random.integers(70_000, size=(1, 5, 5), dtype=np.int32),
        }


def test_an_image_of_large_integers_does_not_drown_the_coin(train):
    result = train("ppo", CoinBesideImage, **PPO | {"steps": 2_560, "learning_rate": 0.003})
    assert covey.evaluate(result.policy, CoinBesideImage, episodes=5).mean_return == 10


def embedding(shape):
    return nn.Sequential(nn.Embedding(201, 8), nn.Flatten())


def test_token_ids_reach_an_embedding_raw_and_check_says_how(train, capsys):
    tokens = {"faces": [17, 18], "dtype": "uint8", "high": 200}
    result = train(
        "ppo", Coin, env_args=tokens, network=embedding, raw_observations=True, **PPO | {"steps": 3_072}
    )
    assert covey.evaluate(result.policy, Coin, episodes=5).mean_return == 10
    assert Inferer(result.policy).infer({0: {"observation": [18]}})[0]["action"] == 1
    with pytest.raises(covey.ConfigError, match="raw_observations has no effect without your own network"):
        train("ppo", Coin, raw_observations=True)
    main(["check", f"{__file__}:Coin", *(f"--env-arg={name}={value}" for name, value in tokens.items())])
    assert "divided by 200); with --raw-observations, int64 (1,)" in capsys.readouterr().out


def test_raw_parts_keep_their_shapes_and_values(train):
    space = Dict(
        a=Discrete(3, start=5), b=MultiDiscrete([2, 3]), c=Box(3, 255, (5, 6, 3), np.uint8), d=Box(2, 9)
    )
    env, seen = partial(Bandit, space), []

    class Looks(nn.Linear):
        def forward(self, parts):
            seen.append(
                space.contains({key: part[0].numpy().astype(space[key].dtype) for key, part in parts.items()})
            )
            assert [part.dtype for part in parts.values()] == [torch.int64] * 3 + [torch.float32]
            return super().forward(parts["d"])

    train(
        "ppo",
        env,
        network=lambda shapes: Looks(shapes["d"][0], 4),
        raw_observations=True,
        **PPO | {"steps": 1},
    )
    assert seen and all(seen)


@pytest.mark.parametrize(
    ("space", "best"),
    [(Box(5, np.inf), 6.5), (Box(-np.inf, -100), -101.5), (Box(0, np.inf, dtype=np.int64), 2)],
    ids=str,
)
def test_an_action_with_one_bound_starts_within_reach_and_is_learned(train, space, best):
    result = train("ppo", partial(Bandit, action_space=space, answers=(best, best)), **PPO | {"steps": 2_048})
    assert result.policy.act(0) == pytest.approx([best], abs=0.25)


@pytest.mark.filterwarnings("ignore:overflow")
@given(
    st.data(), st.sampled_from(["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint64"])
)
def test_an_action_is_inside_any_bounds_and_moves_with_the_policys(data, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        values = st.floats(width=8 * dtype.itemsize, allow_nan=False, allow_infinity=False)
        ends = (-np.inf, np.inf)
    else:
        ends = (np.iinfo(dtype).min, np.iinfo(dtype).max)
        values = st.integers(*ends)
    low, high = sorted(data.draw(st.tuples(values | st.just(ends[0]), values | st.just(ends[1]))))
    space = Box(np.array([low], dtype), np.array([high], dtype), dtype=dtype)
    actions = Spaces(Discrete(2), space).actions.decode(np.float32([[-3e38], [-1], [1], [3e38]]))
    assert all(space.contains(action) and np.isfinite(action) for action in actions)
    assert actions[1] < actions[2] or high - low <= 1e-9 * max(abs(low), abs(high))


def test_a_spread_that_runs_away_is_warned_of_once(train):
    env = partial(Bandit, action_space=Box(-1, 1), answers=(0, 0))
    assert "standard deviation" not in log_of(train("ppo", env, **PPO))
    result = train("ppo", env, **PPO | {"entropy_weight": 0.5, "learning_rate": 0.1, "epochs": 32})
    assert log_of(result).count("Lower entropy_weight, which is 0.5") == 1


def batch_norm(shape):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.BatchNorm1d(32), nn.Tanh())


def test_batch_norm_leaves_ppos_ratio_at_1_and_still_learns_its_statistics(train):
    settings = PPO | {"learning_rate": 1e-12, "log_every": 1, "initial_std": 0.01}
    result = train("ppo", "Pendulum-v1", network=batch_norm, preset="off", **settings)
    assert {fraction for _, fraction in series(result.dir, "losses/clipfrac")} == {0}
    weights = result.policy._file.weights
    for tower in ("tower", "value_tower"):
        assert weights[f"{tower}.module.1.num_batches_tracked"] == 4
        assert weights[f"{tower}.module.1.running_mean"].any()


def test_under_ppo_batch_norm_weighs_all_rounds_alike():
    layer = nn.BatchNorm1d(1).eval()
    for mean in (1.0, 2.0, 9.0):
        with averaging([layer]):
            layer(torch.tensor([[mean - 1], [mean + 1]]))
    assert layer.running_mean.item() == pytest.approx(4)
    assert layer.momentum == 0.1 and not layer.training


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_ppo_learns_as_well_with_batch_norm(train, seed):
    result = train("ppo", "CartPole-v1", network=batch_norm, steps=40_000, preset="off", seed=seed)
    assert score(result.policy) > 400


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_frozen_block_stays_as_it_was_handed_over_and_each_use_gets_a_copy(train, algorithm):
    torch.manual_seed(0)
    frozen = nn.Sequential(batch_norm((1,)), nn.Dropout(0.5)).requires_grad_(False).eval()
    pretrained = nn.Sequential(frozen, batch_norm((32,)))
    before = copy.deepcopy(pretrained.state_dict())
    weights = train(
        algorithm, Coin, network=lambda shape: pretrained, **SMALL[algorithm]
    ).policy._file.weights
    moved = {
        name for name, tensor in before.items() if not np.array_equal(weights[f"tower.module.{name}"], tensor)
    }
    assert {name[0] for name in moved} == {"1"} and "1.1.running_mean" in moved
    torch.testing.assert_close(pretrained.state_dict(), before, atol=0, rtol=0)
    assert pretrained.training and not frozen.training
    if algorithm == "ppo":
        assert not np.array_equal(
            weights["tower.module.1.0.weight"], weights["value_tower.module.1.0.weight"]
        )


def test_a_users_policy_is_in_train_mode_in_updates_and_only_there(train):
    modes = set()

    class Dropping(ActorCritic):
        def __init__(self, architecture):
            super().__init__(architecture)
            self.dropout = nn.Dropout(0.1)

        def encode(self, inputs):
            modes.add((torch.is_grad_enabled(), self.dropout.training))
            return [self.dropout(part) for part in super().encode(inputs)]

    class WithDropout(covey.PPO):
        def policy(self, spaces):
            return Dropping(self.architecture(spaces))

    train(WithDropout, Coin, **PPO)
    assert modes == {(True, True), (False, False)}


class Bits(Coin):
    def __init__(self):
        super().__init__(faces=(0, 7), dtype="int8")
        self.observation_space = MultiBinary(1)


def test_a_multibinary_observation_of_7_is_refused(train):
    with pytest.raises(covey.EnvError, match=r"observation is outside its space \(7\)"):
        train("ppo", Bits, **PPO)


def test_ppo_refuses_a_frame_stack_that_is_none(train):
    with pytest.raises(covey.ConfigError, match="FrameStackObservation"):
        train("ppo", "CartPole-v1", frame_stack=4)
    assert train("ppo", lambda: FrameStackObservation(Coin(), 4), frame_stack=4, steps=1).state == "finished"


@pytest.mark.parametrize("size", [1e-4, -1.0, 500.0])
def test_dqn_divides_rare_rewards_by_their_size(size):
    normalizer = Normalizer(())
    for paid in (1, 0, 0, 3):
        if measured := covey.DQN().measure_returns(np.where(np.arange(128) < paid, size, 0.0)):
            normalizer.absorb(measured)
    assert float(normalizer.spread()) == pytest.approx(abs(size))


@pytest.mark.parametrize(
    ("algorithm", "paid", "steps"),
    [
        (covey.DQN(), 13, 128),
        (covey.DQN(), 0, 4),
        (covey.PPO(), 1, 128),
    ],
)
def test_other_rewards_are_measured_as_they_are(algorithm, paid, steps):
    sums = (np.arange(steps) < paid) * 1.0
    assert algorithm.measure_returns(sums) == Moments.of(sums)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "CartPole-v1"])
def test_dqns_defaults_magnify_no_reward(train, env):
    policy = train("dqn", env, preset="off", steps=4_000, warmup_steps=3_900).policy
    assert policy._module.reward_scale() >= 1


@pytest.mark.slow
def test_dqns_defaults_solve_frozen_lake(train):
    policy = train("dqn", "FrozenLake-v1", seed=105).policy
    assert covey.evaluate(policy, episodes=500).mean_return > 0.7  # The best policy earns 0.74.
    assert policy.value(0) == pytest.approx(0.542, abs=0.08)  # By value iteration.
