import importlib.util
import signal

import psutil
import pytest
import torch

import covey
from tests.gpu.test_on_a_gpu import RUNS
from tests.helpers import log_of, status_once

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]

SHARING = {"learners": 2}, {"learner_processes": 2, "learner_resources": ["GPU=0.5"]}
CASES = {
    "dqn": (RUNS["dqn"], {}),
    "compiled ppo": (RUNS["ppo"] | {"compile": True}, {}),
    "sac on two learners": (RUNS["sac"] | SHARING[0], SHARING[1]),
    "actors on the GPU": (RUNS["ppo-memory"] | {"actor_device": "cuda"}, {}),
}


def name_of(device):
    return torch.cuda.get_device_name() if device == "cuda" else "cpu"


@pytest.mark.parametrize("name", CASES)
def test_a_killed_learner_is_recovered_to_the_inline_bits(on_device, device, name):
    settings, placing = CASES[name]
    if device == "cpu":
        settings = {key: value for key, value in settings.items() if key != "actor_device"}
        placing = {key: value for key, value in placing.items() if key != "learner_resources"}
    settings = settings | {"steps": 1_200, "checkpoint_every": 300}
    with covey.start(**on_device(**settings, **placing, inline=False)) as run:
        workers = status_once(run.dir, lambda status: status["workers"])["workers"]
        learners = [psutil.Process(one["pid"]) for one in workers if one["role"] == "learner"]
        count = len(learners)
        for report in run:
            if report.steps > 600 and learners:
                learners.pop().send_signal(signal.SIGKILL)
                learners.clear()
    assert (count, run.result.recoveries, run.result.exact) == (settings.get("learners", 1), 1, True)
    assert run.result.weights_sha256 == covey.train(**on_device(**settings)).weights_sha256
    assert covey.status(run.dir)["device"] == name_of(device) and "cannot be" not in log_of(run.result)


@pytest.mark.parametrize(("algorithm", "schedule"), [("ppo", "lockstep"), ("dqn", "async")])
def test_the_defaults_take_the_gpu_and_learn(device, tmp_path, algorithm, schedule):
    steps = {"ppo": 40_000, "dqn": 30_000}[algorithm]
    result = covey.train(
        algorithm, "CartPole-v1", schedule=schedule, steps=steps, seed=1, dir=tmp_path, progress=False
    )
    assert covey.status(result.dir)["device"] == name_of(device) and result.best_return > 150
