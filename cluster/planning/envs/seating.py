"""The settings for an env with several agents: who learns, and who plays the others."""

from dataclasses import replace
from typing import Any

from covey.actors.envs.adapters.masks import INFO
from covey.actors.envs.agents.others import default_origin
from covey.actors.envs.agents.roster import RANDOM, SELF, Roster, Seating, space_with_id
from covey.actors.spaces import Spaces
from covey.cluster.planning.run_config import NEEDS_AGENTS, NEEDS_SELF_PLAY, RunConfig
from covey.cluster.rundir.reading import open_policy
from covey.common.errors import ConfigError, CoveyError
from covey.common.references import is_unsaved
from covey.common.settings import having, require_defaults
from covey.learners.policy_file import PolicyFile

GAMES_TO_EVALUATE = 100
"""Wins and losses say little in fewer."""


def seating_of(run: RunConfig, with_state: bool = False) -> Seating:
    return Seating(run.train_agents, run.opponent is not None, run.agent_id, with_state)


def against_opponent(roster: Roster) -> Roster:
    return replace(roster, seating=replace(roster.seating, has_opponent=True))


def require_several_agents(run: RunConfig, name: str) -> None:
    """For an env that has one."""
    complaint = f"is for PettingZoo envs, and {name} has one agent. Leave it out."
    require_defaults(run, having(RunConfig, NEEDS_AGENTS), complaint)


def seated(run: RunConfig, roster: Roster, is_size_given: bool) -> RunConfig:
    """With the defaults that depend on the agents."""
    team, opponent = roster.team_size, run.opponent or roster.default_opponent
    whole = -(-run.envs_per_actor // team) * team
    if is_size_given and whole != run.envs_per_actor:
        raise ConfigError(
            f"Each of the env's {team} learning agents counts as one of envs_per_actor, so "
            f"{run.envs_per_actor} would split a team. Give a multiple of {team}, such as {whole}."
        )
    derived: dict[str, Any] = {"opponent": opponent, "eval_opponent": RANDOM if opponent else None}
    if opponent == SELF:
        derived |= {"self_play_pool": 10, "self_play_every": max(1, run.steps // 50), "self_play_newest": 0.5}
    else:
        complaint = f"has no effect unless the opponent is '{SELF}'. Leave it out."
        require_defaults(run, having(RunConfig, NEEDS_SELF_PLAY), complaint)
    derived = {name: value for name, value in derived.items() if getattr(run, name) is None}
    plays_games = (opponent or run.eval_opponent) and run.eval_every != 0
    if plays_games and "eval_episodes" not in run.model_fields_set:
        derived["eval_episodes"] = GAMES_TO_EVALUATE
    return with_mask_origin(run, roster).replace(envs_per_actor=whole, **derived)


def with_mask_origin(run: RunConfig, roster: Roster) -> RunConfig:
    """So that the trained policy knows where to find the mask."""
    is_open = run.action_mask and run.action_mask_from == INFO
    return run.replace(action_mask_from=default_origin(roster, roster.learners[0])) if is_open else run


def find_opponent(choice: str | None, roster: Roster) -> PolicyFile | None:
    """The policy that `choice` names, if it names a run or a file. Refuses one that cannot take the seats."""
    if choice is None or choice == RANDOM:
        return None
    if choice == SELF:
        for seat in roster.opponents:
            if difference := roster.difference(seat, *roster.spaces_of(roster.learners[0])):
                raise ConfigError(
                    f"In self-play one policy takes every seat, but {roster.names[seat]} has {difference} of "
                    f"the learning agents. Make the opponent '{RANDOM}', or a run that trained that agent."
                )
        return None
    try:
        file = open_policy(choice)
    except CoveyError as error:
        raise ConfigError(f"An opponent is '{RANDOM}', '{SELF}', a run or a policy file. {error}") from None
    described = file.description
    if any(map(is_unsaved, (described.algorithm, *map(described.settings.get, ("network", "memory"))))):
        raise ConfigError(
            f"The opponent in {choice} has no import reference to its own code. Name the code in a copy, as "
            "with `covey export RUN opponent.safetensors --network file.py:Name`, and give that file."
        )
    require_able(file, roster)
    return file


def require_able(file: PolicyFile, roster: Roster) -> None:
    theirs = Spaces.from_json(file.description.spaces)
    for seat in roster.opponents:
        observed, actions = roster.spaces_of(seat)
        own = Spaces(
            space_with_id(observed, len(roster.agents)) if file.description.agent_id else observed, actions
        )
        for field in ("observation_space", "action_space"):
            if own.to_json()[field] != theirs.to_json()[field]:
                raise ConfigError(
                    f"The opponent cannot play {roster.names[seat]}, whose {field} is {getattr(own, field)}: "
                    f"it was trained on {getattr(theirs, field)}. Name a policy for that agent."
                )
