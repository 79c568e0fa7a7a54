"""A simulator on the learner's device."""

import collections

import gymnasium as gym
import pytest
import torch
from torch.overrides import TorchFunctionMode

import covey
from covey.learners.update import transfer
from tests.helpers import series, stopped_at
from tests.robots.simulators import DRONES, Lab

pytestmark = pytest.mark.gpu


class ReadBacks(TorchFunctionMode):
    """Counts the calls that wait for a device."""

    WAITING = ("cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__array__")

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.update({getattr(function, "__name__", "")}.intersection(self.WAITING))
        return function(*args, **kwargs or {})


def assert_a_rollout_stays_on_the_device(settings_of, monkeypatch, device, more):
    """A round of eight times the steps has no more read-backs, and the update is handed tensors."""
    upload, handed = transfer.upload, {}

    def noting(where, *groups):
        handed.update({name: one for group in groups for name, one in group.items()})
        return upload(where, *groups)

    def read_backs(rollout_steps):
        arguments = {"device": device, "final_obs": True}
        settings = settings_of(
            env_args=arguments, rollout_steps=rollout_steps, minibatch_size=10**6, epochs=1
        )
        with covey.start("ppo", Lab, **settings, **more) as run:
            rounds = iter(run)
            for _ in range(6):  # The last of these and the next are not among those that audit the env.
                next(rounds)
            with ReadBacks() as counted:
                next(rounds)
        return counted.calls

    monkeypatch.setattr(transfer, "upload", noting)
    assert read_backs(6) == read_backs(48)
    for name in ("observation.policy", "observation.critic", "action", "log_prob"):
        assert isinstance(handed[name], torch.Tensor) and handed[name].device.type == device


@pytest.mark.parametrize("more", [{}, {"memory": "gru", "memory_size": 8, "feed_previous": True}])
def test_a_rollout_stays_on_the_device(on_device, monkeypatch, device, more):
    assert_a_rollout_stays_on_the_device(on_device, monkeypatch, device, more)


def test_drones_are_learned_there_and_resume_exactly(on_device, device):
    settings = {"algorithm": "ppo", "env": DRONES, "env_args": {"device": device}, "envs_per_actor": 256}
    settings["steps"] = 40 * 256 * 24
    whole = covey.train(**on_device(**settings))
    result = covey.resume(stopped_at(100_000, **on_device(**settings)).dir)
    assert (result.weights_sha256, result.exact) == (whole.weights_sha256, True)
    distances = [distance for _, distance in series(whole.dir, "env/distance")]
    assert distances[-1] < max(distances) / 2


def test_a_replay_takes_its_steps(on_device, device):
    arguments = {"device": device}
    wrappers = ["tests.gpu.test_simulators:bounded"]
    settings = on_device(env_args=arguments, wrappers=wrappers, steps=300, warmup_steps=100, hidden=[16])
    assert covey.train("sac", Lab, **settings).updates > 100


def bounded(env):
    env = gym.vector.VectorWrapper(env)
    env.single_action_space = gym.spaces.Box(-1, 1, (1,))
    return env
