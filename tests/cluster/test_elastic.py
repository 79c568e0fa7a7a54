"""However many processes step the envs, the weights are the same."""

import functools
import os
import re
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.collect.timing import StepCost
from covey.cluster.hosting.resources import Demand, most_processes
from covey.cluster.planning.layout import FreeResources, layout, processes_for
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.schedules.lockstep import Lockstep
from covey.cluster.workers.runtime import InlineRuntime, Placement
from tests.agents.games import SPREAD, TICTACTOE, Crowd
from tests.helpers import FULL_DQN, FULL_PPO, log_of, series, status_once, stopped_at

SLOW = pytest.mark.slow
PLAIN = {"native_envs": False, "steps": 1_200}
SAC = {"algorithm": "sac", "env": "Pendulum-v1", "preset": "off", "actors": 2, "hidden": [16], "steps": 700}
RUNS = {
    "dqn": FULL_DQN | PLAIN,
    "ppo with memory": FULL_PPO | PLAIN | {"memory": "lstm", "feed_previous": True, "memory_size": 8},
    "sac": SAC | {"envs_per_actor": 4, "warmup_steps": 100, "batch_size": 32, "samples_per_insert": 2},
    "self-play": FULL_PPO | {"env": TICTACTOE, "steps": 1_200, "self_play_every": 200},
    "teams": FULL_PPO | PLAIN | {"env": Crowd, "envs_per_actor": 8, "train_agents": ["agent_0", "agent_2"]},
    "images": FULL_PPO | {"env": "MinAtar/Breakout-v1", "steps": 600, "normalize_observations": False},
}
RUNS["teams"] |= {"opponent": "self", "central_value": True, "memory": "gru", "memory_size": 8}


class AnyPlacement(Placement):
    def free_resources(self):
        return FreeResources(1, 2**40)


@pytest.fixture
def without_ray(monkeypatch):
    """Runs that are not inline get the same workers and calls as on Ray, all in this process."""
    monkeypatch.setattr(InlineRuntime, "placement", AnyPlacement())
    for module in ("run", "verification"):
        monkeypatch.setattr(f"covey.cluster.{module}.connect", lambda *arguments: InlineRuntime())
    for role in ("learner", "actor"):
        monkeypatch.setattr(f"covey.cluster.workers.{role}.exempt_imports_from_collection", lambda: None)


def processes_of(folder):
    return sum(worker["role"] == "actor" for worker in covey.status(folder)["workers"])


def resized(fresh, settings, counts, **more):
    """Trains with each count in turn, for an equal share of the budget."""
    shares = np.linspace(0, settings["steps"], len(counts) + 1)[1:]
    start = fresh(**settings, inline=False, **more)
    for count, until in zip(counts, shares, strict=True):
        with covey.start(**start, processes=count, resume=True) as run:
            next(report for report in run if report.steps >= until)
            assert processes_of(run.dir) == count
    return run.result


@pytest.mark.parametrize("name", [pytest.param(name, marks=[SLOW] * (name == "images")) for name in RUNS])
def test_the_count_may_change_on_every_resume(without_ray, train, fresh, name):
    result = resized(fresh, RUNS[name], [1, 3, 8, 2])
    assert (result.weights_sha256, result.exact) == (train(**RUNS[name]).weights_sha256, True)
    assert covey.verify(result.dir, from_step=0, inline=True)


@SLOW
@pytest.mark.parametrize("name", ["dqn", "ppo with memory", "sac", "self-play"])
def test_one_hash_on_ray_with_any_count_and_through_resumes(shared_ray, train, fresh, name):
    results = [train(**RUNS[name], inline=False, processes=n, actor_cpus=0.5) for n in (1, 2, 3, 8)]
    results.append(resized(fresh, RUNS[name], [3, 1, 4], actor_cpus=0.5))
    assert {(one.weights_sha256, one.exact) for one in results} == {
        (train(**RUNS[name]).weights_sha256, True)
    }


def test_a_killed_share_is_recovered_from(shared_ray, train, fresh):
    settings = RUNS["dqn"] | {"actors": 1, "steps": 1_500, "checkpoint_every": 400}
    with covey.start(**fresh(**settings, inline=False, processes=2)) as run:
        workers = status_once(run.dir, lambda status: len(status["workers"]) == 5)["workers"]
        next(report for report in run if report.steps > 900)
        os.kill([one["pid"] for one in workers if one["role"] == "actor"][1], signal.SIGKILL)
        list(run)
    assert (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**settings).weights_sha256


class DrawsInEvaluation(CartPoleEnv):
    def __init__(self, env_index):
        super().__init__()
        self.draws = env_index >= 8

    def step(self, action):
        return super().step(np.random.randint(2) if self.draws else action)


DRAWING = RUNS["dqn"] | {"env": DrawsInEvaluation, "actors": 2, "envs_per_actor": 4}


@pytest.mark.parametrize("name", ["ppo with memory", "self-play", "teams", "draws"])
def test_several_evaluators_give_the_scores_of_one(without_ray, train, name):
    settings = RUNS.get(name, DRAWING) | {"steps": 500, "eval_every": 200, "eval_stochastic": True}
    settings |= {"eval_episodes": 7, "eval_envs": 5}
    split, whole = train(**settings, inline=False, processes=8), train(**settings)
    assert "3 evaluators share the evaluations" in log_of(split)
    for tag in ("episodic_return", "return_std", "episodic_length"):
        assert series(split.dir, f"eval/{tag}") == series(whole.dir, f"eval/{tag}") != []


@pytest.mark.parametrize(
    ("settings", "lag"), [({}, 4), ({"stop_at_return": 1e9}, 1), ({"observers": [print]}, 1)]
)
def test_several_evaluators_get_longer_if_nobody_acts_on_their_results(
    without_ray, train, monkeypatch, settings, lag
):
    rounds, step = [], Lockstep.round

    def noting(schedule):
        rounds.append(len(schedule.evaluations.pending))
        return step(schedule)

    monkeypatch.setattr(Lockstep, "round", noting)
    shape = {"envs_per_actor": 4, "rollout_steps": 8, "steps": 11 * 32, "eval_every": 4 * 32, "eval_lag": 1}
    train("ppo", "Acrobot-v1", **shape, eval_max_steps=5, inline=False, processes=4, **settings)
    assert rounds[:8] == [0] * 4 + [1] * lag + [0] * (4 - lag)


def test_a_variant_of_the_env_is_evaluated_whole(without_ray, train):
    variant = {"eval_every": 600, "eval_env_args": {"sutton_barto_reward": True}}
    assert "evaluators" not in log_of(train(**RUNS["dqn"] | variant, inline=False, processes=8))


def test_a_pettingzoo_env_in_its_converted_form_is_split(without_ray, train):
    settings = FULL_PPO | {"env": SPREAD, "preset": "off", "envs_per_actor": 6, "steps": 600}
    result = train(**settings, inline=False, processes=4)
    assert "stay in one process" not in log_of(result)
    assert result.weights_sha256 == train(**settings).weights_sha256


def test_the_mean_epsilon_does_not_depend_on_the_shares(without_ray, train):
    settings = RUNS["dqn"] | {"epsilon_schedule": "ladder", "steps": 600}
    split, whole = train(**settings, inline=False, processes=3), train(**settings)
    assert dict(series(split.dir, "charts/epsilon")) == pytest.approx(
        dict(series(whole.dir, "charts/epsilon"))
    )


class StartsAtZero(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"low": 0, "high": 0})


class Waiting(CartPoleEnv):
    def step(self, action):
        time.sleep(0.004)
        return super().step(action)


def test_auto_splits_envs_that_wait_and_leaves_quick_ones_alone(without_ray, fresh):
    settings = FULL_PPO | {"actors": 1, "steps": 10**6, "compile": False}
    slow = stopped_at(200, **fresh(**settings | {"env": Waiting, "inline": False}))
    assert "so 4 processes share the envs" in log_of(slow) and slow.recoveries == 0
    assert slow.weights_sha256 == stopped_at(200, **fresh(**settings | {"env": Waiting})).weights_sha256
    quick = stopped_at(200, **fresh(**settings, native_envs=False, inline=False))
    assert "One process steps the envs" in log_of(quick) and "share" not in log_of(quick)


class DrawsGlobally(CartPoleEnv):
    def __init__(self, after):
        super().__init__()
        self.after, self.steps = after, 0

    def step(self, action):
        self.steps += 1
        return super().step(np.random.randint(2) if self.steps > self.after else action)


@functools.cache
def common_list():
    return []


class Sharing(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.common = common_list()


class Centered(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()

    def forward(self, rows):
        return rows - rows.mean(0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"env": DrawsGlobally, "env_args": {"after": 0}}, "draws from the global generators"),
        ({"env": DrawsGlobally, "env_args": {"after": 70}}, "draws from the global generators"),
        ({"native_envs": True}, "native vector form"),
        ({"env": lambda: gym.make_vec("CartPole-v1", 4, "sync")}, "it is a vector env"),
        ({"env": Sharing}, "one and the same object, in Sharing.common"),
        ({"network": Centered}, "depends on the others in the batch"),
        ({"network": Centered, "env": StartsAtZero}, "depends on the others in the batch"),
        ({"network": Centered, "algorithm": "dqn"}, "depends on the others in the batch"),
    ],
)
def test_what_cannot_be_split_stays_whole_and_says_so(without_ray, train, settings, reason):
    settings = (
        (FULL_DQN if "algorithm" in settings else FULL_PPO) | PLAIN | {"checkpoint_every": 250} | settings
    )
    result = train(**settings, inline=False, processes=5)
    assert reason in log_of(result) and re.findall(r"(\d) processes step", log_of(result))[-1] == "2"
    assert (result.weights_sha256, result.exact) == (train(**settings).weights_sha256, True)


class KeepsNotes(CartPoleEnv):
    """From its 70th step on, which is after the trial of slices, it reads and rewrites a file."""

    def __init__(self, file, env_index, is_shared):
        super().__init__()
        self.file, self.steps = Path(f"{file}{'' if is_shared else env_index}"), 0

    def step(self, action):
        self.steps += 1
        if self.steps > 70:
            self.file.write_text(str(self.steps))
            self.file.read_text()
        return super().step(action)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_file_that_slices_begin_to_share_late_ends_the_split(without_ray, train, tmp_path, is_shared):
    settings = {"env": KeepsNotes, "env_args": {"file": str(tmp_path / "notes"), "is_shared": is_shared}}
    result = train(**FULL_PPO | PLAIN | settings, inline=False, processes=4)
    assert re.findall(r"(\d) processes step", log_of(result)) == (["4", "2"] if is_shared else ["4"])
    assert (result.state, result.exact) == ("finished", not is_shared)
    assert ("one of its envs reads notes while another changes it" in log_of(result)) == is_shared


class KeepsBooks(CartPoleEnv):
    def __init__(self, folder, env_index):
        super().__init__()
        self.file = f"{folder}/{env_index}.db"
        self.execute("drop table if exists books; create table books(action)")

    def execute(self, script):
        with closing(sqlite3.connect(self.file)) as database:
            database.executescript(f"pragma synchronous = off; {script}")

    def step(self, action):
        self.execute(f"insert into books values ({action})")
        return super().step(action)


def test_envs_that_each_begin_a_database_of_their_own_are_split(without_ray, train, tmp_path):
    settings = {"env": KeepsBooks, "env_args": {"folder": str(tmp_path)}, "steps": 300}
    result = train(**FULL_PPO | PLAIN | settings, inline=False, processes=4)
    assert result.exact and re.findall(r"(\d) processes step", log_of(result)) == ["4"]


class CountsOnDisk(CartPoleEnv):
    """Its rewards would show the count only long after a first round."""

    def __init__(self, file, method):
        super().__init__()
        self.file, self.method = Path(file), method

    def count(self, method):
        if method == self.method:
            self.file.write_text(str(int(self.file.read_text()) + 1))

    def reset(self, *, seed=None, options=None):
        self.count("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.count("step")
        return super().step(action)


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize(
    ("processes", "cause"), [(2, "splitting CountsOnDisk was tried"), ("auto", "timing")]
)
def test_a_counter_that_choosing_the_layout_has_advanced_is_named(
    without_ray, train, tmp_path, method, processes, cause
):
    (file := tmp_path / "count").write_text("0")
    settings = {"env": CountsOnDisk, "env_args": {"file": str(file), "method": method}, "actors": 1}
    result = train(
        **FULL_PPO | settings | {"steps": 8, "rollout_steps": 2}, inline=False, processes=processes
    )
    (reason,) = covey.status(result.dir)["inexact_because"]
    assert cause in reason and "the file count" in reason and "One process steps" in log_of(result)


def test_steering_reaches_every_share_in_order(without_ray, fresh):
    def steered(**settings):
        with covey.start(**fresh(**RUNS["dqn"], **settings)) as run:
            for report in run:
                if report.steps == 512:
                    run.set_env_attr("gravity", 3.0)
                    run.change_settings(epsilon_end=0.3, target_every=7)
                    states = run.call_envs("state")
        return np.array(states).tolist(), run.result.weights_sha256

    assert steered(inline=False, processes=5) == steered()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processes": 17, "inline": False}, "more than the run's 16 envs"),
        ({"processes": 0}, "must be auto, or a whole number"),
        ({"processes": 2}, "processes has no effect with inline"),
        ({"processes": 2, "inline": False, "schedule": "async"}, "no effect with schedule = 'async'"),
        ({"processes": 2, "min_processes": 3, "inline": False}, "more than processes"),
        ({"min_processes": 17, "inline": False}, "more than the run's 16 envs"),
        ({"actor_device": "cuda"}, "actor_device = 'cuda' needs 1 GPU"),
    ],
)
def test_what_cannot_work_is_refused(train, settings, message):
    with pytest.raises(covey.ConfigError, match=message):
        train("ppo", "CartPole-v1", **settings)


@given(st.integers(1, 6), st.integers(1, 9), st.data())
def test_a_layout_has_every_env_once_and_uses_every_process(actors, envs, data):
    processes = data.draw(st.integers(1, actors * envs))
    shares = layout(actors, envs, processes)
    assert [[index for share in own for index in share.envs] for own in shares] == [
        list(range(envs))
    ] * actors
    places = [(share.process, actor) for actor, own in enumerate(shares) for share in own if share.envs]
    assert len(set(places)) == max(actors, processes) and {place[0] for place in places} == set(
        range(processes)
    )


@pytest.mark.parametrize(
    ("room", "seconds", "core_share", "expected"),
    [
        ({}, 0.16, 0.02, 16),  # Envs that wait need no core.
        ({}, 0.16, 1.0, 1),
        ({"cores": 7}, 0.16, 1.0, 6),  # Seven would have no smaller largest share.
        ({"cores": 64}, 0.002, 1.0, 2),
        ({"free_bytes": 5 * 2**28}, 0.16, 0.02, 4),  # The rest is for evaluators.
        ({"rounds": 2}, 0.16, 0.02, 1),
    ],
)
def test_auto_takes_as_many_as_help_and_fit(room, seconds, core_share, expected):
    room = {"cores": 1, "free_bytes": 2**34, "rounds": 10_000} | room
    run, cost = RunConfig(envs_per_actor=16, rollout_steps=64), StepCost(seconds / 16, core_share, 2**28)
    free = FreeResources(room["cores"], room["free_bytes"])
    assert processes_for(run, 16, room["rounds"] * 16 * 64, cost, free) == expected


@pytest.mark.parametrize(
    ("nodes", "expected"), [([2, 2], 3), ([1], 0), ([9], 5), ([1, 1, 0], 1), ([], 0), ([0.5, 0.5, 1], 0)]
)
def test_processes_get_what_the_learner_leaves(nodes, expected):
    wanted = [Demand("actor", 5, {"CPU": 1}), Demand("shard", 2, {}), Demand("learner", 1, {"CPU": 1})]
    assert most_processes(wanted, [{"CPU": cpus} for cpus in nodes]) == expected
