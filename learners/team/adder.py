"""Gives each member's adder the part of a rollout that its own agents played."""

from typing import NamedTuple, cast

import numpy as np

from covey.actors.envs.agents.groups import POLICY
from covey.actors.moments import Moments
from covey.actors.rollout import Rollout
from covey.actors.spaces import Spaces
from covey.common.seeding import Globals
from covey.common.state import Array, State
from covey.learners.statistics import moments_of
from covey.learners.team.policy import TeamPolicy
from covey.learners.team.settings import Team


class Part(NamedTuple):
    """What one actor has for one member."""

    items: object
    moments: dict[str, Moments]
    steps: int


class TeamAdder:
    def __init__(self, team: Team, spaces: Spaces, streams: Array) -> None:
        with Globals(0).active():  # It is asked only for its layout, and must not draw from the actor's seed.
            self._policy = cast(TeamPolicy, team.policy(spaces))
        self._algorithms = [member.algorithm for member in team.members]
        self._columns = [team.columns_of(place, len(streams)) for place in range(len(team.members))]
        self._adders = [
            algorithm.adder(view.spaces, streams[columns])
            for algorithm, view, columns in zip(
                self._algorithms, self._policy.views, self._columns, strict=True
            )
        ]
        self._discounted = [np.zeros(len(columns)) for columns in self._columns]

    def add(self, rollout: Rollout) -> list[Part]:
        parts = []
        for place, adder in enumerate(self._adders):
            own, names = self._own(rollout, place), self._policy.own[place].normalizers()
            moments = moments_of(own, names, self._algorithms[place], self._discounted[place])
            parts.append(Part(adder.add(own), moments, own.steps))
        return parts

    def _own(self, rollout: Rollout, place: int) -> Rollout:
        view, columns, prefix = self._policy.views[place], self._columns[place], f"{place}/"
        is_own = rollout.inputs[POLICY][:-1, columns] == place
        position = {column: index for index, column in enumerate(columns.tolist())}
        remembered = self._policy.memory_columns(place)
        return Rollout(
            inputs={name: grid[:, columns] for name, grid in view.inputs(rollout.inputs).items()},
            action=view.share.own_actions(rollout.action[:, columns]),
            extras={
                name.removeprefix(prefix): grid[:, columns]
                for name, grid in rollout.extras.items()
                if name.startswith(prefix)
            },
            reward=rollout.reward[:, columns] * is_own,
            terminated=rollout.terminated[:, columns] & is_own,
            truncated=rollout.truncated[:, columns] & is_own,
            valid=rollout.valid[:, columns] & is_own,
            continues=rollout.continues[columns] & is_own[0],
            finals={
                (step, position[column]): view.inputs(final)
                for (step, column), final in rollout.finals.items()
                if column in position and is_own[step, position[column]]
            },
            memory=rollout.memory[:, columns][..., remembered]
            if remembered and rollout.memory is not None
            else None,
        )

    def get_state(self) -> State:
        return {"adders": [adder.get_state() for adder in self._adders], "discounted": self._discounted}

    def set_state(self, state: State) -> None:
        for adder, own in zip(self._adders, state["adders"], strict=True):
            adder.set_state(own)
        self._discounted = list(map(np.array, state["discounted"]))
