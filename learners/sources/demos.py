"""Demonstrations beside a replay, which fill a set share of each minibatch as in RLPD (Ball et al., 2023)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.common.seeding import derive_generator
from covey.learners.algorithm import Algorithm
from covey.learners.replay.shard import Shard, ShardSpec
from covey.learners.replay.spec import Sample
from covey.learners.sequence_adder import require_whole_adder


class Demonstrations:
    """They are drawn uniformly, and never evicted."""

    def __init__(
        self, rollouts: Sequence[Rollout], rows: int, algorithm: Algorithm, spaces: Spaces, seed: int
    ) -> None:
        self._rows, self._seed, replay = rows, seed, algorithm.replay()
        assert replay is not None
        adder = require_whole_adder(algorithm.adder(spaces, np.zeros(1, np.int64)), "demos")
        pushes = [adder.add_whole(rollout) for rollout in rollouts]
        items = sum(len(push.items["stream"]) for push in pushes)
        self._shard = Shard(
            ShardSpec(items, 1, seed, None, spaces.frame_stack, tuple(spaces.parts), replay.sequences)
        )
        for push in pushes:
            self._shard.add(None, push)

    def beside(self, samples: Sequence[Sample], updates_so_far: int) -> Sample:
        """The rest of the minibatches that the shards' `samples` begin.

        It is weighted as a typical draw from the replay, so that `importance_weights` keeps its share.
        """
        self._shard.table.generator = derive_generator(self._seed, "demos", updates_so_far)
        own = self._shard.sample(len(samples[0].keys), self._rows)
        mass = sum(sample.mass for sample in samples)
        chances = np.concatenate([sample.probabilities * sample.mass for sample in samples], axis=1)
        own_mass = mass * self._rows / chances.shape[1]
        typical = 1 / np.mean(1 / chances) / own_mass
        return replace(own, mass=own_mass, probabilities=np.full(own.keys.shape, typical))
