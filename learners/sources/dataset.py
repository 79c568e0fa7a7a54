"""Learning offline: the loop over a dataset's epochs, and the one that goes through a replay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from covey.actors.policies.policy import Policy, device_of, to_tensors
from covey.actors.rollout import Rollout
from covey.common.errors import ConfigError
from covey.common.metrics import Tally, tally_of
from covey.common.state import take
from covey.learners.algorithm import Algorithm, Learned, Learner, Progress
from covey.learners.data.dataset import Dataset
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.sequence_adder import require_whole_adder
from covey.learners.update.updater import Updater


class Fitter(ABC):
    """Trains `updater.policy` on a dataset, for `epochs` passes."""

    def __init__(self, algorithm: Algorithm, updater: Updater, dataset: Dataset, epochs: int) -> None:
        self.algorithm, self.updater, self.dataset, self.epochs = algorithm, updater, dataset, epochs
        self._steps = 0

    @abstractmethod
    def learn(self, epoch: int) -> Iterator[Learned]:
        """One pass over the data. Call `begin_round` before each round of updates, and yield after it."""

    def announce(self) -> None:
        """Log what the user should know about the data. Called once, when the run's log is open."""
        self.dataset.warn_of_gaps()

    def windows(self, most: int | None = None) -> Iterator[Rollout]:
        """The dataset's windows, with the memory that the policy would have after each step."""
        for rollout in self.dataset.windows(most):
            yield _with_memory(self.updater.policy, rollout)

    def begin_round(self, steps: int) -> Progress:
        """Set the learning rate for a round on so many of the data's steps. Schedules span all epochs."""
        dataset = self.dataset
        episodes = self._steps * dataset.episodes // dataset.steps
        progress = Progress(self._steps, episodes, self.epochs * dataset.steps)
        self.updater.rate = self.algorithm.rate(progress)
        self._steps += steps
        return progress

    def epoch(self, index: int) -> Iterator[Tally]:
        """Runs `learn`, and gives what is logged after each round."""
        for learned in self.learn(index):
            metrics = {"charts/learning_rate": self.updater.rate, **learned.metrics}
            yield self.updater.finish_round() | tally_of(metrics)


class ReplayFitter(Fitter):
    """For an algorithm with a replay and one of covey's adders: the data fills the replay, as actors would.

    An epoch draws as many samples as the data has steps. `learner` takes the place of the algorithm's own.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        updater: Updater,
        dataset: Dataset,
        epochs: int,
        generator: np.random.Generator,
        learner: Learner | None = None,
    ) -> None:
        super().__init__(algorithm, updater, dataset, epochs)
        spec, spaces = algorithm.replay(), dataset.spaces
        self._learner = learner or algorithm.learner(updater, generator)
        if spec is None:
            raise ConfigError("A ReplayFitter needs an algorithm with a replay. Subclass Fitter instead.")
        self._adder = require_whole_adder(algorithm.adder(spaces, np.zeros(1, np.int64)), "A ReplayFitter")
        self._window = capacity = min(spec.capacity, dataset.steps)
        if sequences := spec.sequences:
            # At worst each step is an episode, which adds a stack of frames. The adder pads a window too.
            frames, (length, _, period) = 1 + spaces.frame_stack, sequences
            capacity = min(spec.capacity, (frames * dataset.steps + length) // period + 2)
            self._window = max(1, ((capacity - 1) * period - length) // frames)
        # Stored memories would go stale, so sequences are inserted anew in each epoch.
        self._holds_all = dataset.steps <= spec.capacity and not sequences
        seed, stacking = int(generator.integers(2**30)), (spaces.frame_stack, tuple(spaces.parts))
        self._shard = Shard(ShardSpec(capacity, 1, seed, spec.priority_exponent, *stacking, sequences))
        self._batch_size, self._batch_steps = spec.batch_size, spec.in_steps(spec.batch_size, 0)[0]
        # Short rounds keep the samples small and the priorities fresh.
        self._round_steps = self._batch_steps * max(1, 2 * spaces.inference_batch_size // self._batch_steps)

    def learn(self, epoch: int) -> Iterator[Learned]:
        if not self._holds_all:
            for steps in self._fill():
                yield from self._rounds(steps)
        else:
            yield from self._rounds(self.dataset.steps if epoch else sum(self._fill()))

    def _fill(self) -> Iterator[int]:
        """Inserts the data in pieces that the replay can hold, and gives the size of each."""
        for rollout in self.windows(self._window):
            self._shard.add(None, self._adder.add_whole(rollout))
            yield rollout.steps

    def _rounds(self, steps: int) -> Iterator[Learned]:
        for first in range(0, steps, self._round_steps):
            share = min(self._round_steps, steps - first)
            sample = self._shard.sample(math.ceil(share / self._batch_steps), self._batch_size)
            learned = self._learner.learn([sample], self.begin_round(share))
            if learned.priorities is not None:
                priorities = torch.as_tensor(learned.priorities).cpu().numpy()
                is_finite = np.isfinite(priorities)
                self._shard.table.update_priorities(sample.keys[is_finite], priorities[is_finite])
            yield learned


@torch.no_grad()
def _with_memory(policy: Policy, rollout: Rollout) -> Rollout:
    """The policy follows the recorded episodes side by side. One from an earlier window starts blank."""
    steps, device = len(rollout.valid), device_of(policy)
    memory = np.zeros((1 + steps, 1, policy.initial_memory(1).shape[1]), np.float32)
    if not memory.size:
        return rollout
    rollout = replace(rollout, continues=np.zeros_like(rollout.continues))
    rows, own = np.flatnonzero(rollout.starts), slice(None)
    state = memory[rows, 0]
    if rollout.memory is not None:  # The recorded actions and rewards take the place of the policy's own.
        own = slice(-rollout.memory.shape[2])
        memory[..., own.stop :] = rollout.memory
    while len(rows):
        inputs = to_tensors(take(take(rollout.inputs, np.s_[:, 0]), rows), device)
        noise = torch.zeros(len(rows), policy.noise_size, device=device)
        after = policy.step(inputs, noise, torch.tensor(state, device=device))[2]
        memory[rows + 1, 0, own] = after[:, own].cpu().numpy()
        rows = rows[~rollout.ended[rows, 0] & (rows + 1 < steps)] + 1
        state = memory[rows, 0]
    return replace(rollout, memory=memory)
