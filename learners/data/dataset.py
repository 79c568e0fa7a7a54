"""Recorded experience as a fit sees it: checked and measured once, and then read again in each epoch."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from covey.actors.moments import RETURN, Moments, discounted_so_far
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.common.digests import digest_of
from covey.common.errors import ConfigError
from covey.common.text import short_digest
from covey.learners.algorithm import Algorithm
from covey.learners.data import schema
from covey.learners.sequence_adder import with_previous

if TYPE_CHECKING:
    from covey.learners.data.reading import Data

log = logging.getLogger("covey")

BATCHES_IN_A_WINDOW = 8
"""A window is what is held, and shuffled, at once."""


class Dataset:
    """Recorded experience: `steps` transitions in `spaces`, of which `unlogged` have no log-probability."""

    def __init__(
        self,
        data: "Data",
        spaces: Spaces,
        algorithm: Algorithm,
        clip_rewards: bool = False,
        clip_actions: bool = False,
    ) -> None:
        """Reads all of the data, so that any fault in it shows before anything is learned or written."""
        from covey.learners.data import reading  # Not at the top: covey.extend does without pyarrow.

        self._name, is_off_policy = reading.describe(data), algorithm.replay() is not None
        self._read_rollouts = partial(
            reading.read_rollouts, data, spaces, needs_next_masks=is_off_policy, clip_actions=clip_actions
        )
        self.spaces, self._algorithm, self._clip_rewards = spaces, algorithm, clip_rewards
        self.steps = self.episodes = self.unlogged = self._cuts = 0
        self._held: list[Rollout] = []
        statistics, digests = Statistics(spaces, algorithm), []
        for rollout in self._read(schema.rows_per_batch(spaces)):
            self.steps += rollout.steps
            self.episodes += int(rollout.ended.sum())
            self._cuts += int(rollout.truncated.sum())
            logged = rollout.extras.get("log_prob")
            self.unlogged += rollout.steps if logged is None else int(np.isnan(logged).sum())
            statistics.add(rollout)
            seen = [
                column for inputs in (rollout.inputs, *rollout.finals.values()) for column in inputs.values()
            ]
            done = (rollout.action, rollout.reward, rollout.terminated, rollout.truncated)
            digests.append(digest_of([*seen, *done, *rollout.extras.values()]))
        self.moments, self.digest = statistics.moments, short_digest(*digests)

    def windows(self, most: int | None = None) -> Iterator[Rollout]:
        """All of the data in order, as rollouts [steps, 1] of equal size, each of `most` steps or fewer."""
        largest = BATCHES_IN_A_WINDOW * schema.rows_per_batch(self.spaces)
        count = math.ceil(self.steps / min(largest, most or largest))
        if self._held and count == 1:
            yield from self._held
            return
        steps = 0
        for rollout in self._read(math.ceil(self.steps / count)):
            steps += rollout.steps
            self._held = [rollout] if count == 1 else []
            yield rollout
        if steps != self.steps:
            raise ConfigError(
                f"There were {self.steps:,} steps in {self._name}, and now there are {steps:,}. "
                "Fit again, on data that stays as it is."
            )

    def _read(self, size: int) -> Iterator[Rollout]:
        for rollout in self._read_rollouts(size):
            rollout = with_previous(rollout, self.spaces, self._algorithm)
            yield rollout.with_clipped_rewards() if self._clip_rewards else rollout

    def warn_of_gaps(self) -> None:
        if self._cuts > self.steps / 2:
            log.warning(
                "%s of the %s rows are not followed by their episode's next step, so returns look one step "
                "ahead there. If the rows are shuffled or interleaved, sort them by episode and step.",
                f"{self._cuts:,}",
                f"{self.steps:,}",
            )


class Statistics:
    """What the algorithm's normalizers need of recorded rollouts, which are added in their order."""

    def __init__(self, spaces: Spaces, algorithm: Algorithm) -> None:
        self._spaces, self._algorithm, self._carried = spaces, algorithm, np.zeros(1)
        self.moments: dict[str, Moments] = {}

    def add(self, rollout: Rollout) -> None:
        algorithm = self._algorithm
        parts = self._spaces.parts if algorithm.normalize_observations else self._spaces.critic_parts
        values = {name: rollout.inputs[name][:-1] for name, part in parts.items() if part.continuous}
        if algorithm.normalize_rewards:
            values[RETURN] = discounted_so_far(rollout, self._carried, algorithm.gamma)
        for name, column in values.items():
            moments = (Moments.of if name == RETURN else Moments.of_observations)(column[:, 0])
            self.moments[name] = self.moments[name].merge(moments) if name in self.moments else moments
