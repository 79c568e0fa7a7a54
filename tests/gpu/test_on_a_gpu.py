import functools
import gc
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

import covey
from covey.learners.ppo.learner import PPOLearner
from covey.learners.update import transfer
from covey.learners.update.updater import Updater
from tests.helpers import FULL_DQN, FULL_PPO, log_of, series, stopped_at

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


class Own(covey.PPO):
    """Covey cannot know that this loss is a fixed graph, so it is eager unless it is compiled."""

    def learner(self, updater, generator):
        return PPOLearner(self, updater, generator)


RUNS = {
    "dqn": FULL_DQN,
    "ppo": FULL_PPO,
    "sac": SAC,
    "own": FULL_PPO | {"algorithm": Own},
    "ppo-vtrace": FULL_PPO | {"vtrace": True},
    "dqn-memory": FULL_DQN | MEMORY | {"sequence_length": 12, "burn_in": 2},
    "ppo-memory": FULL_PPO | MEMORY,
    "sac-memory": SAC | MEMORY | {"hidden": (32,), "sequence_length": 8, "burn_in": 2},
    "dqn-images": FULL_DQN | IMAGES,
    "ppo-images": FULL_PPO | IMAGES,
}
EACH = pytest.mark.parametrize("name", RUNS)
EITHER_WAY = pytest.mark.parametrize("compile", [False, True], ids=["uncompiled", "compiled"])


@EACH
@EITHER_WAY
def test_one_hash_twice_and_through_a_resume(on_device, device, name, compile):
    settings = RUNS[name] | {"steps": 1_200, "compile": compile}
    resumed = covey.resume(stopped_at(600, **on_device(**settings)).dir)
    whole = [covey.train(**on_device(**settings)) for _ in range(2)]
    assert {(one.weights_sha256, one.exact) for one in whole} == {(resumed.weights_sha256, resumed.exact)}
    assert resumed.exact and resumed.updates and not torch.are_deterministic_algorithms_enabled()
    assert "cannot be" not in log_of(resumed)
    assert ("Traced the update" in log_of(resumed)) == (device == "cuda" and not compile and name != "own")


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "dqn-memory"])
@EITHER_WAY
def test_several_learners_have_one_hash_through_a_resume(on_device, name, compile):
    settings = RUNS[name] | {"steps": 600, "compile": compile, "learners": 2}
    resumed = covey.resume(stopped_at(400, **on_device(**settings)).dir)
    whole = covey.train(**on_device(**settings))
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert whole.updates and "cannot be" not in log_of(whole)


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


CHANGES = {"dqn": "target_every", "ppo": "epochs", "sac": "max_grad_norm"}


@pytest.mark.parametrize("name", CHANGES)
@EITHER_WAY
def test_a_steered_run_has_one_hash_whenever_its_old_graphs_die(on_device, name, compile):
    def steer(is_tidy):
        with covey.start(**on_device(**RUNS[name], steps=1_200, compile=compile)) as run:
            for number, report in enumerate(run):
                run.change_settings(learning_rate=1e-3 / (1 + number))
                if report.steps >= 400 and run.settings[CHANGES[name]] != (value := 3 + report.steps // 400):
                    run.change_settings(**{CHANGES[name]: value})  # The learner is built again.
                if is_tidy:  # What a dead graph took from a live one is then given back to the driver.
                    gc.collect()
                    torch.cuda.empty_cache()
        return run.result

    tidy, untidy = steer(True), steer(False)
    assert (tidy.weights_sha256, tidy.exact) == (untidy.weights_sha256, True)
    assert "cannot be" not in log_of(tidy) and (log_of(tidy).count("Compiled the update") > 1) == compile


class Fading(covey.PPO):
    def learner(self, updater, generator):
        return FadingLearner(self, updater, generator)


class FadingLearner(PPOLearner):
    """Its loss closes over a tensor on the host, which changes in each round."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.beta = torch.zeros(())

    def learn(self, data, progress):
        self.beta.add_(1)
        return super().learn(data, progress)

    def _loss(self, *batch):
        loss, outputs = super()._loss(*batch)
        return loss, outputs | {"losses/beta": self.beta * torch.ones_like(loss)}


def test_a_tensor_on_the_host_does_not_stand_still(on_device):
    with covey.start(**on_device(**FULL_PPO | {"algorithm": Fading}, steps=640, compile=True)) as run:
        betas = [report.metrics["losses/beta"] for report in run if "losses/beta" in report.metrics]
    assert len(betas) > 2 and betas == sorted(set(betas)) and "Compiled the update" in log_of(run.result)


class Simulator(gym.vector.VectorEnv):
    """Gives all its values through `convert`. It declares no autoreset mode, and resets within the step."""

    single_observation_space, single_action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(3)

    def __init__(self, num_envs, convert, mask_key):
        self.num_envs, self.convert, self.mask_key = num_envs, convert, mask_key
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.time = np.arange(self.num_envs) % 3
        return self.observe(), self.info()

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) == isinstance(self.observe(), torch.Tensor)
        actions = np.array(actions.tolist())
        assert (actions != self.time % 3).all(), "an action was masked"
        self.time = self.time + 1
        ended = self.time == 5
        last = {"final_observation": self.observe(), "_final_observation": self.convert(ended)}
        self.time = self.time % 5
        outcome = map(self.convert, (np.float32(actions), np.zeros_like(ended), ended))
        return self.observe(), *outcome, self.info() | last

    def observe(self):
        return self.convert(np.float32(self.time)[:, None])

    def info(self):
        mask = np.arange(3) != self.time[:, None] % 3
        return {
            self.mask_key: self.convert(mask),
            "log": {"height": self.convert(np.full(self.num_envs, 7.0))},
        }


def assert_tensors_teach_as_arrays_do(settings_of, to_tensor, mask_key):
    def train(convert):
        small = {"steps": 128, "envs_per_actor": 4, "rollout_steps": 16, "info_metrics": ["log.height"]}
        return covey.train(
            "ppo", lambda num_envs: Simulator(num_envs, convert, mask_key), **settings_of(**small)
        )

    result = train(to_tensor)
    assert result.weights_sha256 == train(np.array).weights_sha256
    assert {height for _, height in series(result.dir, "train/log.height")} == {7}


@pytest.mark.parametrize("mask_key", ["action_mask", "legal_actions"])
def test_a_vector_env_may_keep_its_tensors_on_the_device(on_device, device, mask_key):
    on_device = functools.partial(on_device, actor_device="cpu")  # A GPU's forward pass has other bits.
    assert_tensors_teach_as_arrays_do(on_device, lambda array: torch.tensor(array, device=device), mask_key)


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("has no meaning on a CPU")


def test_auto_takes_the_gpu_and_kernels_that_may_differ_are_not_called_exact(on_device, cuda):
    result = covey.train(**on_device(**FULL_PPO, steps=300, deterministic=False) | {"device": "auto"})
    assert covey.status(result.dir)["device"] == torch.cuda.get_device_name() and not result.exact


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac"])
@EITHER_WAY
def test_a_round_teaches_what_it_does_on_the_cpu(on_device, name, compile):
    def weights(**more):
        result = covey.train(**on_device(**RUNS[name], steps=steps) | more)
        return result.updates, result.policy._file.weights

    steps = 128 if name == "ppo" else 256  # Until the first updates, the two runs play alike.
    (updates, on_cpu), (_, there) = weights(device="cpu"), weights(compile=compile)
    _, unmoved = weights(device="cpu", learning_rate=1e-9)
    moved, apart = (
        np.linalg.norm(np.concatenate([(one[key] - on_cpu[key]).ravel() for key in one]))
        for one in (unmoved, there)
    )
    assert updates and apart < 0.01 * moved


@pytest.mark.parametrize("name", ["dqn", "ppo", "sac", "own"])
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


@pytest.mark.parametrize("name", ["dqn", "ppo", "own", "sac", "ppo-images"])
def test_updates_per_second(on_device, device, record_property, name):
    """Figures for the report, from the learner's own time. The graphs are those of the tests above."""
    for label, where, compile in (
        ("CPU", "cpu", False),
        ("uncompiled", device, False),
        ("compiled", device, True),
    ):
        settings = on_device(**RUNS[name], steps=10**6, compile=compile) | {"device": where}
        with covey.start(**settings) as run:
            fleet, marks, started = run._driver._fleet, [], None
            for _ in run:
                if (updates := run._context.status.updates) > 20:
                    started = started or time.monotonic()
                    marks.append((updates, fleet.busy["learner"]))
                if len(marks) > 3 and time.monotonic() - started > 1.5:
                    break
        updates, seconds = np.subtract(marks[-1], marks[0])
        assert updates > 0
        record_property(label, f"{updates / seconds:,.0f}")
