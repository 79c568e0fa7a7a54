"""Playing episodes to keep them, one after another, so that each one's rows lie together."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from covey.actors.envs.batch import EnvBatch, EnvRecipe
from covey.actors.evaluation import Evaluation
from covey.actors.noise import NormalNoise
from covey.actors.player import Choice, Player
from covey.actors.policies.policy import Policy
from covey.actors.policies.q_policy import QPolicy
from covey.actors.spaces.actions import MASK
from covey.common.seeding import derive_seed
from covey.common.state import Array, Columns, stack, take
from covey.learners.data.schema import NEXT, rows_per_batch


class Recorder:
    """With `epsilon` None it plays greedily. Otherwise the policy explores, DQN with that chance."""

    def __init__(self, policy: Policy, recipe: EnvRecipe, seed: int, epsilon: float | None) -> None:
        self._recipe, self._seed, self._epsilon = recipe, seed, epsilon
        source = None if epsilon is None else NormalNoise(derive_seed(seed, "record", "noise"))
        self._player = Player(policy, source, same_bits=True)  # A fit compares its log-probabilities.
        self._greedy = Player(policy, same_bits=True)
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
            seen, memory = envs.inputs, self._player.memory
            noise = self._player.draw_noise(np.full(envs.count, self._epsilon or 0.0))
            choice, step = self._player.play(envs, noise)
            if not step.valid[0]:  # An autoreset.
                continue
            is_capped = length + 1 == max_steps and not (step.terminated[0] or step.truncated[0])
            row = {
                **seen,
                **{NEXT + part: column for part, column in step.finals.get(0, step.inputs).items()},
                **self._log_prob(seen, memory, choice, is_greedy=not noise[0].any()),
                "action": choice.action,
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
                self._player.memory = None
        self._returns.append(earned)
        self._lengths.append(length)

    def _log_prob(self, inputs: Columns, memory: Array | None, choice: Choice, is_greedy: bool) -> Columns:
        """The log-probability with which the recorded env's action was chosen, if it is known."""
        policy = self._player.policy
        if self._epsilon is None:  # A greedy Box action is a point, which has no density.
            return {} if policy.spaces.actions.has_box else {"log_prob": np.zeros(1)}
        if not isinstance(policy, QPolicy):
            return {
                name: rows[0] for name, rows in self._player.extras([choice]).items() if name == "log_prob"
            }
        self._greedy.memory = memory
        is_best = is_greedy or bool(choice.action[0] == self._greedy.act(inputs).action[0])
        legal = int(inputs[MASK][0].sum()) if MASK in inputs else policy.noise_size
        return {"log_prob": np.array([math.log(self._epsilon / legal + (1 - self._epsilon) * is_best)])}
