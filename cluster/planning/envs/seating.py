"""The settings for an env with several agents: who learns, and who plays the others."""

from dataclasses import replace
from typing import Any

from covey.actors.envs.adapters.masks import INFO
from covey.actors.envs.agents.others import default_origin
from covey.actors.envs.agents.roster import RANDOM, SELF, Roster, Seating
from covey.cluster.planning.run_config import NEEDS_AGENTS, NEEDS_SELF_PLAY, RunConfig
from covey.common.errors import ConfigError
from covey.common.settings import having, require_defaults

GAMES_TO_EVALUATE = 100
"""Wins and losses say little in fewer."""


def seating_of(run: RunConfig) -> Seating:
    """For one policy."""
    return Seating(run.train_agents, run.opponent is not None, run.agent_id)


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
    if roster.groups and not roster.opponents and (opponent not in (None, SELF) or run.eval_opponent):
        raise ConfigError(
            f"Every agent has a policy, so the only opponent can be '{SELF}', and only in training."
        )
    has_rival = opponent and roster.opponents
    derived: dict[str, Any] = {"opponent": opponent, "eval_opponent": RANDOM if has_rival else None}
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
