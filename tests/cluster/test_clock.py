"""Checkpoints that fall due by the clock."""

import json
from pathlib import Path

import pytest

import covey
from covey.extend import Observer
from tests.envs import Counter
from tests.helpers import FULL, series

EVERY_ROUND = 1e-9
ROUND = 128
RUNS = {name: settings | {"native_envs": False} for name, settings in FULL.items()}
JUDGED = {"steps": 12 * ROUND, "eval_every": 2 * ROUND, "eval_lag": 1, "eval_episodes": 2}


class Saves(Observer):
    def __init__(self):
        self.steps = []

    def on_checkpoint(self, steps):
        self.steps.append(steps)


class Slow(Counter):
    """Each step takes ten seconds of a clock of its own."""

    now = 0.0

    def step(self, action):
        Slow.now += 10
        return super().step(action)


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, [56, 112, 168, 200]), ({"checkpoint_seconds": 0}, [200])]
)
def test_a_slow_simulator_has_at_most_ten_minutes_at_risk(train, monkeypatch, settings, expected):
    monkeypatch.setattr("covey.cluster.checkpoints.clock.monotonic", lambda: Slow.now)
    saves = Saves()
    train("ppo", Slow, steps=200, envs_per_actor=1, rollout_steps=8, epochs=1, observers=[saves], **settings)
    assert saves.steps == expected


def regular_checkpoints(folder):
    manifests = (json.loads(path.read_text()) for path in Path(folder).glob("checkpoints/*/manifest.json"))
    return sorted(manifest["steps"] for manifest in manifests if not manifest["by_clock"])


@pytest.mark.parametrize("algorithm", RUNS)
def test_the_clock_changes_no_weight_no_best_policy_and_no_kept_checkpoint(train, algorithm):
    def outcome(**settings):
        folder = train(**RUNS[algorithm], **JUDGED, checkpoint_every=4 * ROUND, **settings).dir
        status, best = covey.status(folder), covey.load_policy(folder, "best")
        kept = regular_checkpoints(folder)
        assert status["exact"] and len(status["checkpoints"]) <= len(kept) + 1
        scores = series(folder, "eval/episodic_return")
        return status["weights_sha256"], status["best_return"], best.weights_sha256, kept, scores

    saves = Saves()
    assert outcome(checkpoint_seconds=EVERY_ROUND, observers=[saves]) == outcome()
    assert sorted(set(saves.steps)) == list(range(ROUND, 13 * ROUND, ROUND))


def test_a_retention_rule_does_not_see_the_clocks_checkpoints(train):
    settings = {**RUNS["ppo"], "steps": 8 * ROUND, "checkpoint_every": 4 * ROUND}
    result = train(**settings, checkpoint_seconds=EVERY_ROUND, retention=lambda checkpoints: checkpoints)
    assert covey.status(result.dir)["checkpoints"] == [4 * ROUND, 7 * ROUND, 8 * ROUND]


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_the_loop_sees_each_metric_in_the_same_round_whatever_the_clock_does(fresh, lag):
    def seen(**settings):
        settings |= {"steps": 12 * ROUND, "checkpoint_every": 6 * ROUND, "lag": lag}
        with covey.start(**fresh(**RUNS["ppo"], **settings)) as run:
            return [report.metrics.get("losses/value_loss") for report in run]

    losses = seen()
    assert seen(checkpoint_seconds=EVERY_ROUND) == losses
    assert losses[lag] is None and losses[lag + 1] > 0


def test_a_resume_from_the_clocks_checkpoint_is_exact(train):
    result = train(**RUNS["dqn"], steps=6 * ROUND, checkpoint_seconds=EVERY_ROUND)
    resumed = covey.resume(result.dir, from_step=5 * ROUND, checkpoint_seconds=0)
    assert resumed.exact and resumed.weights_sha256 == result.weights_sha256


@pytest.mark.slow
def test_on_ray_the_clock_saves_under_either_schedule(shared_ray, train):
    settings = {**RUNS["dqn"], **JUDGED, "actors": 1, "shards": 1, "checkpoint_every": 0}
    hashes = {}
    for schedule in ("lockstep", "async"):
        saves, own = Saves(), {name: value for name, value in settings.items() if name != "eval_lag"}
        result = train(
            **own, schedule=schedule, inline=False, checkpoint_seconds=EVERY_ROUND, observers=[saves]
        )
        assert result.state == "finished" and len(saves.steps) > 10
        hashes[schedule] = result.weights_sha256
    assert hashes["lockstep"] == train(**settings).weights_sha256
