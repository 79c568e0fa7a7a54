"""The env in which a policy is evaluated or recorded, and who plays its other seats."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from covey.actors.envs.adapters.wrappers import WrapperLike
from covey.actors.envs.agents.roster import Roster, Seating
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.source import EnvLike
from covey.actors.scripted import Scripted
from covey.actors.spaces import Spaces
from covey.actors.spaces.observations import Encoding
from covey.cluster.planning.envs.opponents import find_opponents
from covey.cluster.planning.envs.seating import against_opponent
from covey.cluster.planning.experiment import source_of
from covey.cluster.planning.merging import given_settings, over_stored
from covey.cluster.planning.run_config import RunConfig
from covey.common import references, trust
from covey.common.errors import ConfigError
from covey.learners.policy_file import FORMAT, Description, PolicyFile

if TYPE_CHECKING:
    from covey.actors.evaluation import Playable
    from covey.actors.rivals import Rivals
    from covey.learners.trained import TrainedPolicy

_OF_THE_ENV = {
    "env",
    "env_entry_point",
    "env_args",
    "eval_env_args",
    "wrappers",
    "autoreset",
    "single_instance",
}


@dataclass(frozen=True)
class Entrant:
    """A policy, and the defaults with which it plays."""

    policy: Playable
    described: Description
    is_trusted: bool = False
    rest: PolicyFile | None = None
    """The policies that it was trained with, itself among them."""

    @classmethod
    def of(cls, policy: TrainedPolicy | Scripted, agents: Sequence[str] | None = None) -> Entrant:
        """`agents` are those that the user's own policy plays."""
        if not isinstance(policy, Scripted):
            if agents is not None:
                raise ConfigError(
                    "A trained policy plays the agents that it was trained for. Leave agents out."
                )
            return cls(policy._module, policy._file.description, policy._is_trusted, policy._rest)
        blank: dict[str, Any] = {"algorithm": "", "settings": {}, "spaces": {}, "env": "", "env_args": {}}
        own = list(RunConfig.checked_alone({"train_agents": agents or ()}).train_agents)
        return cls(policy, Description(format=FORMAT, action_mask=True, steps=0, train_agents=own, **blank))

    def in_every_seat(self) -> Entrant:
        return replace(self, described=self.described.model_copy(update={"train_agents": []}))

    def in_env_of(self, other: Entrant) -> Entrant:
        described = self.described.model_copy(update=other.described.model_dump(include=_OF_THE_ENV))
        return replace(self, described=described, is_trusted=other.is_trusted)


def recipe_for(
    entrant: Entrant,
    env: EnvLike | None,
    env_args: Mapping[str, Any] | None,
    env_secrets: Mapping[str, str] | None = None,
    wrappers: Sequence[WrapperLike] | None = None,
    evaluation: bool = False,
    autoreset: str | None = None,
    count: int = 1,
) -> EnvRecipe:
    """An env that the policy fits. Only the one that it was trained on inherits its `env_args`.

    `count` is the size of a simulator that exists only once.
    """
    policy, described = entrant.policy, entrant.described
    if isinstance(policy, Scripted) and env is None and not described.env:
        raise ConfigError(f"Name the env in which {policy.name} is to play: --env, or env= in Python.")
    is_same = env is None or references.is_named_by(env, described.env)
    inherited = described.env_args | (described.eval_env_args if evaluation else {}) if is_same else {}
    stored = described.model_dump(include={"env", "env_entry_point", "wrappers"}) | {"env_args": inherited}
    named = {} if wrappers is None else {"wrappers": wrappers}
    given = given_settings(None, env, env_args=dict(env_args or {}), env_secrets=env_secrets, **named)
    chosen = over_stored(given, stored, "this policy's env")
    chosen |= {"action_mask_from": described.action_mask_from}
    chosen |= {"autoreset": autoreset or (described.autoreset if is_same else None)}
    chosen |= {"single_instance": described.single_instance if is_same else described.single_instance or None}
    source = source_of(chosen.pop("env"), RunConfig(**chosen))
    source = replace(source, evaluation=evaluation, first_env_index=described.spare_env_index)
    groups = {name: described.settings["policy"][name]["agents"] for name in described.policies}
    agents = [agent for own in groups.values() for agent in own] or described.train_agents
    seating = Seating(agents, agent_id=described.agent_id, policies=tuple(groups.items()))
    is_new = isinstance(policy, Scripted)
    found = probe(source, count, described.action_mask, None if is_new else 1, seating, finds_mask=is_new)
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=4)
    spaces = (
        replace(found.spaces, encoding=Encoding(float64=True))
        if isinstance(policy, Scripted)
        else _fitted(policy.spaces, found.spaces)
    )
    return EnvRecipe(found.source, spaces, use_mask=described.action_mask, roster=found.roster)


def _fitted(own: Spaces, spaces: Spaces) -> Spaces:
    """An env's `spaces`, as a policy with its `own` takes them."""
    if own.is_seen_in(spaces):  # An env to play in may lack what only the critic saw.
        own = replace(
            own, observation_space=spaces.observation_space, encoding=replace(own.encoding, critic_only=())
        )
    own.require_same(spaces, ("observation_space", "action_space"))
    return Spaces(own.observation_space, own.action_space, spaces.masked, own.frame_stack, own.encoding)


def _with_rest(choice: Any, rest: PolicyFile, roster: Roster) -> dict[str, Any]:
    """By agent: the other policies take their own seats, and `choice` those that are left."""
    learned = {agent for agents in rest.agents_by_policy.values() for agent in agents}
    others = {roster.names[seat] for seat in roster.opponents}
    left = (
        dict(choice) if isinstance(choice, Mapping) else dict.fromkeys(others - learned, choice or "random")
    )
    return left | dict.fromkeys(others & learned, rest)


def with_opponent(entrant: Entrant, recipe: EnvRecipe, opponent: Any) -> tuple[EnvRecipe, Rivals | None]:
    """With the seats of `opponent`, or else of the one that the run's evaluations had, and who takes them."""
    from covey.actors.evaluation import as_contestant
    from covey.learners.trained import rivals_of

    if recipe.roster is None:
        if opponent is not None or (isinstance(entrant.policy, Scripted) and entrant.described.train_agents):
            name = "agents" if opponent is None else "opponent"
            raise ConfigError(f"{name} is for PettingZoo envs, and {recipe.source.name} has one agent.")
        return recipe, None
    choice = RunConfig(opponent=entrant.described.eval_opponent if opponent is None else opponent).opponent
    if opponent is None:
        trust.require_trusted({"opponent": choice}, "this policy's opponent")
    else:
        trust.remember({"opponent": choice})
    if opponent is None and entrant.rest:
        choice = _with_rest(choice, entrant.rest, recipe.roster)
    if recipe.roster.groups and not recipe.roster.opponents and choice is not None:
        raise ConfigError(
            "Every agent has a policy, so none is left for an opponent. Pick one policy by its name."
        )
    if choice is None and not (isinstance(entrant.policy, Scripted) and recipe.roster.opponents):
        return recipe, None
    recipe = replace(recipe, roster=(roster := against_opponent(recipe.roster)))
    if not (leagues := find_opponents(choice, roster)):
        return recipe, None
    return recipe, rivals_of(leagues.names, leagues.members, as_contestant(entrant.policy, roster))
