"""The run's actors, as the driver calls them, however their envs are spread over processes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from covey.actors.envs.calls import EnvCall
from covey.actors.envs.restore.separately import is_separate
from covey.cluster.planning.experiment import Experiment
from covey.cluster.planning.layout import Room, Share, layout
from covey.cluster.workers.building import STEPPER, build_actor
from covey.cluster.workers.fleet import START_TIMEOUT, Fleet, Order
from covey.cluster.workers.runtime import CannotSplit
from covey.cluster.workers.states import ActorState


class Ordered(NamedTuple):
    """A call to an actor, and those to its shares, whose payloads it waits for."""

    shares: list[Order]
    actor: Order

    def read(self, fleet: Fleet) -> Any:
        fleet.read_all(self.shares)
        return fleet.read(self.actor)


class Actors:
    """For as long as the fleet keeps its number of processes."""

    def __init__(self, experiment: Experiment, fleet: Fleet) -> None:
        self._experiment, self._fleet = experiment, fleet
        self._layout = layout(experiment.run.actors, experiment.envs_in_actor, len(fleet.actors))

    def __len__(self) -> int:
        return len(self._layout)

    def _is_split(self, actor: int) -> bool:
        return len(self._layout[actor]) > 1

    def _to_share(self, share: Share, method: str, *arguments: Any, payloads: int = 0) -> Order:
        process = self._fleet.actors[share.process]
        return self._fleet.order(process, method, *arguments, payloads=payloads, slot=share.slot)

    def _home(self, actor: int) -> Share:
        first = self._layout[actor][0]
        return first._replace(slot=0) if self._is_split(actor) else first

    def _gather(self, actor: int, of_shares: Sequence[Any], of_actor: Sequence[Any]) -> Ordered:
        shares = self._layout[actor] if self._is_split(actor) else []
        orders = [self._to_share(share, *of_shares, payloads=1) for share in shares]
        payloads = [order.payloads[0] for order in orders]
        return Ordered(orders, self._to_share(self._home(actor), *of_actor, *payloads, payloads=1))

    def act(self, actor: int, method: str, acting: Sequence[Any], *more: Any) -> Ordered:
        """`acting` has the progress, the weights, and self-play's earlier weights or None."""
        return self._gather(actor, ("roll", *acting), (method, *acting, *more))

    def snapshots(self) -> list[Ordered]:
        return [self._gather(actor, ["snapshot"], ["snapshot"]) for actor in range(len(self))]

    def ask_envs(self, method: str, *arguments: Any) -> list[Any]:
        """The answers of all that step envs, in the envs' order."""
        fleet = self._fleet
        orders = [self._to_share(share, method, *arguments) for shares in self._layout for share in shares]
        for process in fleet.actors:  # One that replaces a lost one may still be starting.
            fleet.read_setup(process)
        return fleet.read_all(orders)

    def rebuild(self, algorithm: Any) -> None:
        self.ask_envs("rebuild", algorithm)
        split = filter(self._is_split, range(len(self)))
        self._fleet.read_all([self._to_share(self._home(actor), "rebuild", algorithm) for actor in split])

    def build(self, start_rounds: Sequence[int], states: Sequence[ActorState | None]) -> list[Order]:
        """An actor that is to be split is first built whole, unless its envs were saved one by one."""
        orders: list[Order] = []
        for actor, (start_round, state) in enumerate(zip(start_rounds, states, strict=True)):
            if self._is_split(actor) and state is not None and is_separate(state.envs):
                orders += self._build_split(actor, start_round)
            else:
                orders.append(self._build_home(actor, start_round, has_envs=True))
                orders += [self._to_share(share, "import", STEPPER) for share in self._layout[actor][1:]]
        return orders

    def _build_home(self, actor: int, start_round: int, has_envs: bool) -> Order:
        home = self._home(actor)
        process = self._fleet.actors[home.process]
        return build_actor(self._experiment, self._fleet, process, actor, start_round, home.slot, has_envs)

    def _build_split(self, actor: int, start_round: int) -> Iterator[Order]:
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
    ) -> list[str]:
        """After `build`. Returns why that is not exact. Raises `CannotSplit` if a split is not verified."""
        fleet, patience = self._fleet, START_TIMEOUT + self._fleet.timeout
        splitting = {
            actor: self._to_share(self._home(actor), "split", state, format, calls, payloads=1)
            for actor, state in enumerate(states)
            if self._is_split(actor) and (state is None or not is_separate(state.envs))
        }
        fleet.read_starting(splitting.values(), patience)
        fleet.read_starting(
            [order for actor in splitting for order in self._build_split(actor, start_rounds[actor])],
            patience,
        )
        orders = []
        for actor, saved in enumerate(states):
            state = splitting[actor].payloads[0] if actor in splitting else saved
            orders.append((actor, self._to_share(self._home(actor), "begin", state, format, calls, room)))
            for share in self._layout[actor] if self._is_split(actor) else ():
                orders.append((actor, self._to_share(share, "begin", state, calls)))
        answers = fleet.read_starting((order for _, order in orders), patience)
        reasons = [(actor, reason) for (actor, _), own in zip(orders, answers, strict=True) for reason in own]
        for actor, reason in reasons:
            if actor in splitting:
                raise CannotSplit(reason)
        return [reason for _, reason in reasons]
