"""Each switch gives one hash inline, on Ray and through kills."""

import functools
import os
import signal

import pytest

import covey
from tests.cluster.test_on_ray import workers_of
from tests.helpers import FULL_DQN, finish, flags, launch, series, status_once
from tests.robots.simulators import BITS, DRONES, Hidden, Lab
from tests.robots.test_demos import marked

SLOW = pytest.mark.slow
SAC = {"algorithm": "sac", "hidden": [16], "warmup_steps": 200, "batch_size": 32, "samples_per_insert": 2}
PPO = {"algorithm": "ppo", "rollout_steps": 16, "envs_per_actor": 8, "epochs": 2}
GRU = {"memory": "gru", "memory_size": 8}
ACTOR, SHARD, LEARNER = ("actor", 0), ("shard", 0), ("learner", 0)
SWITCHES = {
    "her": (FULL_DQN | {"env": BITS, "her": True, "normalize_observations": False}, [SHARD, LEARNER]),
    "demos": (FULL_DQN | {"demos": [marked()], "learners": 2}, [LEARNER, SHARD]),
    "critic-only ppo": (PPO | GRU | {"env": Hidden, "critic_only": "secret"}, [ACTOR, LEARNER]),
    "critic-only sac": (SAC | {"env": Hidden, "critic_only": "secret"}, [LEARNER, SHARD]),
    "gymnax": (PPO | {"env": "gymnax:CartPole-v1"}, [ACTOR, ACTOR]),
    "tensors": (PPO | GRU | {"env": DRONES, "single_instance": False, "actors": 2}, [ACTOR, LEARNER]),
    "one simulator": (PPO | {"env": DRONES, "eval_every": 500}, [LEARNER, LEARNER]),
    "one goal env": ({"algorithm": "dqn", "env": BITS, "her": True, "single_instance": True}, [LEARNER]),
}


@pytest.mark.parametrize(
    "name",
    [name if name in ("her", "one simulator") else pytest.param(name, marks=SLOW) for name in SWITCHES],
)
def test_one_hash(shared_ray, train, fresh, name):
    settings, victims = SWITCHES[name]
    settings = settings | {"steps": 2_500, "checkpoint_every": 600}
    plan = list(zip((300, 1_500), victims, strict=False))
    with covey.start(**fresh(**settings, inline=False)) as run:
        for report in run:
            if plan and report.steps >= plan[0][0]:
                status_once(run.dir, lambda status: status["recoveries"] == len(victims) - len(plan))
                os.kill(workers_of(run.dir)[plan.pop(0)[1]], signal.SIGKILL)
    whole = train(**settings)
    assert (run.result.weights_sha256, run.result.exact) == (whole.weights_sha256, True)
    assert run.result.recoveries == len(victims)
    assert series(run.dir, "eval/episodic_return") == series(whole.dir, "eval/episodic_return")


def test_a_lost_learner_does_not_cost_the_simulator(shared_ray, fresh):
    events = []
    with covey.start(
        "ppo", functools.partial(Lab, log=events.append), **fresh(steps=4_096, inline=False)
    ) as run:
        for report in run:
            if report.steps == 2_048:
                os.kill(workers_of(run.dir)[LEARNER], signal.SIGKILL)
    assert run.result.recoveries == events.count("built") == events.count("closed") == 1


@SLOW
def test_a_killed_driver_resumes_its_simulator(train, tmp_path):
    settings = {"algorithm": "ppo", "env": DRONES, "steps": 60_000, "checkpoint_every": 5_000}
    process = launch(
        "-m", "covey", "train", *flags(settings), "--inline", "--dir", folder := tmp_path / "run"
    )
    status_once(folder, lambda status: status["checkpoints"])
    process.kill()
    finish(process)
    assert covey.status(folder)["steps"] < 60_000
    result = covey.resume(folder, progress=False)
    assert (result.weights_sha256, result.exact) == (train(**settings).weights_sha256, True)


@SLOW
def test_hindsight_and_demos_under_async(shared_ray, train, tmp_path):
    covey.record(train("dqn", BITS, steps=1).policy, demos := tmp_path / "demos.parquet", episodes=3)
    settings = {"her": True, "demos": demos, "actors": 2, "shards": 2, "steps": 3_000}
    assert train("dqn", BITS, schedule="async", inline=False, **settings).updates > 100
