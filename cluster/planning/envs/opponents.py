"""From what `opponent` says to the policies that it names, checked against the seats that they take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from covey.actors.envs.agents.roster import RANDOM, SELF, Roster, space_with_id
from covey.actors.scripted import Scripted, is_code
from covey.actors.spaces import Spaces
from covey.cluster.rundir.reading import open_policy
from covey.cluster.rundir.storage import lasting_name
from covey.common import references
from covey.common.errors import ConfigError, CoveyError
from covey.learners.policy_file import PolicyFile, weights_sha256


@dataclass(frozen=True)
class Leagues:
    names: dict[int, list[str]] = field(default_factory=dict)
    """By seat: `RANDOM`, `SELF`, or keys of `members`."""
    members: dict[str, Any] = field(default_factory=dict)
    """Each a `PolicyFile`, a `TrainedPolicy` or a `Scripted`."""


def file_of(member: Any) -> PolicyFile | None:
    return member if isinstance(member, PolicyFile) else getattr(member, "_file", None)


def stored_opponent(choice: Any) -> Any:
    """With texts that later processes can read."""

    def stored(one: Any) -> str:
        if file := file_of(one):
            return references.unsaved(one, weights_sha256(file.weights)[:12])
        if is_code(one):
            return references.refer(one)
        return one if one in (RANDOM, SELF) or references.is_unsaved(one) else lasting_name(one)

    return references.each_opponent(choice, stored)


def find_opponents(choice: Any, roster: Roster) -> Leagues | None:
    """None if all act at random. Refuses a policy that cannot take its seats."""
    if choice is None or choice == RANDOM:
        return None
    leagues, keys, opened = Leagues(), dict[Any, str](), dict[Any, Any]()
    for seat, named in _by_seat(choice, roster).items():
        for one in named if isinstance(named, list) else [named]:
            key = same = one if isinstance(one, str) else id(one)
            if same == SELF:
                _require_like_learner(roster, seat)
            elif same != RANDOM:
                if same not in opened:
                    opened[same] = _opened(one)
                name, member = _for_seat(opened[same], roster, seat)
                key = keys.setdefault((same, name), str(len(keys)))
                leagues.members.setdefault(key, member)
            leagues.names.setdefault(seat, []).append(str(key))
    return leagues


def _for_seat(member: Any, roster: Roster, seat: int) -> tuple[str | None, Any]:
    """Of several policies, the one that was trained for that agent, and its name."""
    name, agent = None, roster.names[seat]
    if (file := file_of(member)) and (groups := file.agents_by_policy):
        if (name := next((name for name, agents in groups.items() if agent in agents), None)) is None:
            raise ConfigError(f"The opponent has no policy for {agent}, only {' and '.join(groups)}.")
        member = file.member(name) if member is file else member.policies[name]
    if file := file_of(member):
        _require_able(file, roster, seat)
    return name, member


def _by_seat(choice: Any, roster: Roster) -> dict[int, Any]:
    if not isinstance(choice, Mapping):
        return dict.fromkeys(roster.opponents, choice)
    by_seat: dict[int, Any] = {}
    for given in sorted(choice, key=len):  # So the longer name wins.
        seats = [seat for seat in roster.seats_named(given) if seat in roster.opponents]
        if not seats:
            others = ", ".join(roster.names[seat] for seat in roster.opponents)
            raise ConfigError(f"'{given}' is played by the policy itself. An opponent can play {others}.")
        by_seat |= dict.fromkeys(seats, choice[given])
    return dict(sorted(by_seat.items()))


def _opened(choice: Any) -> Any:
    if references.is_unsaved(choice):
        raise ConfigError(f"The opponent has no import reference: {choice}. Pass it again.")
    if file_of(choice):
        return choice
    if is_code(choice):
        return Scripted(choice)
    try:
        file = open_policy(choice)
    except CoveyError as error:
        raise ConfigError(
            f"An opponent is '{RANDOM}', '{SELF}', a run or a policy file, or a function as "
            f"file.py:name. {error}"
        ) from None
    described = file.description
    if any(
        map(references.is_unsaved, (described.algorithm, *map(described.settings.get, ("network", "memory"))))
    ):
        raise ConfigError(
            f"The opponent in {choice} has no import reference to its own code. Name the code in a copy, as "
            "with `covey export RUN opponent.safetensors --network file.py:Name`, and give that file."
        )
    return file


def _require_like_learner(roster: Roster, seat: int) -> None:
    if difference := roster.difference(seat, *roster.spaces_of(roster.learners[0])):
        raise ConfigError(
            f"In self-play one policy takes every seat, but {roster.names[seat]} has {difference} of "
            f"the learning agents. Make the opponent '{RANDOM}', or a run that trained that agent."
        )


def _require_able(file: PolicyFile, roster: Roster, seat: int) -> None:
    theirs, (observed, actions) = Spaces.from_json(file.description.spaces), roster.spaces_of(seat)
    own = Spaces(
        space_with_id(observed, len(roster.agents)) if file.description.agent_id else observed, actions
    )
    for name in ("observation_space", "action_space"):
        if own.to_json()[name] != theirs.to_json()[name]:
            raise ConfigError(
                f"The opponent cannot play {roster.names[seat]}, whose {name} is {getattr(own, name)}: "
                f"it was trained on {getattr(theirs, name)}. Name a policy for that agent."
            )
