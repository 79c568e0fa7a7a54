"""Playing episodes to keep them, one after another, so that each one's rows lie together."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
import torch

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.evaluation import Evaluation
from covey.actors.noise import NormalNoise
from covey.actors.policies.policy import Policy, to_tensors
from covey.actors.policies.q_policy import QPolicy
from covey.actors.spaces.actions import MASK, Choices
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, stack, take
from covey.learners.data.schema import NEXT, rows_per_batch


class Recorder:
    """With `epsilon` None it plays greedily. Otherwise the policy explores, DQN with that chance."""

    def __init__(self, policy: Policy, recipe: EnvRecipe, seed: int, epsilon: float | None) -> None:
        self._policy, self._recipe, self._seed, self._epsilon = policy, recipe, seed, epsilon
        self._noise = NormalNoise(derive_seed(seed, "record", "noise"))
        self._returns: list[float] = []
        self._lengths: list[int] = []
        self._capped = 0

    @property
    def played(self) -> Evaluation:
        return Evaluation(tuple(self._returns), tuple(self._lengths), self._capped)

    def batches(self, episodes: int, max_steps: int) -> Generator[Columns, None, None]:
        # Of a vector env that insists on several, the first is recorded.
        envs = EnvBatch(self._recipe, 1, derive_seed(self._seed, "record"), "the recording", tolerant=False)
        with closing(envs):
            envs.start()
            rows = (row for _ in range(episodes) for row in self._episode(envs, max_steps))
            while batch := list(itertools.islice(rows, rows_per_batch(self._recipe.spaces))):
                yield stack(batch)

    def _episode(self, envs: EnvBatch, max_steps: int) -> Iterator[Columns]:
        name, earned, length, is_over = np.array(f"{self._seed}-{len(self._returns)}"), 0.0, 0, False
        while not is_over:
            seen = envs.inputs
            action, extras = self._act(seen)
            step = envs.step(action)
            if not step.valid[0]:  # An autoreset.
                continue
            is_capped = length + 1 == max_steps and not (step.terminated[0] or step.truncated[0])
            row = {
                **seen,
                **{NEXT + part: column for part, column in step.finals.get(0, step.inputs).items()},
                **extras,
                "action": action,
                "reward": step.reward,
                "terminated": step.terminated,
                "truncated": step.truncated | is_capped,
            }
            yield take(row, 0) | {"episode": name, "step": np.array(length)}
            earned, length = earned + float(step.reward[0]), length + 1
            is_over = row["terminated"][0] or row["truncated"][0]
            if is_capped:
                self._capped += 1
                envs.start()
        self._returns.append(earned)
        self._lengths.append(length)

    @torch.inference_mode()
    def _act(self, inputs: Columns) -> tuple[Array, Columns]:
        """The actions, and the log-probability with which the recorded one was really chosen."""
        policy, tensors = self._policy, to_tensors(inputs)
        shape = (len(next(iter(inputs.values()))), policy.noise_size)
        if self._epsilon is None:
            is_discrete = isinstance(policy.spaces.actions, Choices)  # A point has no density.
            return policy(tensors, torch.zeros(shape))[0].numpy(), (
                {"log_prob": np.zeros(1)} if is_discrete else {}
            )
        noise = policy.explore(torch.tensor(self._noise.draw(shape)), torch.full(shape[:1], self._epsilon))
        action, extras = policy(tensors, noise)
        if not isinstance(policy, QPolicy):
            return action.numpy(), {name: extras[name].numpy() for name in extras.keys() & {"log_prob"}}
        greedy = policy(tensors, torch.zeros(shape))[0] if noise[0].any() else action
        legal = int(inputs[MASK][0].sum()) if MASK in inputs else policy.noise_size
        chance = self._epsilon / legal + (1 - self._epsilon) * bool(action[0] == greedy[0])
        return action.numpy(), {"log_prob": np.array([math.log(chance)])}
