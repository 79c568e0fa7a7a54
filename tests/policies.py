"""Policies for every kind of space, with random weights that make their actions differ."""

import copy

import numpy as np
import torch
from gymnasium import spaces

from covey.actors.spaces import Spaces
from covey.learners.policy_file import FORMAT, Description, PolicyFile
from covey.learners.registry import find_algorithm
from covey.learners.trained import TrainedPolicy

FLAT = spaces.Box(-2, 2, (4,))
NESTED = spaces.Dict(
    grid=spaces.Box(-1, 1, (3, 4)),
    kind=spaces.Discrete(4, start=-2),
    more=spaces.Tuple(
        [spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.MultiBinary(3), spaces.Box(-1, 1, (), np.float64)]
    ),
)
IMAGE = spaces.Box(0, 255, (20, 18, 3), np.uint8)
THREE = spaces.Discrete(3, start=-1)
UNEVEN = spaces.Box(np.float32([0.5, -100, 0]), np.float32([2, 100, 1e-3]))
MIXED = spaces.Dict(
    aim=UNEVEN,
    kind=THREE,
    more=spaces.Tuple(
        [spaces.MultiBinary(2), spaces.Box(-3, 9, (), np.int32), spaces.MultiDiscrete([2, 4], start=[5, 0])]
    ),
)


def random_policy(algorithm, observation_space=FLAT, action_space=THREE, masked=False, seed=0, **settings):
    described = Spaces(observation_space, action_space, masked)
    module = find_algorithm(algorithm)(**settings).policy(described)
    generator, weights = np.random.default_rng(seed), module.get_weights()
    for name, parameter in module.named_parameters():
        draw = generator.standard_normal(parameter.shape, np.float32)
        if parameter.ndim > 1:
            # Rows that sum to 0 ignore what all observations share, which would favour one action.
            draw -= draw.mean(tuple(range(1, draw.ndim)), keepdims=True) * (draw[0].size > 4)
        weights[name] = draw * np.float32(1.5 / draw[0].size ** 0.5 if parameter.ndim > 1 else 0.02)
        if parameter.ndim == 1 and name.endswith("weight"):  # A norm's gain near 0 would hide the input.
            weights[name] += 1
    description = Description(
        format=FORMAT,
        algorithm=algorithm,
        settings=settings,
        spaces=described.to_json(),
        env="None-v0",
        env_args={},
        action_mask=masked,
        steps=0,
    )
    return TrainedPolicy(PolicyFile(description, weights), "a test's policy")


def situations(policy, count, seed=0):
    """Observations, each with a mask in Gymnasium's form if the policy takes one."""
    space, generator = copy.deepcopy(policy.observation_space), np.random.default_rng(seed)
    space.seed(seed)
    masked = policy._module.spaces.masked
    return [
        (space.sample(), mask_for(policy.action_space, generator) if masked else None) for _ in range(count)
    ]


def mask_for(space, generator):
    if isinstance(space, spaces.Dict):
        return {key: mask_for(child, generator) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(mask_for(child, generator) for child in space)
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.MultiBinary):
        return generator.integers(3, size=space.shape, dtype=np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(mask_for(spaces.Discrete(size), generator) for size in space.nvec.ravel())
    return (generator.permutation(space.n) <= generator.integers(space.n)).astype(np.int8)


def named(observation, mask=None):
    return {"observation": observation} | ({} if mask is None else {"action_mask": mask})


class Branching(torch.nn.Linear):
    """Which way it goes depends on the values, so it cannot be traced."""

    def __init__(self, shape):
        super().__init__(shape[0], 8)

    def forward(self, values):
        return super().forward(values if values.sum() > 0 else -values)


class TwoFaced(torch.nn.Linear):
    """Traces to another function than the one that it runs."""

    def __init__(self, shape):
        super().__init__(shape[0], 8)

    def forward(self, values):
        return super().forward(-values if torch.compiler.is_exporting() else values)


class Mixer(torch.nn.Module):
    """A user's network over a nested observation."""

    def __init__(self, shapes):
        super().__init__()
        self.rows = torch.nn.Conv1d(shapes["grid"][0], 4, 2)
        self.out = torch.nn.Sequential(
            torch.nn.Linear(4 + shapes["kind"][0], 16), torch.nn.LayerNorm(16), torch.nn.GELU()
        )

    def forward(self, parts):
        return self.out(torch.cat([self.rows(parts["grid"]).mean(2), parts["kind"]], 1))
