"""Carries out the user's commands between rounds, and again when those rounds are played again."""

import bisect
from collections.abc import Sequence
from typing import Any

import xxhash

from covey.actors.envs.calls import EnvCall, Kind
from covey.cluster.planning.commands import (
    RATE_SETTINGS,
    Command,
    steered_settings,
    to_build_from,
    with_settings,
)
from covey.cluster.planning.experiment import Experiment
from covey.cluster.schedules.counters import Counters
from covey.cluster.workers.actors import Actors
from covey.cluster.workers.fleet import Fleet
from covey.common.state import encode


class Steering:
    """It outlives a rollback. `counters.commands` has those of its commands that the workers have had."""

    def __init__(self, experiment: Experiment, fleet: Fleet) -> None:
        self._experiment, self._fleet = experiment, fleet
        self._commands: list[Command] = []
        self._digests = [""]
        """Of no command, of the first, of the first two, and so on."""
        self.settings: dict[str, Any] = {}
        """The latest value of each setting that was changed."""

    def adopt(self, commands: Sequence[Command]) -> None:
        """Count these among the run's commands, without carrying them out."""
        for command in commands:
            self._commands.append(command)
            chained = self._digests[-1].encode() + encode(command.to_state())
            self._digests.append(xxhash.xxh3_64_hexdigest(chained))
            self.settings |= command.settings

    def digest(self, round_: int) -> str:
        """Of the commands that came before this round."""
        return self._digests[bisect.bisect_right(self._commands, round_, key=lambda command: command.rounds)]

    def give(self, counters: Counters, call: EnvCall | None, settings: dict[str, Any]) -> list[Any]:
        """Returns what the envs answered. A command that raises is not kept."""
        results = self._carry_out(command := Command(counters.rounds, call, settings), self.settings)
        self.adopt([command])
        counters.commands.append(command)
        return results

    def repeat(self, counters: Counters) -> None:
        """Give the commands again that came at this point when the run first passed it."""
        while (index := len(counters.commands)) < len(self._commands):
            if (command := self._commands[index]).rounds > counters.rounds:
                break
            self._carry_out(command, steered_settings(counters.commands) if command.settings else {})
            counters.commands.append(command)

    def kinds(self, name: str) -> set[Kind | None]:
        """What the envs have under that name."""
        return set(self._ask_actors("kinds_in_envs", name))

    def read(self, call: EnvCall) -> list[Any]:
        """An attribute of the envs. That leaves nothing to repeat."""
        return self._ask_actors("call_envs", call, False)

    def _ask_actors(self, method: str, *arguments: Any) -> list[Any]:
        answers = Actors(self._experiment, self._fleet).ask(method, *arguments)
        return [answer for own in answers for answer in own]

    def _carry_out(self, command: Command, earlier: dict[str, Any]) -> list[Any]:
        fleet, settings = self._fleet, earlier | command.settings
        if command.call:
            answers = self._ask_actors("call_envs", call := command.call.revealed(), True)
            relabelling = fleet.shards if self._experiment.relabelled else []
            fleet.results(fleet.submit(shard, "call_envs", call) for shard in relabelling)
            return answers
        if command.settings.keys() - RATE_SETTINGS:
            algorithm = to_build_from(self._experiment, settings).algorithm
            Actors(self._experiment, fleet).ask("rebuild", algorithm)
            fleet.result(fleet.to_learners("rebuild", algorithm))
        fleet.result(fleet.to_learners("follow_rate_of", with_settings(self._experiment, settings)))
        return []
