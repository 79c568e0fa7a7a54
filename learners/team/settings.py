"""A team's settings, which are those of its members. Like theirs, this module loads without torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from covey.actors.envs.agents.groups import Share
from covey.actors.noise import NoiseSource
from covey.actors.spaces import Spaces
from covey.common.state import Array
from covey.learners.algorithm import Adder, Algorithm, Learner, Progress, compiles_by_default, encoded_for

if TYPE_CHECKING:
    from covey.actors.policies.policy import Policy


@dataclass(frozen=True)
class Member:
    name: str
    algorithm: Algorithm
    agents: tuple[str, ...]
    masked: bool = False
    mask_from: str = "info"

    def spaces(self, joint: Spaces, place: int) -> Spaces:
        share, state_size = share_of(joint, place), joint.state_size * self.algorithm.needs_state()
        own = Spaces(share.observation_space, share.action_space, self.masked, state_size=state_size)
        return encoded_for(self.algorithm, own)


def share_of(joint: Spaces, place: int) -> Share:
    return Share((joint.observation_space, joint.action_space), place)


class Team(Algorithm):
    """To the cluster it is an algorithm without a replay: a member that has one keeps it in the learner."""

    takes_float64: ClassVar[bool] = True

    members: tuple[Any, ...] = ()
    shared: Any = None
    """The class of algorithm that the run names."""
    places: tuple[int, ...] = ()
    """For each of a game's columns, the place of its member. Empty if the seats are taken in turn."""
    envs: int = 1
    """The columns of all actors."""
    normalize_observations: bool | None = True

    def with_algorithms(self, algorithms: Sequence[Algorithm]) -> Self:
        pairs = zip(self.members, algorithms, strict=True)
        return self.model_copy(update={"members": tuple(replace(one, algorithm=own) for one, own in pairs)})

    def columns_of(self, place: int, count: int) -> Array:
        """Those among so many in which that member's agents can be."""
        return np.flatnonzero(np.resize(self.places or (place,), count) == place)

    def normalizing(self, spaces: Spaces) -> Self:
        return self

    def needs_state(self) -> bool:
        return any(member.algorithm.needs_state() for member in self.members)

    def rate(self, progress: Progress) -> float:
        """The lowest. Each member has its own."""
        return float(min(member.algorithm.rate(progress) for member in self.members))

    def repays_compiling(self, steps: int) -> bool:
        return all(compiles_by_default(one.algorithm, steps // len(self.members)) for one in self.members)

    def epsilon(self, steps: Array, envs: Array, total_envs: int) -> Array | None:
        each = [member.algorithm.epsilon(steps, envs, total_envs) for member in self.members]
        chances = {place: chance for place, chance in enumerate(each) if chance is not None}
        if not chances:
            return None
        joint = np.array(np.broadcast_to(next(iter(chances.values())), (len(steps), len(envs))))
        for place, chance in chances.items():
            columns = self.columns_of(place, len(envs))
            joint[:, columns] = np.broadcast_to(chance, joint.shape)[:, columns]
        return joint

    def noise(self, normal: NoiseSource, envs: Array) -> NoiseSource:
        # By game, since a member's columns may all be odd, and DQN tells its envs apart so.
        games = envs // max(1, len(self.places))
        return _JointNoise([member.algorithm.noise(normal, games) for member in self.members])

    def policy(self, spaces: Spaces) -> Policy:
        from covey.learners.team.policy import TeamPolicy

        return TeamPolicy(self.members, spaces)

    def adder(self, spaces: Spaces, streams: Array) -> Adder:
        from covey.learners.team.adder import TeamAdder

        return TeamAdder(self, spaces, streams)

    def learner(self, updater: Any, generator: np.random.Generator) -> Learner:
        from covey.learners.team.learner import TeamLearner

        return TeamLearner(self, updater, generator)


@dataclass(frozen=True)
class _JointNoise:
    """The members have equal shares of the last axis."""

    sources: Sequence[NoiseSource]

    def draw(self, shape: tuple[int, ...]) -> Array:
        own = (*shape[:-1], shape[-1] // len(self.sources))
        return np.concatenate([source.draw(own) for source in self.sources], axis=-1)
