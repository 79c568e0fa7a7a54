"""The plan of a run with several learning policies: who plays for each, and with which settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.actors.envs.agents.roster import SELF, Roster, Seating
from covey.actors.envs.probe import Probe, probe
from covey.cluster.planning.envs.seating import with_mask_origin
from covey.cluster.planning.merging import build, require_applicable
from covey.cluster.planning.run_config import RunConfig
from covey.common.errors import ConfigError, suggest
from covey.common.settings import spell
from covey.learners.algorithm import Algorithm, adapted
from covey.learners.memory import cell_factory
from covey.learners.registry import find_algorithm
from covey.learners.team.settings import Member, Team

Table = dict[str, Any]


@dataclass(frozen=True)
class Tables:
    """The `[policy.NAME]` tables."""

    given: dict[str, Table]
    stored: dict[str, Table]
    """Those of the run that is resumed, or of `init_from`."""

    @classmethod
    def of(cls, given: Any, stored: Any) -> "Tables":
        return cls(_checked(given), _checked(stored))

    def seating(self, run: RunConfig) -> Seating:
        if self.stored:
            for name in {*self.given, *run.policies} - self.stored.keys():
                raise ConfigError(
                    f"The run has no policy '{name}'.{suggest(name, self.stored)} "
                    f"It has {', '.join(self.stored)}."
                )
        tables = {
            name: self.stored.get(name, {}) | self.given.get(name, {})
            for name in (*self.stored, *run.policies, *self.given)
        }
        named = {
            name: RunConfig.checked_alone({"train_agents": own.get("agents", name)}).train_agents
            for name, own in tables.items()
        }
        if len(run.policies) == 1 and len(named) == 1:
            raise ConfigError(
                "policies needs two names or more. For one policy, name its agents in train_agents."
            )
        learning = run.train_agents or (sum(named.values(), ()) if run.policies or self.stored else ())
        return Seating(
            learning,
            run.opponent is not None,
            run.agent_id,
            policies=tuple(named.items()),
            groups_unlike=True,
        )


def _checked(tables: Any) -> dict[str, Table]:
    def table(own: Any) -> Table:
        if isinstance(own, Algorithm):
            return {"algorithm": type(own), **{name: getattr(own, name) for name in own.model_fields_set}}
        if not isinstance(own, Mapping):
            raise ConfigError(
                'policy has the settings of each policy by its name, as in {"agent": {"gamma": 0.9}}.'
            )
        return {spell(str(key)): value for key, value in own.items()}

    by_name = tables if isinstance(tables, Mapping) else {"": tables} if tables else {}
    return {str(name): table(own) for name, own in by_name.items()}


def team_for(
    found: Probe, run: RunConfig, tables: Tables, kind: type[Algorithm], values: Table, given: Table
) -> tuple[Team, Probe]:
    """`values` has the run's settings with their defaults, and `given` those that the user has just given."""
    roster, source, members = found.roster, found.source, []
    assert roster is not None
    for name, seats in roster.groups.items():
        agents = tuple(roster.names[seat] for seat in seats)
        try:
            algorithm = _algorithm_of(
                tables.stored.get(name, {}), tables.given.get(name, {}), kind, values, given
            )
            seating = Seating(agents, agent_id=run.agent_id, with_state=algorithm.needs_state())
            own = probe(source, 1, run.action_mask, seating=seating)
            algorithm, spaces = adapted(algorithm, own.spaces)
            algorithm = algorithm.fit(spaces, run.anneal_steps or run.steps)
        except ConfigError as error:
            raise ConfigError(f"For the policy '{name}': {error}") from None
        assert own.roster is not None
        mask_from = with_mask_origin(run, own.roster).action_mask_from
        members.append(Member(name, algorithm, agents, spaces.masked, mask_from))
    places = tuple(roster.group_of[seat] for seat in roster.learners) if roster.team_size > 1 else ()
    team = Team(members=tuple(members), shared=kind, places=places)
    _require_playable(team, run, roster)
    if team.needs_state():
        found = probe(source, 1, run.action_mask, seating=replace(roster.seating, with_state=True))
    return team, found


def _algorithm_of(
    stored: Table, own: Table, shared: type[Algorithm], values: Table, given: Table
) -> Algorithm:
    """A setting at the top goes to each policy whose algorithm has it, and a preset to those of the run's."""
    own = {name: value for name, value in own.items() if name != "agents"}
    kind = find_algorithm(own.pop("algorithm", None) or stored.get("algorithm", shared))
    if of_run := own.keys() & RunConfig.model_fields.keys() - kind.model_fields.keys():
        raise ConfigError(f"{min(of_run)} is a setting of the whole run. Put it at the top.")
    require_applicable(own, kind, ())
    settings = {**(values if kind is shared else {}), **stored, **given, **own}
    algorithm = build(kind, settings, own)
    algorithm.network_factory()
    cell_factory(algorithm)
    if (replay := algorithm.replay()) and replay.relabelled:
        raise ConfigError("her needs a goal env, and this one is PettingZoo's. Leave it out.")
    if not algorithm.shift_actions:
        raise ConfigError("shift_actions cannot be off among several policies. Leave it out.")
    return algorithm


def _require_playable(team: Team, run: RunConfig, roster: Roster) -> None:
    if run.opponent == SELF and roster.opponents:
        raise ConfigError(
            f"With opponent = '{SELF}' every agent needs a policy, and "
            f"{roster.names[roster.opponents[0]]} has none."
        )
    if run.frame_stack not in (None, 1):
        raise ConfigError("frame_stack has no effect among several policies. Leave it out.")
    steps, envs = np.linspace(0, run.steps, 100)[:, None], np.arange(2)
    chances = [
        one for member in team.members if (one := member.algorithm.epsilon(steps, envs, 2)) is not None
    ]
    if not team.places and any(not np.array_equal(one, chances[0]) for one in chances):
        raise ConfigError(
            "In a turn-based env the policies share one epsilon. Set it, and warmup_steps, at the top."
        )
