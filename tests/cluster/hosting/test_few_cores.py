"""Which workers get a process on a private Ray, and when."""

import itertools
import os
import signal

import pytest

import covey
from covey.cluster import driver
from covey.cluster.hosting import connect, placement
from tests.helpers import FULL_DQN, FULL_PPO, status_once

ONE_ACTOR = FULL_DQN | {"actors": 1, "steps": 1_500, "checkpoint_every": 400}


def with_cores(monkeypatch, count):
    for module in (connect, placement):
        monkeypatch.setattr(module, "usable_cores", lambda: count)


def pids_of(run):
    workers = status_once(run.dir, lambda status: status["workers"])["workers"]
    return {role: {one["pid"] for one in workers if one["role"] == role} for role in ("actor", "shard")}


def test_shards_without_a_core_live_with_the_actor_and_come_back_with_it(monkeypatch, fresh, train):
    with_cores(monkeypatch, 2)
    with covey.start(**fresh(**ONE_ACTOR, inline=False)) as run:
        pids = pids_of(run)
        for round_, _ in enumerate(run):
            if round_ == 12:
                os.kill(*pids["shard"], signal.SIGKILL)
    assert pids["shard"] == pids["actor"] and (run.result.recoveries, run.result.exact) == (1, True)
    assert run.result.weights_sha256 == train(**ONE_ACTOR).weights_sha256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cores", "more"),
    [(4, {}), (2, {"actors": 2}), (2, {"schedule": "async"}), (2, {"processes": 2, "native_envs": False})],
)
def test_otherwise_each_has_its_own_process(monkeypatch, fresh, cores, more):
    with_cores(monkeypatch, cores)
    with covey.start(**fresh(**ONE_ACTOR | more, inline=False)) as run:
        pids = pids_of(run)
    assert len(pids["shard"] - pids["actor"]) == 2


@pytest.mark.parametrize(
    ("inline", "lead"), [(True, 0), (True, 10**6), pytest.param(False, 0, marks=pytest.mark.slow)]
)
def test_a_distant_evaluation_has_no_evaluator_until_it_is_near(monkeypatch, fresh, train, inline, lead):
    small = {"actors": 1, "envs_per_actor": 1, "rollout_steps": 2, "epochs": 1, "eval_episodes": 2}
    settings = FULL_PPO | small | {"steps": 420, "eval_every": 410}
    expected = train(**settings).best_return
    monkeypatch.setattr(driver, "EVALUATOR_LEAD_SECONDS", lead)
    with covey.start(**fresh(**settings, inline=inline)) as run:
        fleet = run._driver._fleet
        counts = [len(fleet.having("evaluator")), *(len(fleet.having("evaluator")) for _ in run)]
    assert [counts[0], counts[1], counts[-1]] == [0, bool(lead), 1] and run.result.best_return == expected


def test_an_evaluator_that_started_late_is_listed_before_it_has_worked(fresh):
    small = {"actors": 1, "envs_per_actor": 1, "rollout_steps": 2, "epochs": 1}
    with covey.start(**fresh(**FULL_PPO | small, steps=420, eval_every=410)) as run:
        listed = [run._context.status.to_json()["evaluator"] for _ in itertools.islice(run, 100)]
    assert listed[0] is None and listed[-1]["pid"] == os.getpid()
