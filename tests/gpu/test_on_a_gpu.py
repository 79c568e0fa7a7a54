import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import covey
from covey.learners.update import transfer
from covey.learners.update.updater import Updater
from tests.helpers import FULL_DQN, FULL_PPO, stopped_at

pytestmark = pytest.mark.gpu


class Side(gym.Env):
    """Name the half of the image that is bright."""

    observation_space, action_space = gym.spaces.Box(0, 255, (64, 64, 1), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        return image_of(self.side), {}

    def step(self, action):
        return image_of(self.side), float(action == self.side), True, False, {}


def image_of(side):
    return np.repeat(np.uint8([255, 0] if side else [0, 255]), 32 * 64).reshape(64, 64, 1)


SAC = {
    "algorithm": "sac",
    "env": "Pendulum-v1",
    "preset": "off",
    "warmup_steps": 200,
    "samples_per_insert": 32,
}
MEMORY = {"memory": "gru", "memory_size": 16}
IMAGES = {"env": Side, "normalize_observations": False, "learning_rate": 3e-4}
RUNS = {
    "dqn": FULL_DQN,
    "ppo": FULL_PPO,
    "sac": SAC,
    "dqn-memory": FULL_DQN | MEMORY | {"sequence_length": 12, "burn_in": 2},
    "ppo-memory": FULL_PPO | MEMORY,
    "sac-memory": SAC | MEMORY | {"hidden": (32,), "sequence_length": 8, "burn_in": 2},
    "dqn-images": FULL_DQN | IMAGES,
    "ppo-images": FULL_PPO | IMAGES,
}
EACH = pytest.mark.parametrize("name", RUNS)
EITHER_WAY = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@EACH
@EITHER_WAY
def test_one_hash_twice_and_through_a_resume(on_device, name, compile):
    settings = RUNS[name] | {"steps": 1_200, "compile": compile}
    resumed = covey.resume(stopped_at(600, **on_device(**settings)).dir)
    whole = [covey.train(**on_device(**settings)) for _ in range(2)]
    assert {(one.weights_sha256, one.exact) for one in whole} == {(resumed.weights_sha256, resumed.exact)}
    assert resumed.exact and resumed.updates and not torch.are_deterministic_algorithms_enabled()
    assert "cannot be" not in Path(resumed.dir, "experiment.log").read_text()


@pytest.mark.parametrize("name", ["dqn-images", "ppo-images"])
def test_it_learns_and_its_checkpoint_goes_on_without_a_gpu(on_device, device, name):
    result = covey.train(**on_device(**RUNS[name], steps=1_500))
    assert [result.policy.act(image_of(side)) for side in (0, 1)] == [0, 1]
    assert covey.status(result.dir)["device"] == (torch.cuda.get_device_name() if device == "cuda" else "cpu")
    resumed = covey.resume(result.dir, steps=1_700, device="cpu")
    assert (resumed.state, resumed.exact) == ("finished", device == "cpu")


@pytest.mark.parametrize("name", ["dqn-images", "ppo-memory", "sac"])
def test_actors_on_the_gpu_resume_exactly(on_device, device, name):
    settings = RUNS[name] | {"steps": 600, "actor_device": device}
    resumed = covey.resume(stopped_at(300, **on_device(**settings)).dir)
    assert (resumed.weights_sha256, resumed.exact) == (
        covey.train(**on_device(**settings)).weights_sha256,
        True,
    )


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("has no meaning on a CPU")


def test_auto_takes_the_gpu_and_kernels_that_may_differ_are_not_called_exact(on_device, cuda):
    result = covey.train(**on_device(**FULL_PPO, steps=300, deterministic=False) | {"device": "auto"})
    assert covey.status(result.dir)["device"] == torch.cuda.get_device_name() and not result.exact


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac"])
@EITHER_WAY
def test_an_update_does_not_wait_for_the_gpu(on_device, cuda, monkeypatch, name, compile):
    def strict(method):
        def call(updater, *arguments):
            # Capturing does wait.
            torch.cuda.set_sync_debug_mode("error" if updater.updates > 20 else "default")
            try:
                return method(updater, *arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    for method in ("_step", "_steps"):
        monkeypatch.setattr(Updater, method, strict(getattr(Updater, method)))
    assert covey.train(**on_device(**RUNS[name], steps=1_200, compile=compile)).updates > 30


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_round_that_goes_up_in_pieces_teaches_the_same(on_device, monkeypatch, name):
    whole = covey.train(**on_device(**RUNS[name], steps=400)).policy._file.weights
    monkeypatch.setattr(transfer, "PIECE_BYTES", 1)
    in_pieces = covey.train(**on_device(**RUNS[name], steps=400)).policy._file.weights
    torch.testing.assert_close(in_pieces, whole, atol=1e-3, rtol=0)


def test_arrays_arrive_whole(device):
    generator = np.random.default_rng(0)
    arrays = {str(kind): generator.integers(2, size=(3, 5)).astype(kind) for kind in "?Bqfd"}
    for name, tensor in transfer.upload(torch.device(device), arrays)[0].items():
        assert tensor.device.type == device
        np.testing.assert_array_equal(tensor.cpu().numpy(), arrays[name], strict=True)


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "ppo-images"])
def test_updates_per_second(on_device, device, record_property, name):
    """Figures for the report, from the learner's own time. The graphs are those of the tests above."""
    for label, where, compile in (
        ("CPU", "cpu", False),
        ("eager", device, False),
        ("compiled", device, True),
    ):
        settings = on_device(**RUNS[name], steps=10**6, compile=compile) | {"device": where}
        with covey.start(**settings) as run:
            fleet, marks, started = run._driver._fleet, [], None
            for _ in run:
                if (updates := run._context.status.updates) > 20:
                    started = started or time.monotonic()
                    marks.append((updates, fleet.busy["learner"]))
                if len(marks) > 3 and time.monotonic() - started > 3:
                    break
        updates, seconds = np.subtract(marks[-1], marks[0])
        assert updates > 0
        record_property(label, f"{updates / seconds:,.0f}")
