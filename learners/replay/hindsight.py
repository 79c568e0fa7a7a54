"""Hindsight replay (Andrychowicz et al., 2017): drawn items get a goal that their episode reached later."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from covey.common.state import Array, Columns
from covey.learners.replay.spec import BETWEEN

GoalFunction = Callable[[Array, Array], Array]
"""From rows of achieved and of desired goals to a value for each."""


@dataclass(frozen=True)
class Hindsight:
    share: float
    """Of the drawn items that are relabelled."""
    gamma: float
    reward: GoalFunction
    terminated: GoalFunction

    def choose(self, first: Array, end: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        """Which items to relabel, and for those a later frame, up to their episode's `end`."""
        rows = np.flatnonzero(generator.random(len(first)) < self.share)
        return rows, generator.integers(first[rows] + 1, end[rows] + 1)

    def relabel(
        self, items: Columns, achieved: Array, desired: Array, goal: Array, most_steps: Array
    ) -> Columns:
        """The sums of n-step `items`, had their goal been `goal` [rows, ...].

        `achieved` and `desired` [rows, n, ...] are of the observation after each step. A sum ends after
        `most_steps`, where the goal was taken from. Whatever a reward or an ending owes to something other
        than the goal, such as a crash, stays.
        """
        rows, ahead = np.arange(len(goal)), np.arange(achieved.shape[1])
        later_steps, _, earlier_sums = BETWEEN
        had = 1 + items.get(later_steps, np.zeros(len(rows), np.int64))
        sums = np.zeros(achieved.shape[:2])
        sums[:, :-1] = items.get(earlier_sums, 0)
        sums[rows, had - 1] = items["reward"]

        counts = ahead < np.minimum(had, most_steps)[:, None]
        reached, wanted = achieved[counts], goal[np.nonzero(counts)[0]]
        gain, ends = np.zeros(counts.shape), np.zeros(counts.shape, np.bool_)
        gain[counts] = self.reward(reached, wanted) - self.reward(reached, desired[counts])
        ends[counts] = self.terminated(reached, wanted)
        sums += np.cumsum(gain * self.gamma**ahead, axis=1)

        is_over = np.count_nonzero(ends, axis=1) > 0
        steps = np.where(is_over, ends.argmax(axis=1) + 1, counts.sum(axis=1))
        if len(last := np.flatnonzero((steps == had) & (items["discount"] == 0))):
            at_end = last, had[last] - 1
            is_over[last] |= np.logical_not(self.terminated(achieved[at_end], desired[at_end]))
        changed = {
            "reward": sums[rows, steps - 1],
            "discount": np.where(is_over, 0, self.gamma**steps),
            later_steps: steps - 1,
            earlier_sums: sums[:, :-1],
        }
        return {name: column for name, column in changed.items() if name in items}
