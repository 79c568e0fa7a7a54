import math
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.flop_counter import FlopCounterMode

import covey
from covey.extend import Progress, Sample, Spaces, Updater, quantile_loss
from covey.learners.sac.policy import squashed_gaussian
from covey.learners.update import linear, tape
from covey.serve import Inferer, NoiseInjector
from tests.envs import Bandit, tiny_network
from tests.helpers import series, status_once, stopped_at
from tests.policies import FLAT, IMAGE, NESTED, UNEVEN, named, random_policy, situations

SLOW = pytest.mark.slow
SMALL = {"hidden": [16], "batch_size": 32, "samples_per_insert": 4, "warmup_steps": 100, "preset": "off"}
FULL_SAC = SMALL | {"algorithm": "sac", "env": "Pendulum-v1", "actors": 2, "shards": 2, "steps": 900}
FULL_SAC |= {"prioritized": True, "n_step": 3, "replay_capacity": 500}
AIM = {"action_space": spaces.Box(0, 10, (1,)), "answers": (2, 7)}
QUICK = SMALL | {"env_args": AIM, "samples_per_insert": 16, "learning_rate": 0.01, "steps": 800}


def test_the_squashed_density_by_hand_and_at_the_bounds():
    mean, noise = torch.tensor([[0.0], [0.5], [20], [-40]]), torch.tensor([[0.0], [1], [0], [0]])
    action, log_prob = squashed_gaussian(mean, torch.full((4, 1), math.log(0.5)), noise)
    peak = -math.log(0.5 * math.sqrt(2 * math.pi))
    assert action.ravel().tolist() == pytest.approx([0, 0.7615942, 1, -1])
    # Far out, 1 - tanh(x)^2 is 4 exp(-2|x|).
    by_hand = [
        peak,
        peak - 0.5 - math.log(1 - 0.7615942**2),
        peak + 40 - math.log(4),
        peak + 80 - math.log(4),
    ]
    assert log_prob.tolist() == pytest.approx(by_hand, rel=1e-5)


def test_the_quantile_loss_by_hand():
    # The levels are 1/4 and 3/4. The first has the errors 0.5 and 3, and the second -1.5 and 1.
    pair = torch.tensor([[0.0, 2]]), torch.tensor([[0.5, 3]])
    by_hand = {
        1: 0.25 * 0.125 + 0.25 * 2.5 + 0.25 * 1 + 0.75 * 0.5,
        0.8: 0.25 * 0.15625 + 0.25 * 2.6 + 0.25 * 1.1 + 0.75 * 0.6,
    }
    for threshold, total in by_hand.items():
        assert quantile_loss(*pair, threshold).item() == pytest.approx(total / 4)


def test_the_mean_of_the_quantiles_does_not_overrate_a_rare_reward():
    targets, quantiles = torch.eye(16)[:1], torch.zeros(1, 32, requires_grad=True)
    for _ in range(1_500):
        quantiles.data -= torch.autograd.grad(quantile_loss(quantiles, targets), quantiles)[0]
    assert quantiles.mean().item() == pytest.approx(1 / 16, abs=0.01)  # A threshold of 1 ends at 0.13.


@pytest.mark.parametrize(
    ("settings", "outputs", "next_value"),
    [({}, ([3], [1]), 1), ({"quantiles": 2, "dropped_quantiles": 1}, ([4, 0], [1, 9]), 0.5)],
)
def test_a_target_is_the_lower_critic_or_the_lower_quantiles_with_the_entropy(settings, outputs, next_value):
    algorithm = covey.SAC(hidden=[], temperature=0.5, prioritized=True, normalize_rewards=False, **settings)
    policy = algorithm.policy(Spaces(FLAT, spaces.Box(-1, 1, (1,))))
    learner = algorithm.learner(Updater(policy, algorithm), np.random.default_rng(0))
    heads = [critic.head for critic in (*learner.objective._targets.network, *learner.objective._critics)]
    for head, bias in zip([*heads, policy.head], [*outputs, [0], [0], [0]], strict=True):
        head.weight.data[:], head.bias.data[:] = 0, torch.tensor(bias)
    seen, one = {"observation": np.zeros((1, 1, 4), np.float32)}, np.ones((1, 1), np.float32)
    items = {"action": 0 * one[..., None], "reward": 10 * one, "discount": 0.9 * one}
    learned = learner.learn([Sample(seen, seen, items, one, one, 1.0)], Progress(0, 0, 1))
    noise = np.random.default_rng(0).standard_normal(2, np.float32)[1]
    log_prob = -0.5 * noise**2 - 0.5 * math.log(2 * math.pi) - math.log(1 - math.tanh(noise) ** 2)
    assert learned.priorities.item() == pytest.approx(10 + 0.9 * (next_value - 0.5 * log_prob), rel=1e-5)


@pytest.mark.parametrize(
    "more",
    [
        {"categorical": False},
        {"steps": 1_600},
        {"quantiles": 5, "layer_norm": True, "temperature": 0.01, "prioritized": True},
    ],
)
def test_it_learns_where_to_aim_and_what_that_is_worth(train, more):
    result = train("sac", Bandit, **QUICK | more)
    assert [result.policy.act(face)[0] for face in (0, 1)] == pytest.approx([2, 7], abs=0.6)
    assert result.policy.value(0) == pytest.approx(1, abs=0.6)
    temperatures = {round(value, 6) for _, value in series(result.dir, "charts/temperature")}
    assert (temperatures == {0.01}) == ("temperature" in more)


def test_the_temperature_moves_towards_the_target_entropy(train):
    runs = [train("sac", Bandit, **QUICK | {"target_entropy": aim, "steps": 200}) for aim in (-9, 0.679)]
    low, high = (series(run.dir, "charts/temperature")[-1][1] for run in runs)
    assert low < 0.1 < high


@pytest.mark.parametrize("more", [{}, pytest.param({"compile": True, "quantiles": 5}, marks=SLOW)])
def test_a_stopped_run_resumes_to_the_same_bits(train, fresh, more):
    whole, resumed = train(**FULL_SAC, **more), covey.resume(stopped_at(600, **fresh(**FULL_SAC, **more)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert Path(whole.dir, "experiment.log").read_text().count("Compiled the update") == 3 * bool(more)


@SLOW
def test_ray_and_a_killed_learner_give_the_inline_bits(shared_ray, train, fresh):
    settings = FULL_SAC | {"steps": 2_000, "checkpoint_every": 500}
    with covey.start(**fresh(**settings, inline=False)) as run:
        workers = status_once(run.dir, lambda status: len(status["workers"]) >= 2)["workers"]
        next(report for report in run if report.steps > 1_100)
        os.kill(next(one["pid"] for one in workers if one["role"] == "learner"), signal.SIGKILL)
        list(run)
    assert (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**settings).weights_sha256


@SLOW
def test_it_learns_under_the_async_schedule(shared_ray, train):
    result = train(
        "sac", Bandit, **QUICK | {"steps": 2_000}, schedule="async", inline=False, prioritized=True
    )
    assert [result.policy.act(face)[0] for face in (0, 1)] == pytest.approx([2, 7], abs=0.6)


def test_recorded_episodes_serve_a_fit_and_a_prefill(train, tmp_path):
    untrained, data = train("sac", Bandit, **QUICK | {"steps": 32}), tmp_path / "random.parquet"
    covey.record(untrained.dir, data, episodes=400, env_args=AIM)
    own = {name: QUICK[name] for name in ("hidden", "batch_size", "learning_rate")}
    own["cloning_weight"] = 0.1  # The answers lie as far from random play as the default lets a fit stray.
    fitted = covey.fit(
        "sac", data, **own, env=Bandit, env_args=AIM, epochs=25, dir=tmp_path / "fit", progress=False
    )
    assert [fitted.policy.act(face)[0] for face in (0, 1)] == pytest.approx([2, 7], abs=0.8)
    assert train("sac", Bandit, **QUICK | {"steps": 64, "n_step": 1}, prefill=data).updates == 32


@pytest.mark.parametrize(("seen", "more"), [(NESTED, {}), (IMAGE, {}), (FLAT, {"network": tiny_network})])
def test_it_takes_every_observation(train, seen, more):
    arguments = {"observation_space": seen, "action_space": spaces.Box(-1, 3, (2, 2))}
    assert train("sac", Bandit, **SMALL, **more, env_args=arguments, steps=160, n_step=1).updates == 7


def test_it_is_exported_and_served(tmp_path):
    policy = random_policy("sac", FLAT, UNEVEN, hidden=[8], quantiles=3, layer_norm=True)
    covey.export(policy, tmp_path / "sac.onnx", stochastic=True)
    ((seen, _),), served = situations(policy, 1), Inferer(tmp_path / "sac.onnx")
    greedy = served.infer({0: named(seen) | {"epsilon": np.zeros(3)}})[0]
    np.testing.assert_allclose(greedy["action"], policy.act(seen), rtol=1e-4)
    assert greedy["value"] == pytest.approx(policy.value(seen), abs=1e-4)
    sampled = NoiseInjector(served, "epsilon").infer({0: named(seen)})[0]["action"]
    assert UNEVEN.contains(sampled) and (sampled != greedy["action"]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "SAC needs Box actions.*Use PPO"),
        ({"env_args": {"action_space": gym.spaces.Box(0, np.inf)}}, "finite bounds, or use PPO"),
        ({"env_args": {"action_space": gym.spaces.Box(0, np.inf, (1,), np.int64)}}, "finite bounds"),
        ({"env_args": {"action_space": gym.spaces.Box(-65504, 65504, (1,), np.float16)}}, "finite bounds"),
        ({"target_entropy": 1}, "out of reach"),
        ({"quantiles": 2}, "would leave none of 2 quantiles"),
        ({"temperature": 0.1, "target_entropy": 0}, "no effect with a fixed temperature"),
        ({"burn_in": 2}, "burn_in has no effect without memory"),
        ({"ent_coef": 0.1}, "Covey's name for it is 'temperature'"),
    ],
)
def test_what_cannot_work_is_refused(train, settings, message):
    with pytest.raises(covey.ConfigError, match=message):
        train("sac", **({} if "env" in settings else {"env": Bandit, "env_args": AIM}) | settings)


def test_a_step_takes_under_half_the_arithmetic_of_the_papers_networks(train, monkeypatch):
    monkeypatch.setattr(linear, "has_onednn", lambda: False)  # Torch cannot count its products.
    monkeypatch.setattr(tape, "FIRST_CALLS", 10**9)
    paper = {"categorical": False, "actor_every": 1, "hidden": [256, 256], "batch_size": 256}
    cheetah = {"observation_space": spaces.Box(0, 1, (17,)), "action_space": spaces.Box(-1, 1, (6,))}

    def products(**settings):
        with FlopCounterMode(display=False) as counter:
            result = train("sac", Bandit, env_args=cheetah, steps=352, warmup_steps=256, **settings)
        assert result.updates == 88
        return counter.get_total_flops()

    assert 0.2 < products() / products(**paper, samples_per_insert=256) < 0.5


def test_a_trained_policy_starts_at_a_lower_temperature_unless_it_has_its_own(train):
    def starts_at(**own):
        first = train("sac", Bandit, **QUICK | {"steps": 32}, **own)
        with covey.start(
            init_from=first.dir, env_args=AIM, steps=32, inline=True, dir=f"{first.dir}-on"
        ) as run:
            return run.settings["initial_temperature"]

    assert (starts_at(), starts_at(initial_temperature=0.5)) == (0.02, 0.5)


def test_what_follows_an_episodes_end_sways_nothing():
    def weights_after(last):
        algorithm, generator = covey.SAC(hidden=[8], normalize_observations=False), np.random.default_rng(0)
        torch.manual_seed(0)
        policy = algorithm.policy(Spaces(FLAT, spaces.Box(-1, 1, (1,))))
        seen, one = generator.random((3, 8, 4), np.float32), np.ones((3, 8), np.float32)
        goes_on = one * (np.arange(8) % 2 == 0)
        after = np.where(goes_on[..., None], seen[::-1], np.float32(last))
        items = {"action": seen[..., :1], "reward": seen[..., 1], "discount": goes_on}
        sample = Sample({"observation": seen}, {"observation": after}, items, one, one, 1.0)
        algorithm.learner(Updater(policy, algorithm), generator).learn([sample], Progress(0, 0, 1))
        return np.concatenate([weight.ravel() for weight in policy.get_weights().values()])

    np.testing.assert_allclose(weights_after(0), weights_after(500), atol=1e-6)
