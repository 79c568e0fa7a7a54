"""Learning offline: the loop over a dataset's epochs, and the one that goes through a replay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch

from covey.common.errors import ConfigError
from covey.common.metrics import Tally, tally_of
from covey.learners.adders import NStepAdder
from covey.learners.algorithm import Algorithm, Learned, Learner, Progress
from covey.learners.data.dataset import Dataset
from covey.learners.replay.shard import Shard, ShardSpec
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
    """For an algorithm with a replay and an `NStepAdder`: the data fills the replay, as actors would.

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
        adder = algorithm.adder(spaces, np.zeros(1, np.int64))
        if spec is None or not isinstance(adder, NStepAdder):
            raise ConfigError(
                "A ReplayFitter needs an algorithm with a replay and an NStepAdder. Subclass Fitter instead."
            )
        self._adder, self._batch_size = adder, spec.batch_size
        self._holds_all = dataset.steps <= spec.capacity
        capacity, seed = min(spec.capacity, dataset.steps), int(generator.integers(2**30))
        self._shard = Shard(
            ShardSpec(capacity, 1, seed, spec.priority_exponent, spaces.frame_stack, tuple(spaces.parts))
        )
        # Short rounds keep the samples small and the priorities fresh.
        self._round_steps = spec.batch_size * max(1, 2 * spaces.inference_batch_size // spec.batch_size)

    def learn(self, epoch: int) -> Iterator[Learned]:
        if not self._holds_all:
            for steps in self._fill():
                yield from self._rounds(steps)
        else:
            yield from self._rounds(self.dataset.steps if epoch else sum(self._fill()))

    def _fill(self) -> Iterator[int]:
        """Inserts the data in pieces that the replay can hold, and gives the size of each."""
        for rollout in self.dataset.windows(self._shard.table.capacity):
            self._shard.add(None, self._adder.add_whole(rollout))
            yield rollout.steps

    def _rounds(self, steps: int) -> Iterator[Learned]:
        for first in range(0, steps, self._round_steps):
            share = min(self._round_steps, steps - first)
            sample = self._shard.sample(math.ceil(share / self._batch_size), self._batch_size)
            learned = self._learner.learn([sample], self.begin_round(share))
            if learned.priorities is not None:
                priorities = torch.as_tensor(learned.priorities).cpu().numpy()
                is_finite = np.isfinite(priorities)
                self._shard.table.update_priorities(sample.keys[is_finite], priorities[is_finite])
            yield learned
