"""Calling the envs and changing settings between rounds."""

import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.cluster.workers.fleet import Fleet
from covey.cluster.workers.runtime import WorkerLost
from covey.learners.update.compiling import compiled, graphs
from examples import curriculum
from tests.helpers import FULL, ROOT, series, status_once

SMALL = {"actors": 2, "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8], "seed": 1}
ROUND = 64


class Windy(gym.Env):
    """The wind pushes at every step, so a call in mid-episode shows in all that follows."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.wind, self.given = 0.0, None

    def blow(self, more):
        self.wind += more
        return self.wind

    def keep(self, *args, **kwargs):
        self.given = (args, kwargs)

    def spoil(self):
        self.wind = 1e6
        raise KeyError("spoilt")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.wind, int(self.np_random.integers(20, 60))
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += self.wind + int(action) - 0.5
        self.left -= 1
        return np.float32([self.place]), -abs(self.place), False, not self.left, {}


def vector_of(kind):
    return lambda num_envs: kind([Windy] * num_envs)


def script(run):
    """It counts, remembers and decides by the metrics, so any report that differs changes the run."""
    seen = []
    run.call_envs("blow", 0.01)
    for number, report in enumerate(run):
        losses = {tag: value for tag, value in report.metrics.items() if tag.startswith(("loss", "eval"))}
        seen.append((report.steps, losses))
        run.change_settings(learning_rate=1e-3 / (1 + number))
        if number % 3 == 0:
            seen.append(run.call_envs("blow", sum(losses.values()) % 0.01))
        if number == 4:
            run.change_settings(entropy_weight=0.1)
        if number == 7:
            seen.append(run.policy.value([0.5]))
    return seen


def by_steps(run, until=None):
    for report in run:
        if report.steps == 2 * ROUND:
            run.call_envs("blow", 0.1)
            run.change_settings(learning_rate=0.01, clip=0.05)
        if report.steps == 6 * ROUND:
            run.set_env_attr("wind", -0.2)
        if report.steps == until:
            break


@pytest.fixture
def steered(fresh):
    def steer(loop, algorithm="ppo", env=Windy, **settings):
        settings = fresh(**(SMALL | {"steps": 10 * ROUND} if algorithm == "ppo" else {}) | settings)
        with covey.start(algorithm, env, **settings) as run:
            answer = loop(run)
        return run.result, answer

    return steer


def finishing(*, before=lambda run: None):
    def loop(run):
        before(run)
        list(run)

    return loop


def test_every_env_is_called_with_arguments_of_its_own(steered):
    arguments = ((1, [2.5, None], {3: "x"}), {"name": float("inf")})

    def loop(run):
        assert run.call_envs("blow", 0.5) == [0.5] * 4
        assert run.call_envs("blow", more=0.25) == run.call_envs("wind") == [0.75] * 4
        run.call_envs("keep", *arguments[0], **arguments[1])
        assert run.call_envs("given") == [arguments] * 4
        run.call_envs("given")[0][0][1].clear()
        run.call_envs("keep", table := np.arange(3))
        table[:] = 0
        assert [given[0][0].tolist() for given in run.call_envs("given")] == [[0, 1, 2]] * 4

    steered(loop, env=lambda: gym.wrappers.TimeLimit(Windy(), 50))


@pytest.mark.parametrize("losses", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_a_lost_worker_changes_neither_the_reports_nor_the_bits(steered, monkeypatch, losses):
    settings = {"checkpoint_every": 3 * ROUND, "eval_every": 2 * ROUND, "eval_episodes": 1, "eval_lag": 2}
    settings["witness"] = False  # A loss in its rounds comes after the run, and needs no recovery.
    read, reads, fatal = Fleet.result, [], set()

    def read_or_lose(fleet, order, timeout=None):
        if threading.current_thread() is threading.main_thread() and order.method != "reset":
            reads.append(order.method)
            if len(reads) in fatal:
                raise WorkerLost("a worker died")
        return read(fleet, order, timeout)

    monkeypatch.setattr(Fleet, "result", read_or_lose)
    whole, seen = steered(script, **settings)
    # A learner that has given its snapshot has also finished the rounds before it.
    places = [place for place, method in enumerate(reads, 1) if method != "learn"]
    for place in random.Random(0).sample(places, losses):
        reads.clear()
        fatal = {place}
        result, again = steered(script, **settings)
        assert (result.weights_sha256, result.exact, result.recoveries) == (whole.weights_sha256, True, 1)
        assert again == seen, place
        assert covey.verify(result.dir, env=Windy, from_step=0)


def test_a_resume_goes_on_with_the_changes_and_verify_repeats_them(steered):
    settings = {"checkpoint_every": 2 * ROUND, "keep_last": 9}
    whole, _ = steered(by_steps, **settings)
    assert whole.weights_sha256 != steered(finishing(), **settings)[0].weights_sha256
    stopped, _ = steered(lambda run: by_steps(run, until=4 * ROUND), **settings)

    def go_on(run):
        assert (run.steps, run.settings["clip"], run.call_envs("wind")[0]) == (4 * ROUND, 0.05, 0.1)
        by_steps(run)

    resumed, _ = steered(go_on, **settings, dir=stopped.dir, resume=True)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    for step in (0, 2 * ROUND, 8 * ROUND):
        assert covey.verify(resumed.dir, env=Windy, from_step=step)
    # The checkpoint of a step holds what the loop did at that step.
    again, _ = steered(by_steps, **settings, dir=whole.dir, resume=True, from_step=2 * ROUND)
    assert (again.weights_sha256, again.exact) == (resumed.weights_sha256, True)
    # Without the later call it is another run, which is no fault of the env.
    other = covey.resume(whole.dir, env=Windy, from_step=4 * ROUND)
    assert other.exact and other.weights_sha256 != resumed.weights_sha256
    assert covey.verify(other.dir, env=Windy, from_step=0)
    assert steered(lambda run: run.call_envs("blow", 1), dir=other.dir, resume=True)[1] == []


def test_a_setting_given_to_a_resume_wins(steered):
    def rate(result):
        return series(result.dir, "charts/learning_rate")[-1][1]

    stopped, _ = steered(lambda run: by_steps(run, until=4 * ROUND), anneal_rate_to=1, log_every=1)
    assert rate(stopped) == 0.01
    assert rate(covey.resume(stopped.dir, env=Windy, learning_rate=0.002)) == 0.002
    assert rate(covey.resume(stopped.dir, env=Windy, steps=12 * ROUND)) == 0.002


TD3 = {"algorithm": f"{ROOT}/examples/td3.py:TD3", "env": "Pendulum-v1", "hidden": [8]}


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (FULL["ppo"], {"learning_rate": 0.01}),
        (FULL["ppo"], {"entropy_weight": 0.1, "epochs": 3, "max_grad_norm": 0.01}),
        (FULL["dqn"], {"epsilon_end": 0.5, "target_update": "polyak", "polyak_rate": 0.1}),
        (TD3 | {"envs_per_actor": 2, "rollout_steps": 16}, {"exploration_std": 0.05}),
        pytest.param(FULL["ppo"] | {"compile": True}, {"value_weight": 0.1}, marks=pytest.mark.slow),
        pytest.param(FULL["ppo"] | {"compile": True}, {"learning_rate": 0.01}, marks=pytest.mark.slow),
    ],
)
def test_a_change_does_what_a_resume_with_that_setting_does_but_stays_exact(steered, settings, change):
    def loop(then):
        def up_to_the_change(run):
            next(report for report in run if report.steps >= 300)
            then(run)

        return up_to_the_change

    settings = settings | {"steps": 600}
    changed, _ = steered(loop(finishing(before=lambda run: run.change_settings(**change))), **settings)
    stopped, _ = steered(loop(lambda run: None), **settings)
    unchanged = covey.resume(shutil.copytree(stopped.dir, f"{stopped.dir}-copy"))
    resumed = covey.resume(stopped.dir, **change)
    assert changed.weights_sha256 == resumed.weights_sha256 != unchanged.weights_sha256
    assert changed.exact and not resumed.exact
    assert covey.verify(changed.dir)


def test_a_schedule_of_a_compiled_setting_ends_the_compiling(steered, monkeypatch, capsys):
    compiles = []
    monkeypatch.setattr(graphs, "compile_graph", lambda module, *_: compiles.append(module) or module)
    monkeypatch.setattr(compiled, "MAX_CHANGES", 2)

    def schedule(run):
        for report in run:
            run.change_settings(entropy_weight=1 / report.steps)

    result, _ = steered(schedule, **FULL["ppo"] | {"compile": True, "steps": 600})
    assert len(compiles) == 3
    assert capsys.readouterr().err.count("settings keep changing") == 1
    assert result.exact


def test_mistakes_are_refused_by_name_and_change_nothing(steered):
    mistakes = {
        "hidden cannot change": lambda run: run.change_settings(hidden=[4], clip=0.1),
        "initial_std cannot change": lambda run: run.change_settings(initial_std=2),
        "actors is a setting of the run": lambda run: run.change_settings(actors=3),
        "Did you mean 'learning_rate'": lambda run: run.change_settings(lerning_rate=1),
        "learning_rate = -1 will not do": lambda run: run.change_settings(learning_rate=-1),
        "n_step is not a setting of PPO": lambda run: run.change_settings(n_step=1),
        "no method or attribute 'blo'": lambda run: run.call_envs("blo", 1),
        "no method or attribute 'wnd'": lambda run: run.set_env_attr("wnd", 1),
        "is no method": lambda run: run.call_envs("wind", 1),
        "cannot hold a function": lambda run: run.call_envs("keep", [lambda: 1]),
        "Only covey may call an env's reset": lambda run: run.call_envs("reset"),
    }

    def loop(run):
        for report in run:
            if report.steps == 5 * ROUND:
                for words, mistake in mistakes.items():
                    with pytest.raises(covey.ConfigError, match=words):
                        mistake(run)
                with pytest.raises(KeyError, match="spoilt"):
                    run.call_envs("spoil")
                assert (run.steps, run.call_envs("wind")) == (5 * ROUND, [0] * 4)
        return run

    result, run = steered(loop, checkpoint_every=3 * ROUND)
    assert (result.weights_sha256, result.exact) == (steered(finishing())[0].weights_sha256, True)
    with pytest.raises(covey.CoveyError, match="inside its `with` block"):
        run.call_envs("blow", 1)


def test_what_the_replay_is_built_from_is_refused_and_so_is_another_thread(steered):
    def loop(run):
        with pytest.raises(covey.ConfigError, match=r"^batch_size cannot change"):
            run.change_settings(batch_size=8, epsilon_end=0.3)
        with pytest.raises(covey.ConfigError, match="polyak_rate has no effect"):
            run.change_settings(polyak_rate=0.5)
        with ThreadPoolExecutor(1) as thread, pytest.raises(covey.CoveyError, match="Only the loop"):
            thread.submit(run.call_envs, "gravity").result(60)

    steered(loop, **FULL["dqn"])


@pytest.mark.parametrize(
    ("env", "call"),
    [
        ("CartPole-v1", lambda run, n: run.set_env_attr("force_mag", 10.0 + n)),
        (f"{__file__}:Lander", lambda run, n: run.call_envs("push", 20.0 * n)),
    ],
    ids=["a native vector", "a simulator"],
)
def test_calls_in_mid_episode_survive_a_resume(steered, env, call):
    def loop(rounds):
        def play(run):
            for number in rounds:
                next(iter(run))
                call(run, number)

        return play

    settings = {"env": env, "preset": "off", "steps": 10_000}
    whole, _ = steered(loop(range(1, 12)), **settings)
    for stop in (2, 9):
        stopped, _ = steered(loop(range(1, stop)), **settings)
        resumed, _ = steered(loop(range(stop, 12)), **settings, dir=stopped.dir, resume=True)
        assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


class Lander(gym.Wrapper):
    """Box2D's state cannot be saved, so only a replay with the calls in it brings an episode back."""

    def __init__(self):
        super().__init__(gym.make("LunarLander-v3"))

    def push(self, force):
        self.unwrapped.gravity *= 0.99  # For the episodes to come.
        self.unwrapped.lander.ApplyForceToCenter((force, 0.0), True)


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_each_env_of_a_gymnasium_vector_is_called(steered, kind):
    def loop(run):
        assert run.call_envs("blow", 0.5) == [0.5] * 4
        run.set_env_attr("wind", 2.0)
        with pytest.raises(covey.ConfigError, match="no method or attribute"):
            run.call_envs("blo", 1)
        next(iter(run))

    def env(num_envs):
        return gym.wrappers.vector.RecordEpisodeStatistics(vector_of(kind)(num_envs))

    stopped, _ = steered(loop, env=env)
    assert steered(lambda run: run.call_envs("wind"), env=env, dir=stopped.dir, resume=True)[1] == [2.0] * 4


def test_envs_that_are_rebuilt_or_added_get_the_calls_and_those_of_evaluation_do_not(steered, tmp_path):
    class Crashing(Windy):
        def step(self, action):
            if (tmp_path / "crash").exists():
                (tmp_path / "crash").unlink()
                raise OSError("the simulator is gone")
            return super().step(action)

    def loop(run):
        run.call_envs("blow", 500.0)
        run.call_envs("blow", 500.0)
        (tmp_path / "crash").touch()
        next(iter(run))
        return run.call_envs("wind")

    def more(run):
        winds = run.call_envs("wind")
        list(run)
        return winds

    stopped, winds = steered(loop, env=Crashing)
    assert (stopped.env_errors, winds) == (1, [1000] * 4)
    result, winds = steered(more, env=Crashing, dir=stopped.dir, resume=True, actors=3, eval_every=10**6)
    assert winds == [1000] * 6
    assert result.summary["charts/episodic_return"].last.value < -1e5
    assert result.summary["eval/episodic_return"].last.value > -1e3


def kill(run, role):
    workers = status_once(run.dir, lambda status: status["workers"])["workers"]
    os.kill(next(worker["pid"] for worker in workers if worker["role"] == role), signal.SIGKILL)


class Killing:
    """A run whose workers are killed as its loop gets the reports of some rounds."""

    def __init__(self, run, victims, before=lambda: None):
        self._run, self._victims, self._before = run, victims, before

    def __getattr__(self, name):
        return getattr(self._run, name)

    def __iter__(self):
        for number, report in enumerate(self._run):
            if number in self._victims:
                self._before()
                kill(self._run, self._victims[number])
            yield report


@pytest.mark.slow
def test_the_curriculum_has_the_same_bits_on_ray_with_a_killed_worker(fresh, shared_ray):
    settings = curriculum.SETTINGS | {"steps": 6_000, "checkpoint_every": 5_000, "seed": 1}
    env = f"{ROOT}/examples/curriculum.py:Lock"
    with covey.start("ppo", env, **fresh(**settings)) as whole:
        curriculum.teach(whole)
    with covey.start("ppo", env, **fresh(**settings, inline=False)) as run:
        levels = []
        curriculum.teach(Killing(run, {18: "actor"}, lambda: levels.extend(run.call_envs("level"))))
    assert (run.result.weights_sha256, run.result.exact) == (whole.result.weights_sha256, True)
    assert run.result.recoveries == 1
    assert min(levels) > 1
    assert covey.verify(run.dir, inline=True, from_step=0)


@pytest.mark.slow
def test_the_curriculum_beats_the_hard_task_alone(train, fresh):
    settings = curriculum.SETTINGS | {"eval_every": 10**6, "seed": 1}
    with covey.start("ppo", curriculum.Lock, **fresh(**settings)) as run:
        curriculum.teach(run)
    results = (train("ppo", curriculum.Lock, **settings), run.result)
    assert [result.summary["eval/episodic_return"].last.value for result in results] == [0, 1]


@pytest.mark.slow
def test_under_async_replacements_and_rollbacks_keep_the_changes(steered, shared_ray):
    def loop(run):
        run.call_envs("blow", 0.5)
        run.change_settings(learning_rate=0.01, clip=0.05)
        for report in Killing(run, {3: "actor", 40: "learner"}):
            if report.steps > 30 * ROUND and run.call_envs("wind") != [0.5] * 4:
                pytest.fail(f"An env has lost its wind at step {report.steps}.")

    settings = {"inline": False, "schedule": "async", "steps": 60 * ROUND, "anneal_rate_to": 1}
    result, _ = steered(loop, env=f"{__file__}:Windy", **settings)
    assert (result.state, result.recoveries) == ("finished", 2)
    assert result.summary["charts/learning_rate"].last.value == pytest.approx(0.01)
    assert result.summary["charts/clip_range"].last.value == pytest.approx(0.05)
