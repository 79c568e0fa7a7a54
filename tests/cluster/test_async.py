import contextlib
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import covey
from covey.cluster.planning.run_config import RunConfig
from covey.cluster.planning.training import plan
from covey.cluster.schedules.counters import Counters
from covey.cluster.schedules.feeds import RolloutFeed
from covey.cluster.workers import fleet
from covey.cluster.workers.messages import ActorReport
from covey.common.trust import trusting
from covey.extend import NStepAdder
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.replay.spec import MAX_ENVS
from tests.envs import Counter, Faulty
from tests.helpers import FULL_DQN, FULL_PPO, rollouts, series, status_once, stopped_at

SLOW = pytest.mark.slow
ASYNC = {"schedule": "async", "inline": False}


def test_dqn_defaults_to_ape_x_and_ppo_to_a_longer_lag():
    dqn, ppo = (plan({"algorithm": name, "env": Counter, "schedule": "async"}) for name in ("dqn", "ppo"))
    assert (dqn.algorithm.prioritized, dqn.algorithm.epsilon_schedule, ppo.run.lag) == (True, "ladder", 4)
    for experiment in (dqn, ppo):
        assert plan(experiment.stored()).stored() == experiment.stored()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_slack": 2_175}, "would deadlock.*at least 2,176"),  # 8 envs x 16 steps x 16, and 128.
        ({"inline": True}, "inline has no effect with schedule = 'async'"),
        ({"lag": 2}, "lag has no effect"),
        ({"schedule": "lockstep", "sample_slack": 9_000}, "sample_slack has no effect"),
        ({"algorithm": "ppo", "sample_slack": 9_000}, "sample_slack has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(covey.ConfigError, match=message):
        plan({"algorithm": "dqn", "env": Counter, "schedule": "async", **settings})


@pytest.mark.parametrize("n", [1, 3])
def test_an_actors_first_priorities_are_the_n_step_errors(n):
    settings = covey.DQN(hidden=[8], gamma=0.9)
    collected, spaces = rollouts("CartPole-v1", [2, 30, 1, 17], count=3)
    policy, adder = settings.policy(spaces), NStepAdder(np.arange(3), n, 0.9)
    shard = Shard(ShardSpec(1_000, 3, seed=0, priority_exponent=1.0))
    for rollout in collected:
        rollout.extras.update(settings.appraise(policy, rollout))
        shard.add(0, adder.add(rollout))
    sample = shard.sample(1, 500)
    values, next_values = (
        policy.action_values(covey.extend.to_tensors({"observation": seen["observation"][0]}))
        .detach()
        .numpy()
        for seen in (sample.inputs, sample.next_inputs)
    )
    items = {name: column[0] for name, column in sample.items.items()}
    errors = (
        items["reward"] + items["discount"] * next_values.max(1) - values[np.arange(500), items["action"]]
    )
    assert 0 in items["discount"]
    assert sample.probabilities[0] * sample.mass == pytest.approx(np.abs(errors), abs=1e-5)


def test_a_slow_actors_frames_outlive_its_items_and_a_dead_actors_do_not():
    collected, _ = rollouts(Counter, [4] * 20, count=1)
    slow, fast, successor = (NStepAdder(np.array([stream]), 3, 0.9) for stream in (0, 1, MAX_ENVS))
    shard = Shard(ShardSpec(10, 2, seed=0))
    shard.add(0, slow.add(collected[0]))
    for rollout in collected[:10]:
        shard.add(1, fast.add(rollout))
    shard.add(0, slow.add(collected[1]))
    sample = shard.sample(1, 200)
    assert (sample.next_inputs["observation"] > sample.inputs["observation"]).all()
    for rollout in collected[10:]:
        shard.add(0, successor.add(rollout))
    assert set(shard.frames.rings) == {1, MAX_ENVS}


def test_frames_of_ended_streams_give_their_memory_back_as_their_items_go():
    collected, _ = rollouts(Counter, [50] * 60, count=1)
    shard, held = Shard(ShardSpec(1_000, 1, seed=0)), []
    for stream, part in ((0, collected[:30]), (MAX_ENVS, collected[30:])):
        adder = NStepAdder(np.array([stream]), 3, 0.9)
        for rollout in part:
            shard.add(0, adder.add(rollout))
            held.append(sum(ring.size for ring in shard.frames.rings.values()))
            shard.sample(1, 100)
    assert max(held) < 1.25 * held[29]


def test_defaults_follow_a_resume_that_changes_the_schedule_or_the_fleet():
    def resumed(algorithm, before, now):
        with trusting(True):
            return plan(now, plan({"algorithm": algorithm, "env": Counter, **before}).stored()).run

    assert resumed("ppo", {}, {"schedule": "async"}).lag == 4
    assert resumed("ppo", {"schedule": "async"}, {"schedule": "lockstep"}).lag == 1
    assert resumed("ppo", {"schedule": "async", "lag": 2}, {"schedule": "async"}).lag == 2
    assert resumed("dqn", {"lag": 0}, {"schedule": "async"}).schedule == "async"
    assert resumed("dqn", {"schedule": "async"}, {"envs_per_actor": 64}).sample_slack is None


def test_rollouts_older_than_the_lag_are_dropped_and_counted():
    counters, tally, batches = Counters(), {}, []
    feed = RolloutFeed(RunConfig(schedule="async", actors=2, lag=2), counters, tally)
    for version in (2, 3, 5):
        feed.prepare(None)(ActorReport(10, 0, 0, {}, {}, {}, {}), f"of {version}", version)
    assert feed.has_batch(5)
    feed.fetch_batch(5, batches.append)
    assert (batches[0].data, counters.stale_transitions) == (["of 3", "of 5"], 10)
    assert tally == {"charts/policy_lag": (2, 2)}
    assert not feed.has_batch(5)


def pids_of(folder):
    status = status_once(folder, lambda status: status["workers"])
    workers = [*status["workers"], *filter(None, [status["evaluator"]])]
    return {(worker["role"], worker["index"]): worker["pid"] for worker in workers}


@pytest.mark.parametrize(
    ("settings", "victims"),
    [
        pytest.param(FULL_DQN, [("shard", 1), ("actor", 0)], id="dqn"),
        pytest.param(FULL_DQN | {"shards": 1}, [("shard", 0), ("evaluator", 0)], id="one shard", marks=SLOW),
        pytest.param(FULL_PPO, [("actor", 1)], id="ppo", marks=SLOW),
    ],
)
def test_the_dead_are_replaced_while_the_rest_go_on_and_the_run_resumes(shared_ray, fresh, settings, victims):
    more = {
        "steps": 10**7,
        "compile": False,
        "checkpoint_every": 1_000,
        "eval_every": 1_000,
        "eval_episodes": 1,
        "log_every": 1,
    }
    seen, deadline = [], time.monotonic() + 300
    with covey.start(**fresh(**settings, **ASYNC, **more)) as run:
        before, reports = pids_of(run.dir), iter(run)
        for victim in victims:
            seen += [next(reports).steps for _ in range(20)]
            os.kill(before[victim], signal.SIGKILL)
            while pids_of(run.dir).get(victim, before[victim]) == before[victim]:
                seen.append(next(reports).steps)
                assert time.monotonic() < deadline
        seen += [next(reports).steps for _ in range(40)]
        after = pids_of(run.dir)
    status = covey.status(run.dir)
    assert {key for key in before if before[key] != after[key]} == set(victims)
    assert seen == sorted(seen) and "Rolling back" not in Path(run.dir, "experiment.log").read_text()
    assert (status["recoveries"], status["exact"]) == (len(victims), False)
    assert status["lost_transitions"] == series(run.dir, "charts/lost_transitions")[-1][1] >= 64
    resumed = covey.resume(run.dir, steps=status["steps"] + 2_000, eval_every=0)
    assert resumed.state == "finished" and resumed.updates > status["updates"]
    assert covey.status(run.dir)["lost_transitions"] == status["lost_transitions"]
    if settings["algorithm"] == "dqn":
        fills = [fill for steps, fill in series(run.dir, "replay/fill") if steps > status["steps"]]
        assert fills[0] > 0.5


@SLOW
def test_a_shard_that_dies_at_the_stop_does_not_cost_the_last_checkpoint(shared_ray, fresh):
    with covey.start(**fresh(**FULL_DQN, **ASYNC, checkpoint_every=0)) as run:
        steps = next(report.steps for report in run if report.steps > 2_000)
        assert run.policy.steps >= steps  # No draw is under way now, so only the checkpoint can notice.
        os.kill(pids_of(run.dir)["shard", 0], signal.SIGKILL)
    assert covey.status(run.dir)["checkpoints"][0] >= steps


@SLOW
def test_a_dead_learner_rolls_back_and_a_run_can_change_its_schedule(shared_ray, fresh):
    folder = stopped_at(1_000, **fresh(**FULL_DQN, steps=8_000, checkpoint_every=1_000)).dir
    with covey.start(dir=folder, resume=True, **ASYNC) as run:
        next(report for report in run if report.steps > 3_000)
        os.kill(pids_of(folder)["learner", 0], signal.SIGKILL)
        next(report for report in run if report.steps > 6_000)
    assert run.result.recoveries == 1 and "Rolling back" in Path(folder, "experiment.log").read_text()
    assert covey.resume(folder, schedule="lockstep", inline=True).state == "finished"


class Dawdles(gym.Wrapper):
    """Slow in whichever process is the first to step it."""

    def __init__(self, marker):
        super().__init__(gym.make("CartPole-v1"))
        self.marker = Path(marker)

    def step(self, action):
        if not self.marker.is_symlink():
            with contextlib.suppress(FileExistsError):
                self.marker.symlink_to(str(os.getpid()))
        if self.marker.readlink().name == str(os.getpid()):
            time.sleep(600)
        return self.env.step(action)


@pytest.mark.parametrize("settings", [FULL_PPO, pytest.param(FULL_DQN, marks=SLOW)], ids=["ppo", "dqn"])
def test_nobody_waits_for_a_straggler(shared_ray, train, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "SURVIVOR_TIMEOUT", 0.5)
    slow = {"env": Dawdles, "env_args": {"marker": str(tmp_path / "slow")}}
    result = train(**settings | slow, **ASYNC, steps=3_000, checkpoint_every=1_000)
    assert (result.state, result.recoveries) == ("finished", 0) and result.updates > 50


@SLOW
@pytest.mark.parametrize("delay", [0.01, 0], ids=["slow learner", "fast learner"])
def test_the_least_slack_holds_the_ratio_and_does_not_deadlock(shared_ray, train, delay):
    metrics = [covey.Metric("dawdle", "update", lambda update: time.sleep(delay))]
    result = train(**FULL_DQN, **ASYNC, sample_slack=141, steps=6_000, metrics=metrics)
    assert result.updates * 32 / (result.steps - 200) == pytest.approx(1.7, rel=0.05)


@SLOW
def test_an_actor_that_never_delivers_ends_the_run(shared_ray, train):
    with pytest.raises(covey.TrainingError, match="Giving up after 1 replacements of actor 0"):
        train("ppo", Faulty, env_args={"fault": "exit", "at": 3}, **ASYNC, max_recoveries=1)


@SLOW
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_it_learns_cartpole(shared_ray, train, algorithm):
    result = train(
        algorithm, "CartPole-v1", **ASYNC, actors=2, eval_every=2_000, steps=400_000, stop_at_return=475
    )
    assert "scored" in result.reason
