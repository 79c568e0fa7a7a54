"""Real Ray processes and real kills, on a Ray that the caller has started."""

import os
import re
import runpy
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import ray

import covey
from covey.cluster.hosting.ray_runtime import _LogBuffer, _Tee
from covey.cluster.workers import fleet
from covey.cluster.workers.runtime import Host, StaleCall
from tests.envs import Counter, Faulty, HangsOnce
from tests.helpers import (
    FULL,
    FULL_DQN,
    FULL_PPO,
    ROOT,
    WAREHOUSE,
    alive,
    hash_of_a,
    series,
    status_once,
    stopped_at,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("shared_ray")
SLOW = pytest.mark.slow


def workers_of(folder):
    status = status_once(folder, lambda status: len(status["workers"]) >= 2)
    return {(worker["role"], worker["index"]): worker["pid"] for worker in status["workers"]}


@pytest.mark.parametrize("algorithm", ["dqn", pytest.param("ppo", marks=SLOW)])
def test_ray_and_inline_give_the_same_bits_and_another_seed_gives_others(train, fresh, algorithm):
    settings = {**FULL[algorithm], "hidden": [256, 256], "steps": 3_000}
    with covey.start(**fresh(**settings, inline=False)) as run:
        processes = {key: psutil.Process(pid) for key, pid in workers_of(run.dir).items()}
        for _ in run:
            pass
        has_torch = {
            role for (role, _), process in processes.items() if "libtorch" in str(process.memory_maps())
        }
    assert has_torch == {"actor", "learner"}
    assert run.result.weights_sha256 == train(**settings).weights_sha256
    assert run.result.weights_sha256 != train(**settings | {"seed": 2}).weights_sha256
    assert ray.is_initialized()
    wait_until(lambda: not alive(processes.values()))


@pytest.mark.parametrize(
    ("algorithm", "victims"),
    [
        ("dqn", [("shard", 1), ("actor", 0), ("learner", 0)]),
        pytest.param("ppo", [("actor", 1), ("learner", 0)], marks=SLOW),
    ],
)
def test_killed_workers_are_replaced_and_the_bits_are_the_same(train, fresh, algorithm, victims):
    settings = {**FULL[algorithm], "steps": 5_000, "checkpoint_every": 1_000, "log_every": 1}
    # The first dies before there is a checkpoint, and the others while one is being written.
    plan = list(zip((500, 2_000, 4_000), victims, strict=False))
    with covey.start(**fresh(**settings, inline=False)) as run:
        before = workers_of(run.dir)
        for report in run:
            if plan and report.steps >= plan[0][0]:
                os.kill(before[plan.pop(0)[1]], signal.SIGKILL)
            if not plan and report.steps > 4_500:
                status_once(run.dir, lambda status: status["steps"] > 4_500)
                after = workers_of(run.dir)
    whole = train(**settings)
    assert (run.result.weights_sha256, run.result.exact) == (whole.weights_sha256, True)
    assert run.result.recoveries == covey.status(run.dir)["recoveries"] == len(victims)
    assert {key for key in before if before[key] != after[key]} == set(victims)
    steps = [step for step, _ in series(run.dir, "charts/updates")]
    assert steps == sorted(set(steps))
    assert f"Recovery {len(victims)}" in Path(run.dir, "experiment.log").read_text()


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@SLOW
def test_a_run_stopped_on_ray_resumes_inline(train, fresh, algorithm):
    settings = {**FULL[algorithm], "steps": 3_000, "eval_every": 500, "eval_episodes": 2}
    folder = stopped_at(1_600, **fresh(**settings, inline=False)).dir
    result, whole = covey.resume(folder, inline=True), train(**settings)
    assert (result.weights_sha256, result.exact) == (whole.weights_sha256, True)
    assert series(folder, "eval/episodic_return") == series(whole.dir, "eval/episodic_return")


def test_a_round_that_misses_its_deadline_is_played_again(train, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "SURVIVOR_TIMEOUT", 1.0)
    arguments = {"marker": str(tmp_path / "hung"), "at": 100}
    settings = {
        **FULL_PPO,
        "env": HangsOnce,
        "env_args": arguments,
        "actors": 1,
        "steps": 800,
        "checkpoint_every": 200,
    }
    result = train(**settings, inline=False, round_timeout=5)
    assert result.recoveries == 1
    assert result.weights_sha256 == train(**settings).weights_sha256


@pytest.mark.parametrize("fault", ["exit", pytest.param("hang", marks=SLOW)])
def test_recoveries_are_bounded(train, fault):
    with pytest.raises(covey.TrainingError, match=r"Giving up after 1 recoveries.*actor 0.*Faulty"):
        train("ppo", Faulty, env_args={"fault": fault}, inline=False, max_recoveries=1, round_timeout=5)


def test_a_workers_exception_reaches_the_user_as_itself_with_its_traceback(fresh):
    settings = fresh(env_args={"fault": "key error", "at": 3}, inline=False)
    with pytest.raises(KeyError, match="no such shelf") as caught:
        covey.train("dqn", Faulty, **settings)
    assert 'raise KeyError("no such shelf")' in "".join(caught.value.__notes__)
    assert covey.status(settings["dir"])["recoveries"] == 0


@SLOW
def test_so_does_the_text_of_one_that_cannot_be_unpickled(train):
    with pytest.raises(covey.TrainingError, match="SimulatorError: the simulator fell over"):
        train("ppo", Faulty, env_args={"fault": "raise", "at": 3}, inline=False)


@SLOW
def test_an_exception_in_the_learner_is_never_retried(fresh):
    def network(shape):
        import torch

        class Breaks(torch.nn.Linear):
            def forward(self, values):
                return 1 / 0 if self.training else super().forward(values)

        return Breaks(shape[0], 4)

    settings = fresh(network=network, inline=False)
    with pytest.raises(ZeroDivisionError, match="In the learner"):
        covey.train("ppo", Counter, **settings)
    assert covey.status(settings["dir"])["recoveries"] == 0


def test_an_env_registered_only_here_reaches_the_actors_and_so_does_its_output_the_log(train, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")  # Ray is up already, with another.

    class Chatty(Counter):
        def __init__(self, word):
            super().__init__()
            print(word, os.environ["HOME"], hash("a"))

    gym.register("Chatty-v0", Chatty, kwargs={"word": "hello"})
    result = train("ppo", "Chatty-v0", steps=100, inline=False)
    assert f"[actor 0] hello {Path.home()} {hash_of_a(7)}" in Path(result.dir, "experiment.log").read_text()


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"actors": 9}, "needs 10 CPUs.*the cluster has 8"),
        ({"device": "cuda"}, "needs 1 GPU, and the cluster has 0"),
    ],
)
def test_more_than_the_cluster_has_is_an_error_and_leaves_the_directory_free(fresh, asked, message):
    if "device" in asked and ray.cluster_resources().get("GPU"):
        pytest.skip("this machine has a GPU")
    settings = fresh(inline=False)
    with pytest.raises(covey.ConfigError, match=message):
        covey.train("ppo", Counter, **settings, **asked)
    assert covey.train("ppo", Counter, **settings | {"inline": True}, steps=1).state == "finished"


@SLOW
def test_an_env_named_by_its_file_reaches_the_actors(train):
    settings = {"algorithm": "dqn", "env": WAREHOUSE, "steps": 1_200}
    assert train(**settings, inline=False).weights_sha256 == train(**settings).weights_sha256


def test_a_call_from_before_a_recovery_is_refused():
    host = Host()
    host.call(1, "reset", 0)
    with pytest.raises(StaleCall):
        host.call(0, "stage", 0)


def test_a_workers_stdout_is_still_the_stream_that_it_was(tmp_path):
    with (tmp_path / "out").open("w", encoding="utf-8") as stream:
        tee = _Tee(stream, notes := _LogBuffer())
        tee.writelines(["one\n"])
        print("two", file=tee, flush=True)
        assert (tee.encoding, tee.writable(), tee.fileno()) == ("utf-8", True, stream.fileno())
        assert (tmp_path / "out").read_text() == "one\ntwo\n"
    assert [line for _, line in notes.lines] == ["one", "two"]


@SLOW
def test_a_slow_learner_holds_the_actors_back(fresh):
    def dawdle(update):
        import time

        time.sleep(0.05)

    metrics = [covey.Metric("dawdle", "update", dawdle)]
    settings = fresh(
        **FULL_DQN | {"samples_per_insert": 0.5, "actors": 1, "shards": 1, "envs_per_actor": 8},
        steps=6_000,
        checkpoint_every=0,
        inline=False,
        metrics=metrics,
    )
    with covey.start(**settings) as run:
        ahead, objects = [], []
        for report in run:
            ahead.append(len(run._driver._schedule._unsettled))
            objects.append(len(ray._private.worker.global_worker.core_worker.get_all_reference_counts()))
            inserted = report.steps
    assert max(ahead) == 2
    assert max(objects[30:]) <= max(objects[5:20]) + 4
    assert run.result.updates * 32 / (inserted - 200) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("inline", [True, False], ids=["inline", "on Ray"])
@SLOW
def test_the_warehouse_trains_with_both_algorithms_and_no_wrapper(tmp_path, monkeypatch, capsys, inline):
    monkeypatch.setattr(covey, "train", partial(covey.train, inline=inline))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/warehouse.py", run_name="__main__")
    printed = capsys.readouterr().out
    at_random, *trained = map(float, re.findall(r"earns (\d+\.\d)", printed))
    assert min(trained) > 5 * at_random > 0
    assert printed.count("with 0 illegal actions") == len(trained) == 2


@pytest.mark.parametrize(("steps", "score"), [(30_000, 100), pytest.param(300_000, 475, marks=SLOW)])
def test_the_reinforce_example_learns(train, steps, score):
    result = train(
        f"{ROOT}/examples/reinforce.py:Reinforce", "CartPole-v1", steps=steps, seed=1, inline=steps < 10**5
    )
    assert covey.evaluate(result.dir).mean_return >= score


@SLOW
def test_the_tune_example_finds_the_rate_that_learns(tmp_path):
    sweep = runpy.run_path(ROOT / "examples/tune.py")["sweep"]
    best = sweep(10_000, tmp_path).get_best_result()
    assert best.config["learning_rate"] == 1e-3
    assert best.metrics["steps"] >= 10_000


@SLOW
def test_an_evaluation_that_keeps_crashing_is_given_up_and_training_goes_on(train, tmp_path):
    settings = {"env_args": {"fault": "exit", "at": 20}, "envs_per_actor": 1, "rollout_steps": 5, "steps": 10}
    settings["witness"] = False  # Its rounds would reach the step that ends the process.
    with pytest.raises(covey.TrainingError, match=r"done and saved, but .* the evaluator was lost"):
        train("ppo", Faulty, **settings, eval_every=5, inline=False, dir=tmp_path / "run")
    result = covey.resume(tmp_path / "run", eval_every=0, inline=True, progress=False)
    assert (result.state, result.recoveries, result.best_policy_path) == ("finished", 2, None)
    assert result.weights_sha256 == train("ppo", Faulty, **settings).weights_sha256
