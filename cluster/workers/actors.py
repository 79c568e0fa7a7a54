"""The run's actors, as the driver calls them, however their envs are spread over processes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from covey.actors.envs.calls import EnvCall
from covey.actors.envs.restore.separately import is_separate
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Room, Share, layout
from covey.cluster.workers.building import STEPPER, build_actor
from covey.cluster.workers.fleet import Fleet, Task
from covey.cluster.workers.messages import ActorState
from covey.cluster.workers.runtime import CannotSplit, EnvsInterfere, WorkerLost


class Ordered(NamedTuple):
    """A call to an actor, and those to its shares, whose payloads it waits for."""

    shares: list[Task]
    actor: Task

    def read(self, fleet: Fleet) -> Any:
        fleet.results(self.shares)
        return fleet.result(self.actor)


class Actors:
    """For as long as the fleet keeps its number of processes."""

    def __init__(self, experiment: Experiment, fleet: Fleet) -> None:
        self._experiment, self._fleet = experiment, fleet
        self._layout = layout(experiment.run.actors, experiment.envs_in_actor, len(fleet.actors))

    def __len__(self) -> int:
        return len(self._layout)

    def _is_split(self, actor: int) -> bool:
        return len(self._layout[actor]) > 1

    def _to_share(self, share: Share, method: str, *arguments: Any, payloads: int = 0) -> Task:
        process = self._fleet.actors[share.process]
        return self._fleet.submit(process, method, *arguments, payloads=payloads, slot=share.slot)

    def _home(self, actor: int) -> Share:
        first = self._layout[actor][0]
        return first._replace(slot=0) if self._is_split(actor) else first

    def _gather(self, actor: int, of_shares: Sequence[Any], of_actor: Sequence[Any]) -> Ordered:
        shares = self._layout[actor] if self._is_split(actor) else []
        tasks = [self._to_share(share, *of_shares, payloads=1) for share in shares]
        payloads = [task.payloads[0] for task in tasks]
        return Ordered(tasks, self._to_share(self._home(actor), *of_actor, *payloads, payloads=1))

    def act(self, actor: int, method: str, acting: Sequence[Any], *more: Any) -> Ordered:
        """`acting` has the progress, the weights, and self-play's earlier weights or None."""
        return self._gather(actor, ("roll", *acting), (method, *acting, *more))

    def snapshots(self) -> list[Ordered]:
        return [self._gather(actor, ["snapshot"], ["snapshot"]) for actor in range(len(self))]

    def ask_envs(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of all that step envs, in the envs' order."""
        fleet = self._fleet
        tasks = [self._to_share(share, method, *arguments) for shares in self._layout for share in shares]
        for process in fleet.actors:  # One that replaces a lost one may still be starting.
            fleet.read_setup(process)
        return fleet.results(tasks)

    def rebuild(self, algorithm: Any) -> None:
        self.ask_envs("rebuild", algorithm)
        split = filter(self._is_split, range(len(self)))
        self._fleet.results([self._to_share(self._home(actor), "rebuild", algorithm) for actor in split])

    def build(self, start_rounds: Sequence[int], states: Sequence[ActorState | None]) -> list[Task]:
        """An actor that is to be split is first built whole, unless its envs were saved one by one."""
        tasks: list[Task] = []
        for actor, (start_round, state) in enumerate(zip(start_rounds, states, strict=True)):
            if self._is_split(actor) and state is not None and is_separate(state.envs):
                tasks += self._build_split(actor, start_round)
            else:
                tasks.append(self._build_home(actor, start_round, has_envs=True))
                tasks += [self._to_share(share, "import", STEPPER) for share in self._layout[actor][1:]]
        return tasks

    def _build_home(self, actor: int, start_round: int, has_envs: bool) -> Task:
        home = self._home(actor)
        process = self._fleet.actors[home.process]
        return build_actor(self._experiment, self._fleet, process, actor, start_round, home.slot, has_envs)

    def _build_split(self, actor: int, start_round: int) -> Iterator[Task]:
        yield self._build_home(actor, start_round, has_envs=False)
        for share in self._layout[actor]:
            yield self._to_share(share, "build", STEPPER, self._experiment, actor, start_round, share.envs)

    def begin(
        self,
        start_rounds: Sequence[int],
        states: Sequence[ActorState | None],
        format: int,
        calls: Sequence[EnvCall],
        room: Room | None,
        trial: Sequence[Any],
    ) -> list[str]:
        """After `build`. Returns why that is not exact.

        An actor that is newly split plays a round whole and in shares, with `trial` as `act`'s `acting`.
        That round is thrown away. Raises `CannotSplit` unless both ways gave the same.
        """
        fleet, patience = self._fleet, self._fleet.start_timeout + self._fleet.timeout
        splitting = {
            actor: self._to_share(self._home(actor), "split", state, format, calls, *trial, payloads=1)
            for actor, state in enumerate(states)
            if self._is_split(actor) and (state is None or not is_separate(state.envs))
        }
        digests = fleet.read_starting(splitting.values(), patience + fleet.timeout)
        separate = {actor: task.payloads[0] for actor, task in splitting.items()}

        def begin_shares() -> None:
            building = [task for actor in separate for task in self._build_split(actor, start_rounds[actor])]
            fleet.read_starting(building, patience)
            for reason in self._begin(separate, format, calls, room):
                raise CannotSplit(reason)

        begin_shares()
        self._require_same_round(dict(zip(separate, digests, strict=True)), trial)
        fleet.results([self._to_share(share, "close") for actor in separate for share in self._layout[actor]])
        begin_shares()
        rest = {actor: state for actor, state in enumerate(states) if actor not in separate}
        return self._begin(rest, format, calls, room)

    def _begin(
        self, states: Mapping[int, Any], format: int, calls: Sequence[EnvCall], room: Room | None
    ) -> list[str]:
        fleet, tasks = self._fleet, []
        for actor, state in states.items():
            tasks.append(self._to_share(self._home(actor), "begin", state, format, calls, room))
            shares = self._layout[actor] if self._is_split(actor) else ()
            tasks += [self._to_share(share, "begin", state, calls) for share in shares]
        return [
            reason
            for own in fleet.read_starting(tasks, fleet.start_timeout + fleet.timeout)
            for reason in own
        ]

    def _require_same_round(self, digests: Mapping[int, str], trial: Sequence[Any]) -> None:
        playing = {actor: self.act(actor, "act", trial) for actor in digests}
        for actor, ordered in playing.items():
            try:
                report = ordered.read(self._fleet)
            except WorkerLost:
                raise
            except Exception as error:
                raise EnvsInterfere(f"a round that went well whole raised {error!r} in shares") from error
            for reason in report.inexact_because:
                raise CannotSplit(reason)
            if report.digest != digests[actor]:
                raise EnvsInterfere(
                    "a round went another way in shares than whole. Its envs may affect each other, as "
                    "through a file or a server"
                )
