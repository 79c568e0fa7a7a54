import re
import shlex
import signal
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces

import covey
from covey.cli import main
from covey.cluster.rundir.reading import refuse_to_resume_a_fit
from tests import envs
from tests.helpers import QUIET, ROOT, WAREHOUSE, finish, launch, reports_of, series, status_once

TINY = {"observation_space": spaces.Box(-np.inf, np.inf, (1,)), "action_space": spaces.Discrete(2)}
BRIEF = {"dqn": {"epochs": 2, "hidden": [8]}, "ppo": {"epochs": 2, "clone_epochs": 2, "hidden": [8]}}
both = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])


@pytest.fixture
def fit(fresh):
    return lambda algorithm, data, **settings: covey.fit(
        algorithm, data, **{"dir": fresh()["dir"]} | QUIET | settings
    )


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_a_cut_episode_does_not_bootstrap_from_an_action_that_may_be_illegal(fit):
    """Action 1 pays 10, but is legal in one state only. In the other, nothing is ever earned."""
    rich = {"obs": [[1.0], [1.0]], "actions": [1], "rewards": [10], "terminateds": [True]}
    poor = {"obs": [[0.9]] * 4, "actions": [0] * 3, "rewards": [0] * 3, "terminateds": [False] * 3}
    data = [rich | {"action_mask": [[1, 1]]}, poor | {"action_mask": [[1, 0]] * 3}] * 20
    settings = TINY | {"gamma": 0.9, "conservatism": 0, "epochs": 400, "target_every": 10, "hidden": [32]}
    result = fit("dqn", data, **settings)
    assert result.steps == 60
    assert result.policy.value([0.9], mask=[1, 0]) == pytest.approx(0, abs=0.3)
    lone = {"obs": [[0.0], [0.5]], "actions": [0], "rewards": [0], "terminateds": [False]}
    with pytest.raises(covey.ConfigError, match="Add the column 'new_action_mask'"):
        fit("dqn", [lone | {"action_mask": [[1, 0]]}] * 4, **TINY)


def played(env, choose, episodes):
    """Trajectories as a user's own loop would log them."""
    trajectories = []
    env.action_space.seed(0)
    for episode in range(episodes):
        seen, steps = env.reset(seed=episode)[0], []
        while not steps or not (steps[-1]["terminateds"] or steps[-1]["truncateds"]):
            step = {"obs": seen, "actions": choose(env, seen), "eps_id": episode}
            seen, step["rewards"], step["terminateds"], step["truncateds"], _ = env.step(step["actions"])
            steps.append(step | {"new_obs": seen})
        trajectories.append(steps)
    return trajectories


def at_random(env, seen):
    return env.action_space.sample()


def table(trajectories):
    return pd.DataFrame([step for steps in trajectories for step in steps])


@pytest.fixture(scope="module")
def random_cartpole():
    return played(gym.make("CartPole-v1"), at_random, 30)


@pytest.fixture(scope="module")
def recorded_cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    run = covey.train(
        "ppo", "CartPole-v1", steps=25_000, inline=True, eval_every=0, dir=folder / "run", **QUIET
    )
    covey.record(run.dir, folder / "a.parquet", episodes=25)
    return folder / "a.parquet"


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {}),
        pytest.param("dqn", {}, marks=pytest.mark.slow),
        ("dqn", {"epochs": 40}),
    ],
)
def test_a_policy_fitted_to_recorded_cartpole_plays_far_better_than_random(
    fit, recorded_cartpole, random_cartpole, algorithm, settings
):
    result = fit(algorithm, recorded_cartpole, **settings)
    assert covey.evaluate(result.dir).mean_return > 5 * np.mean([len(steps) for steps in random_cartpole])


@both
def test_a_fit_depends_on_its_seed_and_not_on_how_the_data_is_kept(
    fit, tmp_path, monkeypatch, random_cartpole, algorithm
):
    monkeypatch.setattr("covey.learners.data.schema.rows_per_batch", lambda spaces: 32)
    rows = table(random_cartpole)
    rows.to_parquet(tmp_path / "groups.parquet", row_group_size=50)
    (tmp_path / "parts").mkdir()
    wide = pl.read_parquet(tmp_path / "groups.parquet").cast({"obs": pl.Array(pl.Float64, 4)})
    for index, part in enumerate(wide.with_columns(note=pl.lit("extra")).iter_slices(57)):
        part.write_parquet(tmp_path / f"parts/{index}.parquet")
    settings = BRIEF[algorithm] | {
        "env": "CartPole-v1",
        "normalize_observations": True,
        "normalize_rewards": True,
    }
    if algorithm == "dqn":
        settings |= {"replay_capacity": 100, "prioritized": True}
    sources = (tmp_path / "groups.parquet", tmp_path / "parts", [[], *random_cartpole])
    (digest,) = {fit(algorithm, data, **settings).weights_sha256 for data in sources}
    assert fit(algorithm, sources[0], seed=1, **settings).weights_sha256 != digest


@both
@pytest.mark.parametrize(("terminates", "value"), [(False, 10.0), (True, 4.095)])
def test_values_come_out_right_at_time_limits_and_ends(fit, algorithm, terminates, value):
    data = played(envs.Counter(5, terminates, constant=not terminates, offset=1_000), at_random, 20)
    settings = {
        "dqn": {"epochs": 400, "target_every": 8, "conservatism": 0, "learning_rate": 0.01},
        "ppo": {"clone_epochs": 200, "epochs": 50, "learning_rate": 0.01},
    }[algorithm]
    normalized = {"normalize_observations": True, "normalize_rewards": True}
    policy = fit(algorithm, data, gamma=0.9, hidden=[16], **TINY, **normalized, **settings).policy
    assert policy.value([1_000]) == pytest.approx(value, rel=0.05)
    statistics = policy._module.normalizers()["observation"]
    assert (statistics.samples.item(), statistics.mean.item()) == (100, 1_002 if terminates else 1_000)


@pytest.mark.parametrize("capacity", [1, 100])
def test_dqn_learns_from_the_very_last_row(fit, capacity):
    data = played(envs.Counter(1, rewards=[3.0]), at_random, 1)
    settings = {"epochs": 150, "learning_rate": 0.02, "replay_capacity": capacity, "batch_size": 4}
    assert fit("dqn", data, hidden=[8], **TINY, **settings).policy.value([0]) == pytest.approx(3, abs=0.2)


@both
def test_a_fit_does_better_than_the_random_player_it_learned_from(fit, algorithm):
    env = envs.Bandit(action_space=spaces.Discrete(3, start=-1), answers=(1, -1))
    settings = {"dqn": {"epochs": 50}, "ppo": {"clone_epochs": 10, "epochs": 60}}[algorithm]
    policy = fit(algorithm, played(env, at_random, 400), env=lambda: env, **settings).policy
    assert [policy.act(0), policy.act(1)] == [1, -1]


def test_conservatism_keeps_dqn_from_an_action_that_the_data_never_shows(fit):
    data = played(envs.Counter(1, rewards=[-1.0]), lambda env, seen: 0, 10)
    settings = {"epochs": 300, "dueling": False, "hidden": [8], "normalize_rewards": False, **TINY}
    chosen = [fit("dqn", data, conservatism=weight, **settings).policy.act([0]) for weight in (0, 1)]
    assert chosen == [1, 0]


def test_ppo_takes_its_ratios_against_the_logged_log_probabilities_or_else_the_clones(fit):
    data = played(envs.Counter(constant=True), at_random, 60)

    def first_divergence(**logged):
        logs = [[step | logged for step in steps] for steps in data]
        result = fit("ppo", logs, clone_epochs=5, epochs=1, **TINY)
        assert result.summary["charts/skipped_updates"].last.value == 0
        return result.summary["losses/approx_kl"].last.value

    def divergence(ratio):
        return ratio - 1 - np.log(ratio)

    assert first_divergence() == pytest.approx(0, abs=1e-6)
    assert first_divergence(action_logp=np.log(0.25)) == pytest.approx(divergence(2), rel=0.1)
    assert first_divergence(action_logp=-1e4) == pytest.approx(divergence(10), rel=1e-3)


def test_ppo_clones_box_actions_and_says_when_some_were_clipped(fit, capsys):
    env = envs.Bandit(action_space=spaces.Box(np.float32([2, -9]), np.float32([3, 9])))
    taken = np.float32([[2.25, 9], [2.75, -3]])
    data = [[steps[0] | {"action_logp": -1.0}] for steps in played(env, lambda env, seen: taken[seen], 50)]
    policy = fit("ppo", data, env=lambda: env, epochs=1, progress=True).policy
    np.testing.assert_allclose([policy.act(0), policy.act(1)], taken, rtol=0.05)
    clipped = sum(steps[0]["obs"] == 0 for steps in data)
    assert f"{clipped} steps have no log-probability" in capsys.readouterr().err


def test_shuffled_rows_are_learned_from_with_a_warning(fit, tmp_path, random_cartpole, capsys):
    table(random_cartpole).sample(frac=1, random_state=0).to_parquet(tmp_path / "a.parquet")
    assert fit("dqn", tmp_path / "a.parquet", env="CartPole-v1", **BRIEF["dqn"]).state == "finished"
    assert "sort them by episode and step" in capsys.readouterr().err


def test_dqn_fits_stacked_frames(fit, train, tmp_path):
    def stacked():
        return gym.wrappers.FrameStackObservation(envs.Pixels(), 3)

    covey.record(train("dqn", stacked, steps=1).policy, tmp_path / "a.parquet", stacked, episodes=20)
    results = [fit("dqn", tmp_path / "a.parquet", frame_stack=depth, **BRIEF["dqn"]) for depth in (None, 1)]
    assert [result.policy._module.spaces.frame_stack for result in results] == [3, 1]
    assert results[0].updates == results[1].updates > 0


@both
def test_a_fit_is_an_ordinary_run(cli, algorithm):
    assert (
        cli(f"train {algorithm} {WAREHOUSE} --env-arg size=3 --steps 1 --inline --eval-every 0 --dir a")[0]
        == 0
    )
    assert "3 episodes and 180 steps" in cli("record a a.parquet --episodes 3")[1]
    cloning = "--clone-epochs 2 --epochs 1" if algorithm == "ppo" else "--conservatism 0.5 --epochs 3"
    status, _, err = cli(f"fit --no-normalize-rewards {algorithm} a.parquet {cloning} --hidden 8 8 --dir b")
    assert status == 0
    assert re.findall(r"epoch (\d)/3 \| \w+_loss", err) == ["1", "2", "3"]
    files = {path.name.partition(".tfevents")[0] for path in Path("b").iterdir()} - {"lock"}
    assert files == {
        "config.toml",
        "status.json",
        "history.json",
        "policy.safetensors",
        "metrics.jsonl",
        "experiment.log",
        "paths.json",
        "events.out",
    }
    assert [step for step, _ in series("b", "losses/grad_norm")] == [1, 2, 3]
    assert not [tag for row in reports_of("b") for tag in row if "return" in tag]
    known = {"state": "finished", "steps": 180, "episodes": 3, "epoch": 3, "env": WAREHOUSE}
    assert (
        covey.status("b").items()
        >= (known | {"weights_sha256": covey.load_policy("b").weights_sha256}).items()
    )
    for line in (
        "status b",
        "eval b --episodes 2",
        "record b b.parquet --episodes 1",
        "fit ppo a.parquet b.parquet --clone-epochs 1",
    ):
        assert cli(line)[0] == 0
    assert covey.status(next(Path("runs").iterdir()))["steps"] == 240
    assert cli("train --init-from b --steps 1 --learning-rate 1e-9 --inline --eval-every 0 --dir c")[0] == 0
    fitted, trained = (covey.load_policy(run)._file.weights for run in "bc")
    np.testing.assert_allclose(trained["head.weight"], fitted["head.weight"], atol=1e-6)
    with pytest.raises(covey.ConfigError, match="`covey train --init-from b`"):
        refuse_to_resume_a_fit(tomllib.loads(Path("b/config.toml").read_text()), "b")


def test_a_fit_without_an_env_asks_for_one_to_be_evaluated(fit):
    result = fit(covey.DQN(hidden=[8]), played(envs.Counter(), at_random, 2), epochs=1, **TINY)
    with pytest.raises(covey.ConfigError, match=r"fitted without one.*--env"):
        covey.evaluate(result.dir)
    assert covey.evaluate(result.dir, envs.Counter).mean_return == 3


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ppo", "Name an algorithm and the data"),
        ("ppo a.parquet", "no record of the spaces.*--env"),
        ("ppo a.parquet --env-arg size=3", "env_args has no effect without env"),
        ("ppo a.parquet --env CartPole-v1 --actors 2", "--actors is for training online"),
        ("ppo a.parquet --env CartPole-v1 --conservatism 1", "not a setting of PPO"),
        ("dqn a.parquet --env CartPole-v1 --epsilon-end 0.1", "--epsilon-end is for training online"),
        ("dqn a.parquet --env CartPole-v1 --clone-epochs 2", "not a setting of DQN"),
        ("dqn a.parquet --env CartPole-v1 --epoch 2", "Did you mean '--epochs'"),
        ("dqn a.parquet --env CartPole-v1 --config steps.toml", "steps is for training online"),
        ("dqn a.parquet --env Pendulum-v1", "Use PPO"),
        ("dqn a.parquet --env MountainCar-v0", r"row 0, column 'obs' must have shape \(2,\)"),
        ("dqn a.parquet bad.parquet --env CartPole-v1", "bad.parquet, row 7, column 'rewards' is null"),
        (f"{ROOT}/examples/reinforce.py:Reinforce a.parquet", "give it a `fitter` method"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, random_cartpole, line, problem):
    rows = table(random_cartpole)
    rows.to_parquet("a.parquet")
    rows.assign(rewards=rows.rewards.mask(rows.index == 7)).to_parquet("bad.parquet")
    Path("steps.toml").write_text("steps = 5")
    status, _, err = cli(f"fit {line} --dir b")
    assert status == 2
    assert re.search(problem, err)
    assert not Path("b").exists()


def test_a_fit_overwrites_nothing_and_wants_both_spaces(fit, tmp_path):
    data = played(envs.Counter(), at_random, 2)
    first = fit("dqn", data, epochs=1, **TINY)
    with pytest.raises(covey.ConfigError, match="never overwrites"):
        fit("dqn", data, dir=first.dir, seed=1, **TINY)
    assert covey.status(first.dir)["weights_sha256"] == first.weights_sha256
    for settings in ({"action_space": spaces.Discrete(2)}, {**TINY, "env": envs.Counter}):
        with pytest.raises(covey.ConfigError, match="either env, or both"):
            fit("dqn", data, **settings)


def test_an_observer_can_stop_a_fit_which_keeps_its_policy(fit):
    data = played(envs.Counter(), at_random, 2)
    result = fit("dqn", data, epochs=1e6, observers=[lambda report: report.steps >= 3 and "enough"], **TINY)
    assert (result.state, result.reason) == ("stopped", "enough")
    assert covey.status(result.dir)["weights_sha256"] == result.policy.weights_sha256


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fit_that_diverges_fails_and_leaves_no_policy(fit, tmp_path):
    data = played(envs.Counter(rewards=[1e38] * 3), at_random, 2)
    with pytest.raises(covey.TrainingError, match="NaN or infinite"):
        fit("ppo", data, dir=tmp_path / "b", normalize_rewards=False, **BRIEF["ppo"], **TINY)
    assert covey.status(tmp_path / "b").items() >= {"state": "failed", "weights_sha256": None}.items()


@pytest.mark.slow
def test_sigterm_stops_a_fit_with_its_policy_written(tmp_path, random_cartpole):
    table(random_cartpole).to_parquet(tmp_path / "a.parquet")
    flags = ("--env", "CartPole-v1", "--epochs", "1e6", "--dir", tmp_path / "b")
    process = launch("-m", "covey", "fit", "dqn", tmp_path / "a.parquet", *flags)
    try:
        status_once(tmp_path / "b", lambda status: status["state"] == "running" and status.get("epoch"))
        process.send_signal(signal.SIGTERM)
    finally:
        finish(process, 60)
    assert process.returncode == 128 + signal.SIGTERM
    assert covey.status(tmp_path / "b")["state"] == "stopped"
    assert covey.evaluate(tmp_path / "b", episodes=1).episodes == 1
