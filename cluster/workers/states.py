"""What each role puts into a checkpoint. Apart from the workers, so that the driver reads it without torch.

A field that is added needs a default, which checkpoints from before it then get.
"""

from dataclasses import dataclass

from covey.common.state import Array, State


@dataclass(frozen=True)
class LearnerState:
    optimizer: State
    algorithm: State
    """What the algorithm's own learner gave."""
    generator: State
    globals: State | None


@dataclass(frozen=True)
class ActorState:
    envs: State
    adder: State | None
    """None to begin with an empty adder."""
    noise: State
    discounted: Array
    """[envs]: each episode's discounted return so far, for reward normalization."""
    globals: State | None
    memory: Array | None = None
    """[envs, size], if the policy has one."""


@dataclass(frozen=True)
class ShardState:
    """All but the rows, which are saved in pieces."""

    capacity: int
    generator: State
    masses: Array | None
    """Each live item's priority to the exponent, oldest first."""
    live: dict[str, list[int]]
    """By ring, the oldest live key and the one after the newest."""
    items_by_env: Array | None = None
    """The live items of each env, by which a resume divides them among other shards."""
