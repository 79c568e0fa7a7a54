"""What is measured on a fixture: once with the release's code, and in the tests with today's."""

from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from gymnasium import spaces

import covey
from covey.extend import Spaces, to_tensors

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures/format-1"
COMPUTED = FIXTURES / "computed"
FORMAT_2 = FIXTURES.with_name("format-2")
QUIET = {"progress": False, "tensorboard": False, "log_file": "off"}
LOCKSTEP_RUNS = ("dqn", "ppo", "own-algorithm", "own-env", "same-step", "box-actions", "batch-norm")
FITS = {
    "dqn": {"hidden": [4], "epochs": 2, "batch_size": 32, "seed": 1},
    "ppo": {"hidden": [4], "clone_epochs": 2, "epochs": 2, "minibatch_size": 32, "seed": 1},
}
LARGE_CNNS = {
    "dqn, 4x84x84": (covey.DQN, (4, 84, 84)),
    "ppo, 16x20x3": (covey.PPO, (16, 20, 3)),
    "ppo, 5x6x3": (covey.PPO, (5, 6, 3)),
}
SECRETS = {"api_key": "made-up-key-5f1c9a7e", "password": "made-up-password-83d2"}
"""In the `env_args` of the run `secrets`, the second as part of a URL."""


def open_policy(path, checkpoint="last"):
    return covey.load_policy(path, checkpoint, seed=1)


def open_run(folder, **settings):
    return covey.start(dir=folder, resume=True, device="cpu", **settings)


def behaviour(path, observations):
    """What a policy does with observations in the form of Gymnasium's `to_jsonable`."""
    policy = open_policy(path)
    seen = policy.observation_space.from_jsonable(observations)
    return {
        "actions": [np.asarray(policy.act(one)).tolist() for one in seen],
        "sampled": [np.asarray(policy.act(one, greedy=False, epsilon=0.5)).tolist() for one in seen],
        "values": [policy.value(one) for one in seen],
    }


def behaviour_with_memory(path, observations):
    """Likewise, when they come one after another, with made-up rewards between them."""
    policy = open_policy(path)
    greedy, sampling = policy.player(), policy.player()
    found = {"actions": [], "sampled": [], "values": []}
    for step, one in enumerate(policy.observation_space.from_jsonable(observations)):
        found["values"].append(greedy.value(one, reward=step / 4))
        found["actions"].append(int(greedy.act(one, reward=step / 4)))
        found["sampled"].append(int(sampling.act(one, reward=step / 4, greedy=False)))
    return found


def returns(path):
    """What a policy earns in the env that its file names."""
    return [float(one) for one in covey.evaluate(open_policy(path), episodes=4).returns]


def later_weights(folder, rounds=2, **settings):
    """Resumes a lockstep run, and gives its weights after each round, named `round N/TENSOR`."""
    weights, file = {}, Path(folder).with_suffix(".safetensors")
    with open_run(folder, **settings) as run:
        for number, _ in zip(range(1, rounds + 1), run, strict=False):
            covey.export(run.policy, file)
            for name, tensor in safetensors.numpy.load(file.read_bytes()).items():
                weights[f"round {number}/{name}"] = tensor
    return weights


def large_cnn(name, **settings):
    """A network too large to store, with made-up weights. Adam's moments follow its parameters' order."""
    algorithm, shape = LARGE_CNNS[name]
    policy = algorithm(**settings).policy(Spaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(3)))
    draw = np.random.RandomState(0)  # NumPy promises never to change this one's numbers.
    weights = policy.get_weights()
    for key in sorted(dict(policy.named_parameters())):
        old = weights[key]
        spread = 0.1 if old.ndim == 1 else old[0].size ** -0.5
        weights[key] = draw.normal(0, spread, old.shape).astype(old.dtype)
    policy.set_weights(weights)
    with torch.no_grad():
        values = policy.value(to_tensors({"observation": draw.randint(0, 256, (3, *shape), np.uint8)}))
    parameters = [f"{key} {list(tensor.shape)}" for key, tensor in policy.named_parameters()]
    return {"parameters": parameters, "values": values.tolist()}
