"""What an evaluator is asked to play, and what it answers. Reading these needs no torch."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from covey.common.metrics import Tally, add_to, means

RETURN_TAG = "eval/episodic_return"
CUT_TAG = "eval/cut_return"
"""Takes the place of `RETURN_TAG` if an episode was cut short."""


@dataclass(frozen=True)
class Request:
    episodes: int
    max_steps: int
    stochastic: bool
    stream: tuple[str | int, ...] = ()
    """Names the episodes' seeds. Without a name, they are those that every policy of the run plays."""
    seconds: float = math.inf
    """After so long, the episodes are cut short too."""
    films: bool = False


@dataclass(frozen=True)
class Episodes:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    cut: tuple[int, ...] = ()
    """The numbers of those that had not ended."""
    extras: dict[str, float | str] = field(default_factory=dict)
    """The other metrics, by tag."""
    video: bytes | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def error(self) -> float:
        """The standard error of `mean`. One episode tells nothing of it."""
        count = len(self.returns)
        return statistics.stdev(self.returns) / math.sqrt(count) if count > 1 else math.inf

    @property
    def metrics(self) -> dict[str, float | str]:
        scores = (
            {CUT_TAG: self.mean, "eval/cut_episodes": float(len(self.cut))}
            if self.cut
            else {RETURN_TAG: self.mean, "eval/return_std": float(np.std(self.returns))}
        )
        return {**self.extras, **scores, "eval/episodic_length": float(np.mean(self.lengths))}


def joined(batches: Sequence[Episodes]) -> Episodes:
    """Batches of one size, as one."""
    size, tally = len(batches[0].returns), Tally()
    for batch in batches:
        add_to(tally, {tag: (value, 1) for tag, value in batch.extras.items() if not isinstance(value, str)})
    return Episodes(
        tuple(value for batch in batches for value in batch.returns),
        tuple(length for batch in batches for length in batch.lengths),
        tuple(index * size + number for index, batch in enumerate(batches) for number in batch.cut),
        batches[-1].extras | means(tally),
    )
