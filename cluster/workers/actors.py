"""The run's actors, as the driver calls them, however their envs are spread over processes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covey.actors.envs.calls import EnvCall
from covey.actors.envs.restore.separately import is_separate
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Slice, layout
from covey.cluster.workers.building import ACTOR
from covey.cluster.workers.fleet import Fleet, Task
from covey.cluster.workers.messages import ActorState, ActRequest
from covey.cluster.workers.runtime import CannotSplit
from covey.migrations import CHECKPOINT_FORMAT


class Actors:
    """Valid for as long as the fleet keeps its number of processes."""

    def __init__(self, experiment: Experiment, fleet: Fleet, whole: bool = False) -> None:
        """With `whole`, no actor is split, and any further processes are left idle."""
        self._experiment, self._fleet, count = experiment, fleet, experiment.run.actors
        processes = min(count, len(fleet.actors)) if whole else len(fleet.actors)
        self._layout = layout(count, experiment.envs_in_actor, processes)

    def _to_slice(self, actor: int, part: Slice, method: str, *args: Any, payloads: int = 0) -> Task:
        return self._fleet.submit(
            self._fleet.actors[part.process], method, *args, payloads=payloads, slot=actor
        )

    def submit(self, actor: int, method: str, *args: Any, payloads: int = 0) -> list[Task]:
        """To each of the actor's slices."""
        return [self._to_slice(actor, part, method, *args, payloads=payloads) for part in self._layout[actor]]

    def ask(self, method: str, *args: Any) -> list[Any]:
        """The answer of every slice, in the envs' order."""
        tasks = [task for actor in range(len(self._layout)) for task in self.submit(actor, method, *args)]
        for process in self._fleet.actors:  # One that replaces a lost one may still be starting.
            self._fleet.await_setup(process)
        return self._fleet.results(tasks)

    def act(self, actor: int, request: ActRequest) -> list[Task]:
        """The last task has the actor's report and payload."""
        first, *rest = self._layout[actor]
        rolling = self.submit(actor, "roll", request, payloads=1) if rest else []
        slices = [task.payloads[0] for task in rolling]
        return [*rolling, self._to_slice(actor, first, "act", request, slices, payloads=1)]

    def start(
        self,
        actor: int,
        start_round: int = 0,
        state: ActorState | None = None,
        format: int = CHECKPOINT_FORMAT,
        calls: Sequence[EnvCall] = (),
        sliceable: bool = False,
    ) -> list[Task]:
        """Build the actor's slices, and have them begin. Each result is None, or why that is not exact."""
        wiring = (start_round, [shard.handle for shard in self._fleet.shards], self._fleet.recovery)
        building = [
            self._to_slice(actor, part, "build", ACTOR, self._experiment, actor, part.envs, *wiring)
            for part in self._layout[actor]
        ]
        return building + self.submit(actor, "begin", state, format, calls, sliceable)

    def reasons(self, starting: Sequence[Task]) -> list[str]:
        """Wait for the tasks of `start`."""
        return [reason for own in self._fleet.await_starting(starting) for reason in own or ()]

    def close(self) -> None:
        """Close the envs, and leave the processes empty."""
        self._fleet.results([self._fleet.submit(process, "reset") for process in self._fleet.actors])

    def restore(
        self,
        start_rounds: Sequence[int],
        states: Sequence[ActorState | None],
        format: int,
        calls: Sequence[EnvCall],
    ) -> Callable[[], list[str]]:
        """Start every actor. The result waits for them, and gives why that is not exact."""
        uncut = {
            actor: state
            for actor, state in enumerate(states)
            if len(self._layout[actor]) > 1 and state and not is_separate(state.envs)
        }
        cut = self._sliceable(uncut, start_rounds, format, calls) if uncut else {}
        starting = [
            self.start(actor, start_rounds[actor], cut.get(actor, state), format, calls)
            for actor, state in enumerate(states)
        ]

        def wait() -> list[str]:
            reasons = [self.reasons(tasks) for tasks in starting]
            if lost := [reason for actor in cut for reason in reasons[actor]]:
                raise CannotSplit(lost[0])
            return [reason for own in reasons for reason in own]

        return wait

    def _sliceable(
        self,
        states: Mapping[int, ActorState],
        start_rounds: Sequence[int],
        format: int,
        calls: Sequence[EnvCall],
    ) -> dict[int, ActorState]:
        """Envs that were saved together are restored together, and then saved one by one."""
        whole, fleet = Actors(self._experiment, self._fleet, whole=True), self._fleet
        starting = [
            whole.start(actor, start_rounds[actor], state, format, calls, True)
            for actor, state in states.items()
        ]
        if reasons := [reason for tasks in starting for reason in whole.reasons(tasks)]:
            raise CannotSplit(reasons[0])
        saving = [task for actor in states for task in whole.submit(actor, "snapshot", payloads=1)]
        fleet.results(saving)
        saved = copy.deepcopy([fleet.fetch(task.payloads[0]) for task in saving])  # Closing may change them.
        self.close()
        return dict(zip(states, saved, strict=True))
