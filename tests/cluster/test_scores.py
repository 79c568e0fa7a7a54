"""A score that covey shows is an honest estimate of the policy that it hands over."""

import hashlib
import json
import os
import statistics
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import covey
from covey.cluster.workers.evaluator import EvaluatorWorker
from covey.common.state import read_tensors, write_tensors
from covey.serve import Inferer, NoiseInjector
from tests.envs import Counter
from tests.helpers import FULL_PPO, series, stopped_at

HERE = "tests.cluster.test_scores"
RETURN, CUT = "eval/episodic_return", "eval/cut_return"
TINY = {"algorithm": "ppo", "envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8]}
ROUND = 32
FLAGS = "--envs-per-actor 2 --rollout-steps 16 --epochs 1 --inline --no-tensorboard"


class Coin(Counter):
    """Pays for guessing a coin that it does not show, or with `chance` whatever is guessed."""

    def __init__(self, chance=None):
        super().__init__(length=1, constant=True)
        self.chance = chance

    def step(self, action):
        observation, _, *rest = super().step(action)
        draw = self.np_random.random()
        return (
            observation,
            float((draw < 0.5) == action if self.chance is None else draw < self.chance),
            *rest,
        )


class Lottery(Counter):
    """Each amount is another ticket, and half of them win."""

    def __init__(self):
        super().__init__(length=1, constant=True, offset=1.0)
        self.action_space = spaces.Box(-10, 10, (1,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return (
            observation,
            float(hashlib.sha256(action.tobytes() + self.np_random.bytes(4)).digest()[0] % 2),
            *rest,
        )


class Corridor(gym.Env):
    """Sutton and Barto, example 13.1. The best policy goes right 59% of the time, and earns -11.7."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.count = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.place = max(0, self.place + (1 if action != (self.place == 1) else -1))
        self.count += 1
        return np.ones(1, np.float32), -1.0, self.place == 3, self.count == 200, {}


class Long(Counter):
    def __init__(self, length=35_040):
        super().__init__(length, constant=True)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -1.0, *rest


class Breaks(Counter):
    """In evaluation it raises, or ends its process, while the file `switch` exists."""

    def __init__(self, evaluation, switch, crashes=False):
        super().__init__()
        self.switch, self.crashes = Path(switch) if evaluation else None, crashes

    def step(self, action):
        if self.switch and self.switch.exists():
            if self.crashes:
                os._exit(1)
            raise RuntimeError("no licence")
        return super().step(action)


@pytest.fixture
def requests(monkeypatch):
    """What inline evaluators have been asked to play."""
    asked, evaluate = [], EvaluatorWorker.evaluate

    def noting(worker, weights, request, *shares):
        asked.append(request)
        return evaluate(worker, weights, request, *shares)

    monkeypatch.setattr(EvaluatorWorker, "evaluate", noting)
    return asked


@pytest.fixture
def short_limits(monkeypatch):
    """Evaluation waits 300 steps at first, and 10,000 at most."""
    for module in ("covey.actors.evaluation", "covey.cluster.schedules.judging"):
        monkeypatch.setattr(f"{module}.FIRST_LIMIT", 300)
        monkeypatch.setattr(f"{module}.LAST_LIMIT", 10_000)


@pytest.mark.parametrize("seed", range(3))
def test_nobody_reaches_a_return_that_takes_guessing_a_hidden_coin(train, seed):
    result = train(env=Coin, **TINY, steps=50 * ROUND, eval_every=ROUND, stop_at_return=0.7, seed=seed)
    assert (result.reason, result.steps) == ("the budget is spent", 50 * ROUND)
    assert result.best_return < 0.7


def test_the_best_return_is_free_of_the_luck_that_chose_the_policy(train):
    runs = [train(env=Lottery, **TINY, steps=12 * ROUND, eval_every=ROUND, seed=seed) for seed in range(8)]
    assert statistics.mean(run.summary[RETURN].highest.value for run in runs) > 0.7
    assert statistics.mean(run.best_return for run in runs) == pytest.approx(0.5, abs=0.12)
    assert covey.status(runs[0].dir)["best_return"] == runs[0].best_return


def test_a_policy_that_passes_is_reported_with_its_fresh_episodes(train, requests):
    settings = {"steps": 50 * ROUND, "eval_every": ROUND, "eval_episodes": 1, "stop_at_return": 0.6}
    result = train(env=Coin, env_args={"chance": 0.85}, **TINY, **settings)
    status = covey.status(result.dir)
    assert sum(one.episodes for one in requests if one.stream[:2] == ("pass", result.best_steps)) >= 30
    assert 0.7 < result.best_return < 1 and f"scored {result.best_return:g} on fresh" in result.reason
    assert (status["eval_steps"], status["eval_return"]) == (result.policy.steps, result.best_return)
    assert covey.compare(result.dir).groups[0].score == result.best_return


def test_an_ordinary_run_plays_few_more_episodes(train, requests):
    train("ppo", "CartPole-v1", steps=20_000, eval_every=2_000)
    assert sum(one.stream == () and not one.stochastic for one in requests) == 10
    assert sum(one.episodes for one in requests) <= 160


def outcome(result):
    status, best = covey.status(result.dir), covey.load_policy(result.dir, "best")
    scores = {name: value for name, value in status.items() if name.startswith(("best_", "eval_"))}
    policies = (result.weights_sha256, result.policy.stochastic, best.weights_sha256, best.stochastic)
    return result.steps, result.reason, policies, scores, series(result.dir, RETURN)


JUDGED = {
    "passing": TINY
    | {
        "env": Coin,
        "env_args": {"chance": 0.8},
        "stop_at_return": 0.62,
        "eval_episodes": 2,
        "steps": 40 * ROUND,
    },
    "sampling": TINY | {"env": Corridor, "steps": 10 * ROUND, "memory": "gru"},
}


@pytest.mark.parametrize("name", JUDGED)
def test_judging_goes_the_same_way_wherever_a_run_is_stopped(fresh, name):
    settings = JUDGED[name] | {"eval_every": 2 * ROUND, "eval_lag": 1}
    whole = covey.train(**fresh(**settings))
    assert whole.policy.stochastic or "fresh episodes" in whole.reason
    result = stopped_at(ROUND, **fresh(**settings))
    while result.state == "stopped":  # After every round.
        result = stopped_at(result.steps + 1, dir=result.dir, resume=True)
    assert outcome(result) == outcome(whole)


@pytest.mark.parametrize("name", JUDGED)
def test_rollbacks_to_the_clocks_checkpoints_change_no_verdict_and_not_when_it_comes(fresh, name):
    def judged(rolls_back, **more):
        seen = []
        with covey.start(**fresh(**JUDGED[name], eval_every=2 * ROUND, eval_lag=1, **more)) as run:
            for report in run:
                seen.append(report.metrics.get(RETURN))
                if rolls_back:
                    with pytest.raises(Exception, match="argument"):  # A change that raises is rolled back.
                        run.call_envs("get_wrapper_attr", 1, 2, 3)
        return seen, outcome(run.result)

    assert judged(True, checkpoint_seconds=1e-9) == judged(False)


@pytest.mark.slow
@pytest.mark.parametrize("name", JUDGED)
def test_judging_goes_the_same_way_on_ray_with_several_evaluators(shared_ray, train, name):
    settings = JUDGED[name] | {
        "eval_every": 2 * ROUND,
        "eval_lag": 1,
        "envs_per_actor": 4,
        "rollout_steps": 8,
    }
    result = train(**settings, inline=False, processes=4, actor_cpus=0)
    assert "2 evaluators" in Path(result.dir, "experiment.log").read_text()
    assert outcome(result) == outcome(train(**settings))


@pytest.mark.slow
def test_under_async_a_policy_that_samples_passes(shared_ray, train):
    settings = {"steps": 10**5, "eval_every": 4 * ROUND, "stop_at_return": -25}
    result = train(env=Corridor, **TINY, **settings, schedule="async", inline=False)
    assert "fresh episodes" in result.reason and result.policy.stochastic and result.best_return > -25


@pytest.mark.parametrize("seed", range(3))
def test_a_policy_that_is_better_when_it_samples_is_scored_so(train, seed):
    result = train("ppo", Corridor, steps=4_096, eval_every=1_024, seed=seed)
    assert all(score > -30 for _, score in series(result.dir, RETURN)) and result.best_return > -30
    for checkpoint in ("last", "best"):
        policy = covey.load_policy(result.dir, checkpoint)
        assert covey.evaluate(policy, episodes=300).mean_return == pytest.approx(-11.7, abs=2)
    assert covey.evaluate(result.dir, stochastic=False).mean_return == -200


def test_whatever_plays_such_a_policy_samples_unless_told_otherwise(command):
    said = command(f"train ppo {HERE}:Corridor {FLAGS} --steps 256 --dir a")[1]
    assert "better when it samples" in said
    assert "sampled episodes" in command("eval a")[1]
    assert "Mean return -200.00" in command("eval a --no-stochastic")[1]
    assert covey.record("a", "a.parquet", episodes=10).mean_return > -50
    policy, seen = covey.load_policy("a"), np.ones((60, 1), np.float32)
    for told, actions in (({}, 2), ({"greedy": True}, 1)):
        assert len({policy.act(one, **told) for one in seen}) == actions
        assert len({policy.player().act(one, **told) for one in seen}) == actions
        assert len({*policy.act_batch(seen, **told)}) == actions
        assert len({*policy.player(60).act(seen, **told)}) == actions

    def served(inferer):
        answers = inferer.infer({agent: {"observation": one} for agent, one in enumerate(seen)})
        return len({int(answer["action"]) for answer in answers.values()})

    for line in ("a.onnx", "a.safetensors", "greedy.safetensors --no-stochastic"):
        assert command(f"export a {line}")[0] == 0
    for model in ("a", "a.safetensors", "a.onnx"):
        assert (
            served(Inferer(model)) == served(NoiseInjector(Inferer(model, stochastic=True), "epsilon")) == 2
        )
        assert served(Inferer(model, stochastic=False)) == 1
    inferer = Inferer("greedy.safetensors")
    assert served(inferer) == 1
    inferer.swap("a.onnx")
    assert served(inferer) == 2


@pytest.mark.slow
def test_dqn_that_is_stuck_without_exploring_explores_also_when_exported(train, tmp_path):
    result = train("dqn", Corridor, steps=600, warmup_steps=200, eval_every=600, hidden=[8])
    assert result.policy.stochastic and result.best_return > -150
    covey.export(result.dir, tmp_path / "a.onnx")
    answers = Inferer(tmp_path / "a.onnx").infer({agent: {"observation": [1.0]} for agent in range(4_000)})
    share = np.mean(
        [answer["action"] != result.policy.act([1.0], greedy=True) for answer in answers.values()]
    )
    assert share == pytest.approx(0.025, abs=0.008)


def test_a_stored_policy_whose_evaluations_were_sampled_still_acts_greedily(train, tmp_path):
    result = train(env=Corridor, **TINY, steps=ROUND, eval_stochastic=True)
    weights, fields = read_tensors(Path(result.policy_path).read_bytes(), "a test")
    del fields["stochastic"]
    (tmp_path / "old.safetensors").write_bytes(write_tensors(weights, fields | {"format": 1}))
    old, seen = covey.load_policy(tmp_path / "old.safetensors"), np.ones((60, 1), np.float32)
    assert (len({*old.act_batch(seen)}), len({*result.policy.act_batch(seen)})) == (1, 2)
    assert covey.evaluate(old).mean_return > -50


@pytest.mark.slow
def test_rllib_follows_a_policy_that_samples(train):
    module = covey.to_rllib(train(env=Corridor, **TINY, steps=ROUND, eval_every=ROUND).policy)
    assert len(module.forward_inference({"obs": torch.ones(60, 1)})["actions"].unique()) == 2


def test_the_loop_is_handed_a_policy_that_samples_too(fresh):
    with covey.start(
        **fresh(env=Corridor, **TINY, steps=20 * ROUND, eval_every=4 * ROUND, eval_lag=0)
    ) as run:
        next(report for report in run if RETURN in report.metrics)
        assert run.policy.stochastic


@pytest.mark.parametrize(("env", "settings"), [(Coin, {}), (Corridor, {"eval_stochastic": False})])
def test_a_policy_stays_greedy_if_sampling_is_no_better_or_is_forbidden(train, env, settings):
    result = train(env=env, **TINY, steps=4 * ROUND, eval_every=ROUND, **settings)
    assert not result.policy.stochastic and not covey.load_policy(result.dir, "best").stochastic


def long_episodes_have_their_true_return(command, length, flags=""):
    assert (
        command(f"train ppo {HERE}:Long --env-arg length={length} {FLAGS} --steps 64 {flags} --dir a")[0] == 0
    )
    status = covey.status("a")
    assert status["eval_return"] == status["best_return"] == covey.compare("a").groups[0].score == -length
    assert json.loads(command("eval a --episodes 2 --json")[1])["mean_return"] == -length


@pytest.mark.slow
def test_episodes_of_35_040_steps_have_their_true_return(command):
    long_episodes_have_their_true_return(command, 35_040, "--eval-episodes 2")


def test_episodes_that_outlast_the_first_limit_have_their_true_return(command, short_limits, requests):
    long_episodes_have_their_true_return(command, 350, "--eval-every 32")
    assert [score for _, score in series("a", RETURN)] == [-350, -350]
    assert sum(one.episodes == 1 for one in requests) == 1


@pytest.mark.parametrize("flags", ["", "--eval-max-steps 300"])
def test_an_endless_episode_is_cut_and_is_nowhere_a_score(command, short_limits, requests, flags):
    flags += " --steps 128 --eval-every 32 --stop-at-return -1e6"
    code, said = command(f"train ppo {HERE}:Long --env-arg length=0 {FLAGS} {flags} --dir runs/a")
    assert code == 0 and "budget is spent" in said and "-300 in evaluation, which was cut short" in said
    assert sum(one.max_steps > 300 for one in requests) == ("max-steps" not in flags)
    status = covey.status("runs/a")
    assert status["eval_cut_return"] == status["best_cut_return"] == -300
    assert not status.keys() & {"eval_return", "best_return"} and not series("runs/a", RETURN)
    assert command("status runs/a")[1].count("cut short") == 2
    assert "-300" not in command("status runs")[1] + command("compare runs")[1]
    assert "No score" in command("eval runs/a --episodes 2")[1]
    printed = json.loads(command("eval runs/a --episodes 2 --max-steps 7 --json")[1])
    assert (printed["mean_return"], printed["cut_return"], printed["capped"]) == (None, -7, 2)


def test_compare_does_not_take_an_earlier_score_for_a_last_policy_that_has_none(train):
    folder = train(env=Long, env_args={"length": 50}, **TINY, steps=ROUND, eval_every=ROUND).dir
    covey.resume(folder, steps=2 * ROUND, eval_max_steps=20)
    (group,) = covey.compare(folder).groups
    assert (group.score, group.left_out) == (None, {folder: "episodes cut short"})


def until_it_fails(settings, switch, at):
    with (
        pytest.raises(covey.TrainingError, match="not be evaluated") as failure,
        covey.start(**settings) as run,
    ):
        for report in run:
            if report.steps >= at:
                switch.touch()
    return run.result, str(failure.value)


def test_a_run_whose_evaluations_fail_is_no_success_and_loses_nothing(fresh, command, tmp_path):
    switch = tmp_path / "switch"
    settings = {"algorithm": "ppo", "env": Breaks, "env_args": {"switch": str(switch)}, "epochs": 1}
    settings |= {"steps": 4_096, "eval_every": 1_024}
    whole = covey.train(**fresh(**settings))
    result, said = until_it_fails(fresh(**settings), switch, at=2_048)
    assert "RuntimeError: no licence" in said and "that of step 2,048" in said
    assert (result.state, result.steps, result.weights_sha256) == ("failed", 4_096, whole.weights_sha256)
    status = covey.status(result.dir)
    assert (status["state"], status["eval_steps"], status["checkpoints"][-1]) == ("failed", 2_048, 4_096)
    assert "3.00 at step 2,048" in command(f"status {result.dir}")[1]
    assert command(f"resume {result.dir}")[0] == 1

    switch.unlink()
    resumed = covey.resume(result.dir)
    assert (resumed.state, resumed.exact, resumed.weights_sha256) == ("finished", True, whole.weights_sha256)
    assert covey.status(result.dir)["eval_steps"] == 4_096 and "evaluations failed" in resumed.reason


class RaisesNowAndThen(Counter):
    """In every 25th episode of the evaluations."""

    def __init__(self, evaluation, tally):
        super().__init__()
        self.tally = Path(tally) if evaluation else None

    def reset(self, *, seed=None, options=None):
        if self.tally and seed:  # The probe's seed is 0.
            self.tally.write_text(self.tally.read_text() + ".")
            if self.tally.stat().st_size % 25 == 0:
                raise KeyError("no shelf")
        return super().reset(seed=seed, options=options)


def test_an_error_that_recurs_only_in_evaluation_fails_the_run(fresh, tmp_path):
    (tally := tmp_path / "tally").touch()
    settings = {"algorithm": "ppo", "env": RaisesNowAndThen, "env_args": {"tally": str(tally)}, "epochs": 1}
    settings |= {"steps": 512, "envs_per_actor": 2, "rollout_steps": 32, "eval_every": 64}
    with pytest.raises(covey.EnvError, match=r"(?s)the same error in \d of \d+ episodes.*no shelf"):
        covey.train(**(failing := fresh(**settings)))
    status = covey.status(failing["dir"])
    assert (status["state"], status["checkpoints"][-1], status["eval_steps"]) == ("failed", 512, 512)
    assert covey.train(**fresh(**settings, max_env_error_rate=0.1)).state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["lockstep", "async"])
def test_a_run_whose_evaluator_is_lost_for_good_is_no_success(shared_ray, fresh, tmp_path, schedule):
    switch = tmp_path / "switch"
    settings = {**TINY, "env": Breaks, "env_args": {"switch": str(switch), "crashes": True}}
    settings |= {"steps": 20 * ROUND, "eval_every": 4 * ROUND, "inline": False, "schedule": schedule}
    result, said = until_it_fails(fresh(**settings), switch, at=6 * ROUND)
    assert "evaluator was lost" in said and result.state == "failed"
    assert result.policy.steps == result.steps >= 20 * ROUND


def test_a_resume_at_the_end_of_the_budget_still_evaluates(fresh):
    settings = fresh(**FULL_PPO, steps=200, eval_every=10**6)
    with pytest.raises(KeyboardInterrupt), covey.start(**settings) as run:
        for report in run:
            if report.steps >= 200:
                run.save()
                raise KeyboardInterrupt
    result = covey.resume(settings["dir"])
    assert covey.status(result.dir)["eval_steps"] == result.best_steps == result.steps
